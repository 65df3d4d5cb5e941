/** The pass that the Evaluation tab shows, and what its cards say of a part that is not here. */

import type { Card, Heading } from "../../charts/card";
import { stepsName } from "../../charts/download";
import type { Parts, Subject, Topic } from "../../data/passes";
import { integer } from "../../format";
import { nearest } from "../../numbers";
import { button } from "../../ui/controls";
import { changeDetector, el, fill } from "../../ui/dom";
import type { Stage } from "../../ui/stage";
import type { PassChoices } from "../../ui/state";

export interface Pass extends Parts {
  subject: Subject;
  step: number;
  /** Whether the run file may have parts of it that are not here. */
  isPartial: boolean;
}

export function choose(stage: Stage, choices: PassChoices): void {
  stage.change({ pass: { ...stage.state.pass, ...choices } });
}

export function phaseTitle(phase: string | null): string {
  return phase === "train_epoch" ? "train" : (phase ?? "");
}

/** For the names of downloads. */
export function passName({ subject: { head, phase }, step }: Pass): string {
  return [head, phaseTitle(phase), stepsName([step, step])].filter(Boolean).join(" ");
}

/** Says in a card why it has nothing of a pass, and leads to the nearest pass that has. */
export class Absence {
  readonly #element = el("div", "hint");
  readonly #changed = changeDetector();

  constructor(
    private readonly stage: Stage,
    private readonly card: Card,
  ) {}

  show(heading: Heading, pass: Pass, topic: Topic, reason?: string): void {
    const { stage } = this;
    const { count = 0, steps = [] } = pass.subject.tracks[topic] ?? {};
    const isElsewhere = !pass[topic] && pass.isPartial && steps.length < count;
    const why = pass[topic]?.error ?? reason;
    let text = why ? `Not recorded: ${why}.` : "Not recorded for this pass.";
    if (isElsewhere) {
      text = stage.source.kernel
        ? "This pass shows once the kernel is idle."
        : `This view has it for ${integer(steps.length)} of ${integer(count)} passes. run.dashboard() has all.`;
    }
    const step = isElsewhere ? steps[nearest(steps, pass.step)] : undefined;
    if (this.#changed(text, step)) {
      const go = () => choose(stage, { step });
      const link = step !== undefined && button("link", go, `Go to step ${integer(step)}`);
      fill(this.#element, el("span", "", text), link);
    }
    this.card.showContent({ ...heading, element: this.#element });
    this.card.foot.hidden = true;
  }
}
