/** The view of several runs: a table over their overlaid curves. */

import { ChartGrid, type GridItem } from "./charts/chart-grid";
import type { Line } from "./charts/line-chart";
import { type Candidate, type Comparison, type Listed, lineOf } from "./data/comparison";
import { RunDetails } from "./data/comparison-detail";
import { type Group, groupSeries, type Member, sectionOf } from "./data/grouping";
import { isPass, mayBeAxis } from "./data/schema";
import { linkToFile } from "./data/series";
import { comparisonHeader } from "./panels/comparison-header";
import { ComparedLayersPanel } from "./panels/comparison-layers";
import { SettingsPanel } from "./panels/comparison-settings";
import { isShown, ResultsTable } from "./panels/results-table";
import { axisRemark, isNoisy, scaleOf } from "./panels/series-style";
import { button } from "./ui/controls";
import { changeDetector, el, set } from "./ui/dom";
import type { Part, Tab, View } from "./ui/shell";
import type { Stage } from "./ui/stage";
import { recall } from "./ui/state";

// Of all runs together. A browser's tab has no memory for a much larger download.
const MAX_FETCHED_STEPS = 10_000_000;

/** A live `comparison` has its fields replaced, so they are read at each update. */
export function comparisonView(comparison: Comparison, viewId: string | null = null): View {
  const build = (stage: Stage) => {
    stage.source = { ...stage.source, kernel: comparison.kernel };
    const tab = (name: Listed, title: string): Tab => {
      return { name, title, controls: "all", panel: new ComparisonPanel(stage, comparison, name) };
    };
    const grouped = {
      ...tab("groups", `By ${comparison.groupBy.join(", ")}`),
      applies: () => comparison.groups.length > 0,
    };
    const settings: Tab = {
      name: "settings",
      title: "Settings",
      controls: "none",
      panel: new SettingsPanel(stage, comparison),
      applies: () => comparison.keys.length > 0 && comparison.ranking !== null,
    };
    const layers: Tab = {
      name: "layers",
      title: "Layers",
      controls: "axis",
      panel: new ComparedLayersPanel(stage, comparison),
    };
    const tabs = [grouped, tab("runs", "Runs"), settings, layers];
    return { header: comparisonHeader(stage, comparison), tabs };
  };
  const changed = changeDetector();
  let names: string[] = [];
  const axes = () => {
    const { runs, schema, counters } = comparison;
    if (!changed(runs)) return names;
    const all = schema.all(seriesNames(runs));
    const usable = all.filter((info) => mayBeAxis(info) && counters.has(`/${info.name}`));
    names = usable.map(({ name }) => name);
    return names;
  };
  return { viewId, state: recall(viewId), counters: () => comparison.counters, axes, build };
}

function seriesNames(candidates: Candidate[]): Set<string> {
  return new Set(candidates.flatMap(({ series }) => [...series.keys()]));
}

class ComparisonPanel implements Part {
  readonly element: HTMLElement;
  readonly #table: ResultsTable;
  readonly #grid: ChartGrid;
  readonly #details = new RunDetails();
  readonly #changed = changeDetector();
  #items: GridItem[] = [];

  constructor(
    private readonly stage: Stage,
    private readonly comparison: Comparison,
    private readonly listed: Listed,
  ) {
    this.#table = new ResultsTable(stage, comparison, listed);
    this.#grid = new ChartGrid(stage);
    const csv = button("tool table-tool", () => this.#table.saveCsv(), "CSV");
    set(csv, { "aria-label": "Download the table as CSV", title: "Download the table as CSV" });
    this.element = el(
      "div",
      "stack",
      el("div", "results-frame", this.#table.element, csv),
      this.#grid.element,
    );
  }

  update(): void {
    const { stage, comparison } = this;
    const candidates = comparison[this.listed];
    if (this.#changed(candidates)) this.#items = this.#list(candidates);
    this.#table.update();
    const rulerOf = (name: string) => stage.rulerOf(`/${name}`);
    this.#grid.show(this.#items, (names) =>
      this.#details.ask(comparison.kernel, this.#shown, names, rulerOf),
    );
  }

  get #goal(): string | undefined {
    const { measures, ranking } = this.comparison;
    return measures[ranking ?? -1]?.series;
  }

  get #shown(): Candidate[] {
    return this.comparison[this.listed].filter((candidate) => isShown(this.stage, candidate));
  }

  #list(candidates: Candidate[]): GridItem[] {
    const charts = groupSeries(this.comparison.schema.all(seriesNames(candidates))).flatMap(
      (group) => group.members.map((member) => ({ group, member })),
    );
    // After the goal, what was measured on held-out data matters most.
    const place = ({ name, phase }: Member) =>
      name === this.#goal ? -1 : isPass(phase) ? 0 : phase === "train_epoch" ? 2 : 1;
    return charts
      .sort((a, b) => place(a.member) - place(b.member))
      .map(({ group, member }) => this.#item(group, member));
  }

  #item(group: Group, member: Member): GridItem {
    const { name } = member;
    const { kernel, runs } = this.comparison;
    const goal = this.#goal;
    const mayFetch = kernel && runs.reduce((sum, { size }) => sum + size, 0) <= MAX_FETCHED_STEPS;
    const line = (run: Candidate): Line[] => {
      const { series, band, timelines } = run;
      const own = (name === goal && run.goalSeries) || name;
      const [coarse, low, high] = [series, ...(band ?? [])].map((table) => table.get(own));
      const middle = this.#details.of(run, own) ?? coarse;
      if (middle && mayFetch && run.id) linkToFile(middle, own, run.id);
      if (!middle) return [];
      const spread: Line["spread"] = low && high && [low, high];
      return [
        {
          ...lineOf(run),
          series: middle,
          timeline: timelines.of(`/${own}`, middle),
          spread,
          smooth: isNoisy(group, member),
        },
      ];
    };
    const item = this.#grid.lines(name, name, [name], () => ({
      ...scaleOf(group),
      ruler: this.stage.rulerOf(`/${name}`),
      legend: "shared",
      remark: [
        this.listed === "groups" && "mean ± std",
        axisRemark(this.stage, this.stage.rulerOf(`/${name}`)),
      ]
        .filter(Boolean)
        .join(" · "),
      lines: this.#shown.flatMap(line),
    }));
    return {
      ...item,
      section: sectionOf({ ...group, title: name }),
    };
  }
}
