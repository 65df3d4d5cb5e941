import { readFileSync } from "node:fs";
import { deflateSync } from "node:zlib";
import { expect, test, vi } from "vitest";
import { ABSENT, FINITE, FROZEN, NO_GRADIENT, NON_FINITE } from "../src/data/cells";
import { groupSeries } from "../src/data/grouping";
import { Kernel, type Query } from "../src/data/kernel";
import { LayerNorms } from "../src/data/layer-norms";
import { Run } from "../src/data/run";
import { smooth } from "../src/data/series";
import { jsonText, parseJson } from "../src/json";
import { decode, inflate } from "../src/wire";

// Written by tests/view/wire_fixture.py.
const FIXTURE = readFileSync(new URL("frames.bin", import.meta.url));

function load(): Run {
  const shifted = new Uint8Array(FIXTURE.length + 3);
  shifted.set(FIXTURE, 3);
  const run = new Run();
  run.receive(decode(new DataView(shifted.buffer, 3)).arrays);
  return run;
}

function must<Value>(value: Value | undefined): Value {
  if (value === undefined) throw new Error("The fixture lacks this.");
  return value;
}

test("frames at an odd offset keep NaN, infinity and doubles, and the tail supersedes", () => {
  const run = load();
  const odd = must(run.series.get("odd"));
  expect(run.structure.name).toBe("naïve 🧪");
  expect([...odd.steps]).toEqual([1, 2, 3, 4, 5]);
  expect([...odd.values]).toEqual([0.1, Number.NaN, Number.POSITIVE_INFINITY, -4, 5]);
  expect(odd.thinned).toBe(false);
});

test("training and every pass share a chart, by the latest description of each series", () => {
  const charts = groupSeries(load().seriesInfo).map(({ title, members }) => [
    title,
    ...members.map(({ label }) => label),
  ]);
  expect(charts).toEqual([
    ["Loss", "train", "validation", "test", "a/b"],
    ["Accuracy", "train", "accuracy"],
    ["F1", "validation", "test"],
    ["RMSE · age", "validation"],
    ["Loss · kl", "train", "validation"],
    ["Learning rate", "group 0", "head"],
    ...["saw", "odd", "mine/x"].map((name) => [name, name]),
    ["throughput", "train", "validation"],
    ...["__proto__", "regulariser/loss"].map((name) => [name, name]),
    ["Gradient norm", "total"],
    ["Skipped steps", "amp/skipped"],
  ]);
});

test("a saved copy inflates to the same bytes", async () => {
  const bytes = await inflate(deflateSync(FIXTURE).toString("base64"));
  expect(FIXTURE.equals(bytes)).toBe(true);
});

test("a thinned series keeps its spike, and smooths as all of its steps would", () => {
  const saw = must(load().series.get("saw"));
  expect(saw.thinned).toBe(true);
  expect(saw.values[saw.steps.indexOf(12_345)]).toBe(1000);
  const smoothed = smooth(saw, 500);
  let [sum, weight] = [0, 0];
  for (let step = 1; step <= 20_000; step++) {
    sum = sum * Math.exp(-1 / 500) + (step === 12_345 ? 1000 : step % 7);
    weight = weight * Math.exp(-1 / 500) + 1;
    const index = saw.steps.indexOf(step);
    if (index >= 0) expect(Math.abs(must(smoothed[index]) - sum / weight)).toBeLessThan(0.06);
  }
});

test("the timeline converts steps to seconds and epochs, and back", () => {
  const { timeline } = load();
  expect(timeline.position("time", 1001)).toBeCloseTo(500);
  expect(timeline.step("time", 500)).toBeCloseTo(1001);
  expect([8000, 12_000, 20_000].map((step) => timeline.position("epoch", step))).toEqual([
    1, 1.5, 2.5,
  ]);
});

test("tensors have their past, their gaps and an exact latest histogram", () => {
  const tensors = must(load().tensors.get("gradients"));
  expect([...tensors.track("w", "max").values]).toEqual([4, 8, 12]);
  expect(tensors.steps("b")).toEqual([10]);
  expect([...tensors.grid("max").states]).toEqual([
    FINITE,
    FINITE,
    FINITE,
    ABSENT,
    NON_FINITE,
    ABSENT,
  ]);
  const histograms = tensors.histograms("w");
  expect(histograms.map(({ step, high, exact }) => [step, high, exact])).toEqual([
    [1, 4, true],
    [10, 8, true],
    [20, 12, true],
  ]);
  for (const { counts } of histograms) expect([...counts]).toEqual([5, 1, 1, 1]);
});

