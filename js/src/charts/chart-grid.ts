/** A grid of charts that come and go with the data, and with the filter. */

import { matcher } from "../data/tree";
import { plural } from "../format";
import { arrange, el, setText } from "../ui/dom";
import type { Stage } from "../ui/stage";
import { LineChart, type LineSpec } from "./line-chart";

export interface GridItem {
  /** What the filter searches. */
  text: string;
  /** The series that it draws. */
  names?: string[];
  show(): HTMLElement;
}

const MAX_CHARTS = 60;

export class ChartGrid {
  readonly element = el("div", "grid");
  readonly #charts = new Map<string, LineChart>();
  readonly #message = el("p", "grid-message");

  constructor(private readonly stage: Stage) {}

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
    return { text: title, show };
  }

  /** `prepare` is told which series will be drawn, just before they are. */
  show(items: GridItem[], prepare?: (names: string[]) => void): void {
    const matches = matcher(this.stage.state.filter);
    const wanted = items.filter(({ text }) => matches(text));
    const shown = wanted.slice(0, MAX_CHARTS);
    prepare?.(shown.flatMap(({ names }) => names ?? []));
    const elements = shown.map((item) => item.show());
    const more = wanted.length - shown.length;
    if (more || (items.length && !wanted.length)) {
      const text = `${plural(more, "more chart")}. Use the filter to find one.`;
      setText(this.#message, more ? text : "No chart matches the filter.");
      elements.push(this.#message);
    }
    arrange(this.element, elements);
  }
}
