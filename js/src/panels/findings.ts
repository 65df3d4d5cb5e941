/** What is wrong with the training, and what could not be recorded. */

import type { Run } from "../data/run";
import type { Finding, Gap } from "../data/run-info";
import type { Kind } from "../data/tensors";
import { integer, sentence } from "../format";
import { button } from "../ui/controls";
import { changeDetector, clipped, el, fill, hint, set } from "../ui/dom";
import type { Part } from "../ui/shell";
import type { Stage } from "../ui/stage";
import { pairs, table, tableCard } from "../ui/table";
import { SEVERITIES } from "./header";
import { zoomAround } from "./overview";

/** Where in the Layers tab each rule's evidence shows best. */
const EVIDENCE = new Map<string, [Kind, string]>([
  ["dead_units", ["activations", "dead_fraction"]],
  ["saturated_units", ["activations", "saturated_fraction"]],
  ["exploding_gradients", ["gradients", "std"]],
  ["vanishing_gradients", ["gradients", "std"]],
  ["gradients_not_zeroed", ["gradients", "std"]],
  ["learning_rate_high", ["updates", "log_ratio"]],
  ["learning_rate_low", ["updates", "log_ratio"]],
  ["not_updating", ["updates", "log_ratio"]],
]);

const WATCHED = "NaN, divergence, dead units, a poor learning rate and the like are reported here.";

export class Findings implements Part {
  readonly element = el("div", "stack findings");
  readonly #changed = changeDetector();

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
  ) {}

  update(): void {
    const { findings, finding_count: count, gaps, labels } = this.run.notes;
    const { error, status } = this.run.summary;
    if (!this.#changed(count, JSON.stringify([gaps, labels]), error, status)) return;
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
    const show = button("button", () => this.#goTo(finding), "Show");
    const head = el(
      "div",
      "finding-head",
      set(el("span", "badge", sentence(severity)), { "data-severity": severity }),
      set(el("h3", "", sentence(rule).replace("Non finite", "Not finite")), { title: rule }),
      el("span", "remark clip", where.filter(Boolean).join(" · ")),
      show,
    );
    const card = el("article", "finding", head, el("p", "", message), el("p", "advice", advice));
    card.addEventListener("click", ({ target }) => {
      if (target !== show && getSelection()?.isCollapsed) this.#goTo(finding);
    });
    return set(card, { "data-rule": rule, "data-severity": severity });
  }

  #goTo({ rule, step, subject }: Finding): void {
    const { run, stage } = this;
    const [usual, statistic] = EVIDENCE.get(rule) ?? [];
    const within = (kind: Kind | undefined) => {
      const names = (kind && run.tensors.get(kind)?.names) || [];
      return names.includes(subject ?? "")
        ? subject
        : names.find((n) => n.startsWith(`${subject}.`));
    };
    const kind = [usual, ...run.tensors.keys()].find(within) ?? usual;
    if (kind && run.tensors.has(kind)) {
      const statistics = {
        ...stage.state.statistics,
        ...(kind === usual && { [kind]: statistic }),
      };
      const tensor = within(kind) ?? stage.state.tensor;
      stage.change({ tab: "layers", kind, statistics, tensor, step, search: "", zoom: undefined });
    } else {
      const system = subject !== null && run.schema.of(subject).role === "system";
      stage.change({ tab: system ? "system" : "overview", filter: "" });
      zoomAround(run, stage, step);
    }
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
