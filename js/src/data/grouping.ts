/** Which series share a chart, and in what order the charts come. */

import { isPass, type SeriesInfo, UNCLIPPED_NORM, withoutPrefix } from "./schema";

export interface Member {
  name: string;
  label: string;
  /** "train", "train_epoch" or a pass's name, where the chart compares phases. */
  phase?: string;
}

export interface Group extends Pick<SeriesInfo, "role" | "quantity" | "title" | "order"> {
  /** The quantity, unless an earlier chart has that. */
  id: string;
  members: Member[];
}

/** The heading that a chart of the user's stands under: its name up to the first slash. */
export function sectionOf({ role, title }: Pick<Group, "role" | "title">): string | undefined {
  return role === "other" ? /^([^/]+)\//.exec(title)?.[1] : undefined;
}

export function isTotalLoss({ role, quantity }: Group): boolean {
  return role === "loss" && quantity === "loss";
}

/** The names of evaluation passes, "validation" first. */
export function passesAmong(series: SeriesInfo[]): string[] {
  const passes = [...new Set(series.map(({ phase }) => phase))].filter(isPass);
  return passes.sort((a, b) => Number(b === "validation") - Number(a === "validation"));
}

/** Every series but the system's, with training and the passes together if they count the same steps. */
export function groupSeries(series: SeriesInfo[], countOf = (_name: string) => ""): Group[] {
  const phases = ["train", ...passesAmong(series), "train_epoch"];
  const groups = new Map<string, Group>();
  const quantities = new Set<string>();
  // Of a quantity's charts, that of the main steps gets the plain title.
  const rank = ({ name }: SeriesInfo) => Number(countOf(name) !== "");
  for (const info of [...series].sort((a, b) => rank(a) - rank(b))) {
    const { name, role, quantity, title, order } = info;
    if (role === "system") continue;
    const key = JSON.stringify([quantity, countOf(name)]);
    const id = quantities.has(quantity) ? `${quantity} ${name}` : quantity;
    const group = groups.get(key) ?? { id, role, quantity, title, order, members: [] };
    groups.set(key, group);
    quantities.add(quantity);
    const member = memberOf(info);
    const taken = group.members.some(({ label }) => label === member.label);
    group.members.push(taken ? { name, label: name } : member);
  }
  const position = ({ name, phase }: Member) =>
    name === UNCLIPPED_NORM ? -1 : phases.indexOf(phase ?? "train");
  for (const group of groups.values()) {
    group.members.sort((a, b) => position(a) - position(b));
    // A series of the user's that stands alone keeps its full name.
    const [only, other] = group.members;
    const isPlain = group.role === "other" && group.title === group.quantity;
    if (isPlain && only && !other) group.title = only.label = only.name;
    // So that two charts of one quantity can be told apart.
    else if (group.id !== group.quantity)
      group.title = group.members.map(({ name }) => name).join(", ");
  }
  return [...groups.values()].sort((a, b) => a.order - b.order);
}

function memberOf({ name, role, quantity, phase }: SeriesInfo): Member {
  if (phase === undefined && role === "other" && name !== quantity) {
    // One of several lines that the user has put on a chart.
    return { name, label: withoutPrefix(name, quantity) };
  }
  if (phase === undefined && role !== "other") {
    const label = withoutPrefix(name, quantity).replace(/^before_clipping/, "before clipping");
    return { name, label: label.replace(/^\d+$/, "group $&") };
  }
  // A value that is logged outside any phase is drawn as the training's.
  const drawnAs = phase ?? "train";
  return { name, label: drawnAs === "train_epoch" ? "by epoch" : drawnAs, phase: drawnAs };
}
