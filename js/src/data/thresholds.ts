/** What one class against the rest scores at each threshold of its curve. */

import { at } from "../numbers";
import { type Curve, toNumber } from "./passes";

// Nearer to 1, a float has too few digits to lie between two neighbouring scores.
const SATURATED = 1 - 1e-12;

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

/**
 * The outcomes that hold for their threshold as a probability. Far out, several logits round to
 * one probability.
 */
export function stops(curve: Curve): Outcome[] {
  return outcomes(curve).filter(
    ({ threshold }, i, all) => threshold < SATURATED && threshold !== all[i + 1]?.threshold,
  );
}

/** With every digit, since a rounded threshold would have other counts. */
export function thresholdText(outcome: Outcome | undefined): string {
  const value = outcome?.threshold ?? Number.NaN;
  return value && value < 1e-4 ? value.toExponential() : String(value);
}
