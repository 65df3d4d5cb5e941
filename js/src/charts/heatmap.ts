/** One statistic of every tensor over time: a row for each tensor. */

import type { Statistic } from "../data/statistics";
import { ABSENT, type Grid, NON_FINITE, type Tensors } from "../data/tensors";
import type { Timeline } from "../data/timeline";
import { inUnit } from "../format";
import { at, clamp, last, nearest, quantile, type Range } from "../numbers";
import { changeDetector, el, fill } from "../ui/dom";
import type { Stage } from "../ui/stage";
import { Card, type Heading } from "./card";
import { columnEdges, RAMP, Raster, rampColor, rgb } from "./colors";
import { type Block, blocksOf, labelled } from "./heatmap-rows";
import { describeStep, type Mark, marksNear, paintMarks } from "./marks";
import type { Scene, Size } from "./plot";
import { axisScale, linearScale, logScale, type Scale } from "./scales";
import { shorten, textWidth } from "./text";

export interface HeatmapSpec extends Heading {
  tensors: Tensors;
  grid: Grid;
  statistic: Statistic;
  /** From top to bottom. */
  names: string[];
  chosen: string | undefined;
  timeline: Timeline;
  marks: Mark[];
  onPick: (name: string, step: number) => void;
}

interface Picture {
  image: HTMLCanvasElement;
  /** For each pixel, the position in `names` of the tensor that it shows. */
  shown: Uint32Array;
}

const AXIS_HEIGHT = 30;
const LABEL_HEIGHT = 12;

export class Heatmap {
  readonly card: Card;
  readonly #changed = changeDetector();
  #picture: Picture | undefined;
  #blocks: Block[] = [];

  constructor(private readonly stage: Stage) {
    this.card = new Card(stage, "heatmap");
  }

  show(spec: HeatmapSpec): void {
    const { grid, names, statistic, tensors } = spec;
    const log = statistic.magnitude ? this.card.isLog(true) : undefined;
    this.card.show({
      ...spec,
      log,
      compose: (size) => this.#compose(spec, log ?? false, size),
      key: () => {
        const colors = colorScale(spec, log ?? false);
        const label = (i: number) => inUnit(colors.value(i / (RAMP.length - 1)), statistic.unit);
        return RAMP.map((color, i) => ({ color, label: label(i) })).filter((_, i) => i % 2 === 0);
      },
      rows: () => [
        ["tensor", ...grid.steps],
        ...names.map((name) => {
          const start = (tensors.index.get(name) ?? 0) * grid.steps.length;
          const cell = (i: number) => (grid.states[i] === ABSENT ? null : grid.values[i]);
          return [name, ...grid.steps.map((_, sample) => cell(start + sample))];
        }),
      ],
    });
  }

  #compose(spec: HeatmapSpec, log: boolean, size: Size): Scene {
    const { grid, names, timeline, statistic, marks } = spec;
    const { axis, domain, theme } = this.stage;
    const height = size.height - AXIS_HEIGHT;
    const rows = clamp(height, 1, names.length);
    if (this.#changed(grid, names, log, height, theme) || !this.#picture) {
      const colors = colorScale(spec, log);
      this.#picture = paint(spec, colors, rows, theme.error);
      this.#blocks = blocksOf(names, height / LABEL_HEIGHT);
      this.#showKey(colors, spec);
    }
    const { image, shown } = this.#picture;
    const x = axisScale(axis, domain);
    const centres = grid.steps.map((step) => x.position(timeline.position(axis, step)));
    const cellAt = (across: number, up: number) => {
      const sample = nearest(centres, across);
      const row = clamp(Math.floor((1 - up) * rows), 0, rows - 1);
      const name = names[at(shown, row * centres.length + sample)] ?? "";
      const cell = (spec.tensors.index.get(name) ?? 0) * centres.length + sample;
      return { name, step: at(grid.steps, sample), cell };
    };
    const edge = (row: number) => 1 - row / names.length;
    const named = labelled(this.#blocks, (LABEL_HEIGHT / height) * names.length);
    const widest = Math.max(...named.map(({ name }) => textWidth(name)));
    const gutter = Math.round(clamp(widest + 18, 52, size.width * 0.3));
    const labels = named.map(({ name, from, to }) => {
      return { position: edge((from + to) / 2), label: shorten(name, gutter - 12) };
    });
    const chosen = names.indexOf(spec.chosen ?? "");
    const edges = columnEdges(centres);
    const [left, right] = [Math.max(at(edges, 0), 0), Math.min(last(edges), 1)];
    return {
      x,
      y: { ...linearScale([0, 1]), ticks: () => labels },
      shared: true,
      grid: false,
      gutter,

      rowHeight: 1 / rows,
      over: (painter) => {
        painter.rectangle(left, right, 0, 1, theme.grid);
        painter.columns(image, edges);
        for (const { from, to } of this.#blocks) {
          if (((to - from) / names.length) * height < 8) continue;
          for (const row of [from, to]) painter.rectangle(0, 1, edge(row), edge(row), theme.card);
        }
        if (chosen >= 0) painter.outline(left, right, edge(chosen + 1), edge(chosen));
        paintMarks(painter, x, marks, true);
      },
      probe: (across, up) => {
        const { name, step, cell } = cellAt(across, up);
        const state = grid.states[cell];
        const value = state === ABSENT ? "not recorded" : inUnit(grid.values[cell], statistic.unit);
        const notes = state === NON_FINITE ? ["Holds NaN or infinity."] : [];
        return {
          title: name,
          rows: [{ label: describeStep(this.stage, timeline, step), value }],
          notes: [...notes, ...marksNear(x, marks, across)],
        };
      },
      pick: (across, up) => {
        const { name, step } = cellAt(across, up);
        spec.onPick(name, step);
      },
    };
  }

