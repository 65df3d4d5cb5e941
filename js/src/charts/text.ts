/** Measures the labels that are drawn on canvases. */

import { el } from "../ui/dom";
import { FONT } from "../ui/theme";

export const LABEL_FONT = `11px ${FONT}`;

let ruler: CanvasRenderingContext2D | null = null;

export function textWidth(text: string): number {
  if (!ruler) {
    ruler = el("canvas").getContext("2d");
    if (ruler) ruler.font = LABEL_FONT;
  }
  return ruler?.measureText(text).width ?? 0;
}

/** `text` without its middle, if it is wider than `width`. A name's ends tell the most. */
export function shorten(text: string, width: number): string {
  let short = text;
  let kept = Math.min(text.length, Math.ceil(width / 3));
  while (kept > 1 && textWidth(short) > width) {
    kept--;
    short = `${text.slice(0, Math.ceil(kept / 2))}…${text.slice(text.length - Math.floor(kept / 2))}`;
  }
  return short;
}
