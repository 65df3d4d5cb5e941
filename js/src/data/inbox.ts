/** Sorts out the messages of nbmonitor/view/publisher.py, of which some may have been missed. */

import { decode } from "../wire";

export type Frames = ReadonlyMap<string, ArrayBufferView>;

export interface Pulse {
  /** Changes when the frames so far no longer hold, as after a resume. */
  feed: string;
  /** The number of each frame's latest version. */
  serials: Record<string, number>;
  problem?: string | null;
  path?: string | null;
  viewId?: string;
  cell?: string | null;
}

/** What a frame adds to, and would leave a false line with any other version of. */
const BASES: Record<string, string> = { tail: "base", norms_tail: "norms" };
const ESSENTIAL = ["base", "tail", "structure"];

interface Held {
  serial: number;
  /** Until it has been taken. */
  bytes?: ArrayBufferView;
}

export function pulseOf(message: Frames): Pulse | undefined {
  const bytes = message.get("pulse");
  return bytes?.byteLength ? decode<Pulse>(bytes).data : undefined;
}

export class Inbox {
  pulse: Pulse | undefined;
  readonly #held = new Map<string, Held>();

  /** Whether it was a message at all: a widget that closes sends empty frames. */
  add(message: Frames): boolean {
    const pulse = pulseOf(message);
    if (!pulse) return false;
    if (pulse.feed !== this.pulse?.feed) this.#held.clear();
    this.pulse = pulse;
    for (const [name, serial] of Object.entries(pulse.serials)) {
      const bytes = message.get(name);
      if (bytes && this.#held.get(name)?.serial !== serial) this.#held.set(name, { serial, bytes });
    }
    return true;
  }

  /** Whether there is enough to draw the run. */
  get hasEssentials(): boolean {
    return ESSENTIAL.every((name) => this.#held.has(name)) && this.#isCurrent("base");
  }

  get lacksFrames(): boolean {
    return !Object.keys(this.pulse?.serials ?? {}).every((name) => this.#isCurrent(name));
  }

  /** The frames that have not been taken yet, except tails that wait for their base. */
  take(): Frames {
    const frames = new Map<string, ArrayBufferView>();
    for (const [name, held] of this.#held) {
      const base = BASES[name];
      if (!held.bytes || (base && !(this.#isCurrent(base) && this.#isCurrent(name)))) continue;
      frames.set(name, held.bytes);
      held.bytes = undefined;
    }
    return frames;
  }

  #isCurrent(name: string): boolean {
    return this.#held.get(name)?.serial === this.pulse?.serials[name];
  }
}
