/** What carries a publisher's messages to the page, and perhaps questions back. */

import type { Frames } from "../data/inbox";
import type { Query, Reply } from "../data/kernel";

/** "all" asks for the whole state again. */
export type Question = { id: string; query: Query } | { news: "latest" | "all" };

export interface Receiver {
  message(frames: Frames): void;
  reply(reply: Reply, frame: DataView | undefined): void;
  /** The publishing process has died. */
  died(): void;
}

export interface Transport {
  /** Returns the function that closes it. */
  open(receiver: Receiver): () => void;
  /** Missing where nobody would answer. */
  send?: (question: Question) => void;
  /** Whether news comes only when it is asked for. */
  polls?: boolean;
}
