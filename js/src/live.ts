/** The dashboard of a run that is being published, over any transport. */

import { dashboard } from "./dashboard";
import { type Frames, Inbox } from "./data/inbox";
import { Kernel, type Reply } from "./data/kernel";
import { Run } from "./data/run";
import type { Source } from "./data/source";
import type { Receiver, Transport } from "./transports/transport";
import { type Mounted, mount } from "./ui/mount";

// A running publisher sends a pulse every two seconds or so.
const SILENCE_SECONDS = 8;
// After this long, replies may have been lost with the connection.
const OUTAGE_SECONDS = 4;
// A run that has ended may be continued, but seldom is.
const POLL_SECONDS = { running: 0.9, ended: 3, unanswered: 3, longest: 30 };

/** Fills `container` once there is enough to draw, and again whenever the run is replaced. */
export class LiveDashboard implements Receiver {
  readonly #inbox = new Inbox();
  readonly #source: Source = {};
  readonly #timer = setInterval(() => this.#tick(), 1000);
  readonly #close: () => void;
  #shown: { feed: string | undefined; run: Run; mounted: Mounted } | undefined;
  #heardAt = now();
  #askedAt = 0;

  constructor(
    private readonly container: HTMLElement,
    private readonly transport: Transport,
    private readonly viewId: string | null,
  ) {
    this.#close = transport.open(this);
  }

  /** Whether the run is going, or has yet to be drawn. */
  get isActive(): boolean {
    const isRunning = (this.#shown?.run.summary.status ?? "running") === "running";
    return isRunning && !this.#source.isDead;
  }

  message(frames: Frames): void {
    const inbox = this.#inbox;
    if (!inbox.add(frames) || !inbox.hasEssentials) return;
    if (now() - this.#heardAt > OUTAGE_SECONDS) this.#shown?.run.kernel?.forgetQuestions();
    this.#heardAt = now();
    const [shown, news, problem] = [this.#shown, inbox.take(), inbox.pulse?.problem];
    const hasChanged = news.size || this.#source.silence || problem !== this.#source.problem;
    Object.assign(this.#source, { silence: undefined, problem, path: inbox.pulse?.path });
    if (!shown || shown.feed !== inbox.pulse?.feed) {
      this.#show(news);
    } else if (hasChanged) {
      shown.run.receive(news);
      shown.mounted.refresh();
    }
  }

  reply(reply: Reply, frame: DataView | undefined): void {
    this.#shown?.run.kernel?.receive(reply, frame);
  }

  died(): void {
    this.#source.isDead = true;
    this.#shown?.mounted.refresh();
  }

  /** Stops listening, and leaves what is drawn. */
  close(): void {
    clearInterval(this.#timer);
    this.#close();
  }

  remove(): void {
    this.close();
    this.#shown?.mounted.remove();
  }

  #show(frames: Frames): void {
    const [run, { send }] = [new Run(), this.transport];
    run.receive(frames);
    if (send) run.kernel = new Kernel(send, () => mounted.refresh());
    const mounted = mount(this.container, dashboard(run, this.viewId, this.#source));
    this.#shown = { feed: this.#inbox.pulse?.feed, run, mounted };
  }

  #tick(): void {
    const { polls, send } = this.transport;
    const silence = now() - this.#heardAt;
    if (this.isActive && silence > SILENCE_SECONDS) {
      this.#source.silence = silence;
      this.#shown?.mounted.refresh();
    }
    if (!polls || document.hidden || !this.container.offsetWidth) return;
    // A question may have been lost, or be waiting behind a long cell with all the others.
    const patience = Math.min(Math.max(silence / 4, POLL_SECONDS.unanswered), POLL_SECONDS.longest);
    const usual = this.isActive ? POLL_SECONDS.running : POLL_SECONDS.ended;
    if (now() - this.#askedAt < (this.#askedAt > this.#heardAt ? patience : usual)) return;
    this.#askedAt = now();
    send?.({ news: this.#inbox.lacksFrames ? "all" : "latest" });
  }
}

// The wall clock goes on while a laptop sleeps.
function now(): number {
  return Date.now() / 1000;
}
