/** A sampled statistic as a heatmap's cells, with the parameters that a sample leaves out. */

import { at } from "../numbers";
import { ABSENT, type Cells, FROZEN, NO_GRADIENT } from "./cells";
import { derive } from "./excerpt";
import type { LayerNorms } from "./layer-norms";
import type { Model } from "./run-info";
import type { Tensors } from "./tensors";

/** Of the tensors `names`. Where a sample lacks one, the `norms` or else the `model` may say why. */
export function sampledCells(
  tensors: Tensors,
  statistic: string,
  names: string[],
  norms: LayerNorms | undefined,
  model: Model,
): Cells {
  const grid = tensors.grid(statistic);
  const { steps } = grid;
  const values = new Float64Array(names.length * steps.length).fill(Number.NaN);
  const states = new Uint8Array(values.length);
  const columns = steps.map((step) => norms?.columnAt(step) ?? -1);
  const frozenNow = frozenIn(model);
  names.forEach((name, row) => {
    const start = (tensors.index.get(name) ?? -1) * steps.length;
    // The model is the latest, so it speaks only of the steps since a tensor's last sample.
    let otherwise = frozenNow.has(name) && !norms?.index.has(name) ? FROZEN : ABSENT;
    for (let sample = steps.length - 1; sample >= 0; sample--) {
      const cell = sample * names.length + row;
      const state = start < 0 ? ABSENT : (grid.states[start + sample] as number);
      if (state === ABSENT) {
        const why = norms?.state(name, at(columns, sample));
        states[cell] = why === FROZEN || why === NO_GRADIENT ? why : otherwise;
      } else {
        states[cell] = state;
        values[cell] = grid.values[start + sample] as number;
        otherwise = ABSENT;
      }
    }
  });
  const index = new Map(names.map((name, row) => [name, row]));
  const excerpt = (rows: string[]) =>
    derive(tensors.excerpt(statistic, rows), (all) =>
      sampledCells(all, statistic, rows, norms, model),
    );
  return { index, firsts: steps, lasts: steps, values, states, excerpt };
}

export function frozenIn({ parameters }: Model): Set<string> {
  return new Set(parameters?.filter((each) => each.trainable === false).map(({ name }) => name));
}
