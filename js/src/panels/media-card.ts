/** One name's media, at the step under the charts' cursor, the picked one or the latest. */

import { Card, type Heading } from "../charts/card";
import type { GridItem } from "../charts/chart-grid";
import { distributionChart, histogramChart } from "../charts/histogram";
import { sectionOf } from "../data/grouping";
import type { Kernel } from "../data/kernel";
import { askItem, askSteps, fetchItems, type Item, nearestItem, type Track } from "../data/media";
import type { Run } from "../data/run";
import type { Histogram } from "../data/tensors";
import type { Timeline } from "../data/timeline";
import { integer } from "../format";
import { at, last, nearest } from "../numbers";
import { button, Segments, slider } from "../ui/controls";
import { arrange, el, set, setText } from "../ui/dom";
import type { Ruler } from "../ui/ruler";
import type { Drawable, Stage } from "../ui/stage";
import { pickedMark } from "./events";
import { MediaView, sizeOf } from "./media-view";

const FORMS = [
  { value: "bars", label: "Bars" },
  { value: "steps", label: "Steps" },
];

interface Tie {
  ruler: Ruler;
  timeline: Timeline;
  /** From the ruler's steps to the media's, and back. */
  here: (step: number) => number;
  there: (step: number) => number;
}

/** The cards of a panel, which last from one update to the next. */
export class MediaCards {
  readonly #cards = new Map<string, MediaCard>();

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
    private readonly panel: string,
  ) {}

  item(track: Track): GridItem {
    const { name, kind } = track;
    const show = () => {
      const card =
        this.#cards.get(name) ??
        new MediaCard(this.run, this.stage, `${this.panel} ${name}`, track);
      this.#cards.set(name, card);
      return card.show(track);
    };
    return { text: `${name} ${kind}`, section: sectionOf({ role: "other", title: name }), show };
  }
}

