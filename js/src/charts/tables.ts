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

interface Offered {
  name: string;
  series: Series;
  spread?: [low: Series, high: Series];
  status?: string;
}

/** A band's edges are series of their own, since thinning may leave them other steps. */
export function offerLines(drawn: Offered[]): Download {
  const lines = drawn.flatMap((line) => [
    line,
    ...(line.spread ?? []).map((series, side) => ({
      ...line,
      series,
      name: `${line.name}, mean ${side ? "+" : "-"} std`,
    })),
  ]);
  const hasStatus = lines.some(({ status }) => status);
  const statusOf = (line: number) => (hasStatus ? [lines[line]?.status] : []);
  const held = lines.map(({ series }) => series.recorded ?? series);
  return offer(held, together(held), (all) => ({
    rows: () => [
      ["series", "step", "value", ...(hasStatus ? ["status"] : [])],
      ...all.flatMap(({ steps, values }, line) =>
        Array.from(steps, (step, i) => [lines[line]?.name, step, values[i], ...statusOf(line)]),
      ),
    ],
    steps: () =>
      union(
        all.flatMap(({ steps }): Range[] => (steps.length ? [[at(steps, 0), last(steps)]] : [])),
      ),
  }));
}
