/** Names an element so that its like can be found in another drawing of the same view. */

/** From the root down: what each element is, and how many of its siblings before it are that too. */
export type Address = [identity: string, rank: number][];

const NAMING = ["aria-label", "data-chart", "data-kind", "data-media", "data-run", "data-series"];

function identityOf(element: Element): string {
  const names = NAMING.map((attribute) => element.getAttribute(attribute));
  return JSON.stringify([element.tagName, element.classList[0], ...names]);
}

function childrenThatAre(identity: string, parent: Element): Element[] {
  return [...parent.children].filter((child) => identityOf(child) === identity);
}

export function addressOf(element: Element, root: Element): Address {
  const parent = element.parentElement;
  if (element === root || !parent) return [];
  const identity = identityOf(element);
  const rank = childrenThatAre(identity, parent).indexOf(element);
  return [...addressOf(parent, root), [identity, rank]];
}

export function elementAt(address: Address, root: Element): HTMLElement | undefined {
  let found: Element | undefined = root;
  for (const [identity, rank] of address) found &&= childrenThatAre(identity, found)[rank];
  return found instanceof HTMLElement ? found : undefined;
}
