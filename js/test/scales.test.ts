import { expect, test } from "vitest";
import { axisScale, fittedScale, type Scale } from "../src/charts/scales";
import { compact, duration, interval, inUnit, number } from "../src/format";

const labels = (scale: Scale, count = 6) => scale.ticks(count).map(({ label }) => label);

test("any range gets distinct ticks whose labels are their values", () => {
  const sizes = [1e-300, 1e-45, 3e-7, 0.004, 1, 77, 12_345, 4e6, 1e38, 1.7e308];
  const ranges = sizes.flatMap((size): [number, number][] => [
    [size, size],
    [size * 0.99999, size],
    [size / 3, size],
    [-size, size],
    [1e-300, size],
  ]);
  for (const range of ranges) {
    for (const log of range[0] > 0 ? [false, true] : [false]) {
      const scale = fittedScale(range, log);
      const ticks = scale.ticks(7);
      const context = `${range} ${log}: ${labels(scale, 7)}`;
      expect(new Set(labels(scale, 7)).size, context).toBe(ticks.length);
      expect(ticks.length, context).toBeGreaterThanOrEqual(2);
      for (const { position, label } of ticks) {
        const read = Number(label.replaceAll(",", "").replace("k", "e3").replace("M", "e6"));
        expect(scale.position(read), context).toBeCloseTo(position, 4);
      }
      for (const end of range)
        expect(Math.abs(scale.position(end) - 0.5), context).toBeLessThanOrEqual(0.5);
    }
  }
});

test("axes read naturally", () => {
  expect(labels(axisScale("step", [0.5, 3.5]))).toEqual(["1", "2", "3"]);
  expect(labels(axisScale("step", [0, 1e6]), 2)).toEqual(["0", "0.5M", "1.0M"]);
  expect(labels(axisScale("step", [500_000, 500_002]))).toEqual(["500,000", "500,001", "500,002"]);
  expect(labels(axisScale("time", [0, 150]))).toEqual([
    "0",
    "0:30",
    "1:00",
    "1:30",
    "2:00",
    "2:30",
  ]);
  expect(labels(axisScale("time", [0, 15_000]), 3)).toEqual(["0", "2 h", "4 h"]);
  expect(labels(fittedScale([0, 2e9], false, "bytes"), 3)).toEqual(["0", "1 GB", "2 GB"]);
  expect(labels(fittedScale([0, 0.1], false, "percent"), 3)).toEqual(["0", "5%", "10%"]);
});

test("a range's ends have the digits that tell them apart", () => {
  expect(interval(0.123456, 0.234567, 3)).toBe("0.123 to 0.235");
  expect(interval(1.000121, 1.000192, 3)).toBe("1.00012 to 1.00019");
  expect(interval(-3.000192e-9, -3.000121e-9)).toBe("-3.00019e-9 to -3.00012e-9");
  expect(interval(123456.71, 123456.79)).toBe("123456.71 to 123456.79");
  expect(interval(0.3, 0.1 + 0.2)).toBe("0.3 to 0.3000");
});

test("numbers are short and right", () => {
  const values = [0, 3, 0.123456, 0.001, 3e-4, 1.23456e-7, 999.97, 123456.7, -2.5e30, Number.NaN];
  const texts = [
    "0",
    "3",
    "0.1235",
    "0.001",
    "3e-4",
    "1.23e-7",
    "1000",
    "123,457",
    "-2.5e30",
    "NaN",
  ];
  expect(values.map((value) => number(value))).toEqual(texts);
  expect([999, 999_999, 1_234_567].map((value) => compact(value))).toEqual(["999", "1M", "1.23M"]);
  expect([0.0123, 59.9, 3599.9].map(duration)).toEqual(["12.3 ms", "1 min 0 s", "1 h 0 min"]);
  expect([inUnit(0.99999, "percent"), inUnit(undefined)]).toEqual(["100%", "–"]);
});
