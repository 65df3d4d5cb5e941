/** Numbers as people read them. */

import { jsonText } from "./json";

export type Unit = "number" | "percent" | "bytes" | "seconds";

export const MISSING = "–";

export const COLLATOR = new Intl.Collator("en", { numeric: true });

// Ends that differ by less than one part in this many differ only by rounding.
const ROUNDING_RATIO = 1e12;

const GROUPED = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

export function integer(value: number): string {
  return GROUPED.format(value);
}

/** With an exponent, a number is long enough with three digits, unless more are asked for. */
export function number(value: number, digits = 4, withExponent = Math.min(digits, 3)): string {
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "-∞";
  const size = Math.abs(value);
  if (size < 1e7 && (Number.isInteger(value) || size >= 10 ** (digits - 1))) return integer(value);
  // A value that was typed, such as a learning rate, reads best as it was typed.
  const typed = Number(value.toPrecision(2)) === value;
  if (typed) return size >= 1e-3 && size < 1e7 ? String(value) : exponential(value, undefined);
  if (size >= 1e-3 && size < 1e7) return value.toPrecision(digits).replace(/.*e.*/, integer(value));
  return exponential(value, withExponent - 1);
}

/** The significant digits that tell a range's ends apart, and values between them. 0 for no range. */
export function digitsApart(low: number, high: number): number {
  const ratio = Math.max(Math.abs(low), Math.abs(high)) / (high - low);
  return ratio > 0 && ratio < ROUNDING_RATIO ? Math.ceil(Math.log10(ratio) + 1.3) : 0;
}

/** "1.00012 to 1.00019": with more than `digits` if its ends need them. */
export function interval(low: number, high: number, digits = 4): string {
  return [low, high].map((end) => withAtLeast(digitsApart(low, high), end, digits)).join(" to ");
}

function withAtLeast(needed: number, value: number, usual: number): string {
  return number(value, Math.max(needed, usual), Math.max(needed, 3));
}

export function exponential(value: number, decimals: number | undefined): string {
  return value.toExponential(decimals).replace("e+", "e");
}

/** A count in three digits and a suffix: 12.3k, 1.50M. */
export function compact(value: number, suffixes = ["", "k", "M", "B", "T"]): string {
  const rounded = Number(value.toPrecision(3));
  const power = Math.min(Math.floor(Math.log10(Math.abs(rounded)) / 3), suffixes.length - 1);
  if (!(power > 0)) return `${rounded}${suffixes[0]}`;
  return `${number(rounded / 1000 ** power, 3)}${suffixes[power]}`;
}

export const BYTE_SUFFIXES = [" B", " kB", " MB", " GB", " TB"];

export function duration(seconds: number): string {
  if (seconds === 0) return "0 s";
  if (seconds < 1e-3) return `${number(seconds * 1e6, 3)} µs`;
  if (seconds < 1) return `${number(seconds * 1e3, 3)} ms`;
  if (seconds < 59.5) return `${number(seconds, 3)} s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  const minutes = Math.round(seconds / 60);
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** `needed` is from `digitsApart`, for a value that is read against others. */
export function inUnit(
  value: number | null | undefined,
  unit: Unit = "number",
  needed = 0,
): string {
  if (value === null || value === undefined) return MISSING;
  // Where the usual four fall short, one to spare shows where in the range a value lies.
  const digits = needed > 4 ? needed + 1 : needed;
  if (unit === "number" || !Number.isFinite(value)) return withAtLeast(digits, value, 4);
  if (unit === "percent") return `${withAtLeast(digits, value * 100, 3)}%`;
  return unit === "bytes" ? compact(value, BYTE_SUFFIXES) : duration(value);
}

/** Any JSON value, as it would be typed. */
export function literal(value: unknown): string {
  if (value === undefined) return MISSING;
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  return typeof value === "object" ? jsonText(value) : String(value);
}

/** A part as a percentage, which is 100% only if it is all. */
export function share(part: number, whole: number): string {
  const percent = Number(((100 * part) / whole || 0).toPrecision(3));
  return percent === 100 && part < whole ? "over 99.9%" : `${percent}%`;
}

/** A number from 0 to 1, which reads as 1 only if it is. */
export function score(value: number, decimals = 3): string {
  if (Number.isNaN(value)) return MISSING;
  const text = value.toFixed(decimals);
  return Number(text) === 1 && value < 1 - 1e-12 ? `>0.${"9".repeat(decimals)}` : text;
}

/** A factor, to two digits. */
export function times(factor: number): string {
  return `${number(Number(factor.toPrecision(2)))}×`;
}

export function plural(count: number, noun: string): string {
  return `${integer(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** A name of ours, such as `loss_spike`, as words. */
export function sentence(name: string): string {
  return name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
}
