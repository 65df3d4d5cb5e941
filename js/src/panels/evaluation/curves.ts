/** One class's precision-recall and ROC curves, and what it scores at a movable threshold. */

import { Card } from "../../charts/card";
import { curveChart, type Form } from "../../charts/class-curve";
import { type Curve, className, type Detail, toNumber, type Value } from "../../data/passes";
import { leastAt, type Outcome, stops, thresholdText } from "../../data/thresholds";
import { integer, number, score } from "../../format";
import { Menu, slider } from "../../ui/controls";
import { arrange, clipped, el, refill, set, setText } from "../../ui/dom";
import type { Stage } from "../../ui/stage";
import { swatch } from "../../ui/tooltip";
import { Absence, choose, type Pass, passName } from "./pass";

// Up to so many classes, the others are drawn behind the chosen one.
const FEW_CURVES = 20;

export class Curves {
  readonly element = el("div", "pass-curves");
  /** The class that is shown. */
  chosen: number | undefined;
  readonly #cards: Record<Form, Card>;
  readonly #absence: Absence;
  readonly #classes: Menu<string>;
  readonly #slider: HTMLInputElement;
  readonly #threshold = el("span", "threshold-value");
  readonly #remark = el("span", "remark clip");
  readonly #figures = el("dl", "threshold-figures");
  readonly #controls: HTMLElement;
  #outcomes: Outcome[] = [];

  constructor(private readonly stage: Stage) {
    this.#cards = {
      precision_recall: new Card(stage, "precision_recall"),
      roc: new Card(stage, "roc"),
    };
    this.#absence = new Absence(stage, this.#cards.precision_recall);
    this.#classes = new Menu("Class of the curves", (at) => choose(stage, { class: Number(at) }));
    // Thresholds descend, and the slider's rise to the right.
    this.#slider = slider("Threshold", (at) => this.#move(this.#outcomes.length - 1 - at));
    const line = el("div", "pass-line", el("span", "caption", "Class"), this.#classes.element);
    line.append(this.#remark, el("span", "caption", "Threshold"), this.#slider, this.#threshold);
    this.#controls = el("section", "threshold", line, this.#figures);
    set(this.#controls, { "aria-label": "At the threshold" });
  }

  update(pass: Pass): void {
    const { precision_recall: first, roc } = this.#cards;
    const detail = pass.evaluation;
    const curves = detail?.curves?.filter((curve) => curve.thresholds?.length) ?? [];
    const wanted = this.stage.state.pass?.class;
    const weakest = leastAt(curves, (each) => toNumber(each.average_precision) ?? 1);
    const curve = curves.find((each) => each.class === wanted) ?? curves[weakest];
    this.chosen = curve?.class;
    if (!detail || !curve) {
      const title = "Precision-recall and ROC";
      this.#absence.show({ title }, pass, "evaluation", detail?.missing?.curves);
      arrange(this.element, [first.element]);
      return;
    }
    this.#outcomes = stops(curve);
    const place = this.#place(detail);
    const others = curves.length > FEW_CURVES ? [] : curves.filter((each) => each !== curve);
    const show = (form: Form, title: string, remark: string, axes: string) => {
      const card = this.#cards[form];
      const spec = { form, curve, others, place, onMove: (to: number) => this.#move(to) };
      card.subject = `${passName(pass)} class ${className(detail, curve.class)}`;
      card.show({ title, remark, ruler: null, ...curveChart(spec, this.stage.theme) });
      const chance = el("span", "remark chance", swatch(this.stage.theme.muted, true), "chance");
      refill(card.foot, clipped("remark", axes), chance);
    };
    const precision = area("AP", curve.average_precision, curve);
    show("precision_recall", "Precision-recall", precision, "Precision by recall");
    show("roc", "ROC", area("AUROC", curve.auroc, curve), "Recall by false-positive rate");
    if (!curve.negatives) roc.showHint({ title: "ROC" }, "It is undefined with only one class.");
    this.#updateControls(detail, curves, place);
    arrange(this.element, [first.element, roc.element, this.#controls]);
  }

  #place(detail: Detail): number {
    const value = this.stage.state.pass?.threshold ?? detail.threshold ?? 0.5;
    return leastAt(this.#outcomes, ({ threshold }) => Math.abs(threshold - value));
  }

  #move(place: number): void {
    const value = this.#outcomes[place]?.threshold;
    if (value !== undefined) choose(this.stage, { threshold: value, class: this.chosen });
  }

  #updateControls(detail: Detail, curves: Curve[], place: number): void {
    const [all, count] = [this.#outcomes, detail.curve_count ?? 0];
    this.#classes.update(
      curves.map((each) => ({ value: String(each.class), label: className(detail, each.class) })),
      String(this.chosen),
    );
    set(this.#classes.element, { title: className(detail, this.chosen) });
    const some = curves.length < count && `the ${curves.length} weakest of ${integer(count)}`;
    const remark = [detail.task === "multiclass" && "against the rest", some]
      .filter(Boolean)
      .join(" · ");
    setText(set(this.#remark, { title: remark }), remark);
    const text = thresholdText(all[place]);
    this.#slider.max = String(all.length - 1);
    this.#slider.value = String(all.length - 1 - place);
    set(this.#slider, { "aria-valuetext": text });
    setText(this.#threshold, text);
    // As wide as the longest, so that the slider stays under the pointer.
    this.#threshold.style.width = `${Math.max(...all.map((each) => thresholdText(each).length))}ch`;
    const outcome = all[place] as Outcome;
    const figure = (title: string, value: string) =>
      el("div", "", el("dt", "caption clip", title), el("dd", "", value));
    refill(
      this.#figures,
      figure("Precision", score(outcome.precision)),
      figure("Recall", score(outcome.recall)),
      figure("F1", score(outcome.f1)),
      figure("False-pos. rate", score(outcome.falsePositiveRate)),
      figure("True pos.", integer(outcome.truePositives)),
      figure("False pos.", integer(outcome.falsePositives)),
      figure("False neg.", integer(outcome.falseNegatives)),
      figure("True neg.", integer(outcome.trueNegatives)),
    );
  }
}

function area(name: string, value: Value, { error }: Curve): string {
  const [found, off] = [toNumber(value), toNumber(error)];
  if (found === undefined) return `${name} is undefined`;
  return `${name} ${score(found, 4)}${off ? ` ± ${number(off, 2)}` : ""}`;
}
