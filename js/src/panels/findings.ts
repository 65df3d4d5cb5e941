/** What is wrong with the training, and what could not be recorded. */

import type { Run } from "../data/run";
import { type Finding, type Gap, incidentOf } from "../data/run-info";
import { integer, sentence } from "../format";
import { button } from "../ui/controls";
import { changeDetector, clipped, el, fill, hint, set } from "../ui/dom";
import type { Part } from "../ui/shell";
import type { Stage } from "../ui/stage";
import { pairs, table, tableCard } from "../ui/table";
import { SEVERITIES } from "./header";
import { openIncident, showFinding } from "./navigation";

const WATCHED = "NaN, divergence, dead units, a poor learning rate and the like are reported here.";

export class Findings implements Part {
  readonly element = el("div", "stack findings");
  readonly #changed = changeDetector();

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
  ) {}

  update(): void {
    const { findings, finding_count: count, gaps, labels, incident_count } = this.run.notes;
    const { error, status } = this.run.summary;
    if (!this.#changed(count, incident_count, JSON.stringify([gaps, labels]), error, status))
      return;
    const rank = ({ severity }: Finding) => SEVERITIES.indexOf(severity);
    const ordered = [...findings].sort((a, b) => rank(a) - rank(b) || a.step - b.step);
    const calm = status === "running" ? "No findings so far" : "No findings";
    const more = `${integer(count - findings.length)} more are in the file.`;
    const qualifiers = labels.map(({ about, text }): [string, string] => [`${about}`, `${text}`]);
    fill(
      this.element,
      error && tableCard("The run stopped with an error", "", el("code", "error-text", error)),
      ...ordered.map((finding) => this.#card(finding)),
      count > findings.length && hint(more, "run.findings"),
      !count && el("div", "calm", el("h3", "", calm), hint(WATCHED)),
      gaps.length > 0 && tableCard("Not recorded", "", gapTable(gaps)),
      labels.length > 0 && tableCard("How to read the numbers", "", pairs(qualifiers)),
    );
  }

  #card(finding: Finding): HTMLElement {
    const { severity, rule, step, subject, message, advice } = finding;
    const where = [step > 0 ? `Step ${integer(step)}` : "Before training", subject];
    const { run, stage } = this;
    const incident = incidentOf(run.notes, finding);
    const show = () => showFinding(run, stage, finding);
    const head = el(
      "div",
      "finding-head",
      set(el("span", "badge", sentence(severity)), { "data-severity": severity }),
      set(el("h3", "", sentence(rule).replace("Non finite", "Not finite")), { title: rule }),
      el("span", "remark clip", where.filter(Boolean).join(" · ")),
      incident && button("button", () => openIncident(stage, incident), "Incident"),
      button("button", show, "Show"),
    );
    const card = el("article", "finding", head, el("p", "", message), el("p", "advice", advice));
    card.addEventListener("click", ({ target }) => {
      if (!(target instanceof HTMLButtonElement) && getSelection()?.isCollapsed) show();
    });
    return set(card, { "data-rule": rule, "data-severity": severity });
  }
}

function gapTable(gaps: Gap[]): HTMLElement {
  const steps = ({ step, last_step: last }: Gap) => {
    if (typeof last !== "number") return `from ${integer(step)}`;
    return last === step ? integer(step) : `${integer(step)} to ${integer(last)}`;
  };
  return table<Gap>(
    [
      { title: "What", cell: ({ what }) => clipped("", what ?? "") },
      { title: "Steps", numeric: true, cell: steps },
      { title: "Why", cell: ({ reason }) => el("span", "prose", reason) },
    ],
    gaps,
  );
}
