/** The comparison that nbmonitor/view/comparison_publisher.py publishes. */

import { comparisonView } from "./comparison";
import { type Comparison, type ComparisonHeader, readComparison } from "./data/comparison";
import { type Frames, Inbox, type Pulse } from "./data/inbox";
import { Kernel, type Reply } from "./data/kernel";
import type { Receiver, Transport } from "./transports/transport";
import { type Mounted, mount } from "./ui/mount";
import { decode } from "./wire";

const POLL_MILLISECONDS = 1000;

interface Progress {
  path: string;
  /** How many likely runs the server has yet to read. */
  unread: number;
  /** Why files were left out: the first of `problemCount`. */
  problems: string[];
  problemCount: number;
}

export interface Listing extends Progress {
  runs: ComparisonHeader["runs"];
}

/** It always listens, since it tells which runs there are. It draws only when it is told to. */
export class LiveComparison implements Receiver {
  listing: Listing | undefined;
  readonly #inbox = new Inbox();
  readonly #frames = new Map<string, ArrayBufferView>();
  readonly #kernel: Kernel | undefined;
  readonly #colors = { runs: new Map<string, number>(), groups: new Map<string, number>() };
  readonly #close: () => void;
  readonly #timer: ReturnType<typeof setInterval>;
  #index: ComparisonHeader | undefined;
  #shown: { comparison: Comparison; mounted: Mounted } | undefined;
  #isStale = false;
  #wasComplete = false;

  constructor(
    private readonly container: HTMLElement,
    transport: Transport,
    private readonly onNews: () => void,
    private readonly options: Pick<Comparison, "linkTo"> & { viewId?: string },
  ) {
    const { send } = transport;
    this.#kernel = send && new Kernel(send, () => this.#shown?.mounted.refresh());
    this.#close = transport.open(this);
    this.#timer = setInterval(() => {
      if (!document.hidden) send?.({ news: this.#inbox.lacksFrames ? "all" : "latest" });
    }, POLL_MILLISECONDS);
  }

  get isActive(): boolean {
    return this.#shown?.comparison.runs.some(({ status }) => status === "running") ?? true;
  }

  remove(): void {
    clearInterval(this.#timer);
    this.#close();
    this.#shown?.mounted.remove();
  }

  message(frames: Frames): void {
    const inbox = this.#inbox;
    if (!inbox.add(frames) || inbox.lacksFrames) return;
    const pulse = inbox.pulse as Pulse & Progress;
    for (const [name, bytes] of inbox.take()) {
      if (name === "index") this.#index = decode<ComparisonHeader>(bytes).data;
      this.#frames.set(name, bytes);
      this.#isStale = true;
    }
    for (const name of this.#frames.keys()) if (!(name in pulse.serials)) this.#frames.delete(name);
    this.listing = this.#index && { ...pulse, runs: this.#index.runs };
    this.onNews();
  }

  reply(reply: Reply, frame: DataView | undefined): void {
    this.#kernel?.receive(reply, frame);
  }

  died(): void {}

  /** Draws what has come. The view stays the same one, and with it all that the user chose. */
  draw(): void {
    if (!this.#index || !this.#isStale) return;
    this.#isStale = false;
    const { linkTo, viewId } = this.options;
    const comparison = { ...readComparison(this.#frames), kernel: this.#kernel, linkTo };
    this.#keepColors(comparison);
    this.#shown ??= {
      comparison,
      mounted: mount(this.container, comparisonView(comparison, viewId)),
    };
    Object.assign(this.#shown.comparison, comparison);
    this.#shown.mounted.refresh();
  }

  /** Colours go by rank until all runs have been read once. From then on, each keeps its own. */
  #keepColors({ runs, groups }: Comparison): void {
    for (const [listed, candidates] of [
      ["runs", runs],
      ["groups", groups],
    ] as const) {
      const colors = this.#colors[listed];
      if (!this.#wasComplete) colors.clear();
      for (const each of [...candidates].sort((a, b) => a.rank - b.rank)) {
        each.color = colors.get(each.id ?? each.name) ?? colors.size;
        colors.set(each.id ?? each.name, each.color);
      }
    }
    this.#wasComplete ||= !this.listing?.unread;
  }
}
