/** Which point of a line the pointer means, where many lie within its reach. No DOM. */

import { at, lowerBound, quantile } from "../numbers";
import type { Scale } from "./scales";
import type { Trace } from "./traces";

/** A place in a plot, from 0 to 1 each way, and how far from it the user may have meant. */
export interface Aim {
  x: number;
  y: number;
  reach: [across: number, up: number];
}

interface Candidate {
  x: number;
  /** From the pointer, in reaches. */
  distance: number;
  /** How far it stands out from the points around it, as a share of the plot's height. */
  excess: number;
}

// A spike is judged against the points within this many reaches, and at least so many each way.
const [SURROUNDINGS, LEAST_NEIGHBOURS] = [5, 4];
// It lies outside their quartiles by Tukey's fence, and by enough to be seen.
const [FENCE, LEAST_EXCESS] = [1.5, 0.04];

/**
 * The position of the point that is meant, if it is not simply the next one across: a spike whose
 * tip is pointed at, else a first NaN or the tallest spike in reach, else the point that is touched.
 */
export function aimedAt(traces: Trace[], x: Scale, y: Scale, aim: Aim): number | undefined {
  const all = traces.flatMap((trace) => candidates(trace, x, y, aim));
  const touched = all.filter(({ distance }) => distance <= 1);
  touched.sort((a, b) => a.distance - b.distance);
  const spikes = all.filter(({ excess }) => excess > 0).sort((a, b) => b.excess - a.excess);
  return (touched.find(({ excess }) => excess > 0) ?? spikes[0] ?? touched[0])?.x;
}

function candidates({ xs, values }: Trace, x: Scale, y: Scale, aim: Aim): Candidate[] {
  const [across, up] = aim.reach;
  const indexAt = (reaches: number) => lowerBound(xs, x.value(aim.x + reaches * across));
  const [from, to] = [indexAt(-1), indexAt(1)];
  // What a log scale cannot show is drawn as far as its bottom edge.
  const height = (value: number) => Math.max(y.position(value), 0);
  const around = values
    .subarray(
      Math.max(Math.min(indexAt(-SURROUNDINGS), from - LEAST_NEIGHBOURS), 0),
      Math.max(indexAt(SURROUNDINGS), to + LEAST_NEIGHBOURS),
    )
    .filter(Number.isFinite)
    .map(height)
    .sort();
  const [low, high] = [quantile(around, 0.25), quantile(around, 0.75)];
  const fence = Math.max(FENCE * (high - low), LEAST_EXCESS);
  return Array.from(values.subarray(from, to), (value, offset) => {
    const [position, level] = [x.position(at(xs, from + offset)), height(value)];
    const distance = Math.hypot((position - aim.x) / across, (level - aim.y) / up);
    const beginsTrouble = Number.isFinite(values[from + offset - 1]);
    const excess = Number.isFinite(value)
      ? Math.max(low - level, level - high) - fence
      : Number(beginsTrouble);
    return { x: position, distance, excess };
  }).filter((point) => point.x >= 0 && point.x <= 1);
}
