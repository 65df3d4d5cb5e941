/** Where a finding or an incident leads. */

import { NON_FINITE } from "../data/cells";
import type { Run } from "../data/run";
import { type Finding, type Incident, incidentKey, incidentOf } from "../data/run-info";
import { NORM, NORM_RATIO } from "../data/statistics";
import type { Kind } from "../data/tensors";
import type { Stage } from "../ui/stage";

const CLOSE_UP_STEPS = 25;

interface Place {
  kind: Kind;
  tensor: string | undefined;
  /** The first of these that the run has is shown. */
  statistics?: string[];
}

/** Where in the Layers tab each rule's evidence shows best. */
const EVIDENCE = new Map<string, [Kind, ...string[]]>([
  ["dead_units", ["activations", "dead_fraction"]],
  ["saturated_units", ["activations", "saturated_fraction"]],
  ["exploding_gradients", ["gradients", NORM, "std"]],
  ["vanishing_gradients", ["gradients", NORM, "std"]],
  ["gradients_not_zeroed", ["gradients", NORM, "std"]],
  ["gradient_shape", ["gradients"]],
  ["gradient_spike", ["gradients", NORM_RATIO, "std"]],
  ["loss_spike", ["gradients", NORM_RATIO, "std"]],
  ["learning_rate_high", ["updates", "log_ratio"]],
  ["learning_rate_low", ["updates", "log_ratio"]],
  ["not_updating", ["updates", "log_ratio"]],
]);

/** In the order in which a NaN passes through them in a step. */
const CAUSAL_ORDER: Kind[] = [
  "parameters",
  "activations",
  "activation_gradients",
  "gradients",
  "updates",
];

export function openIncident(stage: Stage, incident: Incident): void {
  stage.change({ tab: "incidents", incident: incidentKey(incident), closeUp: undefined });
}

/** Picks `step`, and zooms in on it. */
export function zoomAround(run: Run, stage: Stage, step: number, steps?: number): void {
  const reach = steps ?? Math.max(run.timeline.lastStep / 20, CLOSE_UP_STEPS);
  const place = (at: number) => run.timeline.position(stage.main.axis, at);
  stage.main.pick(step);
  stage.main.zoomTo([place(step - reach), place(step + reach)]);
}

/** Opens the tensor that a finding names, or else its incident, or else its chart. */
export function showFinding(run: Run, stage: Stage, finding: Finding): void {
  const { rule, step, subject } = finding;
  const incident = incidentOf(run.notes, finding);
  const place = incident ? placeOfIncident(run, incident) : placeOf(run, rule, subject, step);
  const [usual, ...statistics] = EVIDENCE.get(rule) ?? [];
  if (place) {
    (incident ? showCloseUp : showPlace)(run, stage, place, step);
  } else if (incident) {
    openIncident(stage, incident);
  } else if (usual && run.has(usual) && !run.series.has(subject ?? "")) {
    showPlace(run, stage, { kind: usual, tensor: stage.state.tensor, statistics }, step);
  } else {
    const { role } = run.schema.of(subject ?? "");
    // The loss comes first. Any other chart may be far down the page.
    const isBuried = run.series.has(subject ?? "") && role !== "loss" && role !== "system";
    const filter = (isBuried && subject) || "";
    stage.change({ tab: role === "system" ? "system" : "overview", filter });
    zoomAround(run, stage, step);
  }
}

export function showPlace(run: Run, stage: Stage, place: Place, step: number): void {
  const { kind, tensor } = place;
  const statistic = place.statistics?.find((name) => run.statistics(kind).includes(name));
  const statistics = { ...stage.state.statistics, [kind]: statistic };
  stage.change({ tab: "layers", kind, statistics, tensor, search: "", zooms: new Map() });
  stage.main.pick(step);
}

/** The same for an incident, whose sample would be a sliver beside that of the next step. */
export function showCloseUp(run: Run, stage: Stage, place: Place, step: number): void {
  showPlace(run, stage, place, step);
  zoomAround(run, stage, step, CLOSE_UP_STEPS);
}

/** The tensor that shows an incident, if the run has one. */
export function placeOfIncident(run: Run, incident: Incident): Place | undefined {
  const { kind, tensor, where } = incident.evidence;
  const [, ...statistics] = EVIDENCE.get(incident.kind) ?? [];
  if (kind && tensor && run.names(kind).has(tensor)) return { kind, tensor, statistics };
  // These subjects are no names, though a module may be called so.
  if (where === "input" || where === "loss") return undefined;
  return placeOf(run, incident.kind, incident.subject, incident.step);
}

/** The tensor that `subject` names: itself, or a parameter of that module. */
function placeOf(run: Run, rule: string, subject: string | null, step: number): Place | undefined {
  if (subject === null) return undefined;
  const places = CAUSAL_ORDER.flatMap((kind) =>
    [...run.names(kind)]
      .filter((name) => isWithin(name, subject))
      .map((tensor) => ({ kind, tensor })),
  );
  const [usual, ...statistics] = EVIDENCE.get(rule) ?? [];
  const depth = ({ tensor }: (typeof places)[number]) =>
    tensor === subject ? 0 : tensor.slice(subject.length).split(".").length;
  places.sort((a, b) => depth(a) - depth(b));
  const isBroken = ({ kind, tensor }: (typeof places)[number]) =>
    run.stateAt(kind, tensor, step) === NON_FINITE;
  const best = places.find(rule === "non_finite" ? isBroken : ({ kind }) => kind === usual);
  return best ? { ...best, statistics } : places[0];
}

/** Whether `name` is `subject`, one of its calls or outputs, or something inside it. */
export function isWithin(name: string, subject: string): boolean {
  return name.startsWith(subject) && /^($|[.#:])/.test(name.slice(subject.length));
}
