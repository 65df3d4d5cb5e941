/** Losses, metrics, the learning rate, update ratios, the confusion matrix and the user's series. */

import { Card } from "../charts/card";
import { ChartGrid, type GridItem } from "../charts/chart-grid";
import { confusionChart } from "../charts/confusion";
import type { Mark } from "../charts/marks";
import { type Group, groupSeries, isTotalLoss, passesAmong } from "../data/grouping";
import type { Run } from "../data/run";
import { type Batch, type Confusion, LAYER_NORMS, remarksOn } from "../data/run-info";
import { CLIPPED, type Role, SKIPPED_STEPS, TRAINING_LOSS } from "../data/schema";
import { blockMeans, countFlags, type Series } from "../data/series";
import { USUAL_RATIOS } from "../data/statistics";
import { integer, inUnit, plural, share } from "../format";
import { lowerBound } from "../numbers";
import { button, Menu } from "../ui/controls";
import { changeDetector, el, fill } from "../ui/dom";
import type { Part } from "../ui/shell";
import { SPANS, type Stage } from "../ui/stage";
import { table, tableCard } from "../ui/table";
import { allMarks, incidentMarks, marksFor } from "./events";
import { zoomAround } from "./navigation";
import { isNoisy, scaleOf } from "./series-style";
import { ratioLines } from "./update-ratios";

const BY_EPOCH_COLOR = 4;
const CLIPPED_POINTS = 25;
/** What a gap calls the series of these charts. */
const NOUNS = new Map<Role, string>([
  ["metric", "metrics"],
  ["gradient_norm", LAYER_NORMS],
  ["other", "logged values"],
]);
/** The charts that come before the update ratios. */
const LEADING_ROLES: Role[] = ["loss", "metric", "learning_rate"];
const UPDATES = ["updates", "tensors"];

const HINTS = [
  {
    isMetBy: isTotalLoss,
    id: "loss",
    title: "Loss",
    subject: TRAINING_LOSS,
    code: "monitor.step(loss)",
  },
  {
    isMetBy: ({ role }: Group) => role === "metric",
    id: "accuracy",
    title: "Metrics",
    subject: "metrics",
    code: "monitor.step(loss, outputs=logits, targets=y)",
  },
  {
    isMetBy: ({ role }: Group) => role === "learning_rate",
    id: "learning_rate",
    title: "Learning rate",
    subject: "learning_rate/0",
    code: "nbmonitor.watch(model, optimizer)",
  },
];

