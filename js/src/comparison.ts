/** The view of several runs: a table over their overlaid curves. */

import { ChartGrid, type GridItem } from "./charts/chart-grid";
import type { Line } from "./charts/line-chart";
import { type Candidate, type Comparison, winner } from "./data/comparison";
import { RunDetails } from "./data/comparison-detail";
import { type Group, groupSeries, type Member, sectionOf } from "./data/grouping";
import { isPass, mayBeAxis, shortPhase } from "./data/schema";
import { linkToFile } from "./data/series";
import { integer, inUnit, literal, plural } from "./format";
import { isShown, ResultsTable } from "./panels/results-table";
import { axisRemark, isNoisy, scaleOf } from "./panels/series-style";
import { button } from "./ui/controls";
import { changeDetector, el, refill, set, setText } from "./ui/dom";
import type { Part, Tab, View } from "./ui/shell";
import type { Stage } from "./ui/stage";
import { recall } from "./ui/state";
import { tile } from "./ui/table";

const MAX_TILES = 3;
// Of all runs together. A browser's tab has no memory for a much larger download.
const MAX_FETCHED_STEPS = 10_000_000;

type Listed = "runs" | "groups";

/** A live `comparison` has its fields replaced, so they are read at each update. */
export function comparisonView(comparison: Comparison): View {
  const build = (stage: Stage) => {
    stage.source = { ...stage.source, kernel: comparison.kernel };
    const tab = (name: Listed, title: string): Tab => {
      return { name, title, controls: "all", panel: new ComparisonPanel(stage, comparison, name) };
    };
    const grouped = comparison.groups.length ? [tab("groups", `By ${comparison.groupBy}`)] : [];
    return { header: header(stage, comparison), tabs: [...grouped, tab("runs", "Runs")] };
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
  return { viewId: null, state: recall(null), counters: () => comparison.counters, axes, build };
}

function seriesNames(candidates: Candidate[]): Set<string> {
  return new Set(candidates.flatMap(({ series }) => [...series.keys()]));
}

/** Says which run or group was best, what set it apart, and what it reached. */
function header(stage: Stage, comparison: Comparison): Part {
  const [outcome, tiles] = [el("div", "position clip"), el("div", "tiles")];
  const [count, running] = [el("h2", "clip"), el("span", "status")];
  const title = el("div", "title", count, set(running, { "data-status": "running" }));
  const update = () => {
    const { runs, groups, keys, measures, ranking, schema, kernel } = comparison;
    const going = kernel ? runs.filter(({ status }) => status === "running").length : 0;
    setText(count, `${plural(runs.length, "run")} compared`);
    setText(running, going ? `${integer(going)} running` : "");
    running.hidden = !going;
    const grouped = groups.length > 0 && stage.state.tab !== "runs";
    const best = winner(grouped ? groups : runs, measures, ranking ?? -1);
    const settings = keys.flatMap(
      (key, i) => best?.config[i]?.map((value) => `${key} = ${literal(value)}`) ?? [],
    );
    const text = best ? [`Best: ${best.name}`, ...(grouped ? [] : settings)].join(" · ") : "";
    setText(set(outcome, { title: text }), text);
    const reached = measures.flatMap(({ which, series }, index) => {
      if (!best || which !== measures[ranking ?? -1]?.which) return [];
      const { phase, quantity } = schema.of(series);
      const short = phase === "validation" ? `${shortPhase(phase)} ${quantity}` : series;
      const caption = tile(`Its ${short}`, inUnit(best.values[index]));
      return [set(caption, { title: `The ${which} ${series} of ${best.name}` })];
    });
    refill(tiles, ...reached.slice(0, MAX_TILES));
  };
  return { element: el("header", "header", el("div", "identity", title, outcome), tiles), update };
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

  get #shown(): Candidate[] {
    return this.comparison[this.listed].filter((candidate) => isShown(this.stage, candidate));
  }

  #list(candidates: Candidate[]): GridItem[] {
    const charts = groupSeries(this.comparison.schema.all(seriesNames(candidates))).flatMap(
      (group) => group.members.map((member) => ({ group, member })),
    );
    // What was measured on held-out data matters most.
    const place = ({ phase }: Member) => (isPass(phase) ? 0 : phase === "train_epoch" ? 2 : 1);
    return charts
      .sort((a, b) => place(a.member) - place(b.member))
      .map(({ group, member }) => this.#item(group, member));
  }

  #item(group: Group, member: Member): GridItem {
    const { name } = member;
    const { kernel, runs } = this.comparison;
    const mayFetch = kernel && runs.reduce((sum, { size }) => sum + size, 0) <= MAX_FETCHED_STEPS;
    const line = (run: Candidate): Line[] => {
      const { series, band, timelines, ...candidate } = run;
      const [coarse, low, high] = [series, ...(band ?? [])].map((table) => table.get(name));
      const middle = this.#details.of(run, name) ?? coarse;
      if (middle && mayFetch) linkToFile(middle, name, run.id);
      if (!middle) return [];
      const spread: Line["spread"] = low && high && [low, high];
      return [
        {
          ...candidate,
          label: candidate.name,
          series: middle,
          timeline: timelines.of(`/${name}`, middle),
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
