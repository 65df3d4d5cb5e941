/** What the model gets wrong in one pass. */

import { Card } from "../../charts/card";
import { confusionChart } from "../../charts/confusion";
import type { Run } from "../../data/run";
import { arrange, clipped, el, refill, set } from "../../ui/dom";
import type { Part } from "../../ui/shell";
import type { Stage } from "../../ui/stage";
import { Chooser } from "./chooser";
import { ClassTable } from "./classes";
import { Curves } from "./curves";
import { HardestTable } from "./hardest";
import { Absence, choose, type Pass, passName } from "./pass";
import { Scores } from "./scores";

export class Evaluation implements Part {
  readonly element: HTMLElement;
  readonly #cards = el("div", "pass-cards");
  readonly #chooser: Chooser;
  readonly #scores = new Scores();
  readonly #matrix: Card;
  readonly #absence: Absence;
  readonly #hardest: HardestTable;
  readonly #classes: ClassTable;
  readonly #curves: Curves;

  constructor(
    run: Run,
    private readonly stage: Stage,
    viewId: string | null,
  ) {
    this.#chooser = new Chooser(run, stage, viewId);
    this.#matrix = new Card(stage, "confusion");
    this.#absence = new Absence(stage, this.#matrix);
    this.#hardest = new HardestTable(stage);
    this.#classes = new ClassTable(stage);
    this.#curves = new Curves(stage);
    const strip = el("div", "pass-strip", this.#chooser.element, this.#scores.element);
    this.element = el("div", "evaluation", strip, this.#cards);
  }

  update(): void {
    const pass = this.#chooser.update();
    if (!pass) return;
    const { tracks, held, steps } = pass.subject;
    // The latest pass decides which cards there are, so that they stay put from pass to pass.
    const latest = held.get(steps.at(-1) ?? 0)?.evaluation ?? pass.evaluation;
    const has = (part: "hardest" | "curves") =>
      [latest, pass.evaluation].some(
        (detail) =>
          detail?.error ||
          detail?.missing?.[part] ||
          (part === "curves" ? detail?.curves?.length : detail?.hardest),
      ) ||
      (!latest && !!tracks.evaluation);
    const hasClasses = latest?.task !== "regression";
    const [hasHardest, hasCurves] = [has("hardest"), hasClasses && has("curves")];
    this.#scores.update(pass);
    if (tracks.confusion) this.#showMatrix(pass, hasHardest);
    if (hasHardest) this.#hardest.update(pass);
    if (hasCurves) this.#curves.update(pass);
    if (hasClasses) this.#classes.update(pass, hasCurves ? this.#curves.chosen : undefined);
    const matrix = tracks.confusion && this.#matrix.element;
    const hardest = hasHardest && this.#hardest.card.element;
    const classes = hasClasses && this.#classes.card.element;
    const curves = hasCurves && this.#curves.element;
    // A table stands beside the chart that it answers to.
    const cards = matrix
      ? [matrix, hardest, classes, curves]
      : [classes, ...(latest?.curves?.length ? [curves, hardest] : [hardest, curves])];
    arrange(
      this.#cards,
      cards.filter((card) => card instanceof HTMLElement),
    );
    set(this.element, { "data-pass": pass.step });
  }

  #showMatrix(pass: Pass, narrows: boolean): void {
    const [stage, card, title] = [this.stage, this.#matrix, "Confusion matrix"];
    if (!pass.confusion?.counts?.length) {
      this.#absence.show({ title }, pass, "confusion", pass.evaluation?.missing?.classes);
      return;
    }
    const cell = stage.state.pass?.cell;
    const onPick = (row: number, column: number) => {
      const isSame = cell?.[0] === row && cell[1] === column;
      choose(stage, isSame ? { cell: undefined } : { cell: [row, column], class: row });
    };
    card.subject = passName(pass);
    const chart = confusionChart(pass.confusion, stage.theme, narrows ? { cell, onPick } : {});
    card.show({ title, ruler: null, ...chart });
    const advice = narrows ? " · click a cell for its examples" : "";
    refill(card.foot, clipped("remark", `Rows are true classes${advice}`));
  }
}
