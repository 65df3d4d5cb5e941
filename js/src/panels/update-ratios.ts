/** The lines of the update-ratio chart. */

import type { Line } from "../charts/line-chart";
import { makeSeries } from "../data/series";
import type { Tensors } from "../data/tensors";
import type { Timeline } from "../data/timeline";
import { at, quantile } from "../numbers";

// With more tensors than this, their range is easier to read than their lines.
const MAX_LINES = 10;

type Shape = Omit<Line, "timeline">;
const known = new WeakMap<Tensors, Shape[]>();

export function ratioLines(updates: Tensors, timeline: Timeline): Line[] {
  const shapes = known.get(updates) ?? (updates.names.length > MAX_LINES ? summary : each)(updates);
  known.set(updates, shapes);
  return shapes.map((shape) => ({ ...shape, timeline }));
}

/** A parameter that is all zeros has no ratio, which is no fault, so NaN is left out. */
function defined(steps: ArrayLike<number>, values: ArrayLike<number>) {
  const has = (_: number, i: number) => !Number.isNaN(values[i]);
  return makeSeries(Array.from(steps).filter(has), Array.from(values).filter(has));
}

function each(updates: Tensors): Shape[] {
  return updates.names.map((name, color) => {
    const { steps, values } = updates.track(name, "log_ratio");
    return { name, label: name, color, series: defined(steps, values) };
  });
}

function summary(updates: Tensors): Shape[] {
  const { steps, values } = updates.grid("log_ratio");
  const sorted = steps.map((_, sample) =>
    Float64Array.from(updates.names, (_, row) => at(values, row * steps.length + sample))
      .filter(Number.isFinite)
      .sort(),
  );
  const through = (share: number) =>
    defined(
      steps,
      sorted.map((ratios) => quantile(ratios, share)),
    );
  const line = (name: string, color: number, share: number) => {
    return { name, label: name, color, series: through(share) };
  };
  return [
    line("highest", 1, 1),
    { ...line("median", 0, 0.5), spread: [through(0.1), through(0.9)] },
    line("lowest", 5, 0),
  ];
}
