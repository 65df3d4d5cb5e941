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

// On one page of a section, and in all the sections that are open at first.
const MAX_CHARTS = 60;
const FEW_CHARTS = 6;
const [OTHER, LAST] = ["Other", "Not recorded"];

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
    const sections = inSections(items)
      .map(([name, all]) => ({ name, wanted: all.filter(({ text }) => matches(text)) }))
      .filter(({ wanted }) => wanted.length);
    const largest = largestOpen(sections.map(({ wanted }) => wanted.length));
    for (const { name, wanted } of sections) {
      const section = this.#section(name);
      // A choice holds for one filter, so that a closed section never hides what is looked for.
      section.key = `section ${JSON.stringify([name, stage.state.filter])}`;
      section.isOpen = !name || stage.isOn(section.key, wanted.length <= largest);
      const limit = section.isOpen ? section.pages * MAX_CHARTS : 0;
      const [shown, more] = [wanted.slice(0, limit), wanted.length - limit];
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

/** Small sections are open first, since large ones are mostly of every layer. */
function largestOpen(sizes: number[]): number {
  const ascending = [...sizes].sort((a, b) => a - b);
  const total = (most: number) => sizes.reduce((sum, size) => sum + (size <= most ? size : 0), 0);
  return (
    ascending.findLast((size) => total(size) <= MAX_CHARTS) ?? (sizes.length > 1 ? 0 : Infinity)
  );
}

/** Those without a heading come first. A heading needs two items, in a grid of more than a few. */
function inSections(items: GridItem[]): [name: string, items: GridItem[]][] {
  const named = new Map<string, GridItem[]>();
  for (const item of items) {
    const name = item.section ?? "";
    (named.get(name) ?? named.set(name, []).get(name))?.push(item);
  }
  const take = (name: string) => {
    const taken = named.get(name) ?? [];
    named.delete(name);
    return taken;
  };
  const [first, last] = [take(""), take(LAST)];
  const headed = [...named.keys()].filter(
    (name) => (named.get(name)?.length ?? 0) > 1 && name !== OTHER,
  );
  if (items.length <= FEW_CHARTS || !headed.length) return [["", items]];
  const inOrder = (all: GridItem[]) => all.sort((a, b) => COLLATOR.compare(a.text, b.text));
  const sections = headed
    .sort(COLLATOR.compare)
    .map((name): [string, GridItem[]] => [name, inOrder(take(name))]);
  return [["", first], ...sections, [OTHER, inOrder([...named.values()].flat())], [LAST, last]];
}
