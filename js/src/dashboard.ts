/** The dashboard of one run. */

import type { Run } from "./data/run";
import { Findings } from "./panels/findings";
import { Header } from "./panels/header";
import { Incidents } from "./panels/incidents";
import { Layers } from "./panels/layers";
import { ModelPanel } from "./panels/model";
import { Overview } from "./panels/overview";
import { System } from "./panels/system";
import type { View } from "./ui/shell";
import { recall } from "./ui/state";

export function dashboard(run: Run, viewId: string | null): View {
  return {
    viewId,
    state: recall(viewId),
    timelines: () => [run.timeline],
    build: (stage, root) => ({
      header: new Header(run, stage, root),
      tabs: [
        { name: "overview", title: "Overview", controls: "all", panel: new Overview(run, stage) },
        { name: "layers", title: "Layers", controls: "axis", panel: new Layers(run, stage) },
        {
          name: "incidents",
          title: "Incidents",
          controls: "axis",
          panel: new Incidents(run, stage),
          applies: () => run.notes.incidents.length > 0,
        },
        { name: "model", title: "Model", controls: "none", panel: new ModelPanel(run, stage) },
        { name: "system", title: "System", controls: "filter", panel: new System(run, stage) },
        { name: "findings", title: "Findings", controls: "none", panel: new Findings(run, stage) },
      ],
    }),
  };
}
