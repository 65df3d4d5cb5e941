/** What a heatmap shows: for each tensor and each stretch of steps, a value or why there is none. */

import type { Excerpt } from "./excerpt";

export const ABSENT = 0;
export const FINITE = 1;
export const NON_FINITE = 2;
export const FROZEN = 3;
export const NO_GRADIENT = 4;

/** A cell is at `column * index.size + row`. */
export interface Cells {
  /** Each tensor's row. */
  index: ReadonlyMap<string, number>;
  /** Each column's first and last step. A column of several steps holds their highest value. */
  firsts: ArrayLike<number>;
  lasts: ArrayLike<number>;
  values: ArrayLike<number>;
  states: Uint8Array;
  /** What the colours follow, if not the values: each one's ratio to its tensor's usual. */
  ratios?: Float32Array;
  /** The cells that these begin with. A live run's stay the same for many updates. */
  base?: Cells;
  /** Whether each column's values are good to three digits only. */
  rounded?: Uint8Array;
  /** What the file has beyond this, of the tensors `names`. */
  excerpt?: (names: string[]) => Excerpt<Cells>;
}

/** Whether any column stands for several steps. */
export function isThinned({ firsts, lasts }: Pick<Cells, "firsts" | "lasts">): boolean {
  for (let i = 0; i < firsts.length; i++) if (firsts[i] !== lasts[i]) return true;
  return false;
}

const WHY_NO_VALUE = new Map([
  [ABSENT, "not recorded"],
  [FROZEN, "frozen"],
  [NO_GRADIENT, "no gradient"],
]);

/** Why a cell has no value, if it has none. */
export function describeState(state: number): string | undefined {
  return WHY_NO_VALUE.get(state);
}
