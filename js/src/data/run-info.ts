/** The JSON of nbmonitor/view/run_info.py. A run file may lack any key of its entries. */

import type { Kind } from "./tensors";

type Maybe<T> = { [Key in keyof T]?: T[Key] | null };

export type Status = "running" | "finished" | "interrupted" | "failed" | "killed";
export type Severity = "error" | "warning" | "note";
export type Settings = Record<string, unknown>;

export type Session = Maybe<{
  run_id: string;
  started: number;
  process_id: number;
  host: string;
  os: string;
  architecture: string;
  python: string;
  torch: string;
  nbmonitor: string;
  backends: Settings;
  default_dtype: string;
  processors: Maybe<{ name: string; logical: number; physical: number }>;
  memory_bytes: number;
  devices: Maybe<{ id: string; name: string; capacity_bytes: number }>[];
  environment: Settings;
  config: Settings;
  settings: Settings;
  ranks: Maybe<{ rank: number; host: string; process_id: number }>[];
}>;

export type Module = { name: string } & Maybe<{
  type: string;
  parameter_count: number;
  outputs: unknown[];
  why_no_outputs: string;
  order: number;
}>;

export type Parameter = { name: string } & Maybe<{
  shape: number[];
  count: number;
  dtype: string;
  trainable: boolean;
  group: string;
  /** The further names of a tied parameter. */
  aliases: string[];
}>;

export type Model = Maybe<{
  class: string;
  modules: Module[];
  parameters: Parameter[];
  optimizers: Maybe<{
    name: string;
    type: string;
    groups: Maybe<{ name: string; settings: Settings }>[];
  }>[];
}>;

export interface Structure {
  name: string;
  session: Session;
  sessions: ({ step: number } & Maybe<{ started: number; host: string }>)[];
  model: Model;
}

export interface Finding {
  rule: string;
  severity: Severity;
  step: number;
  subject: string | null;
  message: string;
  advice: string;
}

/** nbmonitor/incidents.py describes the fields. The metadata is text here. */
export type Incident = {
  step: number;
  kind: string;
  subject: string | null;
  message: string;
  evidence: Maybe<{
    where: string;
    name: string;
    argument: string;
    example: number;
    examples: number;
    operator: string;
    in_backward: boolean;
    update_step: number;
    reason: string;
    kind: Kind;
    tensor: string;
    value: unknown;
    usual: unknown;
    layers: Record<string, unknown>;
  }>;
} & Maybe<{ micro_batch: number; rank: number; metadata: string }>;

export type Gap = { step: number } & Maybe<{
  what: string;
  name: string;
  reason: string;
  last_step: number;
}>;

type Seconds = number | null;

export type Operator = [
  name: string | null,
  calls: number | null,
  ownCpu: Seconds,
  cpu: Seconds,
  ownDevice: Seconds,
  device: Seconds,
];

/** nbmonitor/view/profiles.py makes it. It lists the slowest of `count` operators. */
export interface Profile {
  step: number;
  seconds: Seconds;
  count: number;
  self_cpu_seconds: number;
  self_device_seconds: number;
  operators: Operator[];
}

export interface Batch {
  step: number;
  text: string;
}

export interface Notes {
  gaps: Gap[];
  labels: Maybe<{ about: string; text: string }>[];
  profiles: Profile[];
  findings: Finding[];
  finding_count: number;
  incidents: Incident[];
  incident_count: number;
  batches: Batch[];
}

/** nbmonitor/view/goal_tracker.py finds the best among all points, of which a page may lack some. */
export interface Goal {
  series: string;
  direction: "min" | "max" | null;
  by_default: boolean;
  /** The epoch is the loop's number. A step's training loss has no best. */
  best: { value: number; step: number; epoch: number | null; own_step: boolean } | null;
}

export interface Summary {
  goal?: Goal;
  step: number;
  status: Status;
  error: string | null;
  /** From each step on, what to add to the clock's seconds to get the Unix time. */
  clock?: [step: number, offset: number][];
  progress: Maybe<{
    phase: string;
    epoch: number;
    last_epoch: number;
    /** The number of the run's first epoch, if that is 1, and otherwise 0. */
    epoch_base: number;
    batch: number;
    batches: number;
    fraction: number;
    seconds_left: number;
  }>;
}

export function incidentKey({ kind, step }: Incident): string {
  return `${kind} ${step}`;
}

/** The incident that a finding tells of, if there is one. */
export function incidentOf({ incidents }: Notes, { rule, step }: Finding): Incident | undefined {
  const alike = incidents.filter((incident) => incident.step === step);
  const same = alike.find(({ kind }) => kind === rule);
  return same ?? (rule.endsWith("_spike") ? alike[0] : undefined);
}

/** What gaps call the norms of every step. */
export const LAYER_NORMS = "gradient norms at every step";

/** `about` is a name, a prefix of series' names, or a noun such as "the loss". */
function concerns(about: string | null | undefined, subject: string): boolean {
  return subject === about || subject.startsWith(`${about?.replace(/^the /, "")}/`);
}

/** The gaps in any of the series, kinds, tensors or nouns named by `subjects`. */
export function gapsIn(notes: Notes, subjects: string[]): Gap[] {
  return notes.gaps.filter(({ what, name }) =>
    subjects.some((subject) => concerns(name ?? what, subject)),
  );
}

/** What to say beside `subjects`: their labels, and why anything is missing. */
export function remarksOn(notes: Notes, subjects: string[]): string {
  const labels = notes.labels
    .filter(({ about }) => subjects.some((subject) => concerns(about, subject)))
    .map(({ about, text }) => (concerns(about, subjects[0] ?? "") ? text : `${about}: ${text}`));
  const reasons = gapsIn(notes, subjects).map(({ reason }) => `Not recorded: ${reason}`);
  return [...new Set([...reasons, ...labels])].join(" · ");
}
