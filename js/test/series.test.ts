import { expect, test } from "vitest";
import { linearScale } from "../src/charts/scales";
import {
  breakAt,
  dotted,
  nonFiniteStretches,
  project,
  trace,
  valueRange,
} from "../src/charts/traces";
import { extend, makeSeries, refine, smooth } from "../src/data/series";
import { Timeline } from "../src/data/timeline";

const { NaN: NAN, POSITIVE_INFINITY: INFINITY } = Number;
const STEPS_ONLY = new Timeline(new Map());

test("newer points supersede, fill in and follow", () => {
  const joined = extend(
    makeSeries([1, 3, 5], [1, 3, 5]),
    makeSeries([0, 3, 4, 9], [0, -3, -4, -9]),
  );
  expect([...joined.steps]).toEqual([0, 1, 3, 4, 5, 9]);
  expect([...joined.values]).toEqual([0, 1, -3, -4, 5, -9]);
});

test("detail replaces only the stretch that it covers", () => {
  const refined = refine(
    makeSeries([1, 10, 20, 30], [1, 1, 1, 1]),
    makeSeries([9, 10, 11], [2, 2, 2]),
  );
  expect([...refined.steps]).toEqual([1, 9, 10, 11, 20, 30]);
  expect([...refined.values]).toEqual([1, 2, 2, 2, 1, 1]);
});

test("smoothing has no start-up bias, and NaN and infinity do not spoil it", () => {
  const smoothed = smooth(makeSeries([1, 2, 3, 4, 5], [7, NAN, 7, INFINITY, 7]), 1000);
  expect([...smoothed].map((value) => value.toFixed(9))).toEqual(
    [7, NAN, 7, NAN, 7].map((value) => value.toFixed(9)),
  );
});

test("smoothing goes by steps, not by points", () => {
  const [, near] = smooth(makeSeries([0, 10], [0, 1]), 10);
  const [, far] = smooth(makeSeries([0, 10_000], [0, 1]), 10);
  expect(near).toBeCloseTo(1 / (1 + Math.exp(-1)), 12);
  expect(far).toBe(1);
});

test("the range is that of the finite values in view, up to the edges", () => {
  const series = makeSeries([0, 10, 20, 30, 40, 50], [1000, 100, INFINITY, -1, 4, 14]);
  const inView = trace(series, STEPS_ONLY, "step", [9, 45], 0);
  expect(valueRange([inView], [9, 45], false)).toEqual([-1, 190]);
  expect(valueRange([inView], [9, 45], true)).toEqual([4, 190]);
});

test("points that share a pixel are drawn as their lowest and highest", () => {
  const steps = Float64Array.from({ length: 1000 }, (_, step) => step);
  const values = steps.map((step) => (step === 333 ? 1 : step === 777 ? 0 : 0.5));
  const { xs, ys } = project(steps, values, linearScale([0, 1000]), linearScale([0, 1]), 10);
  expect(xs.length).toBeLessThanOrEqual(22);
  expect([xs[0], xs[ys.indexOf(1)], xs[ys.indexOf(0)], xs.at(-1)]).toEqual([
    0, 0.333, 0.777, 0.999,
  ]);
});

test("a gap breaks the line that it interrupts, but not one that was sparse anyway", () => {
  const path = (xs: number[]) => ({ xs, ys: xs.map(() => 1) });
  expect(breakAt(path([1, 2, 4, 5]), [[2.5, 3.5]]).ys).toEqual([1, 1, null, 1, 1]);
  expect(breakAt(path([0, 10]), [[2.5, 3.5]]).ys).toEqual([1, 1]);
  expect(breakAt(path([1, 2, 3, 4]), [[1.5, 3.5]]).ys).toEqual([1, 1, 1, 1]);
});

test("NaN breaks a line and is marked, and a point between two breaks gets a dot", () => {
  const inView = trace(
    makeSeries([0, 1, 2, 3, 4, 5], [1, 1, NAN, 1, INFINITY, NAN]),
    STEPS_ONLY,
    "step",
    [0, 5],
    0,
  );
  const path = project(inView.xs, inView.values, linearScale([0, 5]), linearScale([0, 2]), 100);
  expect(path.ys).toEqual([0.5, 0.5, null, 0.5, null, null]);
  expect(dotted(path, false)).toEqual([[0.6, 0.5]]);
  expect(nonFiniteStretches(inView)).toEqual([
    { from: 2, to: 2, value: NAN },
    { from: 4, to: 5, value: INFINITY },
  ]);
});
