/** Passes in detail, as nbmonitor/view/evaluation_feed.py sends them. */

import { type LongInteger, parseJson } from "../json";
import { column, decode } from "../wire";
import type { Kernel } from "./kernel";

const SHELVES = Array.from({ length: 24 }, (_, number) => `passes_${number}` as const);
export const PASS_FRAMES = [...SHELVES, "passes"] as const;

/** JSON has NaN and the infinities as text. */
export type Value = number | string | null | undefined;

export function toNumber(value: Value): number | undefined {
  if (typeof value !== "string") return value ?? undefined;
  return Number(value.replace("inf", "Infinity"));
}

/** nbmonitor/view/evaluation_parts.py makes a part of each entry. */
interface Part {
  /** Why the entry could not be read. */
  error?: string;
  /** By index, for the classes whose name is not that. */
  names?: Record<number, string>;
  /** The commonest class, or the mean. */
  guess?: Value;
  scores?: [title: string, result: Value, ofGuess: Value][];
}

export interface Matrix extends Part {
  counts?: number[][];
}

export interface Curve {
  class: number;
  positives: number;
  negatives: number;
  auroc: Value;
  average_precision: Value;
  error: Value;
  /** Descending. */
  thresholds: Value[];
  true_positives: number[];
  false_positives: number[];
}

export interface Classes {
  /** Of all, of which `indices` may be only the commonest. */
  count: number;
  indices: number[];
  hits: number[];
  true: number[];
  predicted: number[];
}

type Numeric = "position" | "target" | "prediction" | "confidence" | "loss";
type Further = "label" | "element" | "wrong_share" | "rank";

export interface Hardest {
  /** So many rows are the worst of the pass. The others are the worst of their confusion cell. */
  worst: number | null;
  passes: number | null;
  /** Whether any metadata is cut short. */
  cut: boolean;
  columns: Partial<Record<Numeric | Further, Value[]>> & {
    always_wrong?: (boolean | null)[];
    metadata?: (Value | LongInteger)[];
  };
}

export interface Detail extends Part {
  task?: string | null;
  examples?: number | null;
  threshold?: number | null;
  missing?: Partial<Record<"classes" | "curves" | "hardest", string>> | null;
  classes?: Classes | null;
  curves?: Curve[];
  curve_count?: number;
  hardest?: Hardest | null;
  /** Whether the file has more of it. */
  reduced?: boolean;
}

export interface Parts {
  confusion?: Matrix;
  evaluation?: Detail;
}
export type Topic = keyof Parts;

interface SentTrack {
  topic: Topic;
  phase: string | null;
  head: string | null;
  count: number;
  last: number;
  parts: [step: number, key: number][];
}

/** The passes of one name, for one head. */
export interface Subject extends Pick<SentTrack, "phase" | "head"> {
  /** By topic, how many steps have a part, and the steps whose part the view holds. */
  tracks: Partial<Record<Topic, { count: number; steps: number[] }>>;
  /** The ascending steps of `held`, and the last one. */
  steps: number[];
  held: Map<number, Parts>;
}

export function className(part: Part | undefined, index: Value): string {
  return part?.names?.[Number(index)] ?? String(index);
}

function readParts(bytes: ArrayBufferView): [name: string, part: Matrix & Detail][] {
  const { arrays } = decode(bytes);
  return [...arrays].map(([name, text]) => [name, parseJson(new TextDecoder().decode(text))]);
}

export class PassLog {
  subjects: Subject[] = [];
  #index: SentTrack[] = [];
  readonly #shelves = new Map<string, ReturnType<typeof readParts>>();
  // A part stays the same object while it is kept, so that its tables are not built again.
  #parts = new Map<number, Matrix & Detail>();

  /** Takes the frames that have changed. */
  receive(frames: ReadonlyMap<string, ArrayBufferView>): void {
    const changed = PASS_FRAMES.filter((name) => frames.get(name)?.byteLength);
    if (!changed.length) return;
    for (const name of changed) {
      const bytes = frames.get(name) as ArrayBufferView;
      if (name === "passes") this.#index = decode<SentTrack[]>(bytes).data;
      else this.#shelves.set(name, readParts(bytes));
    }
    const [shelved, before] = [new Map([...this.#shelves.values()].flat()), this.#parts];
    const subjects = new Map<string, Subject>();
    this.#parts = new Map();
    for (const { topic, phase, head, count, last, parts } of this.#index) {
      const name = JSON.stringify([phase, head]);
      const blank: Subject = { phase, head, tracks: {}, steps: [], held: new Map() };
      const subject = subjects.get(name) ?? blank;
      const steps = parts.flatMap(([step, key]) => {
        const part = before.get(key) ?? shelved.get(String(key));
        if (!part) return [];
        this.#parts.set(key, part);
        subject.held.set(step, { ...subject.held.get(step), [topic]: part });
        return [step];
      });
      subject.tracks[topic] = { count, steps };
      subject.steps = [...new Set([...subject.steps, ...steps, last])].sort((a, b) => a - b);
      subjects.set(name, subject);
    }
    this.subjects = [...subjects].sort(([a], [b]) => (a < b ? -1 : 1)).map(([, each]) => each);
  }
}

/** How many passes the run has had. */
export function passCount({ tracks, steps }: Subject): number {
  return Math.max(tracks.confusion?.count ?? 0, tracks.evaluation?.count ?? 0, steps.length);
}

/** Every step of a subject, once an idle kernel has told them. `session` is as in a query's scope. */
export function askSteps(kernel: Kernel, subject: Subject, session: unknown): number[] | undefined {
  const query = { about: "pass_steps", phase: subject.phase, head: subject.head, session } as const;
  return kernel.ask(query, passCount(subject), (frame) => [...column(decode(frame), "steps")]);
}

/** All that the file has of a pass, once an idle kernel has sent it. */
export function askParts(
  kernel: Kernel,
  { phase, head, held }: Subject,
  step: number,
  session: unknown,
): Parts | undefined {
  // A pass that is run again at its step gets new parts.
  const version = held.get(step)?.evaluation ?? held.get(step)?.confusion;
  const query = { about: "pass", phase, head, step, session } as const;
  return kernel.ask(query, version, (frame) => Object.fromEntries(readParts(frame)));
}
