/** The run's NaNs and spikes, and one of them close up: its origin, its batch and its steps. */

import { Heatmap } from "../charts/heatmap";
import { LineChart } from "../charts/line-chart";
import type { Mark } from "../charts/marks";
import type { Run } from "../data/run";
import { type Incident, incidentKey, incidentOf, LAYER_NORMS, remarksOn } from "../data/run-info";
import { TRAINING_LOSS, UNCLIPPED_NORM } from "../data/schema";
import { describeStatistic, NORM_RATIO } from "../data/statistics";
import { buildTree, flatten } from "../data/tree";
import { integer } from "../format";
import { clamp, type Range } from "../numbers";
import { button } from "../ui/controls";
import { arrange, changeDetector, clipped, el, fill, hint, set } from "../ui/dom";
import type { Part } from "../ui/shell";
import type { Stage } from "../ui/stage";
import { pairs } from "../ui/table";
import { incidentMarks, marksFor } from "./events";
import { factsOf, severityOf, titleOf } from "./incident-facts";
import { isWithin, openIncident, placeOfIncident, showCloseUp, showPlace } from "./navigation";

// The steps shown each way. nbmonitor/view/incident_log.py keeps as many from being thinned.
const REACH = 40;
const LEAST_REACH = 6;
const CURVES = [
  { name: TRAINING_LOSS, title: "Loss", remark: "", color: 0 },
  { name: UNCLIPPED_NORM, title: "Gradient norm", remark: "before clipping", color: 5 },
];

export class Incidents implements Part {
  readonly #list = set(el("div", "incident-list"), { role: "group", "aria-label": "Incidents" });
  readonly #report = el("article", "incident-report");
  readonly #charts = el("div", "incident-charts");
  readonly element = el(
    "div",
    "incidents",
    el("div", "incident-side", this.#list, this.#report),
    this.#charts,
  );
  readonly #curves: LineChart[];
  readonly #heatmap: Heatmap;
  readonly #listChanged = changeDetector();
  readonly #reportChanged = changeDetector();
  readonly #rowsChanged = changeDetector();
  readonly #buttons = new Map<string, HTMLElement>();
  #rows: string[] = [];

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
  ) {
    this.#curves = CURVES.map(({ name }) => new LineChart(stage, `incident ${name}`));
    this.#heatmap = new Heatmap(stage, "incident layers");
  }

