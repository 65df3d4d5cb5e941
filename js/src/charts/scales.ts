/** Maps values onto 0..1, and chooses ticks. Any finite range works, from 1e-300 to 1e300. */

import type { Axis } from "../data/timeline";
import { BYTE_SUFFIXES, exponential, integer, type Unit } from "../format";
import { clamp, type Range } from "../numbers";

export interface Tick {
  position: number;
  label: string;
}

export interface Scale {
  /** From a value to 0..1. */
  position(value: number): number;
  value(position: number): number;
  /** At most about `count` ticks. */
  ticks(count: number): Tick[];
}

type Labelling = Unit | "count" | "clock";

const COUNT_SUFFIXES = ["", "k", "M", "B", "T"];
const CLOCK_STEPS = [1, 2, 5, 10, 15, 30].flatMap((n) => [n, n * 60]).sort((a, b) => a - b);

function niceStep(least: number, labelling: Labelling): number {
  if (labelling === "clock" && least > 1) {
    return CLOCK_STEPS.find((step) => step >= least) ?? 3600 * niceStep(least / 3600, "count");
  }
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
  return labelling === "count" ? Math.max(step, 1) : step;
}

/** A function that labels multiples of `step` up to `largest`, all in one form. */
function labeller(step: number, largest: number, labelling: Labelling): (value: number) => string {
  const decimals = (unit: number) => Math.max(-Math.floor(Math.log10(step / unit) + 1e-9), 0);
  const inUnits = (unit: number, suffix: string) => (value: number) =>
    (value / unit).toFixed(Math.min(decimals(unit), 20)) + suffix;
  const thousands = clamp(Math.floor(Math.log10(largest) / 3), 0, 4);
  if (labelling === "percent" && largest < 100) return inUnits(0.01, "%");
  if (labelling === "bytes") return inUnits(1000 ** thousands, BYTE_SUFFIXES[thousands] ?? "");
  if (labelling === "clock" && largest >= 120 && step >= 1) return clockLabel(step, largest);
  if (labelling === "seconds" || labelling === "clock") {
    return largest < 0.5 ? inUnits(1e-3, " ms") : inUnits(1, " s");
  }
  if (
    largest >= 1e9 &&
    largest < 1e15 &&
    labelling === "count" &&
    decimals(1000 ** thousands) <= 2
  ) {
    return inUnits(1000 ** thousands, COUNT_SUFFIXES[thousands] ?? "");
  }
  if (largest >= 1e9 || (largest < 0.01 && step < 1e-3)) {
    return (value) => {
      const digits = decimals(10 ** Math.floor(Math.log10(Math.abs(value)) + 1e-9));
      return exponential(value, Math.min(digits, 16)).replace(/\.?0+e/, "e");
    };
  }
  if (largest >= 1e4 && decimals(1000 ** thousands) <= 1) {
    return inUnits(1000 ** thousands, thousands === 1 ? "k" : "M");
  }
  return step >= 1 ? integer : inUnits(1, "");
}

function clockLabel(step: number, largest: number): (seconds: number) => string {
  if (step >= 3600) return (seconds) => `${seconds / 3600} h`;
  if (step >= 60 && largest < 7200) return (seconds) => `${seconds / 60} min`;
  const two = (value: number) => String(Math.floor(value)).padStart(2, "0");
  return (seconds) =>
    largest < 3600
      ? `${Math.floor(seconds / 60)}:${two(seconds % 60)}`
      : `${Math.floor(seconds / 3600)}:${two((seconds / 60) % 60)}:${two(seconds % 60)}`;
}

function linearTicks([low, high]: Range, count: number, labelling: Labelling) {
  const step = niceStep(high / Math.max(count, 2) - low / Math.max(count, 2), labelling);
  const first = Math.ceil(low / step - 1e-9);
  const length = clamp(Math.floor(high / step + 1e-9) - first + 1, 0, 50) || 0;
  const values = Array.from({ length }, (_, i) => (first + i) * step);
  const label = labeller(step, Math.max(step, ...values.map(Math.abs)), labelling);
  return values.map((value) => ({ value, label: value ? label(value) : "0" }));
}

export function linearScale(range: Range, labelling: Labelling = "number"): Scale {
  // Halved, so that a range wider than the largest float does not overflow.
  const [low, half] = [range[0] / 2, range[1] / 2 - range[0] / 2];
  const position = (value: number) => (value / 2 - low) / half;
  return {
    position,
    value: (share) => (low + share * half) * 2,
    ticks: (count) =>
      linearTicks(range, count, labelling).map(({ value, label }) => ({
        position: position(value),
        label,
      })),
  };
}

/** Zero and negative values have the position -Infinity. */
export function logScale(range: Range, labelling: Labelling = "number"): Scale {
  const [low, high] = [Math.log10(range[0]), Math.log10(range[1])];
  const position = (value: number) => (Math.log10(Math.max(value, 0)) - low) / (high - low);
  const ticks = (count: number) => {
    if (high - low < 1) return linearTicks(range, count * 0.8, labelling);
    const perDecade = count / (high - low);
    const factors = perDecade >= 3 ? [1, 2, 5] : perDecade >= 1.9 ? [1, 3] : [1];
    const stride = perDecade >= 1 ? 1 : niceStep(1 / perDecade, "count");
    const values = [];
    for (let power = Math.floor(low / stride) * stride; power <= high; power += stride) {
      values.push(...factors.map((factor) => Number(`${factor}e${power}`)));
    }
    const plain = labelling !== "number" || (low > -4 && high < 7);
    return values
      .filter((value) => value >= range[0] && value <= range[1])
      .map((value) => {
        const label =
          plain || value === 1 ? labeller(value, value, labelling)(value) : exponential(value, 0);
        return { value, label };
      });
  };
  return {
    position,
    value: (share) => 10 ** (low + share * (high - low)),
    ticks: (count) =>
      ticks(count).map(({ value, label }) => ({ position: position(value), label })),
  };
}

export function axisScale(axis: Axis, range: Range): Scale {
  return linearScale(range, axis === "step" ? "count" : axis === "time" ? "clock" : "number");
}

const PADDING = 0.06;

/** A scale with some room around `low` and `high`, which may be equal or missing. */
export function fittedScale([low, high]: Range, log: boolean, unit: Unit = "number"): Scale {
  if (!(low <= high)) return log ? logScale([0.1, 10], unit) : linearScale([0, 1], unit);
  const constant = high - low <= Math.abs(high) * 1e-12;
  if (log) {
    const factor = constant ? 3 : 10 ** ((Math.log10(high) - Math.log10(low)) * PADDING);
    return logScale([low / factor || low, Math.min(high * factor, Number.MAX_VALUE)], unit);
  }
  const room = constant ? Math.abs(high) / 2 || 1 : high * PADDING - low * PADDING;
  const bottom = constant && !low ? -PADDING : low - room;
  const limit = Number.MAX_VALUE;
  return linearScale([Math.max(bottom, -limit), Math.min(high + room, limit)], unit);
}
