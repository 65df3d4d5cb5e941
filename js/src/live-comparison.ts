/** The comparison that nbmonitor/server/publishers.py publishes. */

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
  readonly #colors = new Map<string | undefined, number>();
  #index: ComparisonHeader | undefined;
  #shown: { comparison: Comparison; mounted: Mounted } | undefined;
  #isStale = false;
  #wasComplete = false;

  constructor(
    private readonly container: HTMLElement,
    transport: Transport,
    private readonly linkTo: (id: string) => string,
    private readonly onNews: () => void,
  ) {
    const { send } = transport;
    this.#kernel = send && new Kernel(send, () => this.#shown?.mounted.refresh());
    transport.open(this);
    setInterval(() => {
      if (!document.hidden) send?.({ news: this.#inbox.lacksFrames ? "all" : "latest" });
    }, POLL_MILLISECONDS);
  }

  message(frames: Frames): void {
    const inbox = this.#inbox;
    if (!inbox.add(frames) || inbox.lacksFrames) return;
    const pulse = inbox.pulse as Pulse & Progress;
    for (const [name, bytes] of inbox.take()) {
      if (name === "index") this.#index = decode<ComparisonHeader>(bytes).data;
      else this.#frames.set(name, bytes);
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
    const read = readComparison({ data: this.#index, arrays: this.#frames });
    const comparison = { ...read, kernel: this.#kernel, linkTo: this.linkTo };
    this.#keepColors(comparison);
    this.#shown ??= { comparison, mounted: mount(this.container, comparisonView(comparison)) };
    Object.assign(this.#shown.comparison, comparison);
    this.#shown.mounted.refresh();
  }

  /** Colours go by rank until all runs have been read once. From then on, each keeps its own. */
  #keepColors({ runs }: Comparison): void {
    const colors = this.#colors;
    if (!this.#wasComplete) colors.clear();
    this.#wasComplete ||= !this.listing?.unread;
    for (const run of [...runs].sort((a, b) => a.color - b.color)) {
      run.color = colors.get(run.id) ?? colors.size;
      colors.set(run.id, run.color);
    }
  }
}
