/** The view of several runs: a table over their overlaid curves. */

import { ChartGrid, type GridItem } from "./charts/chart-grid";
import type { Line } from "./charts/line-chart";
import { type Comparison, type Entrant, winner } from "./data/comparison";
import { type Group, groupSeries, type Member } from "./data/grouping";
import { inUnit, literal, plural } from "./format";
import { isShown, ResultsTable } from "./panels/results-table";
import { isNoisy, scaleOf } from "./panels/series-style";
import { button } from "./ui/controls";
import { clipped, el, set } from "./ui/dom";
import type { Part, Tab, View } from "./ui/shell";
import type { Stage } from "./ui/stage";
import { recall } from "./ui/state";
import { tile } from "./ui/table";

const MAX_TILES = 4;

export function comparisonView(comparison: Comparison): View {
  const { runs, groups, groupBy } = comparison;
  const build = (stage: Stage) => {
    const tab = (name: string, title: string, entrants: Entrant[]): Tab => {
      return { name, title, controls: "all", panel: new Overlay(stage, comparison, entrants) };
    };
    const grouped = groups.length ? [tab("groups", `By ${groupBy}`, groups)] : [];
    return { header: header(comparison), tabs: [...grouped, tab("runs", "Runs", runs)] };
  };
  return {
    viewId: null,
    state: recall(null),
    timelines: () => runs.map((run) => run.timeline),
    build,
  };
}

/** Says which run was best, and what set it apart. */
function header({ runs, keys, measures, ranking }: Comparison): Part {
  const best = ranking === null ? undefined : winner(runs, measures, ranking);
  const settings = keys.flatMap(
    (key, i) => best?.config[i]?.map((value) => `${key} = ${literal(value)}`) ?? [],
  );
  const verdict = best ? [`Best: ${best.name}`, ...settings].join(" · ") : "";
  const tiles = measures.flatMap(({ which, series }, index) => {
    const leader = which === measures[ranking ?? 0]?.which && winner(runs, measures, index);
    return leader
      ? [tile(`${which} ${series.replace("validation/", "val. ")}`, inUnit(leader.values[index]))]
      : [];
  });
  const title = el("div", "title", el("h2", "clip", `${plural(runs.length, "run")} compared`));
  const identity = el("div", "identity", title, clipped("position", verdict));
  const element = el(
    "header",
    "header",
    identity,
    el("div", "tiles", ...tiles.slice(0, MAX_TILES)),
  );
  return { element, update: () => {} };
}

class Overlay implements Part {
  readonly element: HTMLElement;
  readonly #table: ResultsTable;
  readonly #grid: ChartGrid;
  readonly #items: GridItem[];

  constructor(
    private readonly stage: Stage,
    comparison: Comparison,
    private readonly entrants: Entrant[],
  ) {
    this.#table = new ResultsTable(stage, comparison, entrants);
    this.#grid = new ChartGrid(stage);
    const names = new Set(entrants.flatMap(({ series }) => [...series.keys()]));
    const charts = groupSeries([...names]).flatMap((group) =>
      group.members.map((member) => ({ group, member })),
    );
    // What was measured on held-out data matters most.
    const place = ({ phase = "train" }: Member) =>
      phase === "train" ? 1 : phase === "train_epoch" ? 2 : 0;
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
    const line = ({ series, band, ...entrant }: Entrant): Line[] => {
      const [middle, low, high] = [series, ...(band ?? [])].map((table) => table.get(name));
      if (!middle) return [];
      const spread: Line["spread"] = low && high && [low, high];
      return [
        { ...entrant, label: entrant.name, series: middle, spread, smooth: isNoisy(group, member) },
      ];
    };
    return this.#grid.lines(name, name, [name], () => ({
      ...scaleOf(group),
      legend: "shared",
      remark: this.entrants[0]?.band && "mean ± std",
      lines: this.entrants.filter((entrant) => isShown(this.stage, entrant)).flatMap(line),
    }));
  }
}
