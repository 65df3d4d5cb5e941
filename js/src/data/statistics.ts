/** How tensor statistics are shown. Python says which there are; any other goes by its name. */

import type { Unit } from "../format";
import type { Range } from "../numbers";
import type { Kind } from "./tensors";

export interface Statistic {
  title: string;
  unit?: Unit;
  /** A size, which is best seen on a log scale. */
  magnitude?: boolean;
  /** A fixed range of colours, so that a colour means the same in every run. */
  colors?: Range;
  /** A value from this up is a spike, which no other may hide. */
  spike?: number;
}

/** The gradients' two statistics that are not sampled, but taken at every step. */
export const NORM_RATIO = "every_step_ratio";
export const NORM = "every_step_norm";

export function isEveryStep(statistic: string): boolean {
  return statistic === NORM_RATIO || statistic === NORM;
}

const FRACTION = { unit: "percent", colors: [0, 1] } as const;

const APPEARANCE: Record<string, Statistic> = {
  [NORM_RATIO]: { title: "Norm against its usual", colors: [0.2, 30], spike: 6 },
  [NORM]: { title: "Norm", magnitude: true },
  log_ratio: { title: "Update ratio (log10)", colors: [-7, -1] },
  mean: { title: "Mean" },
  std: { title: "Standard deviation", magnitude: true },
  mean_abs: { title: "Mean magnitude", magnitude: true },
  min: { title: "Minimum" },
  max: { title: "Maximum" },
  l2: { title: "L2 norm", magnitude: true },
  zero_fraction: { title: "Zeros", ...FRACTION },
  dead_fraction: { title: "Dead units", ...FRACTION },
  saturated_fraction: { title: "Saturated units", ...FRACTION },
  non_finite: { title: "Non-finite values" },
};

export function describeStatistic(name: string): Statistic {
  return APPEARANCE[name] ?? { title: name };
}

/** Those of a kind's statistics that have no style here. The count is no statistic to chart. */
export function unstyled(names: string[]): string[] {
  return names.filter((name) => name !== "count" && !(name in APPEARANCE));
}

/** A kind's statistics, in the order of the menu. */
export function chartable(names: string[]): string[] {
  return [...Object.keys(APPEARANCE).filter((name) => names.includes(name)), ...unstyled(names)];
}

export function usualStatistic(kind: Kind): string {
  return kind === "updates" ? "log_ratio" : "std";
}

/** The range of log10 update ratios in which training is usually healthy. */
export const USUAL_RATIOS: Range = [-4, -2];
