/** What was logged that is not a number, under one chart that stays in sight. */

import { ChartGrid } from "../charts/chart-grid";
import { LineChart } from "../charts/line-chart";
import type { Run } from "../data/run";
import { Menu } from "../ui/controls";
import { el, set } from "../ui/dom";
import type { Part } from "../ui/shell";
import type { Stage } from "../ui/stage";
import { MediaCards } from "./media-card";
import { chartGroups, groupChart } from "./series-chart";

/** What there is to look at comes first. */
const KINDS = ["image", "video", "audio", "text", "table", "histogram", "arrays"];

export function byKind({ media }: Run) {
  const place = (kind: string) => (KINDS.indexOf(kind) + KINDS.length + 1) % (KINDS.length + 1);
  return [...media.tracks].sort((a, b) => place(a.kind) - place(b.kind));
}

export class MediaPanel implements Part {
  readonly element: HTMLElement;
  readonly #strip: HTMLElement;
  readonly #curve: LineChart;
  readonly #curves: Menu<string>;
  readonly #grid: ChartGrid;
  readonly #cards: MediaCards;

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
  ) {
    this.#curve = new LineChart(stage, "curve");
    this.#curves = new Menu("Chart beside the media", (curve) => stage.change({ curve }));
    this.#curve.card.controls.append(this.#curves.element);
    this.#strip = el("div", "media-strip", this.#curve.card.element);
    this.#grid = new ChartGrid(stage, "name");
    this.#cards = new MediaCards(run, stage, "media");
    this.element = el("div", "media-panel", this.#strip, this.#grid.element);
  }

  update(): void {
    const { run, stage } = this;
    const groups = chartGroups(run, stage);
    const alongside = groups.filter(
      ({ members }) => stage.rulerOf(`/${members[0]?.name}`) === stage.main,
    );
    const group =
      groups.find(({ id }) => id === stage.state.curve) ??
      alongside.find(({ role }) => ["loss", "metric", "other"].includes(role)) ??
      alongside[0] ??
      groups[0];
    this.#strip.hidden = !group;
    set(this.element, { "data-strip": !!group });
    if (group) {
      const names = group.members.map(({ name }) => name);
      const series = run.detailed(names, (name) => stage.rulerOf(`/${name}`));
      this.#curves.update(
        groups.map(({ id, title }) => ({ value: id, label: title })),
        group.id,
      );
      this.#curve.show({ title: group.title, ...groupChart(run, stage, group, series) });
    }
    this.#grid.show(byKind(run).map((track) => this.#cards.item(track)));
  }
}
