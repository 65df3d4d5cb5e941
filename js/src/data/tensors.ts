/** Tensor statistics and histograms, as nbmonitor/view/tensor_frames.py sends them. */

import { at, last, lowerBound } from "../numbers";
import { column, decode, type Frame, type Numbers } from "../wire";
import { ABSENT, FINITE, NON_FINITE } from "./cells";
import { derive, type Excerpt } from "./excerpt";
import type { Kernel } from "./kernel";
import { joinPages, readPages } from "./pages";
import { makeSeries, type Series } from "./series";

export const KINDS = [
  "parameters",
  "gradients",
  "updates",
  "activations",
  "activation_gradients",
] as const;
export type Kind = (typeof KINDS)[number];

type Sampled = "statistics" | "histograms";

export type Samples = Frame<{
  names: string[];
  statistics: string[];
  /** Whether the statistics have seven digits only. */
  rounded?: boolean;
  /** What the run has more samples of, and what lacks none in the zoom that this answers. */
  thinned?: Partial<Record<Sampled, boolean>>;
  whole_within?: Partial<Record<Sampled, boolean>>;
}>;

/** One statistic of every tensor. A tensor's row starts at `index * steps.length`. */
interface Grid {
  steps: number[];
  values: Float64Array;
  states: Uint8Array;
}

/** Equal bins from `low` to `high`. Counts that are not `exact` were quantised. */
export interface Histogram {
  step: number;
  low: number;
  high: number;
  counts: Float64Array;
  exact: boolean;
  /** Reads the exact counts from the file. */
  fetch?: (kernel: Kernel) => Promise<Histogram[]>;
}

export function readKinds(bytes: ArrayBufferView): Map<string, Samples> {
  return new Map([...decode(bytes).arrays].map(([kind, frame]) => [kind, decode(frame)]));
}

/**
 * The tensors of one kind: their past, carried on to the latest sample of each. The past is large
 * and seldom sent, so the samples that were the latest `between` the two fill the hole.
 */
export class Tensors {
  readonly names: string[];
  readonly index: Map<string, number>;
  readonly #pastIndex: Map<string, number>;
  // A view redraws several times for each time that the tensors change.
  readonly #grids = new Map<string, Grid>();
  readonly #tracks = new Map<string, Series>();
  readonly #histograms = new Map<string, Histogram[]>();

  constructor(
    readonly kind: Kind,
    readonly latest: Samples,
    private readonly past?: Samples,
    readonly between: readonly Samples[] = [],
  ) {
    this.names = latest.data.names;
    this.index = new Map(this.names.map((name, row) => [name, row]));
    this.#pastIndex = new Map(past?.data.names.map((name, row) => [name, row]));
  }

  /** The statistics that this kind has. */
  get statistics(): string[] {
    return this.latest.data.statistics;
  }

  /** Whether the statistic's past is here, and not only its latest value. */
  holds(statistic: string): boolean {
    return this.past?.data.statistics.includes(statistic) ?? true;
  }

  grid(statistic: string): Grid {
    return once(this.#grids, statistic, () => this.#buildGrid(statistic, this.names));
  }

  /** The steps at which a tensor was sampled. */
  steps(name: string): number[] {
    const { steps, states } = this.#statesOf(name);
    return steps.filter((_, i) => states[i] !== ABSENT);
  }

  stateAt(name: string, step: number): number {
    const { steps, states } = this.#statesOf(name);
    return states[steps.indexOf(step)] ?? ABSENT;
  }

  /**
   * One tensor's statistic, where it has one. The NaN of a healthy tensor is no fault and is left
   * out: a parameter that is all zeros has no update ratio, for one.
   */
  track(name: string, statistic: string): Series {
    return once(this.#tracks, `${statistic} ${name}`, () => {
      const { steps, values, states } = this.#buildGrid(statistic, [name]);
      const has = (_: number, i: number) => states[i] === NON_FINITE || !Number.isNaN(values[i]);
      const excerpt = derive(this.excerpt(statistic, [name]), (all) => all.track(name, statistic));
      return { ...makeSeries(steps.filter(has), values.filter(has)), ...excerpt };
    });
  }

  histograms(name: string): Histogram[] {
    return once(this.#histograms, name, () => {
      const past = this.past ? histogramsOf(this.past, this.#pastIndex.get(name)) : [];
      const row = this.index.get(name);
      const latest = [...this.between, this.latest].flatMap((frame) => histogramsOf(frame, row));
      // Of two at one step, the later holds, unless only the earlier is exact.
      const all = [...past, ...latest, ...past.filter(({ exact }) => exact)];
      for (const each of all)
        each.fetch = (kernel) => this.#fetchHistograms(kernel, name, each.step);
      return [...new Map(all.map((each) => [each.step, each])).values()].sort(
        (a, b) => a.step - b.step,
      );
    });
  }

