/** The chosen tensor: for each of its kinds, a histogram, its distribution and a statistic. */

import { Card } from "../charts/card";
import { distributionChart, histogramChart } from "../charts/histogram";
import { LineChart } from "../charts/line-chart";
import type { Mark } from "../charts/marks";
import { ABSENT, describeState } from "../data/cells";
import type { LayerNorms } from "../data/layer-norms";
import type { Run } from "../data/run";
import { remarksOn } from "../data/run-info";
import {
  describeStatistic,
  isEveryStep,
  USUAL_RATIOS,
  unstyled,
  usualStatistic,
} from "../data/statistics";
import type { Kind, Tensors } from "../data/tensors";
import { digitsApart, integer, inUnit, plural, sentence } from "../format";
import { last, nearest } from "../numbers";
import { button, slider } from "../ui/controls";
import { arrange, el, refill, set, setText } from "../ui/dom";
import type { Stage } from "../ui/stage";
import { column } from "../wire";
import { marksFor, pickedMark } from "./events";

const SUMMARY = [
  ["log_ratio", "log ratio"],
  ["dead_fraction", "dead"],
  ["saturated_fraction", "saturated"],
  ["mean", "mean"],
  ["std", "std"],
  ["min", "min"],
  ["max", "max"],
  ["zero_fraction", "zeros"],
  ["l2", "L2"],
] as const;
const AMONG_THE_VALUES = ["mean", "min", "max"];

