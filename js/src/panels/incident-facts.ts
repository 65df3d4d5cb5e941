/** An incident in words. */

import type { Incident, Severity } from "../data/run-info";
import { integer, number, plural, times } from "../format";
import { type Child, clipped, el } from "../ui/dom";

const TITLES = new Map([
  ["non_finite", "NaN or ∞"],
  ["loss_spike", "Loss spike"],
  ["gradient_spike", "Gradient spike"],
]);

const MAX_LAYERS = 5;

export function titleOf({ kind }: Incident): string {
  return TITLES.get(kind) ?? kind;
}

export function severityOf({ kind }: Incident): Severity {
  return kind === "non_finite" ? "error" : "warning";
}

/** Where it began, in a few words. A spike of the loss has no origin but its batch. */
export function originOf({ kind, subject, evidence }: Incident): string | undefined {
  if (kind === "loss_spike") return undefined;
  const { where, argument, in_backward: inBackward } = evidence;
  const name = evidence.name || subject || "the model";
  switch (where) {
    case "input":
      if (argument === "targets") return "The targets";
      return argument ? `The input, in argument ${argument}` : "The input";
    case "forward":
    case "backward":
      return `${name}, in its ${where} pass`;
    case "loss":
      return inBackward ? "The loss, in its backward pass" : "The loss";
    case "gradient":
      return `The gradient of ${name}, after backward`;
    case "parameter":
    case "buffer":
      return `The ${where} ${name}`;
    default:
      return subject ?? undefined;
  }
}

/** What is known of it, as names and values. */
export function factsOf(incident: Incident): [string, Child][] {
  const { micro_batch: microBatch, rank, metadata, evidence } = incident;
  const { example, examples, value, usual, update_step: update } = evidence;
  const known = (given: unknown, text: (given: number) => string) =>
    typeof given === "number" && text(given);
  const others = (examples ?? 1) > 1 ? `, the first of ${plural(examples ?? 1, "bad one")}` : "";
  const against = typeof usual === "number" ? `, usually ${number(usual, 3)}` : "";
  return [
    [
      "Origin",
      incident.kind !== "loss_spike" && el("strong", "", originOf(incident) ?? "Not known"),
    ],
    ["Why not known", evidence.reason],
    ["Given to", evidence.where === "input" && evidence.name !== "(model)" && evidence.name],
    ["Operator", evidence.operator && el("code", "", evidence.operator)],
    ["Ruined at", known(update, (step) => `the update of step ${integer(step)}`)],
    [
      incident.kind === "loss_spike" ? "Loss" : "Norm",
      known(value, (it) => number(it, 3) + against),
    ],
    ["Layers", layerFactors(incident)],
    ["Rank", known(rank, integer)],
    ["Micro-batch", known(microBatch, (index) => `index ${index}`)],
    ["Example", known(example, (index) => `index ${index}${others}`)],
    ["Metadata", metadata && el("code", "", metadata)],
  ];
}

/** The modules whose gradients jumped most, after the one where the jump begins. */
function layerFactors({ subject, evidence }: Incident): Child {
  const layers = Object.entries(evidence.layers ?? {})
    .sort(([a], [b]) => Number(b === subject) - Number(a === subject))
    .slice(0, MAX_LAYERS);
  const cells = layers.flatMap(([name, factor]) => [
    clipped("", name || "(model)"),
    el("span", "", typeof factor === "number" ? times(factor) : String(factor)),
  ]);
  return layers.length > 0 && el("div", "factors", ...cells);
}
