/** The controls that choose a pass: its name, its head and its step. */

import { askParts, askSteps, passCount, type Subject, type Topic } from "../../data/passes";
import type { Run } from "../../data/run";
import { integer } from "../../format";
import { at, last, nearest } from "../../numbers";
import { button, Menu, slider } from "../../ui/controls";
import { el, set, setText } from "../../ui/dom";
import type { Stage } from "../../ui/stage";
import { choose, type Pass, phaseTitle } from "./pass";

// While the kernel is asked for a pass, the one before stays for this long, to spare a flicker.
const GRACE_MILLISECONDS = 500;
const TOPICS: Topic[] = ["confusion", "evaluation"];

// By view and session. A cell's saved copy has fewer passes than the widget that it succeeds.
const lastShown = new Map<string, Pass>();
const MAX_REMEMBERED = 8;

export class Chooser {
  readonly element: HTMLElement;
  readonly #phases: Menu<string>;
  readonly #heads: Menu<string>;
  readonly #slider: HTMLInputElement;
  readonly #label = el("h3", "clip");
  readonly #remark = el("span", "remark clip");
  readonly #earlier: HTMLButtonElement;
  readonly #later: HTMLButtonElement;
  readonly #best: HTMLButtonElement;
  readonly #latest: HTMLButtonElement;
  readonly #travel: HTMLElement;
  readonly #key: string | undefined;
  /** Those that the slider offers, and its place among them. */
  #steps: number[] = [];
  #place = 0;
  #shown: Pass | undefined;
  #waitingSince: number | undefined;

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
    viewId: string | null,
  ) {
    this.#key = viewId === null ? undefined : `${viewId} ${run.structure.session.started}`;
    this.#shown = this.#key === undefined ? undefined : lastShown.get(this.#key);
    this.#phases = new Menu("Pass", (phase) => choose(stage, { phase }));
    const blank = { cell: undefined, class: undefined, threshold: undefined };
    this.#heads = new Menu("Head", (head) => choose(stage, { head, ...blank }));
    this.#slider = slider("Step of the pass", (place) => this.#go(place));
    const stepper = (text: string, label: string, by: number) => {
      const element = button("button", () => this.#go(this.#place + by), text);
      return set(element, { title: label, "aria-label": label });
    };
    this.#earlier = stepper("‹", "Earlier pass", -1);
    this.#later = stepper("›", "Later pass", 1);
    const toBest = () => choose(stage, { step: run.summary.goal?.best?.step });
    this.#best = button("button", toBest, "Best");
    this.#latest = button("button", () => choose(stage, { step: undefined }), "Latest");
    const menus = [this.#phases.element, this.#heads.element];
    const steppers = [this.#earlier, this.#slider, this.#later];
    this.#travel = el("div", "pass-line", ...steppers, this.#best, this.#latest);
    const title = el("div", "pass-line", ...menus, this.#label, this.#remark);
    this.element = el("div", "pass-chooser", title, this.#travel);
  }

  /** Brings the controls up to date, and gives the pass to show. */
  update(): Pass | undefined {
    const subject = this.#subject();
    if (!subject) return undefined;
    const { kernel, structure } = this.run;
    const count = passCount(subject);
    const lacksSteps = kernel && subject.steps.length < count;
    const all = (lacksSteps && askSteps(kernel, subject, structure.session.started)) || [];
    // A busy kernel's answer may lack the latest.
    const steps = [...all, ...subject.steps.filter((step) => !(step <= last(all)))];
    const chosen = this.stage.state.pass?.step;
    // A live view may let go of the pass that is being looked at.
    const kept = this.#isShown(subject, chosen) && !steps.includes(chosen);
    this.#steps = kept ? [...steps, chosen].sort((a, b) => a - b) : steps;
    this.#place = chosen === undefined ? steps.length - 1 : nearest(this.#steps, chosen);
    const pass = this.#patiently(this.#passAt(subject, at(this.#steps, this.#place)));
    this.#remember(pass);

    const label = this.#position(pass.step);
    const examples = pass.evaluation?.examples;
    const remarks = [
      examples && `${integer(examples)} examples`,
      steps.length < count && `${integer(steps.length)} of ${integer(count)} passes in this view`,
    ];
    const remark = remarks.filter(Boolean).join(" · ");
    setText(this.#label, label);
    setText(set(this.#remark, { title: remark }), remark);
    this.#slider.max = String(this.#steps.length - 1);
    this.#slider.value = String(this.#place);
    set(this.#slider, { "aria-valuetext": label });
    this.#travel.hidden = this.#steps.length < 2;
    this.#earlier.disabled = this.#place === 0;
    this.#later.disabled = this.#place === this.#steps.length - 1;
    const { goal } = this.run.summary;
    this.#best.hidden = !goal?.best || goal.best.own_step || !this.#steps.includes(goal.best.step);
    this.#best.disabled = chosen === goal?.best?.step;
    set(this.#best, { title: goal && `The best pass by ${goal.series}` });
    this.#latest.disabled = chosen === undefined;
    return pass;
  }

  #remember(pass: Pass): void {
    this.#shown = pass;
    if (this.#key === undefined) return;
    lastShown.delete(this.#key);
    lastShown.set(this.#key, pass);
    for (const old of [...lastShown.keys()].slice(0, -MAX_REMEMBERED)) lastShown.delete(old);
  }

  /** At the last place, the tab follows the run. */
  #go(place: number): void {
    choose(this.stage, { step: place < this.#steps.length - 1 ? this.#steps[place] : undefined });
  }

  /** Unless the user has chosen: the goal's, or the pass that is run most often, and training last. */
  #subject(): Subject | undefined {
    const { subjects } = this.run.passes;
    const { phase, head } = this.stage.state.pass ?? {};
    const weight = (each: Subject) => (each.phase === "train_epoch" ? 0 : passCount(each));
    const { goal } = this.run.summary;
    const goalPhase = this.run.seriesInfo.find(({ name }) => name === goal?.series)?.phase;
    const isFallback = goal?.by_default && goalPhase === "train_epoch";
    const usual =
      subjects.find((each) => each.phase === goalPhase && !isFallback) ??
      subjects.find((each) => each.phase === "validation") ??
      [...subjects].sort((a, b) => weight(b) - weight(a))[0];
    const named = subjects.find((each) => (each.phase ?? "") === phase) ?? usual;
    const heads = subjects.filter((each) => each.phase === named?.phase);
    const subject =
      heads.find((each) => (each.head ?? "") === head) ??
      heads.find((each) => each.head && `${goal?.series}/`.includes(`/${each.head}/`)) ??
      heads[0];
    const phases = [...new Set(subjects.map((each) => each.phase ?? ""))];
    this.#phases.update(
      phases.map((value) => ({ value, label: phaseTitle(value) })),
      subject?.phase ?? "",
    );
    this.#heads.update(
      heads.map((each) => ({ value: each.head ?? "", label: each.head ?? "" })),
      subject?.head ?? "",
    );
    this.#heads.element.hidden = heads.length < 2 && !subject?.head;
    return subject;
  }

  #isShown({ phase, head }: Subject, step: number | undefined): step is number {
    const shown = this.#shown;
    return shown?.subject.phase === phase && shown.subject.head === head && shown.step === step;
  }

  #passAt(subject: Subject, step: number): Pass {
    const { kernel, structure } = this.run;
    const [held, before] = [subject.held.get(step), this.#isShown(subject, step) && this.#shown];
    const confusion = held?.confusion ?? (before ? before.confusion : undefined);
    const evaluation = held?.evaluation ?? (before ? before.evaluation : undefined);
    const lacks = (topic: Topic) => {
      const { count = 0, steps = [] } = subject.tracks[topic] ?? {};
      return !held?.[topic] && steps.length < count;
    };
    const isPartial = TOPICS.some(lacks);
    const wantsMore = kernel && (isPartial || held?.evaluation?.reduced);
    const answer = wantsMore
      ? askParts(kernel, subject, step, structure.session.started)
      : undefined;
    return { subject, step, confusion, evaluation, ...answer, isPartial: isPartial && !answer };
  }

  #patiently(pass: Pass): Pass {
    const isAwaited = pass.isPartial && this.run.kernel;
    if (!isAwaited) this.#waitingSince = undefined;
    else if (this.#waitingSince === undefined) {
      this.#waitingSince = Date.now();
      setTimeout(this.stage.refresh, GRACE_MILLISECONDS + 20);
    }
    const isEarly = Date.now() - (this.#waitingSince ?? 0) < GRACE_MILLISECONDS;
    return (isEarly && this.#shown?.subject === pass.subject && this.#shown) || pass;
  }

  #position(step: number): string {
    const epoch = Math.ceil(this.run.timeline.position("epoch", step));
    return [epoch > 0 && `Epoch ${integer(epoch)}`, `Step ${integer(step)}`]
      .filter(Boolean)
      .join(" · ");
  }
}
