/** Speed, memory, the monitor's own cost, the machine, and the operator profile. */

import { ChartGrid, type GridItem } from "../charts/chart-grid";
import type { Run } from "../data/run";
import { remarksOn } from "../data/run-info";
import { type SeriesInfo, withoutPrefix } from "../data/schema";
import type { Series } from "../data/series";
import { integer, inUnit, type Unit } from "../format";
import { last } from "../numbers";
import { Menu } from "../ui/controls";
import { changeDetector, el, fill, refill } from "../ui/dom";
import type { Part } from "../ui/shell";
import type { Stage } from "../ui/stage";
import { tableCard, tile } from "../ui/table";
import { marksFor } from "./events";
import { isDriven } from "./series-chart";
import { hardwareCard, profileTable, ranksCard, recordingCard } from "./system-tables";

const DATA_WAIT = "Waiting for data";

/** A system series whose name, after system/, fits the pattern goes on the chart, under the label. */
const CHARTS: [pattern: RegExp, title: string, label: string, unit: Unit][] = [
  [/^examples_per_second$/, "Examples a second", "total", "number"],
  [/^rank\/(\d+)\/examples_per_second$/, "Examples a second", "rank $1", "number"],
  [/^data_wait_fraction$/, DATA_WAIT, "share of the time", "percent"],
  [/^rank\/(\d+)\/data_wait_fraction$/, DATA_WAIT, "rank $1", "percent"],
  [/^monitor_fraction$/, "Cost of monitoring", "share of the time", "percent"],
  [/^memory\/process_bytes$/, "Process memory", "in use", "bytes"],
  [/^memory\/process_peak_bytes$/, "Process memory", "peak", "bytes"],
  [/^rank\/(\d+)\/process_bytes$/, "Process memory", "rank $1", "bytes"],
  [/^memory\/(.+)\/allocated_bytes$/, "Memory of $1", "in use", "bytes"],
  [/^memory\/(.+)\/peak_bytes$/, "Memory of $1", "peak", "bytes"],
  [/^memory\/(.+)\/capacity_bytes$/, "Memory of $1", "capacity", "bytes"],
  [/^memory\/machine_used_bytes$/, "Machine memory", "in use", "bytes"],
  [/^memory\/machine_capacity_bytes$/, "Machine memory", "capacity", "bytes"],
  [/^epoch_seconds$/, "Time per epoch and pass", "epoch", "seconds"],
  [/^pass_seconds\/(.+)$/s, "Time per epoch and pass", "$1", "seconds"],
  [/^batches_per_second$/, "Batches a second", "total", "number"],
  [/^data_wait_seconds$/, "Wait for each batch", "mean", "seconds"],
  [/^gc\/(\d)\/seconds$/, "Garbage collection time", "gen. $1", "seconds"],
  [/^gc\/(\d)\/collections$/, "Garbage collections", "gen. $1", "number"],
];

const TOTALS: [series: string, label: string, format: (value: number) => string][] = [
  ["run_seconds", "Run time", (value) => inUnit(value, "seconds")],
  ["total_examples", "Examples", integer],
  ["total_batches", "Batches", integer],
  ["memory/process_peak_bytes", "Peak memory", (value) => inUnit(value, "bytes")],
  ["monitor_seconds", "Spent monitoring", (value) => inUnit(value, "seconds")],
];

interface SystemChart {
  unit: Unit;
  members: { name: string; label: string }[];
}

function groupSystem(series: SeriesInfo[]): Map<string, SystemChart> {
  const charts = new Map<string, SystemChart>();
  const own = series.filter(({ role }) => role === "system");
  const rest = new Map(own.map((info) => [withoutPrefix(info.name, "system"), info]));
  const add = (key: string, name: string, title: string, label: string, unit: Unit) => {
    const members = charts.get(title)?.members ?? [];
    charts.set(title, { unit, members: [...members, { name, label }] });
    rest.delete(key);
  };
  for (const [pattern, title, label, unit] of CHARTS) {
    for (const [key, { name }] of [...rest].filter(([each]) => pattern.test(each))) {
      add(key, name, key.replace(pattern, title), key.replace(pattern, label), unit);
    }
  }
  for (const [key] of TOTALS) rest.delete(key);
  for (const [key, { name, title }] of [...rest]) add(key, name, title, key, "number");
  return charts;
}

