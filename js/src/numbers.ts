/** Searching and interpolating in arrays of numbers. */

export type Range = readonly [low: number, high: number];

/** An element, or NaN outside the array. */
export function at(numbers: ArrayLike<number>, index: number): number {
  return numbers[index] ?? Number.NaN;
}

export function last(numbers: ArrayLike<number>): number {
  return at(numbers, numbers.length - 1);
}

export function clamp(value: number, low: number, high: number): number {
  return Math.min(Math.max(value, low), high);
}

/** Whether no element is below the one before it, and none is NaN. */
export function isSorted(numbers: ArrayLike<number>): boolean {
  for (let i = 1; i < numbers.length; i++)
    if (!(at(numbers, i) >= at(numbers, i - 1))) return false;
  return true;
}

/** The range that holds all of `ranges`. Without any, its low is above its high. */
export function union(ranges: Range[]): Range {
  let [low, high] = [Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY];
  for (const [from, to] of ranges) [low, high] = [Math.min(from, low), Math.max(to, high)];
  return [low, high];
}

/** The index of the first element that is not below `value`. */
export function lowerBound(ascending: ArrayLike<number>, value: number): number {
  let low = 0;
  let high = ascending.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (at(ascending, middle) < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** The index of the closest element, or -1 if there is none. */
export function nearest(ascending: ArrayLike<number>, value: number): number {
  const after = lowerBound(ascending, value);
  if (after === ascending.length) return after - 1;
  return value - at(ascending, after - 1) < at(ascending, after) - value ? after - 1 : after;
}

/** Piecewise linear through the knots, and level beyond them. */
export function interpolate(xs: ArrayLike<number>, ys: ArrayLike<number>, x: number): number {
  const after = lowerBound(xs, x);
  if (after === xs.length) return last(ys);
  if (after === 0) return at(ys, 0);
  const share = (x - at(xs, after - 1)) / (at(xs, after) - at(xs, after - 1));
  return at(ys, after - 1) + share * (at(ys, after) - at(ys, after - 1));
}

/** The value at `share` (0 to 1) of the way through sorted values. */
export function quantile(sorted: ArrayLike<number>, share: number): number {
  const position = share * (sorted.length - 1);
  const below = at(sorted, Math.floor(position));
  return below + (position % 1) * (at(sorted, Math.ceil(position)) - below);
}
