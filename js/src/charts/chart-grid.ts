/** A grid of charts that come and go with the data, and with the filter. */

import { matcher } from "../data/tree";
import { COLLATOR, integer, plural } from "../format";
import { button } from "../ui/controls";
import { arrange, el, set, setText } from "../ui/dom";
import type { Stage } from "../ui/stage";
import { LineChart, type LineSpec } from "./line-chart";

export interface GridItem {
  /** What the filter searches. */
  text: string;
  /** The series that it draws. */
  names?: string[];
  /** The heading that it stands under. */
  section?: string;
  show(): HTMLElement;
}

interface Section {
  heading: HTMLElement;
  count: HTMLElement;
  more: HTMLElement;
  /** Of the switch that opens it. */
  key: string;
  isOpen: boolean;
  pages: number;
}

// On one page of a section. Sections that begin beyond so many are closed at first.
const MAX_CHARTS = 60;
const FEW_CHARTS = 6;
const LAST = "Not recorded";

export class ChartGrid {
  readonly element = el("div", "grid");
  readonly #charts = new Map<string, LineChart>();
  readonly #sections = new Map<string, Section>();
  readonly #message = el("p", "grid-message");

  constructor(
    private readonly stage: Stage,
    private readonly noun = "chart",
  ) {}

  chart(id: string): LineChart {
    const chart = this.#charts.get(id) ?? new LineChart(this.stage, id);
    this.#charts.set(id, chart);
    return chart;
  }

  lines(id: string, title: string, names: string[], spec: () => Omit<LineSpec, "title">): GridItem {
    const show = () => {
      this.chart(id).show({ title, ...spec() });
      return this.chart(id).card.element;
    };
    return { text: [title, ...names].join(" "), names, show };
  }

  /** An empty chart that says which code would fill it. */
  hint(id: string, title: string, text: string, code?: string): GridItem {
    const show = () => {
      this.chart(id).card.showHint({ title }, text, code);
      return this.chart(id).card.element;
    };
    return { text: title, section: LAST, show };
  }

  /** `prepare` is told which series will be drawn, just before they are. */
  show(items: GridItem[], prepare?: (names: string[]) => void): void {
    const { stage } = this;
    const matches = matcher(stage.state.filter);
    const parts: (GridItem | HTMLElement)[] = [];
    let room = MAX_CHARTS;
    for (const [name, all] of inSections(items)) {
      const wanted = all.filter(({ text }) => matches(text));
      if (!wanted.length) continue;
      const section = this.#section(name);
      // A choice holds for one filter, so that a closed section never hides what is looked for.
      section.key = `section ${JSON.stringify([name, stage.state.filter])}`;
      section.isOpen = !name || stage.isOn(section.key, room > 0);
      const limit = section.isOpen ? section.pages * MAX_CHARTS : 0;
      const [shown, more] = [wanted.slice(0, limit), wanted.length - limit];
      room -= Math.min(wanted.length, MAX_CHARTS);
      set(section.heading, { "aria-expanded": section.isOpen });
      setText(section.count, integer(wanted.length));
      setText(section.more, `${plural(more, `more ${this.noun}`)}. Show more, or use the filter.`);
      parts.push(...(name ? [section.heading] : []), ...shown);
      if (section.isOpen && more > 0) parts.push(section.more);
    }
    prepare?.(parts.flatMap((part) => ("show" in part ? (part.names ?? []) : [])));
    const elements = parts.map((part) => ("show" in part ? part.show() : part));
    setText(this.#message, `No ${this.noun} matches the filter.`);
    arrange(this.element, items.length && !elements.length ? [this.#message] : elements);
  }

  #section(name: string): Section {
    const known = this.#sections.get(name);
    if (known) return known;
    const count = el("span", "remark");
    const toggle = () => this.stage.turn(section.key, !section.isOpen);
    const heading = button("section", toggle, el("span", "twisty"), el("h3", "clip", name), count);
    const more = button("grid-message link", () => {
      section.pages++;
      this.stage.refresh();
    });
    const section = { heading, count, more, key: "", isOpen: true, pages: 1 };
    this.#sections.set(name, section);
    return section;
  }
}

/** Those without a heading come first. A heading needs two items, in a grid of more than a few. */
function inSections(items: GridItem[]): [name: string, items: GridItem[]][] {
  const sizes = new Map<string | undefined, number>();
  for (const { section } of items) sizes.set(section, (sizes.get(section) ?? 0) + 1);
  const sections = new Map<string, GridItem[]>([["", []]]);
  const headed = [...sizes].filter(([name, size]) => name && name !== LAST && size > 1);
  if (items.length > FEW_CHARTS && headed.length) {
    const names = headed.map(([name]) => name ?? "").sort(COLLATOR.compare);
    for (const name of [...names, LAST]) sections.set(name, []);
  }
  for (const item of items) (sections.get(item.section ?? "") ?? sections.get(""))?.push(item);
  return [...sections];
}
