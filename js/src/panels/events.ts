/** A run's events, as marks for its charts. */

import type { Mark } from "../charts/marks";
import type { Run } from "../data/run";
import { type Finding, gapsIn, incidentOf } from "../data/run-info";
import type { Kind } from "../data/tensors";
import type { Timeline } from "../data/timeline";
import { integer } from "../format";
import { at, lowerBound } from "../numbers";
import type { Ruler } from "../ui/ruler";
import type { Stage } from "../ui/stage";
import { originOf, severityOf, titleOf } from "./incident-facts";
import { openIncident } from "./navigation";

/** Continuations, the gaps in `subjects`, and the findings that `concern` a chart. */
export function marksFor(
  run: Run,
  stage: Stage,
  subjects: string[],
  concern = (finding: Finding) => subjects.includes(finding.subject ?? ""),
): Mark[] {
  const place = (step: number) => run.timeline.position(stage.main.axis, step);
  const continued = run.structure.sessions
    .slice(1)
    .filter(({ step }) => step > 0)
    .map(({ step }): Mark => {
      return { style: "continued", from: place(step), text: `Continued after step ${step}.` };
    });
  const gaps = gapsIn(run.notes, subjects).map(({ step, last_step, what, reason }): Mark => {
    // A gap with no stated end lasts until the next point.
    const series = run.series.get(what ?? "") ?? run.series.get(subjects[0] ?? "");
    const tensors = run.tensors.get(what as Kind);
    const steps = series?.steps ?? tensors?.steps(tensors.names[0] ?? "") ?? [];
    const next = at(steps, lowerBound(steps, step + 1));
    const end = last_step ?? (next ? next - 1 : run.timeline.lastStep);
    return { style: "gap", from: place(step - 0.5), to: place(end + 0.5), text: `Gap: ${reason}` };
  });
  const findings = run.notes.findings
    .filter(concern)
    .map(({ severity, step, message }) => ({ style: severity, from: place(step), text: message }));
  return [...gaps, ...continued, ...findings];
}

/** The incidents, each of which leads to its own view. */
export function incidentMarks(run: Run, stage: Stage): Mark[] {
  return run.notes.incidents.map((incident) => {
    const what = `${titleOf(incident)} at step ${integer(incident.step)}`;
    return {
      style: severityOf(incident),
      from: run.timeline.position(stage.main.axis, incident.step),
      text: [what, originOf(incident)].filter(Boolean).join(": "),
      open: () => openIncident(stage, incident),
    };
  });
}

/** For a chart of the whole run: also every incident, and every finding that is not of one. */
export function allMarks(run: Run, stage: Stage, subjects: string[]): Mark[] {
  const others = marksFor(run, stage, subjects, (finding) => !incidentOf(run.notes, finding));
  return [...incidentMarks(run, stage), ...others];
}

export function pickedMark({ picked: step, axis }: Ruler, timeline: Timeline): Mark[] {
  if (step === undefined) return [];
  return [{ style: "picked", from: timeline.position(axis, step) }];
}
