/** The whole network as a heatmap, a tree of its tensors, and the chosen one in detail. */

import { Heatmap } from "../charts/heatmap";
import type { Cells } from "../data/cells";
import type { Run } from "../data/run";
import { LAYER_NORMS, remarksOn } from "../data/run-info";
import { sampledCells } from "../data/sampled-cells";
import { describeStatistic, isEveryStep, NORM } from "../data/statistics";
import { KINDS, type Kind } from "../data/tensors";
import { buildTree, flatten, matcher, type TreeNode, typesIn } from "../data/tree";
import { plural, sentence } from "../format";
import { Menu, searchBox } from "../ui/controls";
import { arrange, changeDetector, el, hint } from "../ui/dom";
import type { Part } from "../ui/shell";
import type { Stage } from "../ui/stage";
import { TreeList } from "../ui/tree-list";
import { allMarks } from "./events";
import { TensorDetail } from "./tensor-detail";

/** The kind to show for a tensor, where the present one does not have it. */
const PREFERRED: Kind[] = [
  "updates",
  "gradients",
  "parameters",
  "activations",
  "activation_gradients",
];

export class Layers implements Part {
  readonly element = el("div", "layers");
  readonly #search: HTMLInputElement;
  readonly #tree: TreeList;
  readonly #side: HTMLElement;
  readonly #main = el("div", "main");
  readonly #heatmap: Heatmap;
  readonly #kinds: Menu<Kind>;
  readonly #statistics: Menu<string>;
  readonly #detail: TensorDetail;
  readonly #treeChanged = changeDetector();
  readonly #rowsChanged = changeDetector();
  readonly #cellsChanged = changeDetector();
  #sampled: Cells | undefined;
  /** The tensors of any kind that the search finds. */
  #found = new Set<string>();
  #roots: TreeNode[] = [];
  #rows: string[] = [];

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
  ) {
    this.#search = searchBox("Search tensors", (search) => stage.change({ search }));
    this.#tree = new TreeList(stage, (tensor) =>
      stage.change({ tensor, kind: this.#kindOf(tensor) }),
    );
    this.#side = el("div", "side", this.#search, this.#tree.element);
    this.#heatmap = new Heatmap(stage, "heatmap");
    this.#kinds = new Menu("Kind of tensor", (kind) => stage.change({ kind }));
    this.#statistics = new Menu("Statistic", (statistic) => {
      const kind = this.#kindOf(undefined);
      if (kind) stage.change({ statistics: { ...stage.state.statistics, [kind]: statistic } });
    });
    this.#heatmap.card.controls.append(this.#kinds.element, this.#statistics.element);
    this.#detail = new TensorDetail(run, stage);
  }

  update(): void {
    const { run, stage } = this;
    const { state } = stage;
    const kind = this.#kindOf(undefined);
    if (!kind) {
      const reason =
        remarksOn(run.notes, [...PREFERRED, "tensors"]) || "No tensors have been sampled.";
      const code =
        'nbmonitor.watch(model, optimizer, tensors=["parameters", "gradients", "updates"])';
      arrange(this.element, [hint(reason, code)]);
      return;
    }
    if (this.#search.value !== state.search) this.#search.value = state.search;
    this.#arrangeNames(kind);
    const chosen = this.#chosen();
    this.#tree.update({
      roots: this.#roots,
      unfolded: state.search.trim() !== "",
      chosen,
      choosable: ({ name }) => this.#found.has(name),
      aside: ({ module, parameter }) => parameter?.shape?.join("×") ?? module?.type ?? "",
    });
    arrange(this.element, [this.#side, this.#main]);
    const detail = chosen === undefined ? [] : [this.#detail.element];
    arrange(this.#main, [this.#heatmap.card.element, ...detail]);
    this.#showHeatmap(kind, chosen);
    if (chosen !== undefined) this.#detail.update(chosen, kind);
  }

  /** The chosen kind if it has the tensor `name`, or else the first that does. */
  #kindOf(name: string | undefined): Kind | undefined {
    const { run } = this;
    const everyStep = run.norms && ("gradients" as const);
    return [this.stage.state.kind, everyStep, ...PREFERRED].find(
      (kind) => kind && (name === undefined ? run.has(kind) : run.names(kind).has(name)),
    );
  }

  /** The chosen tensor or, where the kind or the search lacks it, its closest relative. */
  #chosen(): string | undefined {
    const rows = this.#rows;
    const { tensor } = this.stage.state;
    if (tensor === undefined) return rows[0];
    if (rows.includes(tensor)) return tensor;
    const parent = tensor.slice(0, Math.max(tensor.lastIndexOf("."), 0));
    if (rows.includes(parent)) return parent;
    return rows.find((name) => name.startsWith(`${tensor}.`)) ?? rows[0];
  }

  #arrangeNames(kind: Kind): void {
    const { run, stage } = this;
    const all = KINDS.map((each) => run.names(each));
    const { search } = stage.state;
    if (this.#treeChanged(run.structure, search, ...all)) {
      const [matches, typesOf] = [matcher(search), typesIn(run.structure.model)];
      const names = all.flatMap((each) => [...each]);
      this.#found = new Set(names.filter((name) => matches([name, ...typesOf(name)])));
      this.#roots = buildTree(this.#found, run.structure.model);
    }
    if (this.#rowsChanged(this.#roots, kind)) {
      const names = flatten(this.#roots).map(({ name }) => name);
      this.#rows = names.filter((name) => run.names(kind).has(name) && this.#found.has(name));
    }
  }

  #showHeatmap(kind: Kind, chosen: string | undefined): void {
    const { run, stage } = this;
    const statistic = run.statistic(kind, stage.state.statistics[kind]);
    const kinds = KINDS.map((value) => ({
      value,
      label: sentence(value),
      disabled: !run.has(value),
    }));
    this.#kinds.update(kinds, kind);
    const options = run.statistics(kind).map((value) => ({
      value,
      label: describeStatistic(value).title,
      group: isEveryStep(value) ? "At every step" : "At sampled steps",
    }));
    this.#statistics.update(options, statistic);

    const title = `${sentence(kind)}: ${describeStatistic(statistic).title}`;
    const { card } = this.#heatmap;
    const cells = this.#cells(kind, statistic);
    if (!this.#rows.length) {
      card.showHint({ title }, "No tensor of this kind matches the search.");
    } else if (!cells) {
      const text = "For a model of this size, the past of this statistic is read from the file";
      if (run.kernel) card.showHint({ title }, `${text} when the kernel is idle.`);
      else card.showHint({ title }, `${text}:`, "nbmonitor.open_run(path).dashboard()");
    } else {
      const everyStep = isEveryStep(statistic);
      const steps = everyStep
        ? "every step, before clipping"
        : plural(cells.firsts.length, "sample");
      const subjects = everyStep ? [LAYER_NORMS] : [kind, "tensors"];
      const remarks = remarksOn(run.notes, subjects);
      this.#heatmap.show({
        title,
        remark: [plural(this.#rows.length, "tensor"), steps, remarks].filter(Boolean).join(" · "),
        cells,
        between: everyStep ? undefined : run.normsBehind(kind, stage.main.zoomSteps)?.cellsIfIdle,
        statistic: describeStatistic(statistic),
        names: this.#rows,
        chosen: chosen === undefined ? [] : [chosen],
        timeline: run.timeline,
        marks: allMarks(run, stage, subjects),
        onPick: (tensor, step) => {
          stage.change({ tensor });
          stage.main.pick(step);
        },
      });
    }
  }

  /** Undefined where the view lacks the statistic's past. */
  #cells(kind: Kind, statistic: string): Cells | undefined {
    const { run, stage } = this;
    if (isEveryStep(statistic)) {
      const norms = run.layerNorms(stage.main.zoomSteps);
      return statistic === NORM ? norms?.cells : norms?.relative;
    }
    const tensors = run.heatmap(kind, statistic, stage.main.zoomSteps);
    if (!tensors?.holds(statistic)) return undefined;
    const norms = run.normsBehind(kind, stage.main.zoomSteps);
    if (this.#cellsChanged(tensors, statistic, this.#rows, norms)) {
      this.#sampled = sampledCells(tensors, statistic, this.#rows, norms, run.structure.model);
    }
    return this.#sampled;
  }
}
