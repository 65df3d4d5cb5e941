/** The frame around the panels: header, tabs, chart controls and the redraw loop. */

import type { Counters } from "../data/counters";
import type { Range } from "../numbers";
import { button } from "./controls";
import { arrange, el, onKeys, set } from "./dom";
import { FocusKeeper } from "./focus";
import { PlaceKeeper } from "./place";
import { Stage } from "./stage";
import { remember, type State } from "./state";
import { applyTheme, currentTheme, watchTheme } from "./theme";
import { Toolbar } from "./toolbar";
import { Tooltip } from "./tooltip";

/** The stylesheet, which build.mjs supplies. */
declare const STYLES: string;

export interface Part {
  element: HTMLElement;
  update(): void;
  /** The steps to show, for a panel that does not share the others' zoom. */
  focus?(): Range | undefined;
}

export interface Tab {
  name: string;
  title: string;
  /** Which of the shared chart controls apply. */
  controls: "all" | "filter" | "axis" | "none";
  panel: Part;
  /** Whether the run has anything for it. Otherwise it is left out. */
  applies?: () => boolean;
}

export interface Content {
  header: Part;
  tabs: Tab[];
}

export interface View {
  viewId: string | null;
  state: State;
  counters: () => Counters;
  /** The series that could be the horizontal axis. */
  axes: () => string[];
  build: (stage: Stage, root: HTMLElement) => Content;
}

// Keys that a focused control uses itself, and that the notebook would also act on.
const CONTROL_KEYS = /^(.|Enter|Home|End|Arrow\w+)$/;
// Some elements are made only by a first drawing, so a view's place is restored over a few.
const RESTORING_FRAMES = 3;

export class Shell {
  readonly #root = el("div");
  readonly #body = set(el("div", "body"), { role: "tabpanel" });
  readonly #stop = new AbortController();
  readonly #stage: Stage;
  readonly #content: Content;
  readonly #toolbar: Toolbar;
  readonly #tabButtons = new Map<Tab, HTMLElement>();
  readonly #place: PlaceKeeper;
  readonly #focus: FocusKeeper;
  #restoring = RESTORING_FRAMES;
  #frame: number | undefined;
  #wasHidden = false;

  constructor(
    private readonly host: HTMLElement,
    { viewId, state, counters, axes, build }: View,
  ) {
    const root = this.#root;
    // The other two classes keep MathJax from typesetting a name that holds dollar signs.
    root.className = "nbmonitor mathjax_ignore tex2jax_ignore";
    const tooltip = new Tooltip(root);
    const onChoice = () => remember(viewId, state);
    this.#stage = new Stage(state, tooltip, counters, this.refresh, onChoice, this.#stop.signal);
    this.#place = new PlaceKeeper(root, state.place, onChoice);
    this.#focus = new FocusKeeper(root, viewId ?? host, this.refresh, this.#stop.signal);
    this.#content = build(this.#stage, root);
    this.#toolbar = new Toolbar(this.#stage, axes);
    const bar = el("div", "bar", this.#buildTabs(), this.#toolbar.element);
    root.append(this.#content.header.element, bar, this.#body, tooltip.element);
    host.replaceChildren(el("style", "", STYLES), root);

    root.addEventListener("keydown", (event) => {
      const command = event.ctrlKey || event.metaKey || (event.shiftKey && event.key === "Enter");
      if (!command && CONTROL_KEYS.test(event.key)) event.stopPropagation();
    });
    this.#body.addEventListener("scroll", this.refresh, { passive: true });
    const resizing = new ResizeObserver(this.refresh);
    resizing.observe(this.#body);
    const { signal } = this.#stop;
    signal.addEventListener("abort", () => resizing.disconnect());
    watchTheme(() => currentTheme() !== this.#stage.theme && this.refresh(), signal);
    applyTheme(root, this.#stage.theme);
    this.#render();
  }

  readonly refresh = (): void => {
    if (!this.#stop.signal.aborted) this.#frame ??= requestAnimationFrame(() => this.#render());
  };

  destroy(): void {
    this.#stop.abort();
    if (this.#frame !== undefined) cancelAnimationFrame(this.#frame);
    this.host.replaceChildren();
  }

  get #tabs(): Tab[] {
    return this.#content.tabs.filter(({ applies }) => applies?.() ?? true);
  }

  get #tab(): Tab | undefined {
    const tabs = this.#tabs;
    return tabs.find(({ name }) => name === this.#stage.state.tab) ?? tabs[0];
  }

  #buildTabs(): HTMLElement {
    const open = (tab: Tab | undefined) => {
      if (!tab) return;
      this.#stage.change({ tab: tab.name });
      this.#tabButtons.get(tab)?.focus({ preventScroll: true });
    };
    for (const tab of this.#content.tabs) {
      const element = button("tab", () => open(tab), tab.title);
      this.#tabButtons.set(tab, set(element, { role: "tab", "data-tab": tab.name }));
      const beside = (offset: number) => (this.#tabs.indexOf(tab) + offset) % this.#tabs.length;
      onKeys(element, {
        ArrowLeft: () => open(this.#tabs.at(beside(-1))),
        ArrowRight: () => open(this.#tabs.at(beside(1))),
        Home: () => open(this.#tabs[0]),
        End: () => open(this.#tabs.at(-1)),
      });
    }
    return set(el("div", "tabs", ...this.#tabButtons.values()), { role: "tablist" });
  }

  #render(): void {
    this.#frame = undefined;
    const [stage, tab, root] = [this.#stage, this.#tab, this.#root];
    if (!tab) return;
    if (stage.theme !== currentTheme()) {
      stage.theme = currentTheme();
      applyTheme(root, stage.theme);
    }
    if (root.dataset.tab !== tab.name) {
      arrange(this.#body, [tab.panel.element]);
      this.#body.scrollTop = 0;
      stage.clearCursors();
      stage.tooltip.show(undefined);
    }
    for (const [each, element] of this.#tabButtons) {
      set(element, { "aria-selected": each === tab, tabindex: each === tab ? 0 : -1 });
      element.hidden = !this.#tabs.includes(each);
    }
    stage.focus = tab.panel.focus?.();
    set(this.#body, { "aria-label": tab.title });
    this.#content.header.update();
    this.#toolbar.update(tab.controls);
    tab.panel.update();
    // Measured only now that the panel has been arranged.
    const visible = this.#body.getBoundingClientRect();
    if (visible.width) this.#keepPlace(tab);
    stage.flush(visible);
    // JupyterLab hides the page for less than a frame to change its theme, which no observer sees.
    if (!visible.width && !this.#wasHidden) this.refresh();
    this.#wasHidden = !visible.width;
    set(root, {
      "data-tab": tab.name,
      "data-axis": stage.axis,
      "data-zoom": stage.main.zoom?.join(),
    });
  }

  #keepPlace(tab: Tab): void {
    if (this.#restoring) {
      this.#place.restore(--this.#restoring === 0);
      this.refresh();
    }
    this.#place.note();
    this.#focus.note();
    this.#focus.restore(this.#restoring ? undefined : this.#tabButtons.get(tab));
  }
}
