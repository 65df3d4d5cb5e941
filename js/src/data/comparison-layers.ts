/** The statistics of compared runs' layers, as nbmonitor/view/comparison_layers.py sends them. */

import { decode, type Frame } from "../wire";
import type { Comparison } from "./comparison";
import { recorded } from "./run";
import { readTable, type Series } from "./series";
import type { Kind } from "./tensors";

export interface LayerMenu {
  names: Record<Kind, string[]>;
  statistics: Record<Kind, string[]>;
  /** In a saved copy, the tensors whose statistics it has. */
  held?: [Kind, string][];
  /** How many runs it has them of, if only of the best. */
  bestRuns?: number | null;
}

export interface LayerChoice {
  kind: Kind;
  name: string;
  statistic: string;
}

/** By run, and then by series. */
type Tables = Map<string, Map<string, Series>>;

function tablesOf({ arrays }: Frame<unknown>): Tables {
  return new Map([...arrays].map(([id, bytes]) => [id, recorded(readTable(decode(bytes)))]));
}

/** From the saved copy, or else from the kernel. Each is undefined until the kernel has answered. */
export class ComparedLayers {
  readonly #saved: { menu: LayerMenu; tables: Tables } | undefined;

  constructor(private readonly comparison: Comparison) {
    const frame = comparison.layers && decode<LayerMenu>(comparison.layers);
    this.#saved = frame && { menu: frame.data, tables: tablesOf(frame) };
  }

  menu(): LayerMenu | undefined {
    const { kernel, runs } = this.comparison;
    // New tensors come with a new run, or early in one.
    const version = runs.map(({ id, size }) => `${id} ${Math.floor(Math.log2(size + 1))}`).join();
    const read = (frame: DataView) => decode<LayerMenu>(frame).data;
    return this.#saved?.menu ?? kernel?.ask({ about: "layer_names" }, version, read);
  }

  /** A function from a run's id to its series. */
  curves(choice: LayerChoice): ((id: string) => Series | undefined) | undefined {
    const { kernel, runs } = this.comparison;
    const version = runs.map(({ id, version, size }) => `${id} ${version} ${size}`).join();
    const read = (frame: DataView) => tablesOf(decode(frame));
    const tables = this.#saved?.tables ?? kernel?.ask({ about: "layer", ...choice }, version, read);
    const key = `${choice.kind} ${choice.statistic} ${choice.name}`;
    return tables && ((id) => tables.get(id)?.get(key));
  }
}
