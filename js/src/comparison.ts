/** The view of several runs: a table over their overlaid curves. */

import { ChartGrid, type GridItem } from "./charts/chart-grid";
import type { Line } from "./charts/line-chart";
import { type Candidate, type Comparison, winner } from "./data/comparison";
import { type Group, groupSeries, type Member, sectionOf } from "./data/grouping";
import { isPass, mayBeAxis, shortPhase } from "./data/schema";
import { inUnit, literal, plural } from "./format";
import { isShown, ResultsTable } from "./panels/results-table";
import { axisRemark, isNoisy, scaleOf } from "./panels/series-style";
import { button } from "./ui/controls";
import { el, refill, set, setText } from "./ui/dom";
import type { Part, Tab, View } from "./ui/shell";
import type { Stage } from "./ui/stage";
import { recall } from "./ui/state";
import { tile } from "./ui/table";

const MAX_TILES = 3;

export function comparisonView(comparison: Comparison): View {
  const { runs, groups, groupBy, counters, schema } = comparison;
  const names = new Set(runs.flatMap(({ series }) => [...series.keys()]));
  const axes = schema.all(names).filter((info) => mayBeAxis(info) && counters.has(`/${info.name}`));
  const build = (stage: Stage) => {
    const tab = (name: string, title: string, candidates: Candidate[]): Tab => {
      return {
        name,
        title,
        controls: "all",
        panel: new ComparisonPanel(stage, comparison, candidates),
      };
    };
    const grouped = groups.length ? [tab("groups", `By ${groupBy}`, groups)] : [];
    return { header: header(stage, comparison), tabs: [...grouped, tab("runs", "Runs", runs)] };
  };
  return {
    viewId: null,
    state: recall(null),
    counters: () => counters,
    axes: () => axes.map(({ name }) => name),
    build,
  };
}

/** Says which run or group was best, what set it apart, and what it reached. */
function header(stage: Stage, comparison: Comparison): Part {
  const { runs, groups, keys, measures, ranking, schema } = comparison;
  const [outcome, tiles] = [el("div", "position clip"), el("div", "tiles")];
  const title = el("div", "title", el("h2", "clip", `${plural(runs.length, "run")} compared`));
  const update = () => {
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
  readonly #items: GridItem[];

  constructor(
    private readonly stage: Stage,
    comparison: Comparison,
    private readonly candidates: Candidate[],
  ) {
    this.#table = new ResultsTable(stage, comparison, candidates);
    this.#grid = new ChartGrid(stage);
    const names = new Set(candidates.flatMap(({ series }) => [...series.keys()]));
    const charts = groupSeries(comparison.schema.all(names)).flatMap((group) =>
      group.members.map((member) => ({ group, member })),
    );
    // What was measured on held-out data matters most.
    const place = ({ phase }: Member) => (isPass(phase) ? 0 : phase === "train_epoch" ? 2 : 1);
    this.#items = charts
      .sort((a, b) => place(a.member) - place(b.member))
      .map(({ group, member }) => this.#item(group, member));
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
    this.#table.update();
    this.#grid.show(this.#items);
  }

  #item(group: Group, member: Member): GridItem {
    const { name } = member;
    const line = ({ series, band, timelines, ...candidate }: Candidate): Line[] => {
      const [middle, low, high] = [series, ...(band ?? [])].map((table) => table.get(name));
      if (!middle) return [];
      const spread: Line["spread"] = low && high && [low, high];
      return [
        {
          ...candidate,
          label: candidate.name,
          series: middle,
          timeline: timelines.of(`/${name}`),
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
        this.candidates[0]?.band && "mean ± std",
        axisRemark(this.stage, this.stage.rulerOf(`/${name}`)),
      ]
        .filter(Boolean)
        .join(" · "),
      lines: this.candidates.filter((candidate) => isShown(this.stage, candidate)).flatMap(line),
    }));
    return {
      ...item,
      section: sectionOf({ ...group, title: name }),
    };
  }
}
