/** Questions to the kernel, which nbmonitor/view/queries.py answers when it is idle. */

export interface Query {
  about: "series" | "tensor" | "heatmap" | "norms" | "batch" | "media" | "media_steps";
  /** Tells apart questions of one kind whose answers are all wanted. */
  topic?: string;
  [key: string]: unknown;
}

export interface Reply {
  id?: string;
  error?: string;
}

interface Topic {
  /** A busy kernel answers late, so each topic has at most one question on its way. */
  waiting?: {
    id: string;
    since: number;
    key: string;
    version: unknown;
    read: (frame: DataView) => unknown;
  };
  answered?: { key: string; version: unknown; value: unknown };
}

// A kernel that takes longer than this is busy, perhaps with training that an old answer would hide.
const PATIENCE_MILLISECONDS = 3000;

export class Kernel {
  /** Why the last question failed, if it did. */
  problem: string | undefined;
  readonly #topics = new Map<string, Topic>();

  constructor(
    private readonly send: (message: { id: string; query: Query }) => void,
    private readonly onAnswer: () => void,
  ) {}

  /**
   * The answer to `query` if it has come; otherwise asks. When `version` changes it asks again, and
   * gives the old answer for a short while.
   */
  ask<Value>(query: Query, version: unknown, read: (frame: DataView) => Value): Value | undefined {
    const name = [query.about, query.topic].join("");
    const topic = this.#topics.get(name) ?? {};
    this.#topics.set(name, topic);
    const key = JSON.stringify(query);
    const known = topic.answered?.key === key ? topic.answered : undefined;
    if (!topic.waiting && (!known || known.version !== version)) {
      // Random, because every view of a widget receives every reply.
      const id = Math.random().toString(36).slice(2);
      topic.waiting = { id, since: Date.now(), key, version, read };
      this.send({ id, query });
    }
    const overdue = Date.now() - (topic.waiting?.since ?? Number.NaN) > PATIENCE_MILLISECONDS;
    return overdue && known?.version !== version ? undefined : (known?.value as Value | undefined);
  }

  /** The connection was lost, and with it the answers that were on their way. */
  forgetQuestions(): void {
    for (const topic of this.#topics.values()) topic.waiting = undefined;
  }

  receive(reply: Reply, frame: DataView | undefined): void {
    for (const [about, topic] of this.#topics) {
      if (!topic.waiting || topic.waiting.id !== reply.id) continue;
      const { key, version, read } = topic.waiting;
      this.#topics.set(about, { answered: { key, version, value: frame && read(frame) } });
      this.problem = reply.error;
      this.onAnswer();
    }
  }
}
