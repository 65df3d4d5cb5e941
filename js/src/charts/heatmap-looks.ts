/** What each cell of a heatmap looks like, and how much it stands out. No DOM. */

import * as states from "../data/cells";

/** A cell's look is a place on the ramp up to `TOP`, or one of the four after it. */
export const TOP = 251;
export const NON_FINITE = 252;
export const FROZEN = 253;
export const NO_GRADIENT = 254;
export const BLANK = 255;

const BY_STATE = new Uint8Array(5).fill(BLANK);
BY_STATE[states.NON_FINITE] = NON_FINITE;
BY_STATE[states.FROZEN] = FROZEN;
BY_STATE[states.NO_GRADIENT] = NO_GRADIENT;

// A value this far along the ramp from the rest is as notable as a frozen layer.
const FAR = Math.round(0.3 * TOP);
// Ratios that agree but for this many of their last bits, which is to 1%, look the same.
const IGNORED_BITS = 17;

/** The looks of the tensors that are shown, column after column. */
export interface Looks {
  rows: number;
  /** How many of the first columns are as they were in the looks before these. */
  kept: number;
  looks: Uint8Array;
  /** For each column, the look from which others stand out. */
  usual: Uint8Array;
  /** The look from which a value is a spike. Where there is one, only high values stand out. */
  spike: number | undefined;
  /** Whether each look occurs. */
  used: Uint8Array;
}

/** `position` places a value on the ramp, from 0 to 1. Looks `before` must be of the same base. */
export function looksOf(
  cells: states.Cells,
  names: string[],
  position: (value: number) => number,
  spike?: number,
  before?: Looks,
): Looks {
  const shade = (value: number) => {
    const share = position(value);
    return Number.isNaN(share) ? BLANK : Math.round(Math.min(Math.max(share, 0), 1) * TOP);
  };
  const { ratios, values, states: all } = cells;
  const shadeAt = ratios ? remembering(ratios, shade) : (i: number) => shade(values[i] as number);
  const rows = Int32Array.from(names, (name) => cells.index.get(name) ?? -1);
  const [columns, count, width] = [cells.firsts.length, rows.length, cells.index.size];
  const looks = new Uint8Array(columns * count);
  const [usual, used] = [new Uint8Array(columns), new Uint8Array(BLANK + 1)];
  const { ABSENT, FINITE } = states;
  const kept = before ? (cells.base?.firsts.length ?? 0) : 0;
  looks.set(before?.looks.subarray(0, kept * count) ?? []);
  usual.set(before?.usual.subarray(0, kept) ?? []);
  used.set(before?.used ?? []);
  for (let column = kept; column < columns; column++) {
    let sum = 0;
    let shaded = 0;
    for (let row = 0; row < count; row++) {
      const cell = column * width + (rows[row] as number);
      const state = (rows[row] as number) < 0 ? ABSENT : (all[cell] as number);
      const look = state === FINITE ? shadeAt(cell) : (BY_STATE[state] as number);
      if (look <= TOP) {
        sum += look;
        shaded++;
      }
      looks[column * count + row] = look;
      used[look] = 1;
    }
    usual[column] = spike === undefined ? sum / (shaded || 1) : 0;
  }
  return {
    rows: count,
    kept,
    looks,
    usual,
    used,
    spike: spike === undefined ? spike : shade(spike),
  };
}

/** The `shade` of each of `ratios`, without a logarithm for every one. */
function remembering(ratios: Float32Array, shade: (ratio: number) => number) {
  const bits = new Uint32Array(ratios.buffer, ratios.byteOffset, ratios.length);
  const known = new Int16Array(2 ** (32 - IGNORED_BITS)).fill(-1);
  return (cell: number) => {
    const key = (bits[cell] as number) >>> IGNORED_BITS;
    if (known[key] === -1) known[key] = shade(ratios[cell] as number);
    return known[key] as number;
  };
}

/** Whether a look is that of a layer without a gradient, frozen or not. */
export function isIdle(look: number): boolean {
  return look === FROZEN || look === NO_GRADIENT;
}

const knownRanks = new Map<number, Int16Array>();

/** How much each look stands out from `usual`. Of cells that share a pixel, the highest shows. */
export function ranksFrom(usual: number, spike = FAR): Int16Array {
  const key = usual * (BLANK + 1) + spike;
  let ranks = knownRanks.get(key);
  if (!ranks) {
    ranks = new Int16Array(BLANK + 1).map((_, look) => 2 * Math.abs(look - usual));
    ranks[FROZEN] = ranks[NO_GRADIENT] = 2 * spike - 1;
    ranks[NON_FINITE] = 4 * TOP;
    ranks[BLANK] = -1;
    knownRanks.set(key, ranks);
  }
  return ranks;
}
