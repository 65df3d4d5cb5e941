/** Draws the self-contained copies that nbmonitor/view/page.py writes. */

import { comparisonView } from "./comparison";
import { dashboard } from "./dashboard";
import { readComparison } from "./data/comparison";
import type { Frames } from "./data/inbox";
import { Run } from "./data/run";
import type { Source } from "./data/source";
import { LiveDashboard } from "./live";
import { hadWidget, standBy } from "./standby";
import { expectCopy, listen } from "./transports/jupyter";
import { mount } from "./ui/mount";
import { decode, inflate } from "./wire";

interface RunHeader {
  view: "run";
  viewId: string | null;
  cell: string | null;
  path: string | null;
  made: number;
}

/** `standbyFor` is the view whose widget the copy gives way to. */
export async function showCopy(
  key: string,
  script: Element | null,
  standbyFor: string | null,
  base64: string,
): Promise<void> {
  // Some hosts run a script away from the place where it stood.
  const selector = `[data-nbmonitor-copy="${key}"]`;
  const own = script?.closest<HTMLElement>(selector);
  const containers = own ? [own] : [...document.querySelectorAll<HTMLElement>(selector)];
  expectCopy(standbyFor);
  for (const container of containers) {
    const stop = new AbortController();
    const show = () => {
      draw(container, base64, stop.signal);
      return () => stop.abort();
    };
    if (standbyFor) standBy(container, standbyFor, show);
    else show();
  }
}

async function draw(container: HTMLElement, base64: string, stop: AbortSignal): Promise<void> {
  // The stand-in would flash, and move the page, while the data is unpacked.
  container.style.cssText = "height: 692px; visibility: hidden";
  try {
    const { data, arrays } = decode<RunHeader | { view: "comparison" }>(await inflate(base64));
    if (stop.aborted) return;
    if (data.view === "run") drawRun(container, data, arrays, stop);
    else mount(container, comparisonView(readComparison(arrays)));
  } finally {
    container.style.cssText = "";
  }
}

/** A cell's copy turns live if that cell is training, as it may be after a reload. */
function drawRun(container: HTMLElement, about: RunHeader, frames: Frames, stop: AbortSignal) {
  const { viewId, cell, path, made } = about;
  const source: Source = { made, path };
  const run = new Run();
  run.receive(frames);
  const mounted = mount(container, dashboard(run, viewId, source));
  let live: LiveDashboard | undefined;
  stop.addEventListener("abort", () => {
    live?.remove();
    mounted.remove();
  });
  if (!viewId || hadWidget(viewId)) return;
  // A copy that was saved while its run was going may be days old.
  const patience = Date.now() + 10_000;
  listen({
    element: container,
    viewId,
    cell,
    awaitsNews: () => live?.isActive ?? (run.summary.status === "running" && Date.now() < patience),
    isLive: () => live?.isActive ?? false,
    follow: (transport, heard) => {
      if (stop.aborted || hadWidget(heard) || !container.isConnected) return;
      live?.close();
      live = new LiveDashboard(container, transport, heard);
    },
    died: () => live?.died(),
  });
}
