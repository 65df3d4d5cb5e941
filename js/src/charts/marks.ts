/** Events drawn across a chart: findings, incidents, continuations, gaps and the picked step. */

import type { Severity } from "../data/run-info";
import type { Axis, Timeline } from "../data/timeline";
import { duration, integer, number } from "../format";
import { at, type Range } from "../numbers";
import { faded } from "../ui/theme";
import type { Layout } from "./columns";
import type { Painter } from "./painter";
import type { Scale } from "./scales";

export interface Mark {
  style: Severity | "continued" | "gap" | "picked" | "batch";
  /** On the shared axis. */
  from: number;
  to?: number;
  text?: string;
  /** What a gap is called, if not that. */
  caption?: string;
  /** A mark that leads somewhere is not painted: its plot gives it a button. */
  open?: () => void;
}

/** On a `dense` chart, a line would hide the very step that it marks. */
export function paintMarks(
  painter: Painter,
  x: Scale,
  marks: Mark[],
  { captions = false, dense = false } = {},
): void {
  const { theme } = painter;
  for (const { from, to = from, caption = "gap" } of joinedGaps(marks)) {
    const [left, right] = [x.position(from), x.position(to)];
    if (right < 0 || left > 1) continue;
    painter.rectangle(left, right, 0, 1, faded(theme.muted, 0.18), 2);
    painter.caption(left, caption, theme.muted);
  }
  for (const { style, from, to = from, open } of marks) {
    const [left, right] = [x.position(from), x.position(to)];
    if (right < 0 || left > 1 || open) continue;
    if (style === "continued") {
      painter.rule(left, theme.muted, true);
      if (captions) painter.caption(left, "continued", theme.muted);
    } else if (style === "picked") {
      if (dense) painter.flag(left, theme.text, 0);
      else painter.rule(left, faded(theme.text, 0.55));
    } else if (style !== "batch" && style !== "gap") {
      painter.flag(left, style === "note" ? theme.muted : theme[style]);
    }
  }
}

/** Names the steps of the columns that stand at an edge, since the axis does not. */
export function captionNeighbours(
  painter: Painter,
  layout: Layout,
  steps: ArrayLike<number>,
): void {
  const [{ before, after }, { text }] = [layout, painter.theme];
  if (before !== undefined) painter.caption(0, `← step ${integer(at(steps, before))}`, text);
  if (after !== undefined) painter.caption(1, `step ${integer(at(steps, after))} →`, text);
}

/** The gaps, with those that touch joined. */
function joinedGaps(marks: Mark[]): Mark[] {
  const joined: (Mark & { to: number })[] = [];
  const gaps = marks.filter(({ style }) => style === "gap").sort((a, b) => a.from - b.from);
  for (const gap of gaps) {
    const [last, to] = [joined.at(-1), gap.to ?? gap.from];
    if (last && gap.from <= last.to) last.to = Math.max(last.to, to);
    else joined.push({ ...gap, to });
  }
  return joined;
}

/** Where the gaps lie. */
export function gapsAmong(marks: Mark[], x: Scale): Range[] {
  return joinedGaps(marks).map(({ from, to = from }) => [x.position(from), x.position(to)]);
}

/** The texts of the marks near a position. */
export function marksNear(x: Scale, marks: Mark[], position: number): string[] {
  const reach = 0.015;
  const near = ({ from, to = from }: Mark) =>
    position > x.position(from) - reach && position < x.position(to) + reach;
  return marks.flatMap((mark) => (mark.text && near(mark) ? [mark.text] : [])).slice(0, 3);
}

/** "Step 120", and where that is on the chosen axis. */
export function describeStep(axis: Axis, timeline: Timeline, step: number): string {
  const [title, position] = [`Step ${integer(step)}`, timeline.position(axis, step)];
  if (axis === "step") return title;
  if (axis === "epoch") return `${title} · epoch ${number(position, 3)}`;
  if (axis === "time") return `${title} · ${duration(position)}`;
  return `${title} · ${axis.slice(1)} ${timeline.isExact(axis, step) ? "" : "≈ "}${number(position)}`;
}
