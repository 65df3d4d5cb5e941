/** Hands the focus from a view that leaves the page to the one that takes its place. */

import { type Address, addressOf, elementAt } from "./address";

interface Dropped {
  lineage: unknown;
  address: Address;
  caret: [start: number | null, end: number | null] | undefined;
  /** Aborted once the focus is taken up, or the user has turned to something else. */
  claim: AbortController;
}

/** The focus that a view had when it left. A page has only one. */
let dropped: Dropped | undefined;
const drops = new EventTarget();

export class FocusKeeper {
  #focused: Element | undefined;

  /** Views of one `lineage` stand in for each other. `onDrop` is told when there is focus to take. */
  constructor(
    private readonly root: HTMLElement,
    private readonly lineage: unknown,
    onDrop: () => void,
    closing: AbortSignal,
  ) {
    root.addEventListener("focusin", () => this.note());
    // Later, because a removal may blur too, and only then can it be told from the user's leaving.
    root.addEventListener("focusout", () => queueMicrotask(() => this.note()));
    drops.addEventListener("drop", onDrop, { signal: closing });
    closing.addEventListener("abort", () => this.#drop());
  }

  note(): void {
    const { root } = this;
    if (!root.isConnected) return;
    const active = (root.getRootNode() as Document | ShadowRoot).activeElement;
    this.#focused = active && root.contains(active) ? active : undefined;
  }

  /** Takes up a dropped focus. `otherwise` gets it if its element is no more. */
  restore(otherwise: HTMLElement | undefined): void {
    if (!dropped || dropped.lineage !== this.lineage) return;
    const { address, caret, claim } = dropped;
    if (document.activeElement !== document.body) claim.abort();
    for (const element of [elementAt(address, this.root), otherwise]) {
      if (claim.signal.aborted) return;
      element?.focus({ preventScroll: true });
      if (caret && element instanceof HTMLInputElement) element.setSelectionRange(...caret);
      this.note();
      if (this.#focused) claim.abort();
    }
  }

  #drop(): void {
    const element = this.#focused;
    if (!element) return;
    dropped?.claim.abort();
    const isText = element instanceof HTMLInputElement && element.selectionStart !== null;
    const claim = new AbortController();
    dropped = {
      lineage: this.lineage,
      address: addressOf(element, this.root),
      caret: isText ? [element.selectionStart, element.selectionEnd] : undefined,
      claim,
    };
    const { signal } = claim;
    signal.addEventListener("abort", () => {
      dropped = undefined;
    });
    for (const type of ["pointerdown", "focusin"])
      window.addEventListener(type, () => claim.abort(), { capture: true, signal });
    window.addEventListener("blur", () => claim.abort(), { signal });
    drops.dispatchEvent(new Event("drop"));
  }
}
