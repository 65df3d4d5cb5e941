/** Where on the shared axis a column of measurements is drawn. No DOM. */

import { at, type Range } from "../numbers";

// One step may be far less than a pixel. A column is widened to this, where it meets no other.
const LEAST_PIXELS = 4;
const NEIGHBOUR_SHARE = 0.15;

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

/** Where columns are drawn, and which of them stand at an edge for want of any in view. */
export interface Layout {
  spans: Range[];
  before?: number;
  after?: number;
}

/** If no span lies within `width`, the nearest on each side is drawn at that edge. */
export function withNeighbours(spans: Range[], width: number): Layout {
  if (spans.some(([from, to]) => to > 0 && from < width)) return { spans };
  const layout: Layout = { spans: [...spans] };
  const passed = spans.filter(([, to]) => to <= 0).length;
  const room = Math.round(width * NEIGHBOUR_SHARE);
  if (passed > 0) {
    layout.before = passed - 1;
    layout.spans[passed - 1] = [0, room];
  }
  if (passed < spans.length) {
    layout.after = passed;
    layout.spans[passed] = [width - room, width];
  }
  return layout;
}

/** The column whose span is nearest to the pixel `x`. */
export function nearestSpan(spans: Range[], x: number): number {
  const distances = spans.map(([from, to]) => Math.max(from - x, x - to, 0));
  return distances.indexOf(Math.min(...distances));
}
