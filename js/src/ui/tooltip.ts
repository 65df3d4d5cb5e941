/** The box of values beside the pointer. */

import { clamp } from "../numbers";
import { el, fill, set } from "./dom";

export interface Tip {
  title: string;
  rows: { label: string; value: string; color?: string; aside?: string }[];
  notes?: string[];
}

const OFFSET = 14;

export class Tooltip {
  readonly element = set(el("div", "tooltip"), { role: "status", hidden: "" });

  constructor(private readonly root: HTMLElement) {}

  /** Shows `tip` beside a point of the window, and within the dashboard. */
  show(tip: Tip | undefined, clientX = 0, clientY = 0): void {
    const { element } = this;
    element.hidden = !tip;
    if (!tip) return;
    const cells = tip.rows.flatMap(({ label, value, color, aside }) => [
      el("span", "clip", color && swatch(color), label),
      el("span", "tip-value", value),
      el("span", "remark", aside),
    ]);
    const notes = (tip.notes ?? []).map((note) => el("div", "tip-note", note));
    fill(element, el("div", "tip-title", tip.title), el("div", "tip-rows", ...cells), ...notes);
    const frame = this.root.getBoundingClientRect();
    const [x, y] = [clientX - frame.left, clientY - frame.top];
    const { offsetWidth: width, offsetHeight: height } = element;
    const left = x + OFFSET + width < frame.width - 4 ? x + OFFSET : x - OFFSET - width;
    // Without room on either side, it goes above the point rather than over it.
    const above = left < 4 && y + OFFSET + height > frame.height - 4;
    const top = clamp(above ? y - OFFSET - height : y + OFFSET, 4, frame.height - height - 4);
    element.style.transform = `translate(${Math.round(Math.max(left, 4))}px, ${Math.round(top)}px)`;
  }
}

export function swatch(color: string, dashed = false): HTMLElement {
  const element = el("span", dashed ? "swatch dashed" : "swatch");
  element.style.color = color;
  return element;
}
