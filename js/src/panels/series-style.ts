/** How the series of a group are drawn, in one run or in a comparison. */

import type { LineSpec } from "../charts/line-chart";
import { type Group, type Member, RANKS } from "../data/grouping";

/** Only what is noisy from step to step is smoothed: never a schedule, a flag or a pass's result. */
export function isNoisy(group: Group, member: Member): boolean {
  if (group.rank === RANKS.rate || group.rank === RANKS.other) return false;
  return (member.phase ?? "train") === "train";
}

export function scaleOf(group: Group): Pick<LineSpec, "scale" | "include"> {
  if (group.key === "amp/loss_scale") return { scale: "log" };
  if (group.key === "amp/skipped") return { include: [0, 1] };
  if (group.rank === RANKS.rate) return { include: [0] };
  return [RANKS.loss, RANKS.namedLoss, RANKS.norm].includes(group.rank) ? { scale: "wide" } : {};
}
