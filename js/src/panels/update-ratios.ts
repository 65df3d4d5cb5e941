/** The lines of the update-ratio chart. */

import type { Line } from "../charts/line-chart";
import { NON_FINITE } from "../data/cells";
import { derive } from "../data/excerpt";
import type { Run } from "../data/run";
import { makeSeries } from "../data/series";
import type { Tensors } from "../data/tensors";
import { at, quantile } from "../numbers";

// With more tensors than this, their range is easier to read than their lines.
const MAX_LINES = 8;

type Shape = Omit<Line, "timeline">;
const known = new WeakMap<Tensors, Shape[]>();

export function ratioLines(run: Run, updates: Tensors): Line[] {
  const shapes = known.get(updates) ?? build(run, updates);
  known.set(updates, shapes);
  // A frozen layer has no samples, and a line across them would say that it went on learning.
  const norms = run.norms?.cellsIfIdle && run.norms;
  return shapes.map((shape) => {
    const breaks = norms?.idleStretches(shape.name).map(({ steps }) => steps);
    return { ...shape, breaks, timeline: run.timeline };
  });
}

/** The usual range is that of weight matrices: a bias starts near zero, and a gain near one. */
function build(run: Run, updates: Tensors): Shape[] {
  const vectors = run.structure.model.parameters?.filter(({ shape }) => shape && shape.length < 2);
  const minor = new Set(vectors?.map(({ name }) => name));
  const matrices = updates.names.filter((name) => !minor.has(name));
  const main = matrices.length ? matrices : updates.names;
  if (main.length > MAX_LINES) return summary(updates, main);
  const others = updates.names.filter((name) => !main.includes(name)).slice(0, 2 * MAX_LINES);
  return [...main, ...others].map((name, color) => {
    const label = name.replace(/(\D\d*|\.\d+)\.weight$/, "$1");
    const series = updates.track(name, "log_ratio");
    return { name, label, color, series, optional: color >= main.length };
  });
}

function summary(updates: Tensors, names: string[]): Shape[] {
  const { steps, values, states } = updates.grid("log_ratio");
  const starts = Float64Array.from(names, (name) => (updates.index.get(name) ?? 0) * steps.length);
  const sorted = steps.map((_, sample) =>
    starts
      .map((start) => at(values, start + sample))
      .filter(Number.isFinite)
      .sort(),
  );
  // A step without any ratio is marked only if the updates were not finite.
  const shown = (_: number, sample: number) =>
    sorted[sample]?.length || starts.some((start) => states[start + sample] === NON_FINITE);
  const line = (name: string, color: number, share: number) => {
    const ratios = sorted.map((each) => quantile(each, share));
    return {
      name,
      label: name,
      color,
      series: {
        ...makeSeries(steps.filter(shown), ratios.filter(shown)),
        ...derive(
          updates.excerpt("log_ratio", names),
          (all) => (summary(all, names).find((each) => each.name === name) as Shape).series,
        ),
      },
    };
  };
  return [line("highest", 1, 1), line("median", 0, 0.5), line("lowest", 5, 0)];
}
