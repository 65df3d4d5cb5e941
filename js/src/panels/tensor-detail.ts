/** The chosen tensor: for each of its kinds, a histogram, its distribution and a statistic. */

import { Card } from "../charts/card";
import { distributionChart, histogramChart } from "../charts/histogram";
import { LineChart } from "../charts/line-chart";
import type { Run } from "../data/run";
import { remarksOn } from "../data/run-info";
import { describeStatistic, USUAL_RATIOS, unstyled, usualStatistic } from "../data/statistics";
import type { Kind, Tensors } from "../data/tensors";
import { integer, inUnit, plural, sentence } from "../format";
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
      stage.change({ step: position < this.#steps.length - 1 ? this.#steps[position] : undefined }),
    );
    this.#latest = button("button", () => stage.change({ step: undefined }), "Latest");
    const time = el("div", "time", this.#slider, this.#step, this.#latest);
    this.#head = el("div", "detail-head", this.#name, this.#about, time);
  }

  /** The kind `first` comes first. */
  update(name: string, first: Kind): void {
    const { run, stage } = this;
    const kinds = [...run.tensor(name, stage.zoomSteps)];
    kinds.sort(([a], [b]) => Number(b === first) - Number(a === first));
    const leading = kinds[0]?.[1];
    if (!leading) return;
    const withHistograms = leading.histograms(name).map(({ step }) => step);
    const sampled = leading.steps(name);
    this.#steps = withHistograms.length > 1 ? withHistograms : sampled;
    const step = stage.state.step ?? last(sampled);
    this.#slider.max = String(this.#steps.length - 1);
    this.#slider.value = String(nearest(this.#steps, step));
    set(this.#slider, { "aria-valuetext": `Step ${step}` });
    setText(this.#step, `Step ${integer(step)}`);
    this.#latest.disabled = stage.state.step === undefined;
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

  #describe(name: string, tensors: Tensors): string {
    const { model } = this.run.structure;
    const parameter = model.parameters?.find((each) => each.name === name);
    const count = column(tensors.latest, "count")[tensors.index.get(name) ?? 0] ?? 0;
    return [
      model.modules?.find((each) => each.name === name)?.type,
      (parameter?.shape?.length ?? 0) > 1 && parameter?.shape?.join(" × "),
      plural(count, "value"),
      parameter?.trainable === false && "frozen",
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

  update(name: string, tensors: Tensors, step: number): void {
    const { run, stage, kind } = this;
    const { timeline } = run;

    const marks = [...marksFor(run, stage, [name, kind]), ...pickedMark(run, stage)];
    const onPick = (step: number) => stage.change({ step });
    this.#summarise(name, tensors, step);

    const histograms = tensors.histograms(name);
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
    if (!histogram) {
      const code = "nbmonitor.watch(..., bins=64)";
      this.#histogram.showHint(heading, "No histograms.", code);
      this.#distribution.showHint(overTime, "No histograms.", code);
    } else {
      const spec = { histograms, timeline, marks, onPick };
      this.#distribution.show({ ...overTime, ...distributionChart(stage, spec, log) });
      if (Number.isFinite(histogram.low)) {
        this.#histogram.show({ ...heading, ...histogramChart(stage, histogram, log) });
      } else {
        this.#histogram.showHint(heading, "No value is finite at this step.");
      }
    }

    const chosen = stage.state.statistics[kind];
    const statistic = chosen && tensors.holds(chosen) ? chosen : usualStatistic(kind);
    const { title, unit, magnitude } = describeStatistic(statistic);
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
  #summarise(name: string, tensors: Tensors, step: number): void {
    const steps = tensors.steps(name);
    const sample = steps[nearest(steps, step)];
    const sampled = (statistic: string) => {
      const track = tensors.track(name, statistic);
      return track.values[track.steps.indexOf(sample ?? -1)];
    };
    const figure = (label: string, text: string, classes = "") =>
      el("span", classes, el("span", "remark", `${label} `), text);
    const others = unstyled(tensors.statistics).map((statistic) => [statistic, statistic] as const);
    const figures = [...SUMMARY, ...others].flatMap(([statistic, label]) => {
      const value = tensors.statistics.includes(statistic) ? sampled(statistic) : undefined;
      const { unit } = describeStatistic(statistic);
      const applies = !(unit === "percent" && Number.isNaN(value));
      const text = inUnit(value, unit);
      return value !== undefined && applies ? [figure(label, text)] : [];
    });
    const broken = sampled("non_finite");
    const remark = remarksOn(this.run.notes, [this.kind]);
    refill(
      this.#summary,
      el("h4", "", sentence(this.kind)),
      sample !== step && figure("at step", inUnit(sample)),
      remark && set(el("span", "remark clip qualifier", remark), { title: remark }),
      Boolean(broken) && figure("NaN or ∞", integer(broken ?? 0), "alarm"),
      ...figures,
    );
  }
}
