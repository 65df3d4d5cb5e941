/** Keeps a view's dragged height and scroll positions, which the browser forgets with its elements. */

import { type Address, addressOf, elementAt } from "./address";

export interface Place {
  /** As CSS, or empty until it is dragged. */
  height: string;
  scrolls: { address: Address; top: number; left: number }[];
}

export class PlaceKeeper {
  readonly #scrolled = new Map<Element, Address>();
  #wanted: Place["scrolls"];

  /** `place` is kept up to date, and `onChange` is told. */
  constructor(
    private readonly root: HTMLElement,
    private readonly place: Place,
    private readonly onChange: () => void,
  ) {
    root.style.height = place.height;
    this.#wanted = place.scrolls;
    const onScroll = ({ target }: Event) => {
      if (!(target instanceof Element)) return;
      this.#scrolled.set(target, addressOf(target, root));
      this.note();
    };
    root.addEventListener("scroll", onScroll, { capture: true, passive: true });
  }

  /** Scrolls the elements that are there by now. After the `last` try, the others are given up. */
  restore(last: boolean): void {
    this.#wanted = this.#wanted.filter(({ address, top, left }) => {
      const element = elementAt(address, this.root);
      element?.scrollTo({ top, left, behavior: "instant" });
      if (element) this.#scrolled.set(element, address);
      return !element && !last;
    });
  }

  /** Called as things change, because an element that has left the page has lost its scroll. */
  note(): void {
    const { root, place } = this;
    const before = JSON.stringify(place);
    place.height = root.style.height;
    if (root.offsetWidth) {
      place.scrolls = [...this.#wanted];
      for (const [element, address] of this.#scrolled) {
        const { scrollTop: top, scrollLeft: left } = element;
        if (top || left) place.scrolls.push({ address, top, left });
        else this.#scrolled.delete(element);
      }
    }
    if (JSON.stringify(place) !== before) this.onChange();
  }
}
