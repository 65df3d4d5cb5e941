/** What the charts of one view share: the user's choices, the theme, the zoom and the cursor. */

import type { Axis, Timeline } from "../data/timeline";
import { clamp, type Range } from "../numbers";
import type { State } from "./state";
import { currentTheme } from "./theme";
import type { Tooltip } from "./tooltip";

/** The spans that the smoothing slider offers, in steps. */
export const SPANS = [0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5];

// Room at both ends, so that the first and last points are not cut in half.
const MARGIN = 0.012;
const NARROWEST_STEPS = 2;

export interface Drawable {
  /** Reads the layout, and says whether any of this lies within `visible`. */
  measure(visible: DOMRect): boolean;
  /** Paints canvases. */
  draw?(): void;
  /** Changes elements, once all canvases are painted. */
  settle?(): void;
  showCursor?(position: number | undefined): void;
}

export class Stage {
  theme = currentTheme();
  /** Where the pointer is on the shared axis. */
  cursor: number | undefined;
  /** A line to bring forward, by name. */
  spotlight: string | undefined;
  /** The steps that the open tab shows, if it does not share the others' zoom. */
  focus: Range | undefined;
  #queued: Drawable[] = [];
  #drawn: Drawable[] = [];

  constructor(
    readonly state: State,
    readonly tooltip: Tooltip,
    private readonly timelines: () => Timeline[],
    /** Asks for a redraw at the next frame. */
    readonly refresh: () => void,
    private readonly onChoice: () => void,
    /** Aborted when the view closes. */
    readonly closing: AbortSignal,
  ) {}

  change(choices: Partial<State>): void {
    Object.assign(this.state, choices);
    this.onChoice();
    this.refresh();
  }

  isOn(key: string, otherwise = false): boolean {
    return this.state.switches.get(key) ?? otherwise;
  }

  turn(key: string, on: boolean): void {
    this.change({ switches: this.state.switches.set(key, on) });
  }

  has(axis: Axis): boolean {
    return axis === "step" || this.timelines().some((timeline) => timeline.has(axis));
  }

  get axis(): Axis {
    return this.has(this.state.axis) ? this.state.axis : "step";
  }

  setAxis(axis: Axis): void {
    const steps = this.#toSteps(this.state.zoom);
    this.change({ axis });
    this.change({ zoom: this.#fitted(this.#toPositions(steps)) });
  }

  /** The part of the shared axis that is shown. */
  get domain(): Range {
    return this.zoom ?? this.#extent;
  }

  /** The same, unless that is all of it. */
  get zoom(): Range | undefined {
    return this.focus ? this.#toPositions(this.zoomSteps) : this.state.zoom;
  }

  get zoomSteps(): Range | undefined {
    return this.focus ? (this.state.closeUp ?? this.focus) : this.#toSteps(this.state.zoom);
  }

  /** Whether the user has changed what the open tab shows. */
  get isZoomed(): boolean {
    return (this.focus ? this.state.closeUp : this.state.zoom) !== undefined;
  }

  zoomTo(range: Range | undefined): void {
    const zoom = this.#fitted(range);
    this.change(this.focus ? { closeUp: range && this.#toSteps(zoom ?? this.#extent) } : { zoom });
  }

  get smoothing(): number {
    const steps = this.#longest("step")?.lastStep ?? 0;
    return this.state.smoothing ?? SPANS.findLast((span) => span <= steps / 80) ?? 0;
  }

  moveCursor(position: number | undefined): void {
    this.cursor = position;
    for (const drawable of this.#drawn) drawable.showCursor?.(position);
  }

  queue(drawable: Drawable): void {
    this.#queued.push(drawable);
  }

  /** Draws what was queued and can be seen. All is measured first, to lay the page out once. */
  flush(visible: DOMRect): void {
    this.#drawn = this.#queued.filter((drawable) => drawable.measure(visible));
    this.#queued = [];
    for (const drawable of this.#drawn) drawable.draw?.();
    // Last, because a canvas cannot set a font until the page's styles are up to date.
    this.moveCursor(this.cursor);
    for (const drawable of this.#drawn) drawable.settle?.();
  }

  /** `range` within the run and not too narrow, or undefined if that is the whole run. */
  #fitted(range: Range | undefined): Range | undefined {
    if (!range) return undefined;
    const [first, last] = this.#extent;
    const steps = this.#longest(this.axis)?.lastStep || 1;
    const narrowest = this.axis === "step" ? NARROWEST_STEPS : (last - first) / steps;
    const width = Math.max(range[1] - range[0], narrowest);
    const low = clamp((range[0] + range[1] - width) / 2, first, last - width);
    return width < last - first ? [low, low + width] : undefined;
  }

  #toSteps(range: Range | undefined): Range | undefined {
    const [{ axis }, timeline] = [this, this.#longest(this.axis)];
    return range && timeline && [timeline.step(axis, range[0]), timeline.step(axis, range[1])];
  }

  #toPositions(steps: Range | undefined): Range | undefined {
    const [{ axis }, line] = [this, this.#longest(this.axis)];
    return steps && line && [line.position(axis, steps[0]), line.position(axis, steps[1])];
  }

  #longest(axis: Axis): Timeline | undefined {
    const usable = this.timelines().filter((timeline) => timeline.has(axis));
    return usable.sort((a, b) => b.lastStep - a.lastStep)[0];
  }

  get #extent(): Range {
    const { axis } = this;
    const ends = this.timelines()
      .filter((timeline) => timeline.has(axis))
      .flatMap((line) => [line.position(axis, line.firstStep), line.position(axis, line.lastStep)]);
    let [low, high] = ends.length ? [Math.min(...ends), Math.max(...ends)] : [0, 0];
    if (low === high) return [Math.max(low - 1, 0), high + 1];
    if (low < high / 50) low = 0;
    // In a very short run, half a step: the width of its first and last heatmap columns.
    const margin = Math.max((high - low) * MARGIN, axis === "step" ? 0.5 : 0);
    return [low - margin, high + margin];
  }
}
