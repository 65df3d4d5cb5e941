/** Each parameter's gradient norm at every step, as nbmonitor/view/layer_columns.py sends it. */

import { at, last, lowerBound, quantile, type Range } from "../numbers";
import { column, decode, type Frame } from "../wire";
import { ABSENT, type Cells, FINITE, FROZEN, isThinned, NO_GRADIENT, NON_FINITE } from "./cells";
import { derive, type Excerpt } from "./excerpt";
import { joinPages, readPages } from "./pages";
import { makeSeries, type Series } from "./series";

// The states that the negative values of nbmonitor/records.py stand for, from -1 down.
const WITHOUT_NORM = [NO_GRADIENT, FROZEN, ABSENT];
const UNMEASURED = -3;

// The usual norm follows about this many columns, and no one of them pulls harder than this factor.
const MEMORY = 16;
const PULL = 3;
const OPENING = 9;

type Stretch = [norms: LayerNorms, from: number, to: number];

export class LayerNorms {
  readonly index: ReadonlyMap<string, number>;
  #cells: Cells | undefined;
  #relative: Cells | undefined;
  /** Each parameter's usual norm after the last column, once `relative` has been read. */
  #usuals: Float64Array | undefined;
  /** The columns that these begin with, for which nothing need be worked out again. */
  #base: LayerNorms | undefined;
  #track: [name: string, series: Series] | undefined;

  constructor(
    readonly names: string[],
    readonly firsts: Float64Array,
    readonly lasts: Float64Array,
    /** Column after column, with a value for each name. */
    private readonly values: Float32Array,
    readonly rounded = new Uint8Array(firsts.length),
  ) {
    this.index = new Map(names.map((name, row) => [name, row]));
  }

  /** A tail's frame names only the parameters that follow those `known`. */
  static read(bytes: ArrayBufferView, known: string[] = []): LayerNorms {
    const frame = decode<{ names: string[] }>(bytes);
    const steps = (key: string) => new Float64Array(column(frame, key));
    const exact = frame.arrays.get("values");
    const values = exact ? (exact as Float32Array) : unround(frame);
    const names = [...known, ...frame.data.names];
    const rounded = new Uint8Array(steps("firsts").length).fill(Number(!exact));
    return new LayerNorms(names, steps("firsts"), steps("lasts"), values, rounded);
  }

