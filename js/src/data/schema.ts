/** What each series is, as nbmonitor/view/wire_schema.py sends it. */

export type Role =
  "loss" | "metric" | "learning_rate" | "gradient_norm" | "loss_scale" | "system" | "other";

export const TRAINING_LOSS = "loss/total";
export const UNCLIPPED_NORM = "gradient_norm/before_clipping";
export const CLIPPED = "gradient_norm/clipped";
export const SKIPPED_STEPS = "amp/skipped";

export interface SeriesInfo {
  name: string;
  role: Role;
  /** "train", "train_epoch" or a pass's name. */
  phase?: string;
  /** Series of one quantity share a chart, under its title. */
  quantity: string;
  title: string;
  /** Charts with a lower number come first. */
  order: number;
  /** Whether the user chose its steps. */
  own?: boolean;
}

/** Each description once, without its defaults, and the series that it fits. */
export type SentSchema = (Partial<Omit<SeriesInfo, "name">> & { names: string[] })[];

export class Schema {
  readonly #sent = new Map<string, SentSchema[number]>();

  /** Of two descriptions of a series, the later holds. */
  constructor(sent: SentSchema = []) {
    for (const fields of sent) for (const name of fields.names) this.#sent.set(name, fields);
  }

  of(name: string): SeriesInfo {
    const sent = this.#sent.get(name);
    const phase = sent?.phase;
    const quantity = sent?.quantity ?? withoutPrefix(name, phase);
    const title = sent?.title ?? quantity;
    return {
      name,
      role: sent?.role ?? "other",
      phase,
      quantity,
      title,
      order: sent?.order ?? 0,
      own: sent?.own,
    };
  }

  /** For a series under the name that it is sent by. */
  isOwn(key: string): boolean {
    return key.startsWith("/") && !!this.#sent.get(key.slice(1))?.own;
  }

  /** The descriptions of `names`, in their order. */
  all(names: Iterable<string>): SeriesInfo[] {
    return Array.from(names, (name) => this.of(name));
  }
}

/** Of the system's totals, only the examples are a measure of training. */
export function mayBeAxis({ name, role }: SeriesInfo): boolean {
  return role !== "system" || name === "system/total_examples";
}

export function isPass(phase: string | undefined): phase is string {
  return phase !== undefined && phase !== "train" && phase !== "train_epoch";
}

/** A phase's name, for a caption that is short of room. */
export function shortPhase(phase: string): string {
  return phase.replace("validation", "val.");
}

export function withoutPrefix(name: string, prefix: string | undefined): string {
  return prefix !== undefined && name.startsWith(`${prefix}/`)
    ? name.slice(prefix.length + 1)
    : name;
}
