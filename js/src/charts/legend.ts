/** The key under a line chart. A click on an entry hides or shows its line. */

import { button } from "../ui/controls";
import { changeDetector, el, fill, set, setText } from "../ui/dom";
import { swatch } from "../ui/tooltip";

export interface LegendEntry {
  name: string;
  label: string;
  color: string;
  dashed: boolean;
  shown: boolean;
}

export class Legend {
  readonly element = el("div", "legend");
  readonly #items = new Map<string, { item: HTMLElement; value: HTMLElement }>();
  readonly #changed = changeDetector();

  constructor(private readonly onToggle: (name: string, shown: boolean) => void) {}

  update(entries: LegendEntry[]): void {
    if (this.#changed(...entries.flatMap(({ name, label, color }) => [name, label, color]))) {
      this.#items.clear();
      fill(this.element, ...entries.map((entry) => this.#build(entry)));
    }
    for (const { name, shown } of entries) {
      const found = this.#items.get(name);
      if (found) set(found.item, { "aria-pressed": shown });
    }
  }

  showValues(text: (name: string) => string): void {
    for (const [name, { value }] of this.#items) setText(value, text(name));
  }

  #build({ name, label, color, dashed }: LegendEntry): HTMLElement {
    const value = el("span", "legend-value");
    const toggle = () => this.onToggle(name, item.getAttribute("aria-pressed") !== "true");
    const item = button(
      "legend-item",
      toggle,
      swatch(color, dashed),
      el("span", "clip", label),
      value,
    );
    this.#items.set(name, { item, value });
    return set(item, { title: name, "data-series": name });
  }
}
