/** What one class against the rest scores at each threshold of its curve. */

import { at } from "../numbers";
import { type Curve, toNumber } from "./passes";

export interface Outcome {
  threshold: number;
  truePositives: number;
  falsePositives: number;
  falseNegatives: number;
  trueNegatives: number;
  precision: number;
  recall: number;
  f1: number;
  /** NaN without negatives. */
  falsePositiveRate: number;
}

/** As scikit-learn's with `zero_division=0`. */
export function rates(hits: number, positives: number, predicted: number) {
  return {
    precision: hits / (predicted || 1),
    recall: hits / (positives || 1),
    f1: (2 * hits) / (positives + predicted || 1),
  };
}

/** By descending threshold. */
export function outcomes(curve: Curve): Outcome[] {
  return curve.thresholds.map((threshold, i) => {
    const [hits, alarms] = [at(curve.true_positives, i), at(curve.false_positives, i)];
    return {
      threshold: toNumber(threshold) ?? Number.NaN,
      truePositives: hits,
      falsePositives: alarms,
      falseNegatives: curve.positives - hits,
      trueNegatives: curve.negatives - alarms,
      ...rates(hits, curve.positives, hits + alarms),
      falsePositiveRate: alarms / curve.negatives,
    };
  });
}

/** The place of the first item with the least `cost`. */
export function leastAt<Item>(items: Item[], cost: (item: Item) => number): number {
  const costs = items.map(cost);
  return costs.reduce((best, each, i) => (each < at(costs, best) ? i : best), 0);
}

/** A threshold with the digits that tell it from its neighbours, as near 1 it needs many. */
export function thresholdText(all: Outcome[], place: number): string {
  const value = all[place]?.threshold ?? Number.NaN;
  const others = [all[place - 1]?.threshold, all[place + 1]?.threshold, 1];
  const isClear = (digits: number) =>
    others.every(
      (other) => other === value || other?.toPrecision(digits) !== value.toPrecision(digits),
    );
  const rounded = Number(value.toPrecision([3, 4, 5, 6, 7, 8, 10, 12].find(isClear) ?? 16));
  return rounded && rounded < 1e-4 ? rounded.toExponential() : String(rounded);
}
