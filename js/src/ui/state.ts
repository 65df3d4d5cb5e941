/** What the user has chosen. It outlives updates, and passes from a widget to its saved copy. */

import type { Kind } from "../data/tensors";
import type { Axis } from "../data/timeline";
import type { Range } from "../numbers";
import type { Place } from "./place";

/** Those of the Evaluation tab. */
export interface PassChoices {
  phase?: string;
  head?: string;
  /** Otherwise it follows the latest. */
  step?: number;
  /** The confusion cell that narrows the hardest examples. */
  cell?: [row: number, column: number];
  /** Whose curves are shown. */
  class?: number;
  threshold?: number;
  /** Of the table of classes. */
  order?: { key: string; descending: boolean };
}

export interface State {
  tab?: string;
  axis: Axis;
  /** By ruler, with the axis whose units it is in. */
  zooms: Map<string, { axis: Axis; range: Range }>;
  /** The zoom of a tab that has a focus of its own, in steps. */
  closeUp?: Range;
  incident?: string;
  /** In steps. Until it is chosen, it follows the length of the run. */
  smoothing?: number;
  filter: string;
  /** On-off choices, such as a chart's log scale, by a key of their own. */
  switches: Map<string, boolean>;
  kind?: Kind;
  statistics: Partial<Record<Kind, string>>;
  tensor?: string;
  search: string;
  /** By ruler, the step picked on a chart or with a slider; otherwise it is the latest. */
  picks: Map<string, number>;
  /** The chart that is shown with the media. */
  curve?: string;
  pass?: PassChoices;
  profile?: string;
  sort?: { column: string; descending: boolean };
  place: Place;
}

const MAX_REMEMBERED = 100;
const remembered = new Map<string, State>();

/** A copy, so that two views of one widget go their own ways. */
export function recall(viewId: string | null): State {
  const known = viewId === null ? undefined : remembered.get(viewId);
  if (known) return structuredClone(known);
  return {
    axis: "step",
    zooms: new Map(),
    picks: new Map(),
    filter: "",
    switches: new Map(),
    statistics: {},
    search: "",
    place: { height: "", scrolls: [] },
  };
}

export function remember(viewId: string | null, state: State): void {
  if (viewId === null) return;
  remembered.delete(viewId);
  remembered.set(viewId, state);
  for (const old of [...remembered.keys()].slice(0, -MAX_REMEMBERED)) remembered.delete(old);
}
