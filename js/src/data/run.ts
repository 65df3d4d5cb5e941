/** Everything known about one run: the frames of nbmonitor/view/feed.py, decoded. */

import { isSorted, last, type Range } from "../numbers";
import { decode } from "../wire";
import { ABSENT } from "./cells";
import { Counters, type Timelines } from "./counters";
import type { Kernel } from "./kernel";
import { LayerNorms } from "./layer-norms";
import { MEDIA_FRAMES, MediaLog } from "./media";
import { PASS_FRAMES, PassLog } from "./passes";
import type { Batch, Notes, Profile, Structure, Summary } from "./run-info";
import { frozenIn } from "./sampled-cells";
import { mayBeAxis, Schema, type SentSchema, type SeriesInfo } from "./schema";
import {
  extendLazily,
  linkToFile,
  readTable,
  refine,
  type Series,
  type TableHeader,
} from "./series";
import { chartable, NORM, NORM_RATIO, usualStatistic } from "./statistics";
import { KINDS, type Kind, readKinds, type Samples, Tensors } from "./tensors";
import type { Timeline } from "./timeline";

export const FRAMES = [
  "base",
  "tail",
  "norms",
  "norms_tail",
  "structure",
  "notes",
  "latest",
  "past",
  ...PASS_FRAMES,
  ...MEDIA_FRAMES,
] as const;
type FrameName = (typeof FRAMES)[number];

const NEED_GRADIENTS: Kind[] = ["gradients", "updates"];

interface Zoomed {
  key: string;
  zoomSteps: Range | undefined;
}

type SeriesHeader = TableHeader & { schema: SentSchema };

/** The recorded series of a table, which travel behind a slash to stay apart from the clock. */
export function recorded(table: Map<string, Series>): Map<string, Series> {
  const named = [...table].filter(([name]) => name.startsWith("/"));
  return new Map(named.map(([name, series]) => [name.slice(1), series]));
}

export class Run {
  series = new Map<string, Series>();
  schema = new Schema();
  /** What each of `series` is, in their order. */
  seriesInfo: SeriesInfo[] = [];
  tensors = new Map<Kind, Tensors>();
  norms: LayerNorms | undefined;
  counters = new Counters([{ table: new Map() }]);
  readonly media = new MediaLog();
  readonly passes = new PassLog();
  summary: Summary = { step: 0, status: "running", error: null, progress: {} };
  structure: Structure = { name: "", session: {}, sessions: [], model: {} };
  notes: Notes = {
    gaps: [],
    labels: [],
    profiles: [],
    findings: [],
    finding_count: 0,
    incidents: [],
    incident_count: 0,
    batches: [],
  };
  kernel: Kernel | undefined;

  #base = new Map<string, Series>();
  #tail = new Map<string, Series>();
  #baseSchema: SentSchema = [];
  #tailSchema: SentSchema = [];
  #normsBase: LayerNorms | undefined;
  #detailedNorms: [from: LayerNorms, detail: LayerNorms, joined: LayerNorms] | undefined;
  readonly #names = new Map<Kind, { from: unknown[]; names: Set<string> }>();
  #latest = new Map<string, Samples>();
  #past = new Map<string, Samples>();
  #between: Map<string, Samples>[] = [];

