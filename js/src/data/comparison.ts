/** Several runs and their results, as nbmonitor/view/comparison_frames.py sends them. */

import { COLLATOR, literal } from "../format";
import { jsonText, numeric } from "../json";
import { decode } from "../wire";
import { Counters, type Timelines } from "./counters";
import type { Frames } from "./inbox";
import type { Kernel } from "./kernel";
import { recorded } from "./run";
import type { Status } from "./run-info";
import { Schema, type SentSchema } from "./schema";
import { readTable, type Series, type TableHeader } from "./series";

/** JSON has no NaN or infinity, so they come as text. */
type Sent = number | "nan" | "inf" | "-inf";

export interface Measure {
  which: "best" | "final";
  series: string;
  /** 1 if higher is better, -1 if lower is, 0 if neither. */
  direction: number;
}

export interface ComparisonHeader {
  schema: SentSchema;
  keys: string[];
  measures: Measure[];
  ranking: number | null;
  runs: {
    id: string;
    name: string;
    /** For each key, its value in a list, which is empty if the run lacks the key. */
    config: unknown[][];
    replacedBy: string | null;
  }[];
  groupBy: string[];
}

interface Standings {
  /** What the order is by, in words. */
  basis: string;
  /** The runs' ids, best first. So are the groups. */
  order: string[];
  groups: {
    values: unknown[];
    counted: string[];
    leftOut: string[];
    reasons: Record<string, number>;
    nanEndings: number;
    isDepleted: boolean;
    summaries: ([Sent, Sent] | null)[];
  }[];
  verdicts: Record<Listed, { hasWinner: boolean; caveats: string[] }>;
}

export type Listed = "runs" | "groups";

/** The header of a run's own frame. */
interface RunHeader extends TableHeader {
  version: string;
  status: Status;
  steps: number;
  endedInNan: boolean;
  goalSeries: string | null;
  bestStep: number | null;
  bestEpoch: number | null;
  /** By the measures' titles. */
  results: Record<string, Sent>;
}

/** A run, or a group of runs. */
export interface Candidate {
  /** A run's name in its frame, and in questions. */
  id?: string;
  /** Changes when a run's earlier points no longer hold. */
  version?: string;
  name: string;
  /** Its place in the palette. */
  color: number;
  /** Its place in the standings, from 0. */
  rank: number;
  status?: Status;
  endedInNan?: boolean;
  /** Of an earlier attempt, the name of the run that stands in its place. */
  replacedBy?: string | null;
  /** Its own name for the series that ranks the runs. */
  goalSeries?: string;
  bestStep?: number;
  bestEpoch?: number;
  /** A group's runs that are not behind its figures, and how many for each reason. */
  leftOut?: string[];
  reasons?: Record<string, number>;
  /** How many of a group's runs ended in NaN, counted or not. */
  nanEndings?: number;
  /** Whether a group lost half its runs or more, and so ranks below those that did not. */
  isDepleted?: boolean;
  /** Its steps, or the number of runs behind its figures. */
  size: number;
  /** For each key, the values that its runs have. */
  config: unknown[][];
  values: (number | undefined)[];
  spreads?: (number | undefined)[];
  timelines: Timelines;
  series: Map<string, Series>;
  band?: [low: Map<string, Series>, high: Map<string, Series>];
}

export interface Comparison
  extends Omit<ComparisonHeader, "schema" | "runs">,
    Pick<Standings, "basis" | "verdicts"> {
  schema: Schema;
  counters: Counters;
  runs: Candidate[];
  groups: Candidate[];
  /** The frame of layers that a saved copy has. */
  layers?: ArrayBufferView;
  /** Where the runs' files can be asked for detail. */
  kernel?: Kernel;
  /** The address of a run's dashboard, where it has one. */
  linkTo?: (id: string) => string;
}

export function titleOf({ which, series }: Measure): string {
  return `${which} ${series}`;
}

/** A run's status, and what else is amiss with it. */
export function stateOf({ status, endedInNan, replacedBy }: Candidate): string {
  return [status, endedInNan && "ended in NaN", replacedBy && "earlier attempt"]
    .filter(Boolean)
    .join(", ");
}

/** What all of a candidate's lines share. */
export function lineOf(candidate: Candidate) {
  const { name, color, rank } = candidate;
  return { name, label: name, color, rank, status: stateOf(candidate) || undefined };
}

function received(value: Sent | null | undefined): number | undefined {
  return typeof value === "string"
    ? Number(value.replace("inf", "Infinity"))
    : (value ?? undefined);
}

