/** The page of `nbmonitor serve`: one run's dashboard, or the comparison that links to each. */

import { plural } from "./format";
import { LiveDashboard } from "./live";
import { type Listing, LiveComparison } from "./live-comparison";
import { SocketTransport } from "./transports/socket";
import { el, refill, set, setText } from "./ui/dom";
import { applyTheme, currentTheme, watchTheme } from "./ui/theme";

/** The stylesheet, which build.mjs supplies. */
declare const STYLES: string;

const LOST =
  "The connection is lost, and is being tried again. " +
  "If the server was restarted, open the new address that it printed.";

export function showServed(): void {
  new ServedPage(document.body);
}

class ServedPage {
  readonly #back = set(el("a", "served-back"), { href: "#" });
  readonly #path = el("span", "served-path");
  readonly #reading = el("span");
  readonly #lost = set(el("div", "served-notice"), { role: "alert" });
  readonly #problemCount = el("summary");
  readonly #problemList = el("ul");
  readonly #problems = el("details", "served-notice", this.#problemCount, this.#problemList);
  readonly #message = el("div", "served-message");
  readonly #runPane = el("div", "served-pane");
  readonly #comparisonPane = el("div", "served-pane");
  readonly #transport = new SocketTransport(undefined, () => this.#update());
  readonly #comparison: LiveComparison;
  #run: { id: string; live: LiveDashboard; transport: SocketTransport } | undefined;
  #lone: string | undefined;

  constructor(parent: HTMLElement) {
    const bar = el("nav", "served-bar", this.#back, this.#path, this.#reading);
    const panes = el("main", "", this.#message, this.#runPane, this.#comparisonPane);
    const root = el("div", "served", bar, this.#lost, this.#problems, panes);
    parent.append(el("style", "", STYLES), root);
    const paint = () => applyTheme(root, currentTheme());
    watchTheme(paint, new AbortController().signal);
    paint();
    const [update, linkTo] = [() => this.#update(), (id: string) => `#run=${id}`];
    this.#comparison = new LiveComparison(this.#comparisonPane, this.#transport, update, {
      linkTo,
    });
    addEventListener("hashchange", update);
    update();
  }

  #update(): void {
    const { listing } = this.#comparison;
    const runs = listing?.runs ?? [];
    const chosen = new URLSearchParams(location.hash.slice(1)).get("run") || undefined;
    const compares = !chosen && runs.length > 1;
    // A lone run stays while its file is away, as it is when its script starts again.
    if (compares) this.#lone = undefined;
    else if (runs.length === 1 && !listing?.unread) this.#lone = runs[0]?.id;
    this.#follow(chosen ?? this.#lone);
    this.#comparisonPane.hidden = !compares;
    this.#runPane.hidden = !this.#run;
    this.#message.hidden = compares;
    if (compares) this.#comparison.draw();
    else refill(this.#message, ...this.#explain(listing));

    const name = runs.find(({ id }) => id === this.#run?.id)?.name;
    document.title = `${name ?? listing?.path ?? "Runs"} · nbmonitor`;
    this.#back.hidden = !chosen;
    setText(this.#back, runs.length > 1 ? `← All ${plural(runs.length, "run")}` : "← Back");
    setText(this.#path, listing?.path ?? "");
    setText(this.#reading, listing?.unread ? `Reading ${plural(listing.unread, "more run")}…` : "");
    this.#updateNotices(listing);
  }

  #follow(id: string | undefined): void {
    if (id === this.#run?.id) return;
    this.#run?.live.remove();
    this.#run = undefined;
    if (id === undefined) return;
    const transport = new SocketTransport(id, () => this.#update());
    this.#run = { id, transport, live: new LiveDashboard(this.#runPane, transport, `run ${id}`) };
  }

  /** What shows until a dashboard covers it. */
  #explain(listing: Listing | undefined): HTMLElement[] {
    const trouble = (this.#run?.transport ?? this.#transport).trouble;
    if (trouble && "error" in trouble) return [el("h2", "", trouble.error)];
    if (this.#run || !listing || listing.unread) return [el("p", "", "Reading…")];
    const path = JSON.stringify(`${listing.path}/first.h5`);
    return [
      el("h2", "", "No runs yet"),
      el("p", "", "Runs and TensorBoard logs in and below this folder will appear by themselves."),
      el("code", "", `nbmonitor.watch(model, optimizer, ${path})`),
    ];
  }

  #updateNotices(listing: Listing | undefined): void {
    const troubles = [this.#transport.trouble, this.#run?.transport.trouble];
    const isLost = troubles.some((trouble) => trouble && "isLost" in trouble);
    this.#lost.hidden = !isLost;
    setText(this.#lost, isLost ? LOST : "");
    const { problems = [], problemCount = 0 } = listing ?? {};
    const lead = problemCount > 1 ? `${plural(problemCount, "file")} left out` : "Left out";
    this.#problems.hidden = !problemCount;
    setText(this.#problemCount, problemCount ? `${lead}: ${problems[0]}` : "");
    refill(this.#problemList, ...problems.slice(1).map((problem) => el("li", "", problem)));
  }
}