  /** Takes the frames that have changed. */
  receive(frames: ReadonlyMap<string, ArrayBufferView>): void {
    const read = <Value>(name: FrameName, parse: (bytes: ArrayBufferView) => Value) => {
      const bytes = frames.get(name);
      return bytes?.byteLength ? parse(bytes) : undefined;
    };
    this.structure = read("structure", decode<Structure>)?.data ?? this.structure;
    this.notes = read("notes", decode<Notes>)?.data ?? this.notes;
    this.passes.receive(frames);

    const base = read("base", decode<SeriesHeader>);
    const tail = read("tail", decode<SeriesHeader & { summary: Summary }>);
    if (base) [this.#base, this.#baseSchema] = [readTable(base), base.data.schema];
    if (tail) [this.#tail, this.#tailSchema] = [readTable(tail), tail.data.schema];
    this.summary = tail?.data.summary ?? this.summary;
    const hasNewMedia = this.media.receive(frames);
    if (base || tail || hasNewMedia) this.#joinSeries();

    const [norms, normsTail] = [read("norms", LayerNorms.read), read("norms_tail", (it) => it)];
    this.#normsBase = norms ?? this.#normsBase;
    // A new base holds all that the tail before it did.
    if (norms || normsTail) this.#joinNorms(normsTail);

    const [latest, past] = [read("latest", readKinds), read("past", readKinds)];
    if (past) this.#between = [];
    else if (latest) this.#between.push(this.#latest);
    this.#latest = latest ?? this.#latest;
    this.#past = past ?? this.#past;
    if (latest || past) this.#joinTensors();
  }

  get name(): string {
    return this.structure.name;
  }

  get timelines(): Timelines {
    return this.counters.runs[0] as Timelines;
  }

  /** That of the loop's steps. */
  get timeline(): Timeline {
    return this.timelines.loop;
  }

  /** False for a run that is only a log: no model's numbers are missing from it. */
  get hasModel(): boolean {
    return Object.keys(this.structure.model).length > 0 || this.tensors.size > 0 || !!this.norms;
  }

  /** The series that could be the horizontal axis. */
  get axes(): string[] {
    // Most fall within their first points, which spares joining them.
    const rising = (key: string) =>
      isSorted((this.#base.get(key) ?? this.#tail.get(key))?.values ?? []);
    return this.seriesInfo
      .filter((info) => mayBeAxis(info) && rising(`/${info.name}`))
      .map(({ name }) => name)
      .filter((name) => this.counters.has(`/${name}`));
  }

  has(kind: Kind): boolean {
    return this.tensors.has(kind) || (kind === "gradients" && this.norms !== undefined);
  }

  /** A kind's statistics, in the order of the menu. */
  statistics(kind: Kind): string[] {
    const everyStep = kind === "gradients" && this.norms ? [NORM_RATIO, NORM] : [];
    return chartable([...everyStep, ...(this.tensors.get(kind)?.statistics ?? [])]);
  }

  /** The `chosen` statistic if the kind has it, or else the one to open on. */
  statistic(kind: Kind, chosen: string | undefined): string {
    const wanted = [chosen, NORM_RATIO].find(
      (name) => name && this.statistics(kind).includes(name),
    );
    return wanted ?? usualStatistic(kind);
  }

  /** A kind's tensors, and the parameters that have none of that kind, such as frozen ones. */
  names(kind: Kind): ReadonlySet<string> {
    const [own, all] = [this.tensors.get(kind)?.names, this.tensors.get("parameters")?.names];
    // Tensors are only ever added, so their number says whether the names have changed.
    const from = [own?.length, all?.length, this.norms?.names.length, this.structure];
    const known = this.#names.get(kind);
    if (known?.from.every((each, i) => each === from[i])) return known.names;
    const ofParameters = this.has(kind) && NEED_GRADIENTS.includes(kind);
    const others = all ?? frozenIn(this.structure.model);
    const measured = kind === "gradients" || !all ? (this.norms?.names ?? []) : [];
    const names = new Set([...(own ?? []), ...(ofParameters ? [...others, ...measured] : [])]);
    this.#names.set(kind, { from, names });
    return names;
  }

  /** Whether a tensor was measured at `step`, and was finite. */
  stateAt(kind: Kind, name: string, step: number): number {
    const sampled = this.tensors.get(kind)?.stateAt(name, step) ?? ABSENT;
    const norms = kind === "gradients" && sampled === ABSENT ? this.norms : undefined;
    return norms?.state(name, norms.columnAt(step)) ?? sampled;
  }

  /** The layer norms, with what the kernel can add between the `zoom` steps. */
  layerNorms(zoom: Range | undefined): LayerNorms | undefined {
    const { norms } = this;
    if (!zoom || !norms?.lacksDetail(zoom)) return norms;
    const query = { about: "norms", ...this.#scope(zoom) } as const;
    const version = Math.min(this.summary.step, query.last ?? 0);
    const detail = this.kernel?.ask(query, version, LayerNorms.read);
    if (!detail) return norms;
    if (this.#detailedNorms?.[0] !== norms || this.#detailedNorms[1] !== detail) {
      this.#detailedNorms = [norms, detail, norms.with(detail)];
    }
    return this.#detailedNorms[2];
  }

  /** The same, for a kind whose samples leave out the parameters without a gradient. */
  normsBehind(kind: Kind, zoom: Range | undefined): LayerNorms | undefined {
    return NEED_GRADIENTS.includes(kind) ? this.layerNorms(zoom) : undefined;
  }

  /** The named series, with what the kernel can add within the zoom of each one's `ruler`. */
  detailed(names: string[], ruler: (name: string) => Zoomed): Map<string, Series> {
    const thinned = names.filter((name) => this.series.get(name)?.thinned);
    let series = this.series;
    for (const each of new Set(thinned.map(ruler))) {
      const { key: topic, zoomSteps: zoom } = each;
      if (!zoom) continue;
      const wanted = thinned.filter((name) => ruler(name) === each);
      const query = { about: "series", topic, names: wanted, ...this.#scope(zoom) } as const;
      const reached = Math.max(...wanted.map((name) => last(this.series.get(name)?.steps ?? [])));
      const version = Math.min(reached, query.last ?? 0);
      const details = this.kernel?.ask(query, version, (frame) => readTable(decode(frame)));
      series = new Map(series);
      for (const [name, detail] of details ?? []) {
        series.set(name, linkToFile(refine(series.get(name) ?? detail, detail), name));
      }
    }
    return series;
  }

  /** The kinds that `name` has, with the kernel's detail of that tensor. */
  tensor(name: string, zoom: Range | undefined): Map<Kind, Tensors> {
    const query = { about: "tensor", name, ...this.#scope(zoom) } as const;
    const details = this.kernel?.ask(query, this.#version, readKinds);
    const found = new Map<Kind, Tensors>();
    for (const [kind, tensors] of this.tensors) {
      if (tensors.index.has(name)) found.set(kind, withPast(tensors, details?.get(kind)));
    }
    return found;
  }

  /** All tensors of a kind, with the kernel's detail of one statistic. */
  heatmap(kind: Kind, statistic: string, zoom: Range | undefined): Tensors | undefined {
    const tensors = this.tensors.get(kind);
    const query = { about: "heatmap", kind, statistic, ...this.#scope(zoom) } as const;
    return tensors && withPast(tensors, this.kernel?.ask<Samples>(query, this.#version, decode));
  }

  batchAt(step: number): Batch | undefined {
    const query = { about: "batch", ...this.#scope([step, step]) } as const;
    return this.kernel?.ask(query, this.#version, (frame) => decode<Batch[]>(frame).data)?.[0];
  }

  /** The profile of `step` with all its operators, and every profiled step, from the kernel. */
  profileAt(step: number): { profile: Profile | null; steps: number[] } | undefined {
    const query = { about: "profile", step, ...this.#scope(undefined) } as const;
    const read = (frame: DataView) => decode<ReturnType<Run["profileAt"]>>(frame).data;
    return this.kernel?.ask(query, this.notes.profiles.at(-1)?.step, read);
  }

  /** A query's steps, and its session: a resume may rewrite steps that were asked for before. */
  #scope(steps: Range | undefined) {
    const first = steps && Math.floor(steps[0]);
    return { first, last: steps && Math.ceil(steps[1]), session: this.structure.session.started };
  }

  /** Changes when the run has grown by a twentieth, or ended: time to read the file again. */
  get #version(): number {
    const { status, step } = this.summary;
    return status === "running" ? -Math.round(20 * Math.log1p(Math.abs(step))) : step;
  }

  #joinSeries(): void {
    const table = new Map(this.#base);
    for (const [name, newer] of this.#tail) {
      const older = table.get(name);
      table.set(name, older ? extendLazily(older, newer) : newer);
    }
    this.series = recorded(table);
    for (const [name, series] of this.series) linkToFile(series, name);
    this.schema = new Schema([...this.#baseSchema, ...this.#tailSchema]);
    this.seriesInfo = this.schema.all(this.series.keys());
    const media = this.media.tracks.map(({ key, moments }): [string, Series] => [key, moments]);
    for (const [key, moments] of media) table.set(key, moments);
    const { batch, batches, phase, epoch_base: base } = this.summary.progress;
    const training = batch && batches && (phase ?? "train") === "train";
    const source = {
      table,
      parts: [...this.#base, ...this.#tail, ...media],
      isOwn: (key: string) => this.schema.isOwn(key),
      epochShare: training ? batch / batches : undefined,
      epochBase: base ?? 0,
      clock: this.summary.clock,
    };
    this.counters = new Counters([source]);
  }

  #joinNorms(tail: ArrayBufferView | undefined): void {
    const base = this.#normsBase;
    this.norms = base && tail ? base.with(LayerNorms.read(tail, base.names)) : base;
  }

  #joinTensors(): void {
    this.tensors = new Map();
    for (const kind of KINDS) {
      const latest = this.#latest.get(kind);
      const between = this.#between.flatMap((kinds) => kinds.get(kind) ?? []);
      if (latest) this.tensors.set(kind, new Tensors(kind, latest, this.#past.get(kind), between));
    }
  }
}

// Kept, so that the grids that a `Tensors` has built last from one redraw to the next.
const joined = new WeakMap<Samples, Tensors>();

function withPast(tensors: Tensors, past: Samples | undefined): Tensors {
  if (!past) return tensors;
  const [known, { kind, latest, between }] = [joined.get(past), tensors];
  const detailed = known?.latest === latest ? known : new Tensors(kind, latest, past, between);
  joined.set(past, detailed);
  return detailed;
}
