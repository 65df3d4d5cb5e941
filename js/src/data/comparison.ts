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
  view: "comparison";
  schema: SentSchema;
  keys: string[];
  measures: Measure[];
  ranking: number | null;
  runs: {
    id: string;
    name: string;
    /** For each key, its value in a list, which is empty if the run lacks the key. */
    config: unknown[][];
  }[];
  groupBy: string | null;
  groups: { value: unknown; members: number[]; summaries: ([Sent, Sent] | null)[] }[];
}

/** The header of a run's own frame. */
interface RunHeader extends TableHeader {
  version: string;
  status: Status;
  steps: number;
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
  status?: Status;
  /** Its steps, or its number of runs. */
  size: number;
  /** For each key, the values that its runs have. */
  config: unknown[][];
  values: (number | undefined)[];
  spreads?: (number | undefined)[];
  timelines: Timelines;
  series: Map<string, Series>;
  band?: [low: Map<string, Series>, high: Map<string, Series>];
}

export interface Comparison extends Omit<ComparisonHeader, "schema" | "runs" | "groups"> {
  schema: Schema;
  counters: Counters;
  runs: Candidate[];
  groups: Candidate[];
  /** Where the runs' files can be asked for detail. */
  kernel?: Kernel;
  /** The address of a run's dashboard, where it has one. */
  linkTo?: (id: string) => string;
}

export function titleOf({ which, series }: Measure): string {
  return `${which} ${series}`;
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

export function readComparison(sent: { data: ComparisonHeader; arrays: Frames }): Comparison {
  const { data, arrays } = sent;
  const table = (name: string): Map<string, Series> =>
    readCurves(arrays.get(name))?.table ?? new Map();
  const schema = new Schema(data.schema);
  const tables = [
    ...data.runs.map(({ id }) => table(`run ${id}`)),
    ...data.groups.map((_, number) => table(`mean ${number}`)),
  ];
  const counters = new Counters(tables.map((table) => ({ table })));
  const curves = (number: number) => ({
    timelines: counters.runs[number] as Timelines,
    series: recorded(tables[number] ?? new Map()),
  });
  const runs = data.runs.map((run, color): Candidate => {
    const header = readCurves(arrays.get(`run ${run.id}`))?.header;
    return {
      ...run,
      color,
      version: header?.version,
      status: header?.status,
      size: header?.steps ?? 0,
      values: data.measures.map((measure) => received(header?.results[titleOf(measure)])),
      ...curves(color),
    };
  });
  const groups = data.groups.map(({ value, members, summaries }, color): Candidate => {
    const distinct = (key: number) => {
      const values = members.flatMap((member) => runs[member]?.config[key] ?? []);
      return [...new Map(values.map((each) => [jsonText(each), each])).values()];
    };
    return {
      name: `${data.groupBy} = ${literal(value)}`,
      color,
      size: members.length,
      config: data.keys.map((_, key) => distinct(key)),
      values: summaries.map((summary) => received(summary?.[0])),
      spreads: summaries.map((summary) => received(summary?.[1])),
      band: [recorded(table(`low ${color}`)), recorded(table(`high ${color}`))],
      ...curves(runs.length + color),
    };
  });
  // The best get the first and clearest colours.
  for (const candidates of [runs, groups]) {
    const index = data.ranking ?? -1;
    const descending = (data.measures[index]?.direction ?? 0) > 0;
    const ranked = sortedBy(candidates, ({ values }) => values[index], descending);
    for (const [place, candidate] of ranked.entries()) candidate.color = place;
  }
  return { ...data, schema, counters, runs, groups };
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
  const finite = candidates.filter(({ values }) => Number.isFinite(values[index]));
  return direction ? sortedBy(finite, ({ values }) => values[index], direction > 0)[0] : undefined;
}
