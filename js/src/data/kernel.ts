/** Questions to the kernel, which nbmonitor/view/queries.py answers when it is idle. */

export interface Query {
  about:
    | "series"
    | "tensor"
    | "heatmap"
    | "layer"
    | "layer_names"
    | "norms"
    | "batch"
    | "media"
    | "media_steps"
    | "page"
    | "pass"
    | "pass_steps"
    | "profile";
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

interface Request {
  id: string;
  answer: Promise<DataView>;
  resolve: (frame: DataView) => void;
  reject: (reason: Error) => void;
}

// Longer than the other, since a large file takes a while to read.
const REQUEST_MILLISECONDS = 8000;
// A kernel that takes longer than this is busy, perhaps with training that an old answer would hide.
const PATIENCE_MILLISECONDS = 3000;

export class Kernel {
  /** Why the last question failed, if it did. */
  problem: string | undefined;
  readonly #topics = new Map<string, Topic>();
  /** By their queries, so that charts which need the same share one. */
  readonly #requests = new Map<string, Request>();
  #timer: ReturnType<typeof setTimeout> | undefined;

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
      const id = newId();
      topic.waiting = { id, since: Date.now(), key, version, read };
      this.send({ id, query });
    }
    const overdue = Date.now() - (topic.waiting?.since ?? Number.NaN) > PATIENCE_MILLISECONDS;
    return overdue && known?.version !== version ? undefined : (known?.value as Value | undefined);
  }

  /** The answer to `query`, once. It fails if the kernel is silent for too long. */
  request(query: Query): Promise<DataView> {
    const key = JSON.stringify(query);
    const known = this.#requests.get(key);
    if (known) return known.answer;
    const request = { id: newId() } as Request;
    request.answer = new Promise((resolve, reject) => Object.assign(request, { resolve, reject }));
    this.#requests.set(key, request);
    this.#awaitRequests();
    this.send({ id: request.id, query });
    return request.answer;
  }

  /** The connection was lost, and with it the answers that were on their way. */
  forgetQuestions(): void {
    for (const topic of this.#topics.values()) topic.waiting = undefined;
    this.#failRequests("The connection was lost.");
  }

  receive(reply: Reply, frame: DataView | undefined): void {
    for (const [key, { id, resolve, reject }] of this.#requests) {
      if (id !== reply.id) continue;
      this.#requests.delete(key);
      this.#awaitRequests();
      if (frame) resolve(frame);
      else reject(new Error(reply.error));
    }
    for (const [about, topic] of this.#topics) {
      if (!topic.waiting || topic.waiting.id !== reply.id) continue;
      const { key, version, read } = topic.waiting;
      this.#topics.set(about, { answered: { key, version, value: frame && read(frame) } });
      this.problem = reply.error;
      this.onAnswer();
    }
  }

  /** The kernel answers in turn, so each answer renews the patience for the rest. */
  #awaitRequests(): void {
    clearTimeout(this.#timer);
    if (!this.#requests.size) return;
    this.#timer = setTimeout(() => this.#failRequests("The kernel is busy."), REQUEST_MILLISECONDS);
  }

  #failRequests(reason: string): void {
    clearTimeout(this.#timer);
    for (const { reject } of this.#requests.values()) reject(new Error(reason));
    this.#requests.clear();
  }
}

/** Random, because every view of a widget receives every reply. */
function newId(): string {
  return Math.random().toString(36).slice(2);
}
