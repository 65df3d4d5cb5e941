/** What the charts of one view share: the user's choices, the theme and the rulers. */

import { type Counters, MAIN } from "../data/counters";
import type { Kernel } from "../data/kernel";
import type { Axis } from "../data/timeline";
import type { Range } from "../numbers";
import { Ruler } from "./ruler";
import type { State } from "./state";
import { currentTheme } from "./theme";
import type { Tooltip } from "./tooltip";

/** Round numbers of steps: 0, 1, 2, 5, 10 and so on. */
export const SPANS = [
  0,
  ...Array.from({ length: 16 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power)).flat(),
];
// Of smoothing, unless the run is long enough for more.
const LONGEST_SPAN = 1e5;

export interface Drawable {
  /** Reads the layout, and says whether any of this lies within `visible`. */
  measure(visible: DOMRect): boolean;
  /** Paints canvases. */
  draw?(): void;
  /** Changes elements, once all canvases are painted. */
  settle?(): void;
  showCursor?(): void;
}

export class Stage {
  theme = currentTheme();
  /** A line to bring forward, by name. */
  spotlight: string | undefined;
  /** The steps that the open tab shows, if it does not share the others' zoom. */
  focus: Range | undefined;
  /** What downloads are named after, and where they get what the view lacks. */
  source: { name: string; kernel?: Kernel } = { name: "comparison" };
  readonly #rulers = new Map<string, Ruler>();
  #queued: Drawable[] = [];
  #drawn: Drawable[] = [];

  constructor(
    readonly state: State,
    readonly tooltip: Tooltip,
    readonly counters: () => Counters,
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

  /** The chosen axis, if any chart has it. */
  get axis(): Axis {
    return this.counters().has(this.state.axis) ? this.state.axis : "step";
  }

  /** The ruler of the loop's steps or, without a loop, of most series. */
  get main(): Ruler {
    return this.#ruler(MAIN);
  }

  /** The ruler of a series, under the name that it is sent by. */
  rulerOf(key: string): Ruler {
    return this.#ruler(this.counters().keyOf(key, this.axis));
  }

  /** Whether the user has changed what the open tab shows. */
  get isZoomed(): boolean {
    return this.focus ? this.state.closeUp !== undefined : this.state.zooms.size > 0;
  }

  resetZoom(): void {
    this.change(this.focus ? { closeUp: undefined } : { zooms: new Map() });
  }

  /** The spans that the smoothing slider offers. */
  get spans(): number[] {
    const [first, last] = this.main.steps;
    const longest = Math.max(LONGEST_SPAN, (last - first) / 10, this.state.smoothing ?? 0);
    return SPANS.filter((span) => span <= longest);
  }

  /** In the main ruler's steps. */
  get smoothing(): number {
    const [first, last] = this.main.steps;
    return this.state.smoothing ?? SPANS.findLast((span) => span <= (last - first + 1) / 80) ?? 0;
  }

  showCursors(): void {
    for (const drawable of this.#drawn) drawable.showCursor?.();
  }

  clearCursors(): void {
    for (const ruler of this.#rulers.values()) ruler.cursor = undefined;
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
    this.showCursors();
    for (const drawable of this.#drawn) drawable.settle?.();
  }

  #ruler(key: string): Ruler {
    const ruler = this.#rulers.get(key) ?? new Ruler(this, key);
    this.#rulers.set(key, ruler);
    return ruler;
  }
}