class MediaCard implements Drawable {
  readonly #card: Card;
  readonly #view: MediaView;
  readonly #slider: HTMLInputElement;
  readonly #label = el("span", "media-step");
  readonly #latest: HTMLButtonElement;
  readonly #forms: Segments<string>;
  /** Those that the slider offers, and the one that it is at. */
  #steps: ArrayLike<number> = [];
  #step = Number.NaN;
  #shown: { item: Item | undefined; picked?: number } = { item: undefined };
  #fetched: Item | undefined;
  #room = { width: 0, height: 0 };
  #isInSight = false;
  #wasInSight = false;

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
    private readonly id: string,
    private track: Track,
  ) {
    this.#card = new Card(stage, id);
    this.#view = new MediaView(track.name, () => this.#card.toggleSize());
    this.#slider = slider(`Step of ${track.name}`, (position) =>
      this.#pick(position < this.#steps.length - 1 ? this.#steps[position] : undefined),
    );
    for (const event of ["pointerleave", "blur"]) {
      this.#slider.addEventListener(event, () => {
        for (const { ruler } of this.#ties) ruler.moveCursor(undefined);
      });
    }
    this.#latest = button("tool", () => this.#pick(undefined), "Latest");
    this.#forms = new Segments("Histogram", FORMS, (form) =>
      stage.turn(`steps ${id}`, form === "steps"),
    );
    this.#card.foot.append(this.#label, this.#slider, this.#latest);
    this.#card.element.classList.add("nbm-media-card");
  }

  show(track: Track): HTMLElement {
    this.track = track;
    const kernel = this.#isInSight ? this.run.kernel : undefined;
    const isWhole = track.count === track.items.length;
    const all = kernel && !isWhole ? askSteps(kernel, track) : undefined;
    const kept = track.items.map(({ step }) => step);
    // A busy kernel's answer may lack the latest.
    this.#steps = all?.length ? joined(all, kept) : kept;
    this.#step = this.#wantedStep();
    const item = this.#choose(kernel);
    const count = track.count === null ? "more" : integer(track.count);
    const remarks = [
      item && sizeOf(item.about),
      item?.about.reduced && `preview: ${item.about.reduced}`,
      item && !isWhole && !all && `${integer(kept.length)} of ${count} steps`,
    ];
    this.#draw({ title: track.name, remark: remarks.filter(Boolean).join(" · ") }, item);

    const step = item?.step ?? last(track.moments.steps);
    setText(this.#label, `Step ${integer(step)}`);
    this.#slider.max = String(this.#steps.length - 1);
    this.#slider.value = String(nearest(this.#steps, this.#step));
    set(this.#slider, { "aria-valuetext": `Step ${step}` });
    this.#slider.hidden = this.#latest.hidden = this.#steps.length < 2;
    this.#latest.disabled = this.#picked === undefined;
    this.stage.queue(this);
    return set(this.#card.element, { "data-media": track.name, "data-step": item?.step });
  }

  measure(visible: DOMRect): boolean {
    const { top, bottom } = this.#card.element.getBoundingClientRect();
    const { clientWidth: width, clientHeight: height } = this.#view.element;
    this.#room = { width, height };
    this.#wasInSight = this.#isInSight;
    this.#isInSight = bottom > visible.top && top < visible.bottom;
    return this.#isInSight;
  }

  settle(): void {
    this.#view.fit(this.#room.width, this.#room.height);
    // Only what can be seen is asked for.
    if (!this.#wasInSight && this.run.kernel) this.stage.refresh();
  }

  showCursor(): void {
    if (!Object.is(this.#wantedStep(), this.#step)) this.stage.refresh();
  }

  get #ruler() {
    return this.stage.rulerOf(this.track.key);
  }

  get #timeline() {
    return this.run.timelines.of(this.track.key);
  }

  /** Its own ruler, and the main one if their steps differ but their times can tie them. */
  get #ties(): Tie[] {
    const [ruler, { main }, own] = [this.#ruler, this.stage, this.#timeline];
    const same = (step: number) => step;
    const ties: Tie[] = [{ ruler, timeline: own, here: same, there: same }];
    const { timeline } = main;
    if (ruler === main || timeline?.atTimeOf(own, 0) === undefined) return ties;
    const here = (step: number) => own.atTimeOf(timeline, step) ?? step;
    const there = (step: number) => timeline.atTimeOf(own, step) ?? step;
    return [{ ruler: main, timeline, here, there }, ...ties];
  }

  /** The step that was picked last, on any of its rulers. */
  get #picked(): number | undefined {
    const ties = this.#ties;
    const picks = [...this.stage.state.picks].flatMap(([key, step]) =>
      ties.filter(({ ruler }) => ruler.key === key).map(({ here }) => here(step)),
    );
    return picks.at(-1);
  }

  #wantedStep(): number {
    const pointed = this.#ties.flatMap(({ ruler: { cursor, axis }, timeline, here }) =>
      cursor !== undefined && timeline.has(axis) ? [here(timeline.step(axis, cursor))] : [],
    );
    const step = pointed.at(-1) ?? this.#picked;
    const steps = this.#steps.length ? this.#steps : this.track.moments.steps;
    return step === undefined ? last(steps) : at(steps, nearest(steps, step));
  }

  /** Picks a step, and shows it on the charts. Without one, the card follows the run. */
  #pick(step: number | undefined): void {
    for (const { ruler, timeline, there } of this.#ties) {
      const picked = step === undefined ? undefined : there(step);
      const isPlaced = picked !== undefined && timeline.has(ruler.axis);
      ruler.pick(picked);
      ruler.moveCursor(isPlaced ? timeline.position(ruler.axis, picked) : undefined);
    }
  }

  /** The item at the wanted step or, until the kernel has sent that, the nearest one here. */
  #choose(kernel: Run["kernel"]): Item | undefined {
    const [picked, step] = [this.#picked, this.#step];
    // A sound plays to its end, unless the user picks another.
    if (this.#view.isPlaying && picked === this.#shown.picked) return this.#shown.item;
    let item = nearestItem(this.track.items, step);
    if (kernel && (item?.step !== step || item.about.reduced)) {
      const answer = askItem(kernel, this.track, step);
      const before = this.#fetched;
      const distance = (of: Item | undefined) => (of ? Math.abs(of.step - step) : Infinity);
      item = answer ?? (distance(before) < distance(item) ? before : item);
      this.#fetched = answer ?? before;
    }
    this.#shown = { item, picked };
    return item;
  }

  #draw(heading: Heading, item: Item | undefined): void {
    const [card, histogram] = [this.#card, item && histogramOf(item)];
    arrange(card.controls, histogram && this.track.items.length > 1 ? [this.#forms.element] : []);
    if (!histogram) {
      const absent = this.run.kernel
        ? "It shows once the kernel is idle."
        : "It is in the run file, but not in this view.";
      this.#view.show(item ?? absent);
      card.showContent({
        ...heading,
        element: this.#view.element,
        save: item && this.#view.saver(item, this.stage.source.name),
      });
      return;
    }
    const [ruler, overSteps] = [this.#ruler, this.stage.isOn(`steps ${this.id}`)];
    this.#forms.update(overSteps ? "steps" : "bars");
    const spec = {
      histograms: histogramsOf(this.track.items),
      excerpt: {
        thinned: this.track.count !== this.track.items.length,
        fetch: async (kernel: Kernel) => histogramsOf(await fetchItems(kernel, this.track)),
      },
      timeline: this.#timeline,
      ruler,
      marks: pickedMark(ruler, this.#timeline),
      onPick: (step: number) => ruler.toggle(step),
    };
    const chart = overSteps
      ? distributionChart(this.stage, spec, card.isLog())
      : histogramChart(this.stage, histogram, card.isLog());
    card.show({ ...heading, ...chart });
  }
}

/** `all`, and those of `newer` that come after them. */
function joined(all: ArrayLike<number>, newer: number[]): ArrayLike<number> {
  const later = newer.filter((step) => step > last(all));
  return later.length ? [...Array.from(all), ...later] : all;
}

function histogramOf({ step, about }: Item): Histogram | undefined {
  return about.kind === "histogram"
    ? { ...about, step, counts: new Float64Array(about.counts) }
    : undefined;
}

// The same list for the same items, so that its picture is painted once.
const lists = new WeakMap<Item[], Histogram[]>();

function histogramsOf(items: Item[]): Histogram[] {
  const list = lists.get(items) ?? items.flatMap((item) => histogramOf(item) ?? []);
  lists.set(items, list);
  return list;
}