  #showKey(colors: Scale, { grid }: HeatmapSpec): void {
    const { theme } = this.stage;
    const labels = colors.ticks(6).map(({ position, label }) => {
      const element = el("span", "", label);
      element.style.left = `${position * 100}%`;
      return element;
    });
    const ramp = el("div", "ramp", ...labels);
    ramp.style.setProperty("--nbm-ramp", `linear-gradient(to right, ${RAMP.join()})`);
    const special = (color: string, text: string) => {
      const chip = el("span", "chip");
      chip.style.background = color;
      return el("span", "key-item", chip, text);
    };
    const undefinedAt = (value: number, i: number) =>
      Number.isNaN(value) && grid.states[i] !== NON_FINITE;
    fill(
      this.card.foot,
      ramp,
      grid.states.includes(NON_FINITE) && special(theme.error, "NaN or ∞"),
      grid.values.some(undefinedAt) && special(theme.grid, "no value"),
    );
  }
}

/** Colours span all but the outermost values, so that one outlier does not flatten the rest. */
function colorScale({ grid, statistic }: HeatmapSpec, log: boolean): Scale {
  if (statistic.colors) return linearScale(statistic.colors, statistic.unit);
  const sample: number[] = [];
  // An odd stride, so that it seldom falls in step with the rows.
  const stride = Math.floor(grid.values.length / 4000) | 1;
  for (let i = 0; i < grid.values.length; i += stride) {
    const value = at(grid.values, i);
    if (Number.isFinite(value) && (!log || value > 0)) sample.push(value);
  }
  const sorted = new Float64Array(sample).sort();
  let range: Range = sorted.length ? [quantile(sorted, 0.02), quantile(sorted, 0.98)] : [1, 1];
  const [low] = range;
  if (low === range[1]) range = log ? [low / 10, low * 10] : [low, low + (Math.abs(low) || 1)];
  return (log ? logScale : linearScale)(range, statistic.unit);
}

/** Where tensors must share a row of pixels, it shows the one that stands out most. */
function paint(spec: HeatmapSpec, colors: Scale, rows: number, alarm: string): Picture {
  const { grid, names, tensors } = spec;
  const columns = grid.steps.length;
  const starts = names.map((name) => (tensors.index.get(name) ?? 0) * columns);
  const raster = new Raster(columns, rows);
  const shown = new Uint32Array(rows * columns);
  const positions = new Float64Array(names.length);
  const alarmColor = rgb(alarm);
  for (let column = 0; column < columns; column++) {
    let [sum, count] = [0, 0];
    starts.forEach((start, tensor) => {
      const position = clamp(colors.position(at(grid.values, start + column)), 0, 1);
      const broken = grid.states[start + column] === NON_FINITE;
      positions[tensor] = broken ? Number.POSITIVE_INFINITY : position;
      if (!Number.isNaN(position)) [sum, count] = [sum + position, count + 1];
    });
    const usual = count ? sum / count : 0;
    for (let row = 0; row < rows; row++) {
      const first = Math.floor((row * names.length) / rows);
      let [best, furthest] = [first, -1];
      for (let tensor = first; tensor < Math.floor(((row + 1) * names.length) / rows); tensor++) {
        const distance = Math.abs(at(positions, tensor) - usual);
        if (distance > furthest) [best, furthest] = [tensor, distance];
      }
      shown[row * columns + column] = best;
      const position = at(positions, best);
      if (furthest >= 0) raster.put(column, row, position > 1 ? alarmColor : rampColor(position));
    }
  }
  return { image: raster.toCanvas(), shown };
}
