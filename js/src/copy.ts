/** Draws the self-contained copies that nbmonitor/view/page.py writes. */

import { comparisonView } from "./comparison";
import { dashboard } from "./dashboard";
import { type ComparisonHeader, readComparison } from "./data/comparison";
import { Run } from "./data/run";
import { mount } from "./ui/mount";
import type { View } from "./ui/shell";
import { decode, type Frame, inflate } from "./wire";

type CopyHeader = { view: "run"; viewId: string | null } | ComparisonHeader;

function viewOf({ data, arrays }: Frame<CopyHeader>): View {
  if (data.view === "comparison") return comparisonView(readComparison({ data, arrays }));
  const run = new Run();
  run.receive(arrays);
  return dashboard(run, data.viewId);
}

export async function showCopy(key: string, script: Element | null, base64: string): Promise<void> {
  // Some hosts run a script away from the place where it stood.
  const selector = `[data-nbmonitor-copy="${key}"]`;
  const own = script?.closest<HTMLElement>(selector);
  const containers = own ? [own] : [...document.querySelectorAll<HTMLElement>(selector)];
  // The stand-in would flash, and move the page, while the data is unpacked.
  for (const { style } of containers) style.cssText = "height: 692px; visibility: hidden";
  try {
    const frame = decode<CopyHeader>(await inflate(base64));
    for (const container of containers) mount(container, viewOf(frame));
  } finally {
    for (const { style } of containers) style.cssText = "";
  }
}
