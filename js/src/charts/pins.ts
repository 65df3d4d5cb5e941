/** The marks that lead somewhere, as buttons on a plot's top edge. */

import { button } from "../ui/controls";
import { el, set } from "../ui/dom";
import type { Mark } from "./marks";
import type { Scale } from "./scales";

// Of marks that are closer than this many pixels, only the first and most severe has a button.
const APART = 9;

export class Pins {
  readonly element = el("div", "pins");
  #shown: Mark[] = [];

  /** `width` is that of the plotting area. */
  update(marks: Mark[], x: Scale, width: number): void {
    const leading = marks.filter(({ open }) => open);
    leading.sort((a, b) => Number(b.style === "error") - Number(a.style === "error"));
    this.#shown = [];
    for (const mark of leading) {
      const position = x.position(mark.from);
      const isClear = ({ from }: Mark) => Math.abs(x.position(from) - position) * width >= APART;
      if (position >= 0 && position <= 1 && this.#shown.every(isClear)) this.#shown.push(mark);
    }
    // Buttons are reused, so that a press outlasts a redraw.
    const { children } = this.element;
    while (children.length > this.#shown.length) this.element.lastChild?.remove();
    this.#shown.forEach(({ from, style, text }, index) => {
      const open = () => this.#shown[index]?.open?.();
      const pin = children[index] ?? this.element.appendChild(button("pin", open));
      set(pin, { title: text, "aria-label": text, "data-severity": style, tabindex: -1 });
      (pin as HTMLElement).style.left = `${x.position(from) * 100}%`;
    });
  }
}
