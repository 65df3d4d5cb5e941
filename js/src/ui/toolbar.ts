/** The controls that all charts share. */

import type { Axis } from "../data/timeline";
import { plural } from "../format";
import { button, Segments, searchBox, slider } from "./controls";
import { el, set, setText } from "./dom";
import { SPANS, type Stage } from "./stage";

export class Toolbar {
  readonly element: HTMLElement;
  readonly #axes: Segments<Axis>;
  readonly #slider: HTMLInputElement;
  readonly #span = el("span", "span-value");
  readonly #reset: HTMLButtonElement;
  readonly #filter: HTMLInputElement;

  constructor(private readonly stage: Stage) {
    const axes = [
      { value: "step", label: "Step" },
      { value: "epoch", label: "Epoch" },
      { value: "time", label: "Time" },
    ] as const;
    this.#axes = new Segments<Axis>("Horizontal axis", [...axes], (axis) => stage.setAxis(axis));
    this.#slider = slider("Smoothing", (position) => stage.change({ smoothing: SPANS[position] }));
    this.#slider.max = String(SPANS.length - 1);
    this.#reset = button("button", () => stage.zoomTo(undefined), "Reset zoom");
    this.#reset.title = "Drag across a chart to zoom in. Double-click it to zoom out.";
    const filter = searchBox("Filter charts", (text) => stage.change({ filter: text }));
    filter.placeholder = "Filter";
    this.#filter = filter;
    const smoothing = el("label", "smoothing", "Smoothing", this.#slider, this.#span);
    this.element = el("div", "toolbar", filter, smoothing, this.#axes.element, this.#reset);
  }

  update(controls: string): void {
    const { stage } = this;
    const span = stage.smoothing ? plural(stage.smoothing, "step") : "off";
    set(this.element, { "data-controls": controls });
    this.#axes.update(stage.axis, (axis) => stage.has(axis));
    this.#slider.value = String(SPANS.indexOf(stage.smoothing));
    set(this.#slider, { "aria-valuetext": span });
    setText(this.#span, span.replace(",000", "k"));
    if (this.#filter.value !== stage.state.filter) this.#filter.value = stage.state.filter;
    this.#reset.disabled = !stage.isZoomed;
  }
}
