/** Ties a view's life to its element's, because a saved copy is never told that it was cleared. */

import { Shell, type View } from "./shell";

const TAG = "nbmonitor-view";

interface Host extends HTMLElement {
  onPresenceChange?: (arrived: boolean) => void;
}

export interface Mounted {
  refresh(): void;
  remove(): void;
}

/** Shows `view` in `container` whenever that is in the page. A notebook may detach it for a time. */
export function mount(container: Element, view: View): Mounted {
  if (!customElements.get(TAG)) {
    class Element extends HTMLElement {
      connectedCallback(this: Host) {
        this.onPresenceChange?.(true);
      }
      disconnectedCallback(this: Host) {
        this.onPresenceChange?.(false);
      }
    }
    customElements.define(TAG, Element);
  }
  const host: Host = document.createElement(TAG);
  host.style.cssText = "display: block; width: 100%; min-width: 0";
  let shell: Shell | undefined;
  // A move loses the scroll and the focus too, so it counts as leaving and arriving.
  host.onPresenceChange = (arrived) => {
    if (!arrived) {
      shell?.destroy();
      shell = undefined;
    } else if (host.isConnected) {
      shell ??= new Shell(host, view);
    }
  };
  container.replaceChildren(host);
  return { refresh: () => shell?.refresh(), remove: () => host.remove() };
}