  /** These columns, with `other` in place of all that its steps touch. */
  with(other: LayerNorms): LayerNorms {
    if (!other.firsts.length) return this;
    const stretches: Stretch[] = [
      [this, 0, lowerBound(this.lasts, at(other.firsts, 0))],
      [other, 0, other.firsts.length],
      [this, lowerBound(this.firsts, last(other.lasts) + 1), this.firsts.length],
    ];
    const names = [...this.names, ...other.names.filter((name) => !this.index.has(name))];
    const count = stretches.reduce((sum, [, from, to]) => sum + to - from, 0);
    const [firsts, lasts] = [new Float64Array(count), new Float64Array(count)];
    const values = new Float32Array(count * names.length);
    const rounded = new Uint8Array(count);
    let offset = 0;
    for (const [part, from, to] of stretches) {
      firsts.set(part.firsts.subarray(from, to), offset);
      lasts.set(part.lasts.subarray(from, to), offset);
      rounded.set(part.rounded.subarray(from, to), offset);
      values.set(part.#valuesOf(names, from, to), offset * names.length);
      offset += to - from;
    }
    const joined = new LayerNorms(names, firsts, lasts, values, rounded);
    const follows = at(other.firsts, 0) > last(this.lasts) && names.length === this.names.length;
    if (follows && this.firsts.length >= OPENING) joined.#base = this;
    return joined;
  }

  /** Whether the file has more to say of these steps. */
  lacksDetail([first, final]: Range): boolean {
    const within = [lowerBound(this.lasts, first), lowerBound(this.firsts, final + 1)] as const;
    const [firsts, lasts] = [this.firsts.subarray(...within), this.lasts.subarray(...within)];
    return this.rounded.subarray(...within).includes(1) || isThinned({ firsts, lasts });
  }

  /** What the file has beyond this, of the parameters `names`. */
  excerpt(names: string[]): Excerpt<LayerNorms> {
    return {
      thinned: isThinned(this),
      rounded: this.rounded.includes(1),
      isWholeWithin: (steps) => !this.lacksDetail(steps),
      fetch: async (kernel) => {
        const pages = await readPages(kernel, { of: "norms", names });
        const steps = joinPages(pages, "steps");
        return new LayerNorms(names, steps, steps, new Float32Array(joinPages(pages, "values")));
      },
    };
  }

  /** For how many steps each way from `step` no column holds several. */
  detailAround(step: number): number {
    let reach = Number.POSITIVE_INFINITY;
    this.firsts.forEach((first, position) => {
      const final = at(this.lasts, position);
      if (final > first) reach = Math.min(reach, Math.max(first - step, step - final) - 1);
    });
    return reach;
  }

  /** The column that holds `step`, or -1. */
  columnAt(step: number): number {
    const found = lowerBound(this.lasts, step);
    return at(this.firsts, found) <= step ? found : -1;
  }

  state(name: string, position: number): number {
    const row = this.index.get(name) ?? Number.NaN;
    const value = position < 0 ? undefined : this.values[position * this.names.length + row];
    return value === undefined ? ABSENT : stateOf(value);
  }

  get cells(): Cells {
    const { index, firsts, lasts, values, rounded } = this;
    if (!this.#cells) {
      const states = new Uint8Array(values.length);
      const known = this.#base?.cells.states ?? [];
      states.set(known);
      for (let i = known.length; i < values.length; i++) states[i] = stateOf(values[i] as number);
      const excerpt = (names: string[]) => derive(this.excerpt(names), ({ cells }) => cells);
      this.#cells = { index, firsts, lasts, values, states, rounded, excerpt };
    }
    return this.#cells;
  }

  /** The cells, if any parameter is ever frozen or without a gradient. */
  get cellsIfIdle(): Cells | undefined {
    const { states } = this.cells;
    return states.includes(FROZEN) || states.includes(NO_GRADIENT) ? this.cells : undefined;
  }

  /** The cells with ratios, by which a spike stands out in small layers and large ones alike. */
  get relative(): Cells {
    if (!this.#relative) {
      const [base, ratios] = [this.#base?.relative, new Float32Array(this.values.length)];
      const known = base?.ratios ?? [];
      ratios.set(known);
      const usuals = this.#base ? this.#base.#usuals : undefined;
      this.#usuals = usuals?.slice() ?? new Float64Array(this.names.length);
      fillRatios(this.values.subarray(known.length), this.#usuals, ratios.subarray(known.length));
      this.#relative = { ...this.cells, ratios, base };
    }
    return this.#relative;
  }

  /** One parameter's norms, where it has any. A column of several steps is at their middle. */
  track(name: string): Series {
    if (this.#track?.[0] !== name) {
      const row = this.index.get(name) ?? Number.NaN;
      const values = this.firsts.map((_, i) => this.values[i * this.names.length + row] ?? -1);
      const steps = this.firsts.map((first, i) => Math.round((first + at(this.lasts, i)) / 2));
      const has = (_: number, i: number) => !(at(values, i) < 0);
      const series = makeSeries(steps.filter(has), values.filter(has));
      const excerpt = derive(this.excerpt([name]), (whole) => whole.track(name));
      this.#track = [name, { ...series, ...excerpt }];
    }
    return this.#track[1];
  }

  /** The stretches of steps in which a parameter has no norm, and why. */
  idleStretches(name: string): { steps: Range; state: number }[] {
    const stretches: { steps: [number, number]; state: number }[] = [];
    let before = FINITE;
    this.firsts.forEach((first, position) => {
      const [state, final] = [this.state(name, position), at(this.lasts, position)];
      const open = state === before ? stretches.at(-1) : undefined;
      before = state;
      if (state !== FROZEN && state !== NO_GRADIENT) return;
      if (open) open.steps[1] = final;
      else stretches.push({ steps: [first, final], state });
    });
    return stretches;
  }

  #valuesOf(names: string[], from: number, to: number): Float32Array {
    const width = this.names.length;
    const own = this.values.subarray(from * width, to * width);
    if (names.every((name, row) => name === this.names[row])) return own;
    const rows = names.map((name) => this.index.get(name) ?? Number.NaN);
    return new Float32Array((to - from) * names.length).map(
      (_, i) => own[Math.floor(i / rows.length) * width + at(rows, i % rows.length)] ?? UNMEASURED,
    );
  }
}

function stateOf(value: number): number {
  if (value < 0) return WITHOUT_NORM[-1 - value] ?? ABSENT;
  return value < Number.POSITIVE_INFINITY ? FINITE : NON_FINITE;
}

/** A code is the bits of a float32 after its sign. The highest codes are the negative values. */
function unround(frame: Frame<unknown>): Float32Array {
  const [high, low] = [column(frame, "high_bytes"), column(frame, "low_bytes")];
  const values = new Float32Array(high.length);
  const bits = new Uint32Array(values.buffer);
  for (let i = 0; i < high.length; i++) {
    const code = ((high[i] as number) << 8) | (low[i] as number);
    if (code > 0xfff0) values[i] = code - 0x10000;
    else bits[i] = code << 15;
  }
  return values;
}

/**
 * Each norm over its parameter's usual one, which follows the level of those before it. A spike
 * hardly moves that level, and since it looks only back, a colour stays as more steps arrive.
 */
function fillRatios(values: Float32Array, usuals: Float64Array, ratios: Float32Array): void {
  const width = usuals.length;
  for (let start = 0; start < values.length; start += width) {
    for (let row = 0; row < width; row++) {
      const value = values[start + row] as number;
      if (!isSized(value)) continue;
      const usual = usuals[row] || openingLevel(values, start + row, width);
      const ratio = value / usual;
      const change = 1 + (Math.min(ratio < 1 ? usual / value : ratio, PULL) - 1) / MEMORY;
      ratios[start + row] = ratio;
      usuals[row] = ratio < 1 ? usual / change : usual * change;
    }
  }
}

/** The median of a parameter's first few norms. Against only one, the next would often spike. */
function openingLevel(values: Float32Array, start: number, width: number): number {
  const first: number[] = [];
  for (let cell = start; cell < values.length && first.length < OPENING; cell += width) {
    if (isSized(values[cell] as number)) first.push(values[cell] as number);
  }
  return quantile(new Float64Array(first).sort(), 0.5);
}

function isSized(value: number): boolean {
  return value > 0 && value < Number.POSITIVE_INFINITY;
}
