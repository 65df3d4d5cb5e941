/** How the series of a group are drawn, in one run or in a comparison. */

import type { LineSpec } from "../charts/line-chart";
import type { Group, Member } from "../data/grouping";
import { SKIPPED_STEPS, UNCLIPPED_NORM } from "../data/schema";
import type { Ruler } from "../ui/ruler";
import type { Stage } from "../ui/stage";

/**
 * Only what is noisy from step to step is smoothed: never a schedule, a flag, a pass's result, or
 * the norm whose spikes are what one looks for.
 */
export function isNoisy({ role }: Group, member: Member): boolean {
  if (role === "learning_rate" || role === "loss_scale") return false;
  if (member.name.startsWith(UNCLIPPED_NORM)) return false;
  return (member.phase ?? "train") === "train";
}

export function scaleOf({ role, quantity }: Group): Pick<LineSpec, "scale" | "include"> {
  if (role === "loss_scale")
    return quantity === SKIPPED_STEPS ? { include: [0, 1] } : { scale: "log" };
  if (role === "learning_rate") return { include: [0] };
  return role === "loss" || role === "gradient_norm" ? { scale: "wide" } : {};
}

/** What to say of a chart whose horizontal axis is not the one that the toolbar shows. */
export function axisRemark(stage: Stage, ruler: Ruler): string {
  if (ruler.axis !== "step") return "";
  if (ruler !== stage.main && stage.counters().hasLoop) return "by its own steps";
  return stage.axis === "step" ? "" : "by step";
}
