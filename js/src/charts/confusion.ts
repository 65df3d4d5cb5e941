/** A confusion matrix, shaded by each cell's share of its true class. */

import { abridged, splitter } from "../data/abridge";
import { className, type Matrix } from "../data/passes";
import { compact, integer, inUnit } from "../format";
import { clamp } from "../numbers";
import { FONT, faded, type Theme } from "../ui/theme";
import type { Chart } from "./card";
import type { Painter } from "./painter";
import { linearScale, type Scale } from "./scales";

const MAX_LABEL = 14;

interface Picking {
  cell?: [row: number, column: number];
  onPick?: (row: number, column: number) => void;
}

export function confusionChart(
  confusion: Matrix,
  theme: Theme,
  { cell, onPick }: Picking,
): Pick<Chart, "compose" | "key" | "rows"> {
  const counts = confusion.counts ?? [];
  const classes = counts.length;
  const names = counts.map((_, index) => className(confusion, index));
  const split = splitter(names);
  const totals = counts.map((row) => row.reduce((sum, count) => sum + count, 0));
  const share = (row: number, column: number) => (counts[row]?.[column] ?? 0) / (totals[row] || 1);
  const index = (position: number) => clamp(Math.floor(position * classes), 0, classes - 1);

  /** Class names, cut to `length`; where they are too many, every few of them. */
  const classAxis = (downwards: boolean, length: number): Scale => ({
    ...linearScale([0, 1]),
    ticks: (room) =>
      names.flatMap((name, index) => {
        if (index % Math.ceil(classes / Math.max(room, 1))) return [];
        const centre = (index + 0.5) / classes;
        const label = abridged(split(name), length);
        return [{ position: downwards ? 1 - centre : centre, label }];
      }),
  });

  const paintCell = (painter: Painter, row: number, column: number, count: number) => {
    const { context, ratio } = painter;
    const [width, height] = [painter.width / classes, painter.height / classes];
    // The root lifts rare mistakes, which are what one looks for.
    const shade = Math.sqrt(share(row, column));
    const color = count ? faded(theme.accent, 0.08 + 0.92 * shade) : faded(theme.grid, 0.5);
    const gap = height > 8 * ratio ? ratio : 0;
    const [left, top] = [column / classes, 1 - row / classes];
    const right = left + (width - gap) / painter.width;
    painter.rectangle(left, right, top - (height - gap) / painter.height, top, color);
    const text = count < 1e4 ? integer(count) : compact(count);
    if (!count || height < 12 * ratio || width < (text.length * 6.5 + 3) * ratio) return;
    context.fillStyle = shade > 0.65 ? theme.card : theme.text;
    context.fillText(text, painter.x(left) + width / 2, painter.y(top) + height / 2);
  };

  return {
    key: () => [],
    rows: () => [["true \\ predicted", ...names], ...counts.map((row, i) => [names[i], ...row])],
    compose: ({ width }) => {
      const longest = Math.min(Math.max(...names.map(({ length }) => length)), MAX_LABEL);
      const across = (width - 30 - longest * 6.4) / classes;
      // Where only every few classes get a name anyway, it may as well be legible.
      const least = across < 20 ? MAX_LABEL : 3;
      const length = Math.min(Math.max(Math.floor((across - 4) / 6.2), least), longest);
      return {
        x: classAxis(false, length),
        y: classAxis(true, MAX_LABEL),
        grid: false,
        gutter: longest < 4 ? 34 : undefined,
        tickSpace: { x: length * 6.2 + 3, y: 12 },
        rowHeight: 1 / classes,
        over: (painter) => {
          const font = `${11 * painter.ratio}px ${FONT}`;
          Object.assign(painter.context, { font, textAlign: "center", textBaseline: "middle" });
          for (const [row, cells] of counts.entries()) {
            for (const [column, count] of cells.entries()) paintCell(painter, row, column, count);
          }
          if (!cell) return;
          const [top, left] = [1 - cell[0] / classes, cell[1] / classes];
          painter.outline(left, left + 1 / classes, top - 1 / classes, top);
        },
        pick: (x, y) => onPick?.(index(1 - y), index(x)),
        probe: (x, y) => {
          const [row, column] = [index(1 - y), index(x)];
          const value = integer(counts[row]?.[column] ?? 0);
          const aside = inUnit(share(row, column), "percent");
          const label = `Predicted ${names[column]}`;
          return { title: `True class ${names[row]}`, rows: [{ label, value, aside }] };
        },
      };
    },
  };
}
