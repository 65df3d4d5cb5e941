/** Logged pictures, sounds, texts and the like, as nbmonitor/view/media_feed.py sends them. */

import { at, nearest } from "../numbers";
import { column, decode } from "../wire";
import type { Kernel } from "./kernel";
import { makeSeries, type Series } from "./series";

const SHELVES = Array.from({ length: 32 }, (_, number) => `shelf_${number}` as const);
export const MEDIA_FRAMES = [...SHELVES, "media"] as const;

/** What nbmonitor/view/previews.py says of an item. `reduced` says what the preview lacks. */
export type About = { caption?: string; reduced?: string } & (
  | { kind: "image" | "video"; type: string; width: number; height: number }
  | { kind: "audio"; type: string; seconds: number }
  | { kind: "text"; type: string }
  | { kind: "table"; rows: string[][]; numeric: boolean[]; shape: [number, number] }
  | {
      kind: "histogram";
      low: number;
      high: number;
      counts: number[];
      exact: boolean;
      non_finite: number;
    }
  | { kind: "arrays"; shapes: [name: string, shape: number[]][]; count: number }
  | { kind: "error"; text: string }
);

export interface Item {
  step: number;
  /** Of a preview: no other in this kernel has it. */
  key?: number;
  about: About;
  data: Uint8Array<ArrayBuffer>;
}

type Moment = [step: number, time: number | null];

interface SentTrack {
  name: string;
  kind: string;
  own: boolean;
  /** How many steps have an item, if that is known. */
  count: number | null;
  ends: Moment[];
  items: [...Moment, key: number][];
}

/** One name's items. */
export interface Track extends Pick<SentTrack, "name" | "kind" | "count"> {
  /** Its name among the series. */
  key: string;
  /** Its steps, as far as they are known here, with their times if they are the user's own. */
  moments: Series;
  /** Those that the view holds, by ascending step. */
  items: Item[];
}

function readPreviews(bytes: ArrayBufferView): [key: number, Omit<Item, "step">][] {
  const frame = decode<Record<string, About>>(bytes);
  return Object.entries(frame.data).map(([key, about]) => [
    Number(key),
    { about, data: column(frame, key) as Item["data"] },
  ]);
}

export function nearestItem(items: Item[], step: number): Item | undefined {
  return items[
    nearest(
      items.map((item) => item.step),
      step,
    )
  ];
}

export class MediaLog {
  tracks: Track[] = [];
  #index: SentTrack[] = [];
  readonly #shelves = new Map<string, ReturnType<typeof readPreviews>>();
  // An item stays the same object while it is kept, so that what plays is not started again.
  #items = new Map<number, Item>();

  /** Takes the frames that have changed, and says whether any was of media. */
  receive(frames: ReadonlyMap<string, ArrayBufferView>): boolean {
    const changed = MEDIA_FRAMES.filter((name) => frames.get(name)?.byteLength);
    if (!changed.length) return false;
    for (const name of changed) {
      const bytes = frames.get(name) as ArrayBufferView;
      if (name === "media") this.#index = decode<SentTrack[]>(bytes).data;
      else this.#shelves.set(name, readPreviews(bytes));
    }
    const [previews, before] = [new Map([...this.#shelves.values()].flat()), this.#items];
    this.#items = new Map();
    this.tracks = this.#index.map(({ name, kind, own, count, ends, items: sent }) => {
      const items = sent.flatMap(([step, , key]) => {
        const preview = previews.get(key);
        if (!preview) return [];
        const item = before.get(key) ?? { step, key, ...preview };
        this.#items.set(key, item);
        return [item];
      });
      const times = new Map([...ends, ...sent].map(([step, time]) => [step, time ?? Number.NaN]));
      const steps = Float64Array.from(times.keys()).sort();
      const moments = makeSeries(steps, steps);
      if (own) moments.times = steps.map((step) => times.get(step) ?? Number.NaN);
      return { name, kind, count, key: `@${name}`, moments, items };
    });
    return true;
  }
}

/** Changes when a track has: time to read the file again. */
function versionOf({ count, moments: { steps, times } }: Track): string {
  return [count, at(steps, steps.length - 1), times?.at(-1)].join();
}

/** Every step of a track, once an idle kernel has told them. */
export function askSteps(kernel: Kernel, track: Track): ArrayLike<number> | undefined {
  const query = { about: "media_steps", topic: track.name, name: track.name } as const;
  return kernel.ask(query, versionOf(track), (frame) => column(decode(frame), "steps"));
}

/** Every item of a track, from the file. */
export async function fetchItems(kernel: Kernel, { name }: Track): Promise<Item[]> {
  const items: Item[] = [];
  for (const step of column(
    decode(await kernel.request({ about: "media_steps", name })),
    "steps",
  )) {
    const previews = readPreviews(await kernel.request({ about: "media", name, step }));
    items.push(...previews.map(([at, rest]) => ({ step: at, ...rest })));
  }
  return items;
}

/** The item nearest to `step` at full size, once an idle kernel has sent it. */
export function askItem(kernel: Kernel, track: Track, step: number): Item | undefined {
  const query = { about: "media", topic: track.name, name: track.name, step } as const;
  const read = (frame: DataView) =>
    readPreviews(frame).map(([at, rest]) => ({ step: at, ...rest }))[0];
  // An item that is replaced gets a new preview.
  return kernel.ask(query, track.items.find((item) => item.step === step)?.key, read);
}