export class System implements Part {
  readonly element: HTMLElement;
  readonly #totals = el("div", "tiles totals");
  readonly #grid: ChartGrid;
  readonly #ranks = el("div", "cell");
  readonly #tables = el("div", "columns");
  readonly #profiles: Menu<string>;
  readonly #changed = changeDetector();
  /** As the kernel last told them. The view itself holds only the latest. */
  #profiledSteps: number[] = [];

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
  ) {
    this.#grid = new ChartGrid(stage);
    this.#profiles = new Menu("Profiled step", (profile) => stage.change({ profile }));
    this.element = el("div", "stack", this.#totals, this.#ranks, this.#grid.element, this.#tables);
  }

  update(): void {
    const { run } = this;
    const totals = TOTALS.map(([name, label, format]) => {
      const values = run.series.get(`system/${name}`)?.values;
      return values && tile(label, format(last(values)));
    });
    refill(this.#totals, ...totals);
    refill(this.#ranks, ranksCard(run));
    this.#showCharts();
    this.#showTables();
  }

  #showCharts(): void {
    const { run, stage } = this;
    let detailed = new Map<string, Series>();
    const charts = groupSystem(run.seriesInfo);
    const items = [...charts].map(([title, { unit, members }]) => {
      const names = members.map(({ name }) => name);
      return this.#grid.lines(`system ${title}`, title, names, () => ({
        unit,
        include: [0],
        ruler: stage.rulerOf(`/${names[0]}`),
        remark: remarksOn(run.notes, [...names, "system values"]),
        marks: isDriven(run, names) ? marksFor(run, stage, [...names, "system values"]) : [],
        lines: members.flatMap((member, color) => {
          const series = detailed.get(member.name);
          const dashed = /(peak|capacity)_bytes$/.test(member.name);
          const timeline = run.timelines.of(`/${member.name}`, series);
          return series ? [{ ...member, color, dashed, series, timeline }] : [];
        }),
      }));
    });
    this.#grid.show([...items, ...this.#hints(charts)], (names) => {
      detailed = run.detailed(names, (name) => stage.rulerOf(`/${name}`));
    });
  }

  /** Which code would measure what is missing. */
  #hints(charts: Map<string, SystemChart>): GridItem[] {
    const { hasModel, notes } = this.run;
    if (!charts.size) {
      const code = 'nbmonitor.watch(..., every=Every(system="auto"))';
      return hasModel
        ? [this.#grid.hint("system", "Speed and memory", "Nothing measured yet.", code)]
        : [];
    }
    if (charts.has(DATA_WAIT) || !hasModel) return [];
    const reason = remarksOn(notes, ["the wait for data"]);
    const text = reason || "To time the wait, take the batches through the monitor:";
    const code = reason ? undefined : "for batch in monitor.batches(loader):";
    return [this.#grid.hint(`system ${DATA_WAIT}`, DATA_WAIT, text, code)];
  }

  #showTables(): void {
    const { structure, notes } = this.run;
    const known = new Map(notes.profiles.map((each) => [each.step, each]));
    const latest = notes.profiles.at(-1);
    const chosen = this.stage.state.profile ? Number(this.stage.state.profile) : latest?.step;
    const read = chosen === undefined ? undefined : this.run.profileAt(chosen);
    this.#profiledSteps = read?.steps ?? this.#profiledSteps;
    const profile = read?.profile ?? known.get(chosen ?? Number.NaN) ?? latest;
    const steps = [...new Set([...this.#profiledSteps, ...known.keys()])].sort((a, b) => a - b);
    if (!this.#changed(structure, profile?.step, profile?.operators.length, steps.join())) return;
    const options = steps.map((step) => {
      const seconds = known.get(step)?.seconds;
      const label = `Step ${integer(step)}${seconds ? `, ${inUnit(seconds, "seconds")}` : ""}`;
      return { value: String(step), label };
    });
    this.#profiles.update(options, String(profile?.step));
    const machine = [hardwareCard(structure.session), recordingCard(structure)];
    fill(
      this.#tables,
      ...(this.run.hasModel || profile
        ? [
            tableCard("Operator profile", profile && this.#profiles.element, profileTable(profile)),
            el("div", "stack", ...machine),
          ]
        : machine),
    );
  }
}