test("samples that come while the past rests stay, and the next past repeats none", () => {
  const run = load();
  const later = decode(FIXTURE).arrays;
  const send = (name: string, step: number) =>
    run.receive(new Map([[name, must(later.get(`${name} at ${step}`))]]));
  const check = () => {
    const tensors = must(run.tensors.get("gradients"));
    expect([...tensors.track("w", "max").values]).toEqual([4, 8, 12, 30, 40]);
    expect(tensors.histograms("w").map(({ step }) => step)).toEqual([1, 10, 20, 30, 40]);
    expect([tensors.steps("b"), tensors.steps("added")]).toEqual([[10], [40, 50]]);
    expect(tensors.grid("max").steps).toEqual([1, 10, 20, 30, 40, 50]);
  };
  for (const step of [30, 40, 50]) send("latest", step);
  check();
  send("past", 50);
  check();
});

test("a busy kernel gets one question per topic, and stale or foreign answers are not used", () => {
  const sent: { id: string; query: Query }[] = [];
  const kernel = new Kernel(
    (message) => sent.push(message),
    () => {},
  );
  const ask = (first: number, version = 0) =>
    kernel.ask({ about: "series", first }, version, (frame) => frame.byteLength);
  const answer = (id: string | undefined, size: number) =>
    kernel.receive({ id }, new DataView(new ArrayBuffer(size)));
  expect([ask(1), ask(2), sent.length]).toEqual([undefined, undefined, 1]);
  answer(sent[0]?.id, 10);
  expect([ask(2), sent.length]).toEqual([undefined, 2]);
  answer("another view's", 99);
  answer(sent[1]?.id, 20);
  expect([ask(2), sent.length]).toEqual([20, 2]);
  expect([ask(2, 1), sent.length]).toEqual([20, 3]);
  vi.setSystemTime(Date.now() + 60_000);
  expect([ask(2, 1), sent.length]).toEqual([undefined, 3]);
  vi.useRealTimers();
});

test("a request fails when the kernel stays silent or the connection is lost", async () => {
  vi.useFakeTimers();
  const ids: string[] = [];
  const kernel = new Kernel(
    ({ id }) => ids.push(id),
    () => {},
  );
  const request = (first: number) => kernel.request({ about: "page", first });
  const [answered, same, late] = [request(1), request(1), request(2)];
  vi.advanceTimersByTime(7000);
  kernel.receive({ id: ids[0] }, new DataView(new ArrayBuffer(3)));
  expect([ids.length, (await answered).byteLength, same]).toEqual([2, 3, answered]);
  vi.advanceTimersByTime(9000);
  await expect(late).rejects.toThrow("busy");
  const lost = request(2);
  kernel.forgetQuestions();
  await expect(lost).rejects.toThrow("lost");
  vi.useRealTimers();
});

test("long integers keep their digits, and text that holds such digits stays text", () => {
  const text = String.raw`{"a":[-18446744073709551615,1.5e-7,7],"b":"\":9007199254740993,"}`;
  const parsed = parseJson<{ b: string }>(text);
  expect([jsonText(parsed), parsed.b]).toEqual([text, '":9007199254740993,']);
});

test("layer norms join their tail, which may name further parameters", () => {
  const norms = must(load().norms);
  const { firsts, states, values } = norms.cells;
  expect([norms.names, Array.from(firsts)]).toEqual([
    ["w", "b", "new"],
    [1, 2, 4],
  ]);
  expect([...states]).toEqual([
    ...[FINITE, FROZEN, ABSENT],
    ...[NON_FINITE, NO_GRADIENT, ABSENT],
    ...[NON_FINITE, ABSENT, FINITE],
  ]);
  expect([values[0], values[8], ...norms.rounded]).toEqual([Math.fround(0.1), 7, 0, 0, 0]);
});

test("rounded norms keep three digits, and what is not a norm stays what it is", () => {
  const { values, rounded } = LayerNorms.read(must(decode(FIXTURE).arrays.get("rounded"))).cells;
  const [zero, ...others] = Array.from(values);
  [1e-30, 0.1234567, 3.4e38].forEach((exact, i) => {
    expect(Math.abs(must(others[i]) / exact - 1)).toBeLessThan(0.002);
  });
  expect([rounded?.[0], zero, ...others.slice(3)]).toEqual([1, 0, 1 / 0, Number.NaN, -1, -2, -3]);
});