  /** What the file has beyond this, of one statistic of the tensors `names`. */
  excerpt(statistic: string, names: string[]): Excerpt<Tensors> {
    const holds = this.holds(statistic);
    return {
      thinned: !holds || this.past?.data.thinned?.statistics,
      rounded: (holds && this.past ? this.past : this.latest).data.rounded,
      isWholeWithin: () => holds && !!this.past?.data.whole_within?.statistics,
      fetch: (kernel) => this.#fetchStatistic(kernel, statistic, names),
    };
  }

  histogramsExcerpt(name: string): Excerpt<Histogram[]> {
    return {
      thinned: this.past?.data.thinned?.histograms,
      rounded: this.histograms(name).some(({ exact }) => !exact),
      isWholeWithin: () => !!this.past?.data.whole_within?.histograms,
      fetch: (kernel) => this.#fetchHistograms(kernel, name),
    };
  }

  async #fetchStatistic(kernel: Kernel, statistic: string, wanted: string[]): Promise<Tensors> {
    const names = wanted.filter((name) => this.index.has(name));
    const pages = await readPages(kernel, { of: "statistic", kind: this.kind, statistic, names });
    const steps = joinPages(pages, "steps");
    const byTensor = (byStep: Float64Array) =>
      byStep.map((_, i) =>
        at(byStep, (i % steps.length) * names.length + Math.floor(i / steps.length)),
      );
    const arrays = new Map<string, Numbers>([
      ["steps", steps],
      ["states", byTensor(joinPages(pages, "states"))],
      [statistic, byTensor(joinPages(pages, "values"))],
    ]);
    return new Tensors(this.kind, this.latest, {
      data: { names, statistics: [statistic] },
      arrays,
    });
  }

  async #fetchHistograms(kernel: Kernel, name: string, step?: number): Promise<Histogram[]> {
    const query = { of: "histograms", kind: this.kind, name, first: step, last: step } as const;
    return (await readPages(kernel, query)).flatMap((page) => histogramsOf(page, 0));
  }

  #statesOf(name: string): Grid {
    return this.#buildGrid(this.past?.data.statistics[0] ?? "count", [name]);
  }

  #buildGrid(statistic: string, names: string[]): Grid {
    const past = this.holds(statistic) ? this.past : undefined;
    const pastSteps = past ? Array.from(column(past, "steps")) : [];
    const rows = names.map((name) => this.index.get(name) ?? -1);
    // Tensors are only ever added, so each has the same row in all of these.
    const frames = [...(past ? this.between : []), this.latest].map((frame) => ({
      steps: column(frame, "steps"),
      values: column(frame, statistic),
      nonFinite: column(frame, "non_finite"),
    }));
    const newer = frames.flatMap((frame) => rows.map((row) => at(frame.steps, row)));
    const isNewer = (step: number) => step > (pastSteps.length ? last(pastSteps) : -1);
    const steps = [...pastSteps, ...new Set(newer.filter(isNewer).sort((a, b) => a - b))];
    const values = new Float64Array(names.length * steps.length).fill(Number.NaN);
    const states = new Uint8Array(values.length);
    names.forEach((name, position) => {
      const start = position * steps.length;
      const pastRow = this.#pastIndex.get(name);
      if (past && pastRow !== undefined) {
        const stretch = [pastRow * pastSteps.length, (pastRow + 1) * pastSteps.length] as const;
        values.set(column(past, statistic).subarray(...stretch), start);
        states.set(column(past, "states").subarray(...stretch), start);
      }
      const row = at(rows, position);
      for (const frame of frames) {
        const step = at(frame.steps, row);
        const sample = lowerBound(steps, step);
        // The latest may be rounded where the past is not.
        if (steps[sample] !== step || (states[start + sample] && !past?.data.rounded)) continue;
        values[start + sample] = at(frame.values, row);
        states[start + sample] = frame.nonFinite[row] ? NON_FINITE : FINITE;
      }
    });
    return { steps, values, states };
  }
}

function once<Value>(known: Map<string, Value>, key: string, make: () => Value): Value {
  const value = known.get(key) ?? make();
  known.set(key, value);
  return value;
}

function histogramsOf(samples: Frame<unknown>, tensor: number | undefined): Histogram[] {
  const part = (name: string) => column(samples, `histogram_${name}`);
  const [tensors, widths] = [part("tensors"), part("widths")];
  const found: Histogram[] = [];
  for (let row = 0, start = 0; row < tensors.length; start += at(widths, row++)) {
    if (tensors[row] !== tensor) continue;
    const peak = at(part("peaks"), row);
    const bins = new Float64Array(part("bins").subarray(start, start + at(widths, row)));
    const fromCode = (code: number) => code && Math.max(Math.round(peak * (code / 255) ** 4), 1);
    found.push({
      step: at(part("steps"), row),
      low: at(part("lows"), row),
      high: at(part("highs"), row),
      counts: peak ? bins.map(fromCode) : bins,
      exact: !peak,
    });
  }
  return found;
}
