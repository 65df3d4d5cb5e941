/** How what a view holds differs from the run file, and how to get the rest. */

import type { Range } from "../numbers";
import type { Kernel } from "./kernel";

export interface Excerpt<Data> {
  /** Whether some of the recorded steps are left out or merged. */
  thinned?: boolean;
  rounded?: boolean;
  /** Whether these steps lack nothing, though others do. */
  isWholeWithin?: (steps: Range) => boolean;
  /** Reads all of it from the file. */
  fetch?: (kernel: Kernel) => Promise<Data>;
}

export function isExact({ thinned, rounded }: Excerpt<unknown>): boolean {
  return !thinned && !rounded;
}

/** The excerpt of something that is made from another. */
export function derive<From, To>(from: Excerpt<From>, make: (whole: From) => To): Excerpt<To> {
  const { thinned, rounded, isWholeWithin, fetch } = from;
  const made = fetch && (async (kernel: Kernel) => make(await fetch(kernel)));
  return { thinned, rounded, isWholeWithin, fetch: made };
}

/** One excerpt of several. It can be fetched if every part that lacks something can. */
export function together<Data extends Excerpt<Data>>(parts: Data[]): Excerpt<Data[]> {
  const lacking = parts.filter((part) => !isExact(part));
  const fetch = (kernel: Kernel) =>
    Promise.all(parts.map((part) => (isExact(part) ? part : (part.fetch?.(kernel) ?? part))));
  return {
    thinned: lacking.some(({ thinned }) => thinned),
    rounded: lacking.some(({ rounded }) => rounded),
    isWholeWithin: (steps) => lacking.every((part) => part.isWholeWithin?.(steps)),
    fetch: lacking.every((part) => part.fetch) ? fetch : undefined,
  };
}

/** The words for what is lacking: between `steps`, or else anywhere. */
export function shortfall(excerpt: Excerpt<unknown>, steps?: Range): string[] {
  if (isExact(excerpt) || (steps && excerpt.isWholeWithin?.(steps))) return [];
  return [...(excerpt.thinned ? ["thinned"] : []), ...(excerpt.rounded ? ["rounded"] : [])];
}
