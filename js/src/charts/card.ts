/** The box around a chart: its title, its tools, and room for a key. */

import type { Cell } from "../data/csv";
import { button } from "../ui/controls";
import { changeDetector, el, fill, hint, set, setText } from "../ui/dom";
import type { Stage } from "../ui/stage";
import { type KeyEntry, saveCsv, savePng } from "./download";
import { Plot, type Scene, type Size } from "./plot";

export interface Heading {
  title: string;
  /** A qualifier beside the title. */
  remark?: string;
}

export interface Chart extends Heading {
  /** Whether the scale is logarithmic, for a chart that offers the choice. */
  log?: boolean;
  compose: (size: Size) => Scene;
  key: () => KeyEntry[];
  rows: () => Cell[][];
  /** Whether `rows` lacks some of the recorded values. */
  thinned?: boolean;
}

export class Card {
  readonly element: HTMLElement;
  /** Controls that stand beside the title. */
  readonly controls = el("div", "card-controls");
  readonly foot = el("div", "card-foot");
  readonly #title = el("h3", "clip");
  readonly #remark = el("span", "remark clip");
  readonly #tools: HTMLElement;
  readonly #log: HTMLElement;
  readonly #enlarge: HTMLElement;
  readonly #empty = el("div", "card-empty");
  readonly #plot: Plot;
  readonly #hintChanged = changeDetector();
  #chart: Chart | undefined;

  /** Cards with the same `logKey` switch to a log scale together. */
  constructor(
    private readonly stage: Stage,
    private readonly id: string,
    private readonly logKey = id,
  ) {
    this.#plot = new Plot(stage);
    const tool = (text: string, label: string, action: () => void) =>
      set(button("tool", action, text), { title: label, "aria-label": label });
    this.#log = tool("log", "Log scale", () => stage.turn(`log ${logKey}`, !this.#chart?.log));
    this.#enlarge = tool("", "Enlarge", () => this.#toggleSize());
    this.#enlarge.classList.add("nbm-enlarge");
    const png = tool("PNG", "Download PNG", () => this.#savePng());
    const csv = tool("CSV", "Download CSV", () => this.#saveCsv());
    this.#tools = el("div", "tools", el("div", "more-tools", png, csv, this.#enlarge), this.#log);
    const head = el("div", "card-head", this.#title, this.controls, this.#remark, this.#tools);
    this.element = el("section", "card", head, this.#plot.element, this.#empty, this.foot);
    set(this.element, { "data-chart": id });
  }

  /** The user's choice of scale, or else `otherwise`. */
  isLog(otherwise = false): boolean {
    return this.stage.isOn(`log ${this.logKey}`, otherwise);
  }

  show(chart: Chart): void {
    this.#chart = chart;
    this.#setHeading(chart, true);
    set(this.#log, { "aria-pressed": chart.log, hidden: chart.log === undefined ? "" : undefined });
    this.#plot.show(chart.compose);
  }

  /** Shows, in place of a chart, why there is none and which code would make one. */
  showHint(heading: Heading, text: string, code?: string): void {
    this.#chart = undefined;
    this.#setHeading(heading, false);
    if (this.#hintChanged(text, code)) fill(this.#empty, hint(text, code));
  }

  #setHeading({ title, remark = "" }: Heading, filled: boolean): void {
    const large = this.stage.isOn(`large ${this.id}`);
    setText(set(this.#title, { title }), title);
    setText(set(this.#remark, { title: remark }), remark);
    set(this.#plot.element, { "aria-label": `${title} chart` });
    set(this.#enlarge, { "aria-pressed": large });
    this.element.classList.toggle("nbm-large", large);
    this.#plot.element.hidden = this.#tools.hidden = this.foot.hidden = !filled;
    this.#empty.hidden = filled;
  }

  #toggleSize(): void {
    const key = `large ${this.id}`;
    this.stage.turn(key, !this.stage.isOn(key));
    requestAnimationFrame(() => this.element.scrollIntoView({ block: "nearest" }));
  }

  #savePng(): void {
    const [chart, canvas] = [this.#chart, this.#plot.canvas];
    if (chart && canvas) savePng(chart.title, chart.key(), canvas, this.stage.theme);
  }

  #saveCsv(): void {
    const chart = this.#chart;
    if (chart) saveCsv(chart.thinned ? `${chart.title} thinned` : chart.title, chart.rows());
  }
}
