/** An axis for the values of a setting: logarithmic, linear, or a row of categories. No DOM. */

import { COLLATOR, literal } from "../format";
import { fittedScale, linearScale, type Scale } from "./scales";

export interface SettingAxis {
  scale: Scale;
  /** From a setting's value to 0..1. */
  place(value: unknown): number;
  /** Undefined where there is no choice. */
  log?: boolean;
}

const RATE = /(^|[._/-])(lr|learning_?rate)s?$/i;
// Values that span this factor were most likely chosen by multiplying.
const WIDE_RATIO = 30;
const LABEL_LETTERS = 18;

/** `chooseLog` is given the usual scale, and returns the user's. */
export function settingAxis(
  key: string,
  values: unknown[],
  chooseLog: (usual: boolean) => boolean,
): SettingAxis {
  const numbers = values.filter((value): value is number => Number.isFinite(value));
  const [low, high] = [Math.min(...numbers), Math.max(...numbers)];
  const least = Math.min(...numbers.filter((value) => value > 0));
  const isWide = RATE.test(key) || high >= WIDE_RATIO * least;
  const distinct = new Set(numbers).size;
  // A log axis has no place for 0, and a linear one would put 0, 1e-5 and 1e-4 in one heap.
  const hasHeap = low === 0 && isWide && distinct <= 8;
  if (!values.length || numbers.length < values.length || hasHeap) return categories(values);
  const log = low > 0 ? chooseLog(isWide) : undefined;
  let scale = fittedScale([low, high], !!log);
  if (!log && numbers.every(Number.isInteger))
    scale = linearScale([scale.value(0), scale.value(1)], "count");
  return { scale, log, place: (value) => scale.position(value as number) };
}

function categories(values: unknown[]): SettingAxis {
  const order = (a: unknown, b: unknown) =>
    typeof a === "number" && typeof b === "number"
      ? a - b
      : Number(typeof a === "number") - Number(typeof b === "number") ||
        COLLATOR.compare(literal(a), literal(b));
  const labels = [...new Set([...values].sort(order).map(literal))];
  const position = (index: number) => (index + 0.5) / labels.length;
  // The end of a path or of a model's name tells it from the others.
  const short = (label: string) =>
    label.length > LABEL_LETTERS ? `…${label.slice(1 - LABEL_LETTERS)}` : label;
  const ticks = (count: number) =>
    labels
      .map((label, index) => ({ label: short(label), position: position(index) }))
      .filter((_, index) => index % Math.ceil(labels.length / Math.max(count, 1)) === 0);
  return {
    scale: { position, value: (share) => share * labels.length - 0.5, ticks },
    place: (value) => position(labels.indexOf(literal(value))),
  };
}
