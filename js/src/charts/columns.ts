/** Where on the shared axis a column of measurements is drawn. No DOM. */

import { at, type Range } from "../numbers";

// One step may be far less than a pixel. A column is widened to this, where it meets no other.
const LEAST_PIXELS = 4;

/**
 * The whole pixels, from and up to, that each column covers: those of its own steps. `place` gives
 * the position of a step, in pixels.
 */
export function columnSpans(
  firsts: ArrayLike<number>,
  lasts: ArrayLike<number>,
  place: (step: number) => number,
): Range[] {
  const lefts = new Float64Array(firsts).map((step) => place(step - 0.5));
  const rights = new Float64Array(lasts).map((step) => place(step + 0.5));
  return Array.from(lefts, (left, i) => {
    const right = at(rights, i);
    const grow = Math.max(LEAST_PIXELS - (right - left), 0) / 2;
    const before = i ? (left - at(rights, i - 1)) / 2 : grow;
    const after = i + 1 < lefts.length ? (at(lefts, i + 1) - right) / 2 : grow;
    const from = Math.round(left - Math.min(grow, before));
    return [from, Math.max(Math.round(right + Math.min(grow, after)), from + 1)];
  });
}

/** The column whose span is nearest to the pixel `x`. */
export function nearestSpan(spans: Range[], x: number): number {
  const distances = spans.map(([from, to]) => Math.max(from - x, x - to, 0));
  return distances.indexOf(Math.min(...distances));
}
