/** Converts between steps and the other horizontal axes. */

import { at, interpolate, isSorted, last, lowerBound, type Range, union } from "../numbers";
import { ascends, type Series } from "./series";

/** After a slash comes the name of an ascending series. */
export type Axis = "step" | "epoch" | "time" | `/${string}`;

export function isSeriesAxis(axis: Axis): axis is `/${string}` {
  return axis.startsWith("/");
}

interface Knots {
  steps: ArrayLike<number>;
  positions: ArrayLike<number>;
}

export class Timeline {
  readonly firstStep: number;
  readonly lastStep: number;
  readonly #knots = new Map<Axis, Knots | undefined>();
  #unix: (Series | undefined)[] | undefined;

  /**
   * `table` gives series by the names that they are sent under, and the timeline spans the steps of
   * `all`. `epochShare` is how much of the last epoch is done, and epochs count from `epochBase`.
   */
  constructor(
    private readonly table: Pick<Map<string, Series>, "get">,
    all: Series[] = [],
    private readonly epochShare?: number,
    private readonly epochBase = 0,
  ) {
    [this.firstStep, this.lastStep] = all.length ? union(all.map(stepRange)) : [0, 0];
  }

  has(axis: Axis): boolean {
    return axis === "step" || this.#knotsOf(axis) !== undefined;
  }

  position(axis: Axis, step: number): number {
    if (axis === "step") return step;
    const knots = this.#knotsOf(axis);
    return knots ? interpolate(knots.steps, knots.positions, step) : Number.NaN;
  }

  step(axis: Axis, position: number): number {
    const knots = this.#knotsOf(axis);
    return knots ? interpolate(knots.positions, knots.steps, position) : position;
  }

  /** The steps that have a place on `axis`. A series says nothing of those beyond its ends. */
  placed(axis: Axis): Range {
    const knots = isSeriesAxis(axis) && this.#knotsOf(axis);
    return knots ? stepRange(knots) : [Number.NEGATIVE_INFINITY, Number.POSITIVE_INFINITY];
  }

  /** Whether the position of `step` was recorded, and is not one between its neighbours'. */
  isExact(axis: Axis, step: number): boolean {
    const steps = this.#knotsOf(axis)?.steps ?? [step];
    return steps[lowerBound(steps, step)] === step;
  }

  /** The step here that was recorded when `other` recorded `step`, if their times can tell. */
  atTimeOf(other: Timeline, step: number): number | undefined {
    const [from, to] = [other.#unixTimes, this.#unixTimes];
    if (!from || !to) return undefined;
    return Math.round(interpolate(to.values, to.steps, interpolate(from.steps, from.values, step)));
  }

  extent(axis: Axis): Range {
    // Own steps may have been logged in any order.
    const times = axis === "time" ? Array.from(this.#knotsOf(axis)?.positions ?? []) : [];
    const ends = [this.firstStep, this.lastStep].map((step) => this.position(axis, step));
    return union([...ends, ...times].map((position) => [position, position]));
  }

  get #unixTimes(): Series | undefined {
    this.#unix ??= [this.table.get("unix_times")].filter(
      (it) => it?.steps.length && isSorted(it.values),
    );
    return this.#unix[0];
  }

  #knotsOf(axis: Axis): Knots | undefined {
    if (!this.#knots.has(axis)) this.#knots.set(axis, this.#findKnots(axis));
    return this.#knots.get(axis);
  }

  #findKnots(axis: Axis): Knots | undefined {
    if (axis === "step") return undefined;
    const series = this.table.get(
      { time: "seconds", epoch: "epoch_starts" }[axis as string] ?? axis,
    );
    if (!series?.steps.length || (isSeriesAxis(axis) && !ascends(series))) return undefined;
    if (axis === "epoch") return epochKnots(series, this.lastStep, this.epochBase, this.epochShare);
    return { steps: series.steps, positions: series.values };
  }
}

export function stepRange({ steps }: { steps: ArrayLike<number> }): Range {
  return [at(steps, 0), last(steps)];
}

/** The axis counts finished epochs, so the first epoch runs from 0 to 1. */
function epochKnots(starts: Series, lastStep: number, base: number, share?: number): Knots {
  const steps = Array.from(starts.steps, (step) => step - 1);
  const positions = Array.from(starts.values, (epoch) => epoch - base);
  const before = steps.length - 2;
  const length = (last(steps) - at(steps, before)) / (last(positions) - at(positions, before));
  const done = length > 0 ? (lastStep - last(steps)) / length : (share ?? 1);
  return {
    steps: [...steps, lastStep],
    positions: [...positions, last(positions) + Math.min(done, 1)],
  };
}
