/** Converts between steps and the other two horizontal axes. */

import { at, interpolate, last } from "../numbers";
import type { Series } from "./series";

export type Axis = "step" | "epoch" | "time";

interface Knots {
  steps: ArrayLike<number>;
  positions: ArrayLike<number>;
}

export class Timeline {
  readonly firstStep: number;
  readonly lastStep: number;
  readonly #knots: Partial<Record<Axis, Knots>> = {};

  /**
   * `table` is a run's table as sent, and `all` the series that the timeline must span.
   * `epochShare` is how much of the last epoch is done, and epochs count from `epochBase`.
   */
  constructor(
    table: Map<string, Series>,
    all = [...table.values()],
    epochShare?: number,
    epochBase = 0,
  ) {
    this.lastStep = Math.max(0, ...all.map(({ steps }) => last(steps)));
    this.firstStep = Math.min(this.lastStep, ...all.map(({ steps }) => at(steps, 0)));
    const seconds = table.get("seconds");
    if (seconds) this.#knots.time = { steps: seconds.steps, positions: seconds.values };
    const starts = table.get("epoch_starts");
    if (starts) this.#knots.epoch = epochKnots(starts, this.lastStep, epochBase, epochShare);
  }

  has(axis: Axis): boolean {
    return axis === "step" || axis in this.#knots;
  }

  position(axis: Axis, step: number): number {
    const knots = this.#knots[axis];
    if (!knots) return axis === "step" ? step : Number.NaN;
    return interpolate(knots.steps, knots.positions, step);
  }

  step(axis: Axis, position: number): number {
    const knots = this.#knots[axis];
    return knots ? interpolate(knots.positions, knots.steps, position) : position;
  }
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
