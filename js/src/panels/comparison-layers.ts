/** One statistic of one layer, with a line for each compared run. */

import { type Line, LineChart } from "../charts/line-chart";
import { type Comparison, lineOf } from "../data/comparison";
import { ComparedLayers, type LayerChoice, type LayerMenu } from "../data/comparison-layers";
import { chartable, describeStatistic, usualStatistic } from "../data/statistics";
import { KINDS, type Kind } from "../data/tensors";
import { sentence } from "../format";
import { Menu } from "../ui/controls";
import { el } from "../ui/dom";
import type { Part } from "../ui/shell";
import type { Stage } from "../ui/stage";
import { isShown } from "./results-table";

export class ComparedLayersPanel implements Part {
  readonly element: HTMLElement;
  readonly #layers: ComparedLayers;
  readonly #chart: LineChart;
  readonly #menus: { kind: Menu<Kind>; name: Menu<string>; statistic: Menu<string> };
  readonly #controls: HTMLElement;
  #kind: Kind = "gradients";

  constructor(
    private readonly stage: Stage,
    private readonly comparison: Comparison,
  ) {
    this.#layers = new ComparedLayers(comparison);
    this.#chart = new LineChart(stage, "layer");
    this.#menus = {
      kind: new Menu("Kind", (kind) => stage.change({ kind })),
      name: new Menu("Tensor", (tensor) => stage.change({ tensor })),
      statistic: new Menu("Statistic", (statistic) =>
        stage.change({ statistics: { ...stage.state.statistics, [this.#kind]: statistic } }),
      ),
    };
    const menus = Object.values(this.#menus).map(({ element }) => element);
    this.#controls = el("div", "choices", ...menus);
    this.element = el("div", "stack compared-layers", this.#controls, this.#chart.card.element);
  }

  update(): void {
    const { card } = this.#chart;
    const menu = this.#layers.menu();
    const choice = menu && this.#choose(menu);
    const waiting = this.comparison.kernel?.problem ?? "Waiting for the runs' files to be read…";
    this.#controls.hidden = !choice;
    if (!menu || !choice) {
      const none = "These runs have no statistics of layers.";
      const code = menu && "nbmonitor.watch(model, optimizer)";
      card.showHint({ title: "Layers" }, menu ? none : waiting, code);
      return;
    }
    const { title: measure, unit, magnitude } = describeStatistic(choice.statistic);
    const title = `${choice.name} · ${sentence(choice.kind)} · ${measure}`;
    const seriesOf = this.#layers.curves(choice);
    if (!holds(menu, choice.kind, choice.name)) {
      const code = `nbmonitor.compare(..., layers=${JSON.stringify(choice.name)})`;
      card.showHint({ title }, "This saved copy had no room for this tensor.", code);
    } else if (!seriesOf) {
      card.showHint({ title }, waiting);
    } else {
      const ranked = [...this.comparison.runs].sort((a, b) => a.rank - b.rank);
      const lines = ranked.flatMap((run): Line[] => {
        const series = isShown(this.stage, run) && seriesOf(run.id ?? "");
        return series ? [{ ...lineOf(run), series, timeline: run.timelines.loop }] : [];
      });
      const remark = menu.bestRuns ? `the best ${menu.bestRuns} runs` : "";
      this.#chart.show({ title, remark, unit, scale: magnitude ? "wide" : undefined, lines });
    }
  }

  /** The user's choices as far as the runs have them, which it also shows in the menus. */
  #choose(menu: LayerMenu): LayerChoice | undefined {
    const { state } = this.stage;
    const kinds = KINDS.filter((kind) => menu.names[kind].length);
    const kind = [state.kind, "gradients" as const, ...kinds].find(
      (it) => it && kinds.includes(it),
    );
    if (!kind) return undefined;
    this.#kind = kind;
    const names = menu.names[kind];
    const first = names.find((name) => holds(menu, kind, name)) ?? names[0] ?? "";
    const name = names.find((each) => each === state.tensor) ?? first;
    const statistics = chartable(menu.statistics[kind]);
    const statistic =
      statistics.find((it) => it === state.statistics[kind]) ?? usualStatistic(kind);
    const group = (each: string) => (holds(menu, kind, each) ? undefined : "Not in this copy");
    this.#menus.kind.update(
      kinds.map((value) => ({ value, label: sentence(value) })),
      kind,
    );
    this.#menus.name.update(
      names.map((value) => ({ value, label: value, group: group(value) })),
      name,
    );
    this.#menus.statistic.update(
      statistics.map((value) => ({ value, label: describeStatistic(value).title })),
      statistic,
    );
    return { kind, name, statistic };
  }
}

function holds({ held }: LayerMenu, kind: Kind, name: string): boolean {
  return held?.some((tensor) => tensor[0] === kind && tensor[1] === name) ?? true;
}
