/** The controls that all charts share. */

import { type Axis, isSeriesAxis } from "../data/timeline";
import { compact, plural } from "../format";
import { button, Menu, type Option, Segments, searchBox, slider } from "./controls";
import { el, set, setText } from "./dom";
import { SPANS, type Stage } from "./stage";

const SERIES_AXIS = "A series as the horizontal axis";

export class Toolbar {
  readonly element: HTMLElement;
  readonly #axes: Segments<Axis>;
  readonly #seriesAxes: Menu<Axis>;
  readonly #slider: HTMLInputElement;
  readonly #span = el("span", "span-value");
  readonly #reset: HTMLButtonElement;
  readonly #filter: HTMLInputElement;

  constructor(
    private readonly stage: Stage,
    private readonly series: () => string[],
  ) {
    const axes = [
      { value: "step", label: "Step" },
      { value: "epoch", label: "Epoch" },
      { value: "time", label: "Time" },
    ] as const;
    const choose = (axis: Axis) => stage.change({ axis });
    this.#axes = new Segments<Axis>("Horizontal axis", [...axes], choose);
    this.#seriesAxes = new Menu<Axis>(SERIES_AXIS, choose);
    this.#axes.element.append(set(this.#seriesAxes.element, { title: SERIES_AXIS }));
    this.#slider = slider("Smoothing", (position) => stage.change({ smoothing: SPANS[position] }));
    this.#reset = button("button", () => stage.resetZoom(), "Reset zoom");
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
    this.#axes.update(stage.axis, (axis) => stage.counters().has(axis));
    const names = controls === "none" ? [] : this.series();
    const options = names.map((name): Option<Axis> => ({ value: `/${name}`, label: name }));
    const isChosen = isSeriesAxis(stage.axis);
    const none: Option<Axis> = { value: "step", label: "Over a series:", disabled: true };
    this.#seriesAxes.update([none, ...options], isChosen ? stage.axis : "step");
    set(this.#seriesAxes.element, {
      disabled: names.length ? undefined : "",
      "data-chosen": isChosen,
    });
    this.#slider.max = String(stage.spans.length - 1);
    this.#slider.value = String(SPANS.indexOf(stage.smoothing));
    set(this.#slider, { "aria-valuetext": span });
    setText(this.#span, stage.smoothing < 1e3 ? span : `${compact(stage.smoothing)} steps`);
    if (this.#filter.value !== stage.state.filter) this.#filter.value = stage.state.filter;
    this.#reset.disabled = !stage.isZoomed;
  }
}
