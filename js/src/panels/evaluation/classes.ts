/** The table of classes. A click on one shows its curves. */

import { Card } from "../../charts/card";
import { splitter } from "../../data/abridge";
import { type Classes, className } from "../../data/passes";
import { rates } from "../../data/thresholds";
import { integer, score } from "../../format";
import { at } from "../../numbers";
import { button } from "../../ui/controls";
import { changeDetector, clippedInside, el, fill, set } from "../../ui/dom";
import type { Stage } from "../../ui/stage";
import { type Column, table } from "../../ui/table";
import { Absence, choose, type Pass, passName } from "./pass";

const PAGE_ROWS = 200;
const RATES = { precision: "Precision", recall: "Recall", f1: "F1" } as const;
const KEYS = ["precision", "recall", "f1", "support"] as const;

type Key = "index" | (typeof KEYS)[number];
type Row = Record<Key, number> & { name: string };

function ofMatrix(counts: number[][]): Classes {
  const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);
  return {
    count: counts.length,
    indices: counts.map((_, i) => i),
    hits: counts.map((row, i) => at(row, i)),
    true: counts.map(sum),
    predicted: counts.map((_, i) => sum(counts.map((row) => at(row, i)))),
  };
}

export class ClassTable {
  readonly card: Card;
  readonly #absence: Absence;
  readonly #body = el("div", "pass-table");
  readonly #partChanged = changeDetector();
  readonly #changed = changeDetector();
  #rows: Row[] = [];
  #count = 0;
  #pages = 1;

  constructor(private readonly stage: Stage) {
    this.card = new Card(stage, "classes");
    this.#absence = new Absence(stage, this.card);
  }

  /** `chosen` is the class whose curves are shown. */
  update(pass: Pass, chosen: number | undefined): void {
    const { evaluation, confusion, subject } = pass;
    const part = evaluation?.classes ? evaluation : confusion;
    if (this.#partChanged(part)) {
      const classes = evaluation?.classes ?? ofMatrix(confusion?.counts ?? []);
      this.#count = classes.count;
      this.#rows = classes.indices.map((index, i) => ({
        index,
        name: className(part, index),
        support: at(classes.true, i),
        ...rates(at(classes.hits, i), at(classes.true, i), at(classes.predicted, i)),
      }));
    }
    const [rows, title] = [this.#rows, evaluation?.task === "multilabel" ? "Labels" : "Classes"];
    if (!rows.length) {
      const topic = subject.tracks.evaluation ? "evaluation" : "confusion";
      this.#absence.show({ title }, pass, topic, evaluation?.missing?.classes);
      return;
    }
    const order = this.stage.state.pass?.order;
    if (this.#changed(rows, evaluation, order, chosen, this.#pages)) this.#fill(pass, chosen);
    const thinned = rows.length < this.#count;
    this.card.subject = passName(pass);
    this.card.showContent({
      title,
      remark: thinned ? `the ${integer(rows.length)} commonest of ${integer(this.#count)}` : "",
      element: this.#body,
      table: {
        thinned,
        rows: () => [
          ["class", ...KEYS],
          ...rows.map((row) => [row.name, ...KEYS.map((key) => row[key])]),
        ],
      },
    });
  }

  #fill({ evaluation }: Pass, chosen: number | undefined): void {
    const { stage } = this;
    const isLong = this.#rows.length > PAGE_ROWS;
    const usual = { key: isLong ? "support" : "index", descending: isLong };
    const order = stage.state.pass?.order ?? usual;
    const [by, sign] = [order.key as Key, order.descending ? -1 : 1];
    const sorted = [...this.#rows].sort((a, b) => sign * (a[by] - b[by]));
    const shown = sorted.slice(0, this.#pages * PAGE_ROWS);
    const heading = (key: Key, title: string) => {
      const descending = key === by ? !order.descending : key === "support";
      const arrow = key === by && order !== usual ? (order.descending ? " ↓" : " ↑") : "";
      return button("", () => choose(stage, { order: { key, descending } }), title + arrow);
    };
    const curves = evaluation?.curves ?? [];
    const withCurve = new Set(curves.length > 1 ? curves.map((curve) => curve.class) : []);
    const split = splitter(sorted.map((row) => row.name));
    const name = ({ index, name }: Row) => {
      const text = clippedInside("", split(name));
      if (!withCurve.has(index)) return text;
      // The row takes the click.
      const link = set(el("button", "link clip", text), { type: "button", "aria-label": name });
      return set(link, { "aria-pressed": index === chosen });
    };
    const columns: Column<Row>[] = [
      { title: heading("index", "Name"), cell: name },
      ...(Object.keys(RATES) as (keyof typeof RATES)[]).map((key) => ({
        title: heading(key, RATES[key]),
        numeric: true,
        cell: (row: Row) => score(row[key]),
      })),
      { title: heading("support", "Support"), numeric: true, cell: (row) => integer(row.support) },
    ];
    const element = table(columns, shown);
    for (const [i, { index }] of shown.entries()) {
      if (!withCurve.has(index)) continue;
      element.rows[i + 1]?.addEventListener("click", () => choose(stage, { class: index }));
    }
    const showMore = () => {
      this.#pages++;
      stage.refresh();
    };
    const more = sorted.length - shown.length;
    fill(this.#body, element, more > 0 && button("link", showMore, `${integer(more)} more`));
  }
}