  /** The chosen incident. Until there is one, that of an error, the first NaN or the first spike. */
  get #incident(): Incident | undefined {
    const { notes } = this.run;
    const { incidents } = notes;
    const errors = notes.findings.filter(({ severity }) => severity === "error");
    return (
      incidents.find((each) => incidentKey(each) === this.stage.state.incident) ??
      errors.map((finding) => incidentOf(notes, finding)).find(Boolean) ??
      incidents.find(({ kind }) => kind === "non_finite") ??
      incidents[0]
    );
  }

  /** The steps around the incident that can be told apart. */
  focus(): Range | undefined {
    const { norms, kernel, timeline } = this.run;
    const step = this.#incident?.step;
    if (step === undefined) return undefined;
    const detailed = norms && !kernel ? norms.detailAround(step) : REACH;
    const reach = clamp(detailed, LEAST_REACH, REACH);
    const last = Math.min(step + reach, Math.max(timeline.lastStep, step) + 1);
    return [Math.max(step - reach, 1) - 0.5, last + 0.5];
  }

  update(): void {
    const incident = this.#incident;
    if (!incident) return;
    set(this.element, { "data-incident": incidentKey(incident) });
    this.#showList(incident);
    this.#showReport(incident);
    this.#showCharts(incident);
  }

  #showList(chosen: Incident): void {
    const { incidents, incident_count: count } = this.run.notes;
    if (this.#listChanged(count, incidents.map(incidentKey).join())) {
      this.#buttons.clear();
      for (const incident of incidents) {
        const row = button(
          "incident-row",
          () => openIncident(this.stage, incident),
          set(el("span", "pin"), { "data-severity": severityOf(incident) }),
          el("span", "", integer(incident.step)),
          el("span", "", titleOf(incident)),
          clipped("remark", incident.subject ?? ""),
        );
        this.#buttons.set(incidentKey(incident), row);
      }
      const more = count - incidents.length;
      const rest = more > 0 && hint(`${integer(more)} more are in the file.`, "run.incidents");
      fill(this.#list, ...this.#buttons.values(), rest);
    }
    for (const [key, row] of this.#buttons)
      set(row, { "aria-pressed": key === incidentKey(chosen) });
  }

  #showReport(incident: Incident): void {
    const { run, stage } = this;
    const advice = run.notes.findings.find(
      (each) => incidentOf(run.notes, each) === incident,
    )?.advice;
    if (
      !this.#reportChanged(JSON.stringify(incident), advice, run.tensors, run.norms?.names.length)
    )
      return;
    const place = placeOfIncident(run, incident);
    const show = () => place && showCloseUp(run, stage, place, incident.step);
    const head = el(
      "div",
      "finding-head",
      set(el("span", "badge", titleOf(incident)), { "data-severity": severityOf(incident) }),
      el("h3", "clip", `Step ${integer(incident.step)}`),
      place && set(button("button", show, "Show"), { title: `${place.tensor}, in Layers` }),
    );
    const words = [el("p", "", incident.message), advice && el("p", "advice", advice)];
    fill(this.#report, head, pairs(factsOf(incident)), ...words);
    const row = this.#buttons.get(incidentKey(incident));
    // Unlike scrollIntoView, this leaves the notebook where it is.
    const top = row?.offsetTop ?? 0;
    const lowest = top + (row?.offsetHeight ?? 0) - this.#list.clientHeight;
    this.#list.scrollTop = clamp(this.#list.scrollTop, lowest, top);
  }

  #showCharts(incident: Incident): void {
    const { run, stage } = this;
    const { timeline } = run;
    const picked: Mark = {
      style: "picked",
      from: timeline.position(stage.main.axis, incident.step),
    };
    // With several optimizers, the total is missing where one of them rests.
    const parts = [...run.series.keys()].filter((name) => name.startsWith(`${UNCLIPPED_NORM}/`));
    const series = run.detailed([TRAINING_LOSS, UNCLIPPED_NORM, ...parts], () => stage.main);
    const norms = run.layerNorms(stage.main.zoomSteps);
    if (norms && this.#rowsChanged(run.structure, norms.names.length)) {
      const nodes = flatten(buildTree(norms.names, run.structure.model));
      this.#rows = nodes.map(({ name }) => name).filter((name) => norms.index.has(name));
    }
    const gutter = norms && this.#heatmap.gutterFor(this.#rows);
    const cards = CURVES.flatMap(({ name, title, remark, color }, index) => {
      const names = name === UNCLIPPED_NORM && parts.length ? parts : [name];
      const lines = names.flatMap((each, at) => {
        const [points, label] = [series.get(each), each.slice(name.length + 1) || title];
        return points ? [{ name: each, label, color: color + at, series: points, timeline }] : [];
      });
      const chart = this.#curves[index];
      if (!lines.length || !chart) return [];
      const marks = [...marksFor(run, stage, [name], () => false), picked];
      // These charts are too low for a legend. The tooltip names each line.
      const said = lines.length > 1 ? `${remark}, of each optimizer` : remark;
      chart.show({ title, remark: said, lines, marks, gutter, legend: "none", scale: "wide" });
      return [chart.card.element];
    });
    if (norms) {
      const { subject, evidence } = incident;
      const named = evidence.where === "input" || evidence.where === "loss" ? null : subject;
      this.#heatmap.show({
        title: "Gradient norm of each layer",
        remark: remarksOn(run.notes, [LAYER_NORMS]) || "against its usual",
        cells: norms.relative,
        statistic: describeStatistic(NORM_RATIO),
        names: this.#rows,
        chosen: named ? this.#rows.filter((name) => isWithin(name, named)) : [],
        timeline,
        gutter,
        marks: [...incidentMarks(run, stage), picked],
        onPick: (tensor, step) => showPlace(run, stage, { kind: "gradients", tensor }, step),
      });
      cards.push(this.#heatmap.card.element);
    }
    arrange(this.#charts, cards);
  }
}