export class Overview implements Part {
  readonly element: HTMLElement;
  readonly #grid: ChartGrid;
  readonly #confusion: Card;
  readonly #confusionMenu: Menu<string>;
  readonly #batches = el("div", "cell");
  readonly #batchesChanged = changeDetector();
  #series = new Map<string, Series>();

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
  ) {
    this.#grid = new ChartGrid(stage);
    this.element = this.#grid.element;
    this.#confusion = new Card(stage, "confusion");
    this.#confusionMenu = new Menu("Confusion matrix of", (confusion) =>
      stage.change({ confusion }),
    );
    this.#confusion.foot.append(
      this.#confusionMenu.element,
      el("span", "remark clip", "rows are true classes"),
    );
  }

  update(): void {
    const grid = this.#grid;
    const groups = groupSeries(this.run.seriesInfo);
    const charts = (leading: boolean) =>
      groups
        .filter(({ role }) => LEADING_ROLES.includes(role) === leading)
        .map((group) => this.#item(group));
    const hints = HINTS.filter(({ isMetBy }) => !groups.some(isMetBy)).map(
      ({ id, title, subject, code }) =>
        grid.hint(id, title, remarksOn(this.run.notes, [subject]) || "Nothing recorded.", code),
    );
    // What is missing comes last, and leaves the first screen to what is there.
    const ratios = [this.#ratios()];
    const hasRatios = this.run.tensors.has("updates");
    const items = [
      ...charts(true),
      ...(hasRatios ? ratios : []),
      ...this.#confusionItem(),
      ...charts(false),
      ...this.#batchItem(),
      ...hints,
      ...(hasRatios ? [] : ratios),
    ];
    grid.show(items, (names) => {
      this.#series = this.run.detailed(names, () => this.stage.main);
    });
  }

  #item(group: Group): GridItem {
    const { run, stage } = this;
    const names = group.members.map(({ name }) => name);
    if (group.quantity === CLIPPED) return this.#clipped(group);
    return this.#grid.lines(group.quantity, group.title, names, () => {
      const phases = ["train", ...passesAmong(run.seriesInfo)];
      const lines = group.members.flatMap((member, index) => {
        const series = this.#series.get(member.name);
        if (!series) return [];
        const byEpoch = member.phase === "train_epoch";
        const color = byEpoch
          ? BY_EPOCH_COLOR
          : member.phase
            ? phases.indexOf(member.phase)
            : index;
        const optional = byEpoch && group.members.some(({ phase }) => phase === "train");
        const smooth = isNoisy(group, member);
        return [{ ...member, series, color, optional, smooth, timeline: run.timeline }];
      });
      const noun = NOUNS.get(group.role);
      const subjects = noun ? [...names, noun] : names;
      const remark = [this.#flagged(group), remarksOn(run.notes, subjects)]
        .filter(Boolean)
        .join(" · ");
      const spec = { lines, remark, marks: marksFor(run, stage, subjects), ...scaleOf(group) };
      if (group.role === "gradient_norm") spec.marks.unshift(...incidentMarks(run, stage));
      if (!isTotalLoss(group)) return spec;
      const marks = [...allMarks(run, stage, names), ...this.#batchMarks()];
      const onPick = (step: number) =>
        stage.change({ step: this.#isPicked(step) ? undefined : step });
      return { ...spec, marks, onPick, captions: true };
    });
  }

  /** Whether `step` is so near the picked one that a click on it means to let that go. */
  #isPicked(step: number): boolean {
    const [first, last] = this.stage.main.zoomSteps ?? [0, this.run.timeline.lastStep];
    return Math.abs(step - (this.stage.main.picked ?? Number.NaN)) <= (last - first) / 200;
  }

  /** How many of the whole run's steps were skipped or clipped, for the charts that tell of it. */
  #flagged({ quantity, role }: Group): string {
    const name = role === "gradient_norm" ? CLIPPED : quantity;
    const flags = (name === CLIPPED || name === SKIPPED_STEPS) && this.run.series.get(name);
    if (!flags) return "";
    const [count, all] = countFlags(flags);
    if (name === SKIPPED_STEPS) return `${plural(count, "step")} skipped`;
    if (quantity === CLIPPED) return `${integer(count)} of ${integer(all)}`;
    return `${share(count, all)} of steps clipped`;
  }

  /** The share over time. The flags themselves would be a block of colour. */
  #clipped(group: Group): GridItem {
    const { run, stage } = this;
    return this.#grid.lines(CLIPPED, group.title, [CLIPPED], () => {
      const flags = this.#series.get(CLIPPED);
      const [first, last] = stage.main.zoomSteps ?? [0, run.timeline.lastStep];
      const length = SPANS.findLast((span) => span <= (last - first) / CLIPPED_POINTS) || 1;
      const label = length > 1 ? `share of about ${plural(length, "step")}` : "each step";
      const line = { name: CLIPPED, label, color: 0, timeline: run.timeline };
      return {
        lines: flags ? [{ ...line, series: blockMeans(flags, length) }] : [],
        remark: this.#flagged(group),
        marks: marksFor(run, stage, [CLIPPED]),
        unit: "percent",
        scale: "linear",
        include: [0, 1],
      };
    });
  }

  #ratios(): GridItem {
    const { run, stage } = this;
    const [id, title] = ["update_ratios", "Update ratios"];
    const updates = run.tensors.get("updates");
    if (!updates) {
      const code = 'nbmonitor.watch(model, optimizer, tensors=["updates"])';
      return this.#grid.hint(id, title, remarksOn(run.notes, UPDATES) || "Nothing recorded.", code);
    }
    return this.#grid.lines(id, title, [], () => ({
      remark: remarksOn(run.notes, UPDATES) || "of weights, log10",
      lines: ratioLines(run, updates),
      band: USUAL_RATIOS,
      scale: "linear",
      marks: marksFor(run, stage, UPDATES),
    }));
  }

  #confusionItem(): GridItem[] {
    const { stage, run } = this;
    const label = ({ phase, head }: Confusion) =>
      [head, phase === "train_epoch" ? "train" : phase].filter(Boolean).join(", ");
    const all = run.notes.confusions.filter(({ counts }) => counts?.length);
    const chosen =
      all.find((each) => label(each) === stage.state.confusion) ??
      all.find(({ phase }) => phase !== "train_epoch") ??
      all[0];
    if (!chosen) return [];
    const title = "Confusion matrix";
    const show = () => {
      const options = all.map((each) => ({ value: label(each), label: label(each) }));
      this.#confusionMenu.update(options, label(chosen));
      const remark = `step ${integer(chosen.step)}`;
      this.#confusion.show({ title, remark, ...confusionChart(chosen, stage.theme) });
      return this.#confusion.element;
    };
    return [{ text: title, show }];
  }

  /** The batches behind the loss's spikes, after that of the picked step if the kernel has it. */
  get #knownBatches(): Batch[] {
    const { step } = this.stage.state;
    const picked = step === undefined ? undefined : this.run.batchAt(step);
    const spikes = this.run.notes.batches;
    return picked ? [picked, ...spikes.filter((batch) => batch.step !== step)] : spikes;
  }

  #batchMarks(): Mark[] {
    return this.#knownBatches.map(({ step, text }) => {
      const from = this.run.timeline.position(this.stage.main.axis, step);
      return { style: "batch", from, text: `Batch of step ${integer(step)}: ${text}` };
    });
  }

  #batchItem(): GridItem[] {
    const batches = this.#knownBatches;
    if (!batches.length) return [];
    const title = "Batches behind the loss";
    const lossAt = (step: number) => {
      const loss = this.#series.get(TRAINING_LOSS);
      const index = lowerBound(loss?.steps ?? [], step);
      return inUnit(loss?.steps[index] === step ? loss.values[index] : undefined);
    };
    const show = () => {
      const rows = batches.map((batch) => ({ ...batch, loss: lossAt(batch.step) }));
      if (!this.#batchesChanged(JSON.stringify(rows))) return this.#batches;
      const link = (step: number) =>
        button("link", () => zoomAround(this.run, this.stage, step), integer(step));
      const content = table<(typeof rows)[number]>(
        [
          { title: "Step", numeric: true, cell: ({ step }) => link(step) },
          { title: "Loss", numeric: true, cell: ({ loss }) => loss },
          { title: "Metadata", cell: ({ text }) => el("code", "", text) },
        ],
        rows,
      );
      fill(this.#batches, tableCard(title, "at its spikes", content));
      return this.#batches;
    };
    return [{ text: title, show }];
  }
}
