/** Losses, metrics, the learning rate, update ratios and the user's series. */

import { ChartGrid, type GridItem } from "../charts/chart-grid";
import type { Mark } from "../charts/marks";
import { type Group, isTotalLoss, sectionOf } from "../data/grouping";
import type { Run } from "../data/run";
import { type Batch, remarksOn } from "../data/run-info";
import { CLIPPED, type Role, SKIPPED_STEPS, TRAINING_LOSS } from "../data/schema";
import { blockMeans, countFlags, type Series } from "../data/series";
import { USUAL_RATIOS } from "../data/statistics";
import { integer, inUnit, plural, share } from "../format";
import { lowerBound } from "../numbers";
import { button } from "../ui/controls";
import { changeDetector, el, fill } from "../ui/dom";
import type { Part } from "../ui/shell";
import { SPANS, type Stage } from "../ui/stage";
import { table, tableCard } from "../ui/table";
import { marksFor } from "./events";
import { byKind } from "./media";
import { MediaCards } from "./media-card";
import { zoomAround } from "./navigation";
import { chartGroups, groupChart, isDriven } from "./series-chart";
import { ratioLines } from "./update-ratios";

const CLIPPED_POINTS = 25;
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
  readonly #media: MediaCards;
  readonly #batches = el("div", "cell");
  readonly #batchesChanged = changeDetector();
  #series = new Map<string, Series>();

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
  ) {
    this.#grid = new ChartGrid(stage);
    this.element = this.#grid.element;
    this.#media = new MediaCards(run, stage, "overview");
  }

  update(): void {
    const { run, stage } = this;
    const grid = this.#grid;
    const groups = chartGroups(run, stage);
    const charts = (leading: boolean) =>
      groups
        .filter(({ role }) => LEADING_ROLES.includes(role) === leading)
        .map((group) => this.#item(group));
    const hasRatios = run.tensors.has("updates");
    const items = [
      ...charts(true),
      ...(hasRatios ? [this.#ratios()] : []),
      ...charts(false),
      ...this.#batchItem(),
    ];
    // Beside the first chart, so that pointing at the loss shows the samples of that step.
    items.splice(1, 0, ...this.#mediaItems(items.length > 0));
    // What is missing comes last, and leaves the first screen to what is there.
    items.push(...this.#hints(groups, items.length > 0));
    grid.show(items, (names) => {
      this.#series = run.detailed(names, (name) => stage.rulerOf(`/${name}`));
    });
  }

  /** Without a model, nothing is missing but a first value. */
  #hints(groups: Group[], hasItems: boolean): GridItem[] {
    const { run } = this;
    if (!run.hasModel) {
      const code = 'monitor.log({"loss": loss})';
      return hasItems ? [] : [this.#grid.hint("loss", "Values", "Nothing recorded.", code)];
    }
    const hints = HINTS.filter(({ isMetBy }) => !groups.some(isMetBy)).map(
      ({ id, title, subject, code }) =>
        this.#grid.hint(id, title, remarksOn(run.notes, [subject]) || "Nothing recorded.", code),
    );
    return run.tensors.has("updates") ? hints : [...hints, this.#ratios()];
  }

  /** The first picture or video. The rest are in the Media tab, unless there is nothing else. */
  #mediaItems(hasCharts: boolean): GridItem[] {
    const tracks = byKind(this.run);
    const pictures = tracks.slice(0, 1).filter(({ kind }) => kind === "image" || kind === "video");
    if (!hasCharts) return tracks.map((track) => this.#media.item(track));
    return pictures.map((track) => ({ ...this.#media.item(track), section: undefined }));
  }

  #item(group: Group): GridItem {
    const { run, stage } = this;
    const names = group.members.map(({ name }) => name);
    if (group.quantity === CLIPPED && isDriven(run, names)) return this.#clipped(group);
    const item = this.#grid.lines(group.id, group.title, names, () => {
      const spec = groupChart(run, stage, group, this.#series);
      if (isTotalLoss(group) && isDriven(run, names)) spec.marks?.push(...this.#batchMarks());
      return { ...spec, remark: [this.#flagged(group), spec.remark].filter(Boolean).join(" · ") };
    });
    return { ...item, section: sectionOf(group) };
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

  /** The batches behind the loss's spikes, after that of the picked step if the kernel has it. */
  get #knownBatches(): Batch[] {
    const step = this.run.counters.hasLoop ? this.stage.main.picked : undefined;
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
