/** How each tensor statistic is named and shown. */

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
}

const FRACTION = { unit: "percent", colors: [0, 1] } as const;

export const STATISTICS: Record<string, Statistic> = {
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
  return STATISTICS[name] ?? { title: name };
}

export function usualStatistic(kind: Kind): string {
  return kind === "updates" ? "log_ratio" : "std";
}

/** The range of log10 update ratios in which training is usually healthy. */
export const USUAL_RATIOS: Range = [-4, -2];
