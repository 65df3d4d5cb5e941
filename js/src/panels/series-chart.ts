/** The line chart of a group of one run's series. */

import type { LineSpec } from "../charts/line-chart";
import { type Group, groupSeries, isTotalLoss, passesAmong } from "../data/grouping";
import type { Run } from "../data/run";
import { LAYER_NORMS, remarksOn } from "../data/run-info";
import type { Role } from "../data/schema";
import type { Series } from "../data/series";
import type { Stage } from "../ui/stage";
import { allMarks, incidentMarks, marksFor, pickedMark } from "./events";
import { axisRemark, isNoisy, scaleOf } from "./series-style";

const BY_EPOCH_COLOR = 4;
/** What a gap calls the series of these charts. */
const NOUNS = new Map<Role, string>([
  ["metric", "metrics"],
  ["gradient_norm", LAYER_NORMS],
  ["other", "logged values"],
]);

export function chartGroups(run: Run, stage: Stage): Group[] {
  return groupSeries(run.seriesInfo, (name) => stage.rulerOf(`/${name}`).key);
}

/** Whether the loop drove any of these series, so that the loop's events are theirs too. */
export function isDriven(run: Run, names: string[]): boolean {
  return names.some((name) => !run.timelines.own.has(`/${name}`));
}

export function groupChart(
  run: Run,
  stage: Stage,
  group: Group,
  all: Map<string, Series>,
): Omit<LineSpec, "title"> {
  const names = group.members.map(({ name }) => name);
  const ruler = stage.rulerOf(`/${names[0]}`);
  const phases = ["train", ...passesAmong(run.seriesInfo)];
  const lines = group.members.flatMap((member, index) => {
    const series = all.get(member.name);
    if (!series) return [];
    const byEpoch = member.phase === "train_epoch";
    const byPhase = byEpoch ? BY_EPOCH_COLOR : phases.indexOf(member.phase ?? "train");
    const color = member.phase ? byPhase : index;
    const optional = byEpoch && group.members.some(({ phase }) => phase === "train");
    const timeline = run.timelines.of(`/${member.name}`, series);
    return [{ ...member, series, color, optional, smooth: isNoisy(group, member), timeline }];
  });
  const noun = NOUNS.get(group.role);
  const subjects = noun ? [...names, noun] : names;
  const remark = [axisRemark(stage, ruler), remarksOn(run.notes, subjects)]
    .filter(Boolean)
    .join(" · ");
  const [longest] = [...lines].sort((a, b) => b.timeline.lastStep - a.timeline.lastStep);
  const marks = pickedMark(ruler, longest?.timeline ?? run.timeline);
  if (isDriven(run, names)) {
    if (group.role === "gradient_norm") marks.push(...incidentMarks(run, stage));
    marks.push(
      ...(isTotalLoss(group) ? allMarks(run, stage, names) : marksFor(run, stage, subjects)),
    );
  }
  const onPick = (step: number) => ruler.toggle(step);
  return { lines, ruler, remark, marks, onPick, captions: isTotalLoss(group), ...scaleOf(group) };
}
