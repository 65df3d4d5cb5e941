/** The frame around the panels: header, tabs, chart controls and the redraw loop. */

import type { Timeline } from "../data/timeline";
import { button } from "./controls";
import { arrange, el, onKeys, set } from "./dom";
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
}

export interface Tab {
  name: string;
  title: string;
  /** Which of the shared chart controls apply. */
  controls: "all" | "filter" | "axis" | "none";
  panel: Part;
}

export interface Content {
  header: Part;
  tabs: Tab[];
}

export interface View {
  viewId: string | null;
  state: State;
  timelines: () => Timeline[];
  build: (stage: Stage, root: HTMLElement) => Content;
}

// Keys that a focused control uses itself, and that the notebook would also act on.
const CONTROL_KEYS = /^(.|Enter|Home|End|Arrow\w+)$/;

export class Shell {
  readonly #root = el("div");
  readonly #body = set(el("div", "body"), { role: "tabpanel" });
  readonly #stop = new AbortController();
  readonly #stage: Stage;
  readonly #content: Content;
  readonly #toolbar: Toolbar;
  readonly #tabButtons = new Map<Tab, HTMLElement>();
  #frame: number | undefined;
  #wasHidden = false;

  constructor(
    private readonly host: HTMLElement,
    { viewId, state, timelines, build }: View,
  ) {
    const root = this.#root;
    // The other two classes keep MathJax from typesetting a name that holds dollar signs.
    root.className = "nbmonitor mathjax_ignore tex2jax_ignore";
    const tooltip = new Tooltip(root);
    const onChoice = () => remember(viewId, state);
    this.#stage = new Stage(state, tooltip, timelines, this.refresh, onChoice, this.#stop.signal);
    this.#content = build(this.#stage, root);
    this.#toolbar = new Toolbar(this.#stage);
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

  get #tab(): Tab | undefined {
    const { tabs } = this.#content;
    return tabs.find(({ name }) => name === this.#stage.state.tab) ?? tabs[0];
  }

  #buildTabs(): HTMLElement {
    const { tabs } = this.#content;
    const open = (tab: Tab | undefined) => {
      if (!tab) return;
      this.#stage.change({ tab: tab.name });
      this.#tabButtons.get(tab)?.focus({ preventScroll: true });
    };
    tabs.forEach((tab, index) => {
      const element = button("tab", () => open(tab), tab.title);
      this.#tabButtons.set(tab, set(element, { role: "tab", "data-tab": tab.name }));
      onKeys(element, {
        ArrowLeft: () => open(tabs.at(index - 1)),
        ArrowRight: () => open(tabs[(index + 1) % tabs.length]),
        Home: () => open(tabs[0]),
        End: () => open(tabs.at(-1)),
      });
    });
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
      stage.cursor = undefined;
      stage.tooltip.show(undefined);
    }
    for (const [each, element] of this.#tabButtons) {
      set(element, { "aria-selected": each === tab, tabindex: each === tab ? 0 : -1 });
    }
    set(this.#body, { "aria-label": tab.title });
    this.#content.header.update();
    this.#toolbar.update(tab.controls);
    tab.panel.update();
    // Measured only now that the panel has been arranged.
    const visible = this.#body.getBoundingClientRect();
    stage.flush(visible);
    // JupyterLab hides the page for less than a frame to change its theme, which no observer sees.
    if (!visible.width && !this.#wasHidden) this.refresh();
    this.#wasHidden = !visible.width;
    set(root, {
      "data-tab": tab.name,
      "data-axis": stage.axis,
      "data-zoom": stage.state.zoom?.join(),
    });
  }
}
