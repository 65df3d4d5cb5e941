/** Decides between a cell's widget and the copy that stands by for it (nbmonitor/view/cell.py). */

// A widget takes a moment to load.
const GRACE_MILLISECONDS = 1500;

const widgets = new Set<string>();
const retirements = new Map<string, () => void>();

export function noteWidget(viewId: string): void {
  widgets.add(viewId);
  retirements.get(viewId)?.();
  retirements.delete(viewId);
}

/** Whether this page has drawn the view's widget, and so gets its cell's outputs too. */
export function hadWidget(viewId: string): boolean {
  return widgets.has(viewId);
}

/** Hides `container`, unless no widget comes. Then `takeOver` fills it, and says how to stop. */
export function standBy(container: HTMLElement, viewId: string, takeOver: () => () => void): void {
  container.hidden = true;
  if (hadWidget(viewId)) return;
  const show = () => {
    if (hadWidget(viewId)) return;
    // It would say "Loading widget" for ever, or "model not found". Other outputs name their type.
    const before = container.closest(".jp-OutputArea-child")?.previousElementSibling;
    const failed = before?.querySelector("[data-mime-type]") ? undefined : before;
    const swap = (isShown: boolean) => {
      container.hidden = !isShown;
      if (failed instanceof HTMLElement) failed.style.display = isShown ? "none" : "";
    };
    swap(true);
    const stop = takeOver();
    retirements.set(viewId, () => {
      stop();
      swap(false);
    });
  };
  // A copy that only renews one that has taken over has nothing to wait for.
  const earlier = retirements.get(viewId);
  earlier?.();
  if (earlier) show();
  else setTimeout(() => container.isConnected && show(), GRACE_MILLISECONDS);
}