export class TensorDetail {
  readonly element = el("div", "detail");
  readonly #name = el("h3", "clip");
  readonly #about = el("span", "remark clip");
  readonly #slider: HTMLInputElement;
  readonly #step = el("span", "step-value");
  readonly #latest: HTMLButtonElement;
  readonly #head: HTMLElement;
  readonly #rows = new Map<Kind, KindRow>();
  #steps: number[] = [];

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
  ) {
    // At its end the slider follows the run.
    this.#slider = slider("Step of the histograms", (position) =>
      stage.main.pick(position < this.#steps.length - 1 ? this.#steps[position] : undefined),
    );
    this.#latest = button("button", () => stage.main.pick(undefined), "Latest");
    const time = el("div", "time", this.#slider, this.#step, this.#latest);
    this.#head = el("div", "detail-head", this.#name, this.#about, time);
  }

  /** The kind `first` comes first. */
  update(name: string, first: Kind): void {
    const { run, stage } = this;
    const found = new Map<Kind, Tensors | undefined>(run.tensor(name, stage.main.zoomSteps));
    // A frozen parameter has no sample of these, which its row should say.
    for (const kind of new Set([first, "gradients" as const])) {
      if (run.names(kind).has(name)) found.set(kind, found.get(kind));
    }
    const kinds = [...found].sort(([a], [b]) => Number(b === first) - Number(a === first));
    const leading = kinds.find(([, tensors]) => tensors)?.[1];
    const withHistograms = leading?.histograms(name).map(({ step }) => step) ?? [];
    const sampled = leading?.steps(name) ?? [run.summary.step];
    this.#steps = withHistograms.length > 1 ? withHistograms : sampled;
    const step = stage.main.picked ?? last(sampled);
    this.#slider.max = String(this.#steps.length - 1);
    this.#slider.value = String(nearest(this.#steps, step));
    set(this.#slider, { "aria-valuetext": `Step ${step}` });
    setText(this.#step, `Step ${integer(step)}`);
    this.#latest.disabled = stage.main.picked === undefined;
    setText(set(this.#name, { title: name }), name);
    setText(this.#about, this.#describe(name, leading));
    set(this.element, { "data-tensor": name, "data-sample-step": step });

    const rows = kinds.map(([kind, tensors]) => {
      const row = this.#rows.get(kind) ?? new KindRow(run, stage, kind);
      this.#rows.set(kind, row);
      row.update(name, tensors, step);
      return row.element;
    });
    arrange(this.element, [this.#head, ...rows]);
  }

  #describe(name: string, tensors: Tensors | undefined): string {
    const { model } = this.run.structure;
    const parameter = model.parameters?.find((each) => each.name === name);
    const sampled = tensors && column(tensors.latest, "count")[tensors.index.get(name) ?? 0];
    const count = sampled ?? parameter?.count;
    return [
      model.modules?.find((each) => each.name === name)?.type,
      (parameter?.shape?.length ?? 0) > 1 && parameter?.shape?.join(" × "),
      typeof count === "number" && plural(count, "value"),
      // Where there are norms, they tell when. A GAN freezes a model only between its updates.
      parameter?.trainable === false && !this.run.norms?.index.has(name) && "frozen",
      remarksOn(this.run.notes, [name]),
    ]
      .filter(Boolean)
      .join(" · ");
  }
}

class KindRow {
  readonly element: HTMLElement;
  readonly #summary = el("div", "summary");
  readonly #histogram: Card;
  readonly #distribution: Card;
  readonly #statistic: LineChart;

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
    private readonly kind: Kind,
  ) {
    this.#histogram = new Card(stage, `histogram ${kind}`, "counts");
    this.#distribution = new Card(stage, `distribution ${kind}`, "counts");
    this.#statistic = new LineChart(stage, `statistic ${kind}`);
    const cards = [this.#histogram, this.#distribution, this.#statistic.card];
    const charts = el("div", "kind-charts", ...cards.map(({ element }) => element));
    this.element = set(el("div", "kind", this.#summary, charts), { "data-kind": kind });
  }

  update(name: string, tensors: Tensors | undefined, step: number): void {
    const { run, stage, kind } = this;
    const { timeline } = run;

    const marks = [...marksFor(run, stage, [name, kind]), ...pickedMark(stage.main, run.timeline)];
    const onPick = (step: number) => stage.main.pick(step);
    this.#summarise(name, tensors, step);
    for (const card of [this.#histogram, this.#distribution, this.#statistic.card])
      card.subject = `${name} ${kind}`;

    const histograms = tensors?.histograms(name) ?? [];
    const histogram =
      histograms[
        nearest(
          histograms.map((each) => each.step),
          step,
        )
      ];
    const log = this.#histogram.isLog();
    const heading = { title: "Histogram", remark: histogram && `step ${integer(histogram.step)}` };
    const overTime = { title: "Distribution", remark: "over time" };
    if (!tensors) {
      this.#histogram.showHint(heading, "No sample has this tensor.");
      this.#distribution.showHint(overTime, "No sample has this tensor.");
    } else if (!histogram) {
      const code = "nbmonitor.watch(..., bins=64)";
      this.#histogram.showHint(heading, "No histograms.", code);
      this.#distribution.showHint(overTime, "No histograms.", code);
    } else {
      const spec = {
        histograms,
        excerpt: tensors.histogramsExcerpt(name),
        timeline,
        marks,
        onPick,
      };
      this.#distribution.show({ ...overTime, ...distributionChart(stage, spec, log) });
      if (Number.isFinite(histogram.low)) {
        this.#histogram.show({ ...heading, ...histogramChart(stage, histogram, log) });
      } else {
        this.#histogram.showHint(heading, "No value is finite at this step.");
      }
    }

    const chosen = run.statistic(kind, stage.state.statistics[kind]);
    const norms = isEveryStep(chosen) ? run.layerNorms(stage.main.zoomSteps) : undefined;
    const withIdle = [...this.#idleMarks(name), ...marks];
    if (norms) this.#showNorm(name, norms, withIdle);
    else this.#showStatistic(name, tensors, chosen, withIdle);
  }

  #idleMarks(name: string): Mark[] {
    const { run, stage } = this;
    const stretches = run.normsBehind(this.kind, stage.main.zoomSteps)?.idleStretches(name) ?? [];
    return stretches.map(({ steps, state }): Mark => {
      const from = run.timeline.position(stage.main.axis, steps[0] - 0.5);
      const to = run.timeline.position(stage.main.axis, steps[1] + 0.5);
      const text = `Steps ${integer(steps[0])} to ${integer(steps[1])}: ${describeState(state)}`;
      return { style: "gap", from, to, text, caption: describeState(state) };
    });
  }

  #showNorm(name: string, norms: LayerNorms, marks: Mark[]): void {
    const { stage } = this;
    const { timeline } = this.run;
    const series = norms.track(name);
    this.#statistic.show({
      title: "Norm",
      remark: series.thinned ? "peaks, before clipping" : "before clipping",
      marks,
      onPick: (step) => stage.main.pick(step),
      legend: "none",
      lines: [{ name: `${name} norm`, label: "Norm", color: 0, series, timeline }],
      scale: "wide",
    });
  }

  #showStatistic(name: string, tensors: Tensors | undefined, chosen: string, marks: Mark[]): void {
    const { timeline } = this.run;
    const onPick = (step: number) => this.stage.main.pick(step);
    const statistic = tensors?.holds(chosen) === false ? usualStatistic(this.kind) : chosen;
    const { title, unit, magnitude } = describeStatistic(statistic);
    if (!tensors) {
      this.#statistic.card.showHint({ title }, "No sample has this tensor.");
      return;
    }
    const series = tensors.track(name, statistic);
    const ratio = statistic === "log_ratio";
    if (unit === "percent" && series.values.every(Number.isNaN)) {
      this.#statistic.card.showHint({ title }, "This does not apply to this layer.");
      return;
    }
    this.#statistic.show({
      title,
      unit,
      marks,
      onPick,
      legend: "none",
      lines: [{ name: `${name} ${statistic}`, label: title, color: 0, series, timeline }],
      scale: ratio ? "linear" : magnitude ? "wide" : undefined,
      band: ratio ? USUAL_RATIOS : undefined,
    });
  }

  /** The statistics of the sample nearest to `step`. */
  #summarise(name: string, tensors: Tensors | undefined, step: number): void {
    const steps = tensors?.steps(name) ?? [];
    const sample = steps[nearest(steps, step)];
    const statistics = tensors?.statistics ?? [];
    const sampled = (statistic: string) => {
      const track = tensors?.track(name, statistic);
      return track?.values[track.steps.indexOf(sample ?? -1)];
    };
    const figure = (label: string, text: string, classes = "") =>
      el("span", classes, el("span", "remark", `${label} `), text);
    const needed = digitsApart(sampled("min") ?? 0, sampled("max") ?? 0);
    const others = unstyled(statistics).map((statistic) => [statistic, statistic] as const);
    const figures = [...SUMMARY, ...others].flatMap(([statistic, label]) => {
      const value = statistics.includes(statistic) ? sampled(statistic) : undefined;
      const { unit } = describeStatistic(statistic);
      const applies = !(unit === "percent" && Number.isNaN(value));
      const text = inUnit(value, unit, AMONG_THE_VALUES.includes(statistic) ? needed : 0);
      return value !== undefined && applies ? [figure(label, text)] : [];
    });
    const broken = sampled("non_finite");
    const remark = remarksOn(this.run.notes, [this.kind]);
    const norms = this.run.normsBehind(this.kind, this.stage.main.zoomSteps);
    const state = norms?.state(name, norms.columnAt(step)) ?? ABSENT;
    const idle = state !== ABSENT && describeState(state);
    refill(
      this.#summary,
      el("h4", "", sentence(this.kind)),
      idle && el("span", "badge", `${idle} at step ${integer(step)}`),
      sample !== undefined && sample !== step && figure("at step", inUnit(sample)),
      remark && set(el("span", "remark clip qualifier", remark), { title: remark }),
      Boolean(broken) && figure("NaN or ∞", integer(broken ?? 0), "alarm"),
      ...figures,
    );
  }
}
