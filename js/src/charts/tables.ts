/** The table that a chart's CSV holds. */

import type { Cell } from "../data/csv";
import { derive, type Excerpt, together } from "../data/excerpt";
import type { Series } from "../data/series";
import { at, last, type Range, union } from "../numbers";

export interface Table {
  rows: () => Cell[][];
  /** The first and last step in the rows. */
  steps?: () => Range;
}

export type Download = Table & Excerpt<Table>;

/** The table of what the view holds, and through `excerpt` that of the file. */
export function offer<Data>(
  held: Data,
  excerpt: Excerpt<Data>,
  tabulate: (data: Data) => Table,
): Download {
  return { ...tabulate(held), ...derive(excerpt, tabulate) };
}

export function offerLines(lines: { name: string; series: Series }[]): Download {
  const held = lines.map(({ series }) => series.recorded ?? series);
  return offer(held, together(held), (all) => ({
    rows: () => [
      ["series", "step", "value"],
      ...all.flatMap(({ steps, values }, line) =>
        Array.from(steps, (step, i) => [lines[line]?.name, step, values[i]]),
      ),
    ],
    steps: () =>
      union(
        all.flatMap(({ steps }): Range[] => (steps.length ? [[at(steps, 0), last(steps)]] : [])),
      ),
  }));
}
