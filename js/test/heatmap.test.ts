import { expect, test } from "vitest";
import { columnSpans } from "../src/charts/columns";
import {
  BLANK,
  FROZEN,
  type Looks,
  looksOf,
  NO_GRADIENT,
  NON_FINITE,
  TOP,
} from "../src/charts/heatmap-looks";
import { fitColumns, fitRows, type Strips } from "../src/charts/heatmap-pixels";
import { logScale } from "../src/charts/scales";
import { LayerNorms } from "../src/data/layer-norms";
import { blockMeans, countFlags, makeSeries } from "../src/data/series";
import { share } from "../src/format";

const [WIDTH, HEIGHT] = [200, 100];

/** Norms from step `first`, of layers whose sizes differ a billionfold. */
function normsOf(
  rows: number,
  count: number,
  norm: (row: number, step: number, usual: number) => number,
  first = 1,
): LayerNorms {
  const names = Array.from({ length: rows }, (_, row) => `layer${row}`);
  const steps = new Float64Array(count).map((_, i) => first + i);
  const values = new Float32Array(rows * count).map((_, i) =>
    norm(i % rows, first + Math.floor(i / rows), 10 ** -((i % rows) % 10)),
  );
  return new LayerNorms(names, steps, steps, values);
}

/** The columns and rows of pixels that have a look. */
function draw(norms: LayerNorms): (look: number) => { xs: number[]; ys: number[] } {
  const looks = looksOf(norms.relative, norms.names, logScale([0.2, 30]).position, 6);
  const place = (step: number) => ((step - 0.5) / norms.firsts.length) * WIDTH;
  const spans = columnSpans(norms.firsts, norms.lasts, place);
  const image = fitColumns(fitRows(looks, HEIGHT), spans, WIDTH);
  return (look) => {
    const pixels = [...image.looks.keys()].filter((pixel) => image.looks[pixel] === look);
    const distinct = (to: (pixel: number) => number) => [...new Set(pixels.map(to))];
    const xs = distinct((pixel) => Math.floor(pixel / image.height));
    return { xs, ys: distinct((pixel) => pixel % image.height).sort((a, b) => a - b) };
  };
}

test("one spike in the smallest layer and one NaN each get three pixels each way", () => {
  const where = draw(
    normsOf(500, 1000, (row, step, usual) => {
      if (row === 102 && step === 752) return Number.NaN;
      return row === 259 && step === 252 ? 100 * usual : usual;
    }),
  );
  expect(where(TOP)).toEqual({ xs: [49, 50, 51], ys: [50, 51, 52] });
  expect(where(NON_FINITE)).toEqual({ xs: [149, 150, 151], ys: [19, 20, 21] });
  expect(where(BLANK).xs).toEqual([]);
});

test("a stretch of NaN begins at its step, and spreads over no frozen layer", () => {
  const where = draw(normsOf(100, 200, (row, step) => (row === 7 ? -2 : step > 120 ? 0 / 0 : 1)));
  expect(Math.min(...where(NON_FINITE).xs)).toBe(120);
  expect([where(FROZEN).xs.length, where(FROZEN).ys]).toEqual([WIDTH, [7]]);
});

test("idle layers show in shared pixels, and leave room for those that learn", () => {
  const few = draw(
    normsOf(582, 1000, (row, step, usual) => {
      if (row === 50 && step === 502) return -1;
      return row % 125 === 20 ? -2 : usual;
    }),
  );
  expect(few(FROZEN).ys).toHaveLength(5);
  expect(few(NO_GRADIENT)).toEqual({ xs: [100], ys: [8] });
  const adapters = draw(normsOf(600, 200, (row, _, usual) => (row % 3 ? -2 : usual)));
  expect(adapters(FROZEN).ys).toHaveLength(HEIGHT / 2);
});

test("a sample covers its own step, or four pixels, however far away the next is", () => {
  const steps = [10, 11, 70, 300];
  const spans = (pixels: number) => columnSpans(steps, steps, (step) => step * pixels);
  expect(spans(10)).toEqual([
    [95, 105],
    [105, 115],
    [695, 705],
    [2995, 3005],
  ]);
  expect(spans(1)).toEqual([
    [8, 11],
    [11, 13],
    [68, 72],
    [298, 302],
  ]);
});

test("a spike is measured against the steps before it, and hardly raises the usual", () => {
  const norms = normsOf(
    1,
    400,
    (_, step) => (step === 300 ? 50 : 1) * (step < 100 ? 1000 : 1) * 0.5,
  );
  const ratios = Array.from(norms.relative.ratios ?? []);
  expect(ratios[50]).toBe(1);
  expect(ratios[299]).toBeGreaterThan(45);
  expect(ratios[300]).toBeGreaterThan(0.85);
});

test("a live heatmap that reuses its base is the same as one drawn anew", () => {
  const norm = (row: number, step: number) =>
    row === 3 && step < 55 ? -2 : 1.1 + Math.sin(row * step);
  const [base, whole] = [normsOf(300, 50, norm), normsOf(300, 70, norm)];
  const paint = (norms: LayerNorms, before?: { looks: Looks; strips: Strips }) => {
    const looks = looksOf(norms.relative, norms.names, Math.sqrt, 0.9, before?.looks);
    return { looks, strips: fitRows(looks, HEIGHT, before?.strips) };
  };
  const joined = base.with(normsOf(300, 20, norm, 51));
  const reused = paint(joined, paint(base.with(normsOf(300, 3, () => 1e9, 51))));
  expect(reused.looks.kept).toBe(50);
  expect(joined.relative.ratios).toEqual(whole.relative.ratios);
  const anew = paint(whole);
  const differing = reused.looks.looks.filter(
    (look, i) => Math.abs(look - (anew.looks.looks[i] ?? 0)) > 2,
  );
  expect(differing).toHaveLength(0);
  expect(reused.strips).toEqual(fitRows(reused.looks, HEIGHT));
});

test("detail replaces every column that it touches", () => {
  const wide = (steps: number[]) => new Float64Array(steps);
  const coarse = new LayerNorms(
    ["a", "layer0"],
    wide([1, 11, 21]),
    wide([10, 20, 30]),
    new Float32Array(6),
  );
  const joined = coarse.with(normsOf(1, 2, (_, step) => step, 14));
  expect([[...joined.firsts], [...joined.lasts]]).toEqual([
    [1, 14, 15, 21],
    [10, 14, 15, 30],
  ]);
  expect(Array.from(joined.cells.values)).toEqual([0, 0, -3, 14, -3, 15, 0, 0]);
  expect([coarse.lacksDetail([14, 15]), joined.lacksDetail([14, 15])]).toEqual([true, false]);
});

test("the share of clipped steps counts the steps behind each thinned point", () => {
  const [means, weights] = [Float64Array.of(0.01, 0.5, 1), Float64Array.of(100, 10, 2)];
  const flags = { ...makeSeries([100, 110, 112], [1, 0, 1]), means, weights, thinned: true };
  expect(countFlags(flags)).toEqual([8, 112]);
  expect([...blockMeans(flags, 50).values]).toEqual([0.01, 7 / 12]);
  expect([share(8, 112), share(1, 1e6), share(1e6 - 1, 1e6)]).toEqual([
    "7.14%",
    "0.0001%",
    "over 99.9%",
  ]);
});
