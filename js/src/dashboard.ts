/** The dashboard of one run. */

import type { Run } from "./data/run";
import type { Source } from "./data/source";
import { Evaluation } from "./panels/evaluation/evaluation";
import { Findings } from "./panels/findings";
import { Header } from "./panels/header";
import { Incidents } from "./panels/incidents";
import { Layers } from "./panels/layers";
import { MediaPanel } from "./panels/media";
import { ModelPanel } from "./panels/model";
import { Overview } from "./panels/overview";
import { System } from "./panels/system";
import type { Part, Tab, View } from "./ui/shell";
import { recall } from "./ui/state";

export function dashboard(run: Run, viewId: string | null, source: Source): View {
  const hasModel = () => run.hasModel;
  const hasPasses = () => run.passes.subjects.length > 0;
  const hasConfig = () =>
    !run.hasModel && Object.keys(run.structure.session.config ?? {}).length > 0;
  const hasSystem = () =>
    run.hasModel ||
    !!run.structure.session.host ||
    run.seriesInfo.some(({ role }) => role === "system");
  const hasFindings = () => {
    const { findings, gaps, labels } = run.notes;
    return run.hasModel || !!run.summary.error || findings.length + gaps.length + labels.length > 0;
  };
  return {
    viewId,
    state: recall(viewId),
    counters: () => run.counters,
    axes: () => run.axes,
    build: (stage, root) => {
      stage.source = run;
      const model = new ModelPanel(run, stage);
      const tab = (
        title: string,
        controls: Tab["controls"],
        panel: Part,
        applies?: () => boolean,
      ): Tab => ({ name: title.toLowerCase(), title, controls, panel, applies });
      return {
        header: new Header(run, source, stage, root),
        tabs: [
          tab("Overview", "all", new Overview(run, stage)),
          tab("Evaluation", "none", new Evaluation(run, stage, viewId), hasPasses),
          tab("Media", "all", new MediaPanel(run, stage), () => run.media.tracks.length > 0),
          tab("Layers", "axis", new Layers(run, stage), hasModel),
          tab("Incidents", "axis", new Incidents(run, stage), () => run.notes.incidents.length > 0),
          tab("Model", "none", model, hasModel),
          tab("Config", "none", model, hasConfig),
          tab("System", "filter", new System(run, stage), hasSystem),
          tab("Findings", "none", new Findings(run, stage), hasFindings),
        ],
      };
    },
  };
}