// An update brings few frames, and the others need not be decoded again.
const decoded = new WeakMap<ArrayBufferView, { header: RunHeader; table: Map<string, Series> }>();

function readCurves(bytes: ArrayBufferView | undefined) {
  if (bytes && !decoded.has(bytes)) {
    const frame = decode<RunHeader>(bytes);
    decoded.set(bytes, { header: frame.data, table: readTable(frame) });
  }
  return bytes && decoded.get(bytes);
}

export function readComparison(frames: Frames): Comparison {
  const read = <Data>(name: string) => decode<Data>(frames.get(name) as ArrayBufferView).data;
  const [data, standings] = [read<ComparisonHeader>("index"), read<Standings>("standings")];
  const table = (name: string): Map<string, Series> =>
    readCurves(frames.get(name))?.table ?? new Map();
  const schema = new Schema(data.schema);
  // A group's frames are named after its first run.
  const tables = [
    ...data.runs.map(({ id }) => table(`run ${id}`)),
    ...standings.groups.map(({ counted }) => table(`mean ${counted[0]}`)),
  ];
  const counters = new Counters(tables.map((table) => ({ table })));
  const curves = (number: number) => ({
    timelines: counters.runs[number] as Timelines,
    series: recorded(tables[number] ?? new Map()),
  });
  const ranks = new Map(standings.order.map((id, rank) => [id, rank]));
  const runs = data.runs.map((run, number): Candidate => {
    const header = readCurves(frames.get(`run ${run.id}`))?.header;
    const rank = ranks.get(run.id) ?? number;
    return {
      ...run,
      rank,
      // The best get the first and clearest colours.
      color: rank,
      version: header?.version,
      status: header?.status,
      endedInNan: header?.endedInNan,
      goalSeries: header?.goalSeries ?? undefined,
      bestStep: header?.bestStep ?? undefined,
      bestEpoch: header?.bestEpoch ?? undefined,
      size: header?.steps ?? 0,
      values: data.measures.map((measure) => received(header?.results[titleOf(measure)])),
      ...curves(number),
    };
  });
  const byId = new Map(runs.map((run) => [run.id, run]));
  const groups = standings.groups.map((group, rank): Candidate => {
    const { values, counted, leftOut, reasons, nanEndings, isDepleted, summaries } = group;
    const distinct = (key: number) => {
      const members = counted.length ? counted : leftOut;
      const all = members.flatMap((id) => byId.get(id)?.config[key] ?? []);
      return [...new Map(all.map((each) => [jsonText(each), each])).values()];
    };
    return {
      name: data.groupBy.map((key, index) => `${key} = ${literal(values[index])}`).join(", "),
      rank,
      color: rank,
      size: counted.length,
      leftOut,
      reasons,
      nanEndings,
      isDepleted,
      endedInNan: counted.some((id) => byId.get(id)?.endedInNan),
      goalSeries: byId.get(counted[0])?.goalSeries,
      config: data.keys.map((_, key) => distinct(key)),
      values: summaries.map((summary) => received(summary?.[0])),
      spreads: summaries.map((summary) => received(summary?.[1])),
      band: [recorded(table(`low ${counted[0]}`)), recorded(table(`high ${counted[0]}`))],
      ...curves(runs.length + rank),
    };
  });
  const { basis, verdicts } = standings;
  return { ...data, basis, verdicts, schema, counters, runs, groups, layers: frames.get("layers") };
}

/** Sorts numbers by size and the rest as text. What is missing or NaN comes last either way. */
export function sortedBy<Row>(
  rows: Row[],
  value: (row: Row) => unknown,
  descending: boolean,
): Row[] {
  const missing = (item: unknown) => Number(item === undefined || Number.isNaN(item));
  return [...rows].sort((first, second) => {
    const [a, b] = [value(first), value(second)];
    if (missing(a) || missing(b)) return missing(a) - missing(b);
    const [x, y] = [numeric(a), numeric(b)];
    const order =
      x !== undefined && y !== undefined
        ? Number(x > y) - Number(x < y)
        : COLLATOR.compare(literal(a), literal(b));
    return descending ? -order : order;
  });
}

/** The candidate with the best value of a measure, if one has a finite value. */
export function winner(
  candidates: Candidate[],
  measures: Measure[],
  index: number,
): Candidate | undefined {
  const direction = measures[index]?.direction;
  const finite = candidates.filter(
    ({ values, replacedBy }) => Number.isFinite(values[index]) && !replacedBy,
  );
  if (!direction) return undefined;
  const ranked = sortedBy(finite, ({ values }) => values[index], direction > 0);
  return ranked.find(({ isDepleted }) => !isDepleted) ?? ranked[0];
}
