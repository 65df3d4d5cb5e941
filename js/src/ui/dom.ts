/** Builds elements. Strings always become text nodes, so no name is ever parsed as HTML. */

export type Child = Node | string | false | null | undefined;
type Attributes = Record<string, string | number | boolean | undefined>;

/** `el("div", "card wide", "text")` is a div of classes `nbm-card nbm-wide`. */
export function el<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  classes = "",
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  if (classes) element.className = classes.replace(/\S+/g, "nbm-$&");
  fill(element, ...children);
  return element;
}

export function fill(parent: Element, ...children: Child[]): void {
  parent.replaceChildren(...children.filter((child): child is Node | string => Boolean(child)));
}

/** Like `fill`, but it leaves alone content that already looks the same, to spare a layout. */
export function refill(parent: Element, ...children: (Element | false | "" | undefined)[]): void {
  const wanted = children.filter((child) => child instanceof Element);
  const same = wanted.every((child, index) => child.isEqualNode(parent.children[index] ?? null));
  if (!same || wanted.length !== parent.children.length) parent.replaceChildren(...wanted);
}

/** Sets the attributes that differ, and removes the undefined ones. */
export function set<Target extends Element>(element: Target, attributes: Attributes): Target {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined) element.removeAttribute(name);
    else if (element.getAttribute(name) !== String(value)) element.setAttribute(name, `${value}`);
  }
  return element;
}

export function setText(element: Element, text: string): void {
  if (element.textContent !== text) element.textContent = text;
}

/** Text that may be cut short, and shows in full under the pointer. */
export function clipped(classes: string, text: string): HTMLElement {
  return set(el("span", `clip ${classes}`, text), { title: text });
}

/** Like `clipped`, but the text's `start` is cut before its `rest`. */
export function clippedInside(classes: string, [start, rest]: [string, string]): HTMLElement {
  if (!start) return clipped(classes, rest);
  const parts = [el("span", "clip", start), el("span", "clip", rest)];
  return set(el("span", `clip split ${classes}`, ...parts), { title: start + rest });
}

/** Puts `children` in `parent`, moving none that is in place, so that focus stays where it is. */
export function arrange(parent: Element, children: Element[]): void {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    const present = parent.children[index] ?? null;
    if (present !== child) parent.insertBefore(child, present);
  });
}

/** A function that says whether its arguments differ from those of the call before. */
export function changeDetector(): (...inputs: unknown[]) => boolean {
  let previous: unknown[] | undefined;
  return (...inputs) => {
    const same = previous?.length === inputs.length && inputs.every((x, i) => x === previous?.[i]);
    previous = inputs;
    return !same;
  };
}

/** Calls the action for the pressed key, and keeps that key from the notebook's shortcuts. */
export function onKeys(
  element: HTMLElement,
  actions: Record<string, (event: KeyboardEvent) => void>,
): void {
  element.addEventListener("keydown", (event) => {
    const runsCell = event.key === "Enter" && event.shiftKey;
    if (event.ctrlKey || event.metaKey || event.altKey || runsCell) return;
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key]?.(event);
  });
}

/** Says that there is nothing to show, and which code would change that. */
export function hint(text: string, code?: string): HTMLElement {
  return el("div", "hint", el("span", "", text), code && el("code", "", code));
}
