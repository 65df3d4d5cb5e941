/** A pass's hardest examples, or those of one confusion cell. */

import { Card } from "../../charts/card";
import { splitter } from "../../data/abridge";
import type { Cell } from "../../data/csv";
import { className, type Detail, type Hardest, toNumber } from "../../data/passes";
import { integer, inUnit, MISSING, plural, score } from "../../format";
import { LongInteger } from "../../json";
import { button } from "../../ui/controls";
import {
  arrange,
  type Child,
  changeDetector,
  clipped,
  clippedInside,
  el,
  fill,
  hint,
  set,
} from "../../ui/dom";
import type { Stage } from "../../ui/stage";
import { table } from "../../ui/table";
import { Absence, choose, type Pass, passName } from "./pass";

type Key = keyof Hardest["columns"];

interface Field {
  /** As in `run.hardest`. */
  name: string;
  title: string;
  numeric: boolean;
  value: (row: number) => Cell;
  cell: (row: number) => Child;
}

/** Where no example is simply right, the worst tenth of a pass count as wrong. */
function aboutMarks({ task }: Detail, { columns, passes }: Hardest): string {
  const wrong = task === "regression" || columns.element ? "among the worst" : "wrong";
  return `Marked: ${wrong} in all ${passes} passes so far. Often the label is what is wrong.`;
}

/** The columns that this task has. */
function fields(detail: Detail, hardest: Hardest): Field[] {
  const { columns, passes } = hardest;
  const isRegression = detail.task === "regression";
  const field = (key: Key, made: Omit<Field, "name">, name: string = key): Field[] =>
    columns[key]?.some((each) => each !== null) ? [{ name, ...made }] : [];
  const numbers = (
    key: Exclude<Key, "always_wrong" | "metadata">,
    title: string,
    format: (value: number) => string = inUnit,
    name?: string,
  ) => {
    const value = (row: number) => toNumber(columns[key]?.[row]);
    const cell = (row: number) => (value(row) === undefined ? MISSING : format(value(row) ?? 0));
    return field(key, { title, numeric: true, value, cell }, name);
  };
  const splitName = splitter(Object.values(detail.names ?? {}));
  const classes = (key: "target" | "prediction" | "label", title: string) => {
    const isNumber = isRegression || (detail.task === "multilabel" && key !== "label");
    if (isNumber) return numbers(key, title);
    const value = (row: number) => {
      const index = columns[key]?.[row] ?? undefined;
      return index === undefined ? undefined : className(detail, index);
    };
    const cell = (row: number) => clippedInside("", splitName(value(row) ?? MISSING));
    return field(key, { title, numeric: false, value, cell });
  };
  const why = aboutMarks(detail, hardest);
  const isMarked = (row: number) => columns.always_wrong?.[row];
  const mark = field("always_wrong", {
    title: "",
    numeric: false,
    value: (row) => (typeof isMarked(row) === "boolean" ? String(isMarked(row)) : undefined),
    cell: (row) => isMarked(row) && set(el("span", "always", "always wrong"), { title: why }),
  });
  const metadata = (row: number) => {
    const value = columns.metadata?.[row];
    return value instanceof LongInteger ? value.exact : value;
  };
  const text = (row: number) => String(metadata(row) ?? "");
  const splitText = splitter((columns.metadata ?? []).map((_, row) => text(row)));
  return [
    ...numbers("position", "Position", integer),
    ...numbers("rank", "Rank", integer),
    ...numbers("element", "Element", integer),
    ...classes("label", "Label"),
    ...classes("target", "Target"),
    ...classes("prediction", "Prediction"),
    ...numbers("confidence", "Confidence", score),
    ...(isRegression ? numbers("loss", "Error", inUnit, "error") : numbers("loss", "Loss")),
    ...numbers("wrong_share", "Share wrong", (share) => inUnit(share, "percent")),
    ...((passes ?? 0) > 1 ? mark : []),
    ...field("metadata", {
      title: "Metadata",
      numeric: false,
      value: metadata,
      cell: (row) => clippedInside("metadata", splitText(text(row))),
    }),
  ];
}

export class HardestTable {
  readonly card: Card;
  readonly #absence: Absence;
  readonly #body = el("div", "pass-table");
  readonly #narrowing = el("span", "clip");
  readonly #clear: HTMLElement;
  readonly #changed = changeDetector();
  readonly #cellChanged = changeDetector();
  #columns: Field[] = [];

  constructor(private readonly stage: Stage) {
    this.card = new Card(stage, "hardest");
    this.#absence = new Absence(stage, this.card);
    const clear = () => choose(stage, { cell: undefined });
    this.#clear = button("narrowing", clear, this.#narrowing, el("span", "", "×"));
    set(this.#clear, { title: "Show all the hardest examples" });
  }

  update(pass: Pass): void {
    const { evaluation: detail, confusion } = pass;
    const hardest = detail?.hardest;
    const title = detail?.task === "regression" ? "Largest errors" : "Hardest examples";
    const chosen = this.stage.state.pass?.cell;
    const inCell = chosen && confusion?.counts?.[chosen[0]]?.[chosen[1]];
    const cell = inCell === undefined ? undefined : chosen;
    arrange(this.card.controls, cell && hardest ? [this.#clear] : []);
    if (!detail || !hardest) {
      this.#absence.show({ title }, pass, "evaluation", detail?.missing?.hardest);
      return;
    }
    const { position = [], target, prediction, element } = hardest.columns;
    const rows = [...position.keys()].filter((row) =>
      cell
        ? target?.[row] === cell[0] && prediction?.[row] === cell[1]
        : row < (hardest.worst ?? position.length),
    );
    const [truth, predicted] = (cell ?? []).map((index) => className(confusion, index));
    const narrowing = cell ? `${truth} predicted as ${predicted}` : "";
    if (this.#changed(hardest, cell)) {
      const none = cell && !inCell ? "This cell is empty." : "None is among the hardest examples.";
      this.#columns = fields(detail, hardest);
      fill(this.#body, rows.length ? table(this.#columns, rows) : hint(none));
      fill(set(this.#narrowing, { title: narrowing }), narrowing);
      const isMarked = (row: number) => hardest.columns.always_wrong?.[row];
      const hasMarks = (hardest.passes ?? 0) > 1 && rows.some(isMarked);
      fill(this.card.foot, hasMarks && clipped("remark", aboutMarks(detail, hardest)));
    }
    if (this.#cellChanged(cell)) this.#body.scrollTop = 0;
    const all = cell ? inCell : detail.examples;
    // The matrix counts targets, of which an example may have many.
    const counted =
      cell && element
        ? `${plural(rows.length, "example")}; the cell has ${plural(all ?? 0, "target")}`
        : `${integer(rows.length)} of ${integer(all ?? rows.length)}`;
    this.card.subject = `${passName(pass)} ${narrowing}`;
    this.card.showContent({
      title,
      remark: all === 0 ? "" : `${counted}, worst first`,
      element: this.#body,
      table: {
        thinned: hardest.cut,
        rows: () => [
          this.#columns.map(({ name }) => name),
          ...rows.map((row) => this.#columns.map(({ value }) => value(row))),
        ],
      },
    });
  }
}
