/** Tables of text and numbers. */

import type { Settings } from "../data/run-info";
import { literal } from "../format";
import { type Child, el, set } from "./dom";

export interface Column<Row> {
  title: Child;
  cell: (row: Row) => Child;
  numeric?: boolean;
}

export function table<Row>(columns: Column<Row>[], rows: readonly Row[]): HTMLTableElement {
  const style = (column: Column<Row>) => (column.numeric ? "numeric" : "");
  const heads = columns.map((column) =>
    set(el("th", style(column), column.title), { scope: "col" }),
  );
  const cells = (row: Row) => columns.map((column) => el("td", style(column), column.cell(row)));
  return el(
    "table",
    "table",
    el("thead", "", el("tr", "", ...heads)),
    el("tbody", "", ...rows.map((row) => el("tr", "", ...cells(row)))),
  );
}

/** Names beside their values. A pair without a value is left out. */
export function pairs(entries: [name: string, value: Child][]): HTMLElement {
  const known = entries.filter(([, value]) => value);
  const items = known.flatMap(([name, value]) => [el("dt", "", name), el("dd", "", value)]);
  return el("dl", "pairs", ...items);
}

/** Nested settings as pairs with dotted names. */
export function flatSettings(
  settings: Settings | null | undefined,
  prefix = "",
): [string, string][] {
  return Object.entries(settings ?? {}).flatMap(([key, value]): [string, string][] => {
    const nested = value && typeof value === "object" && !Array.isArray(value);
    return nested && Object.keys(value).length
      ? flatSettings(value as Settings, `${prefix}${key}.`)
      : [[prefix + key, literal(value) || '""']];
  });
}

/** A titled box. */
export function tableCard(title: string, remark: Child, ...content: Child[]): HTMLElement {
  const head = el("div", "card-head", el("h3", "", title), el("span", "remark clip", remark));
  const body = el("div", "table-card-body", ...content);
  return set(el("section", "table-card", head, body), { "aria-label": title });
}

/** A caption over a value. */
export function tile(label: string, value: string, alarming = false): HTMLElement {
  const figure = el("span", alarming ? "figure alarm" : "figure", value);
  return set(el("div", "tile", el("span", "caption clip", label), figure), { title: label });
}
