/** The whole network as a heatmap, a tree of its tensors, and the chosen one in detail. */

import { Heatmap } from "../charts/heatmap";
import type { Run } from "../data/run";
import { remarksOn } from "../data/run-info";
import { chartable, describeStatistic, usualStatistic } from "../data/statistics";
import { KINDS, type Kind, type Tensors } from "../data/tensors";
import { buildTree, flatten, matcher, type TreeNode } from "../data/tree";
import { plural, sentence } from "../format";
import { Menu, searchBox } from "../ui/controls";
import { arrange, changeDetector, el, hint } from "../ui/dom";
import type { Part } from "../ui/shell";
import type { Stage } from "../ui/stage";
import { TreeList } from "../ui/tree-list";
import { marksFor, pickedMark } from "./events";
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
    this.#heatmap = new Heatmap(stage);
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
    const local = kind && run.tensors.get(kind);
    if (!kind || !local) {
      const reason =
        remarksOn(run.notes, [...PREFERRED, "tensors"]) || "No tensors have been sampled.";
      const code =
        'nbmonitor.watch(model, optimizer, tensors=["parameters", "gradients", "updates"])';
      arrange(this.element, [hint(reason, code)]);
      return;
    }
    if (this.#search.value !== state.search) this.#search.value = state.search;
    this.#arrangeNames(local);
    const chosen = this.#chosenIn(local);
    this.#tree.update({
      roots: this.#roots,
      unfolded: state.search.trim() !== "",
      chosen,
      choosable: ({ name }) => this.#kindOf(name) !== undefined,
      aside: ({ module, parameter }) => parameter?.shape?.join("×") ?? module?.type ?? "",
    });
    arrange(this.element, [this.#side, this.#main]);
    arrange(this.#main, [this.#heatmap.card.element, this.#detail.element]);
    this.#showHeatmap(kind, local, chosen);
    if (chosen !== undefined) this.#detail.update(chosen, kind);
  }

  /** The chosen kind if it has the tensor `name`, or else the first that does. */
  #kindOf(name: string | undefined): Kind | undefined {
    return [this.stage.state.kind, ...PREFERRED].find((kind) => {
      const tensors = kind && this.run.tensors.get(kind);
      return tensors && (name === undefined || tensors.index.has(name));
    });
  }

  /** The chosen tensor or, in a kind that lacks it, its closest relative. */
  #chosenIn(tensors: Tensors): string | undefined {
    const { tensor = "" } = this.stage.state;
    if (tensors.index.has(tensor)) return tensor;
    const parent = tensor.slice(0, Math.max(tensor.lastIndexOf("."), 0));
    if (tensors.index.has(parent)) return parent;
    const inside = tensors.names.find((name) => name.startsWith(`${tensor}.`));
    return inside ?? this.#rows[0] ?? tensors.names[0];
  }

  #arrangeNames(shown: Tensors): void {
    const { run, stage } = this;
    const all = [...run.tensors.values()];
    const { search } = stage.state;
    const matches = matcher(search);
    // Tensors are only ever added, so their number says whether the names have changed.
    const count = all.reduce((sum, { names }) => sum + names.length, 0);
    if (this.#treeChanged(run.structure, search, count)) {
      const names = all.flatMap((tensors) => tensors.names).filter(matches);
      this.#roots = buildTree(names, run.structure.model);
    }
    if (this.#rowsChanged(this.#roots, this.#kindOf(undefined))) {
      const names = flatten(this.#roots).map(({ name }) => name);
      this.#rows = names.filter((name) => shown.index.has(name) && matches(name));
    }
  }

  #showHeatmap(kind: Kind, local: Tensors, chosen: string | undefined): void {
    const { run, stage } = this;
    const statistic = stage.state.statistics[kind] ?? usualStatistic(kind);
    const tensors = run.heatmap(kind, statistic, stage.zoomSteps) ?? local;
    const kinds = KINDS.map((value) => ({
      value,
      label: sentence(value),
      disabled: !run.tensors.has(value),
    }));
    this.#kinds.update(kinds, kind);
    const options = chartable(local.statistics).map((value) => ({
      value,
      label: describeStatistic(value).title,
    }));
    this.#statistics.update(options, statistic);

    const title = `${sentence(kind)}: ${describeStatistic(statistic).title}`;
    const { card } = this.#heatmap;
    if (!this.#rows.length) {
      card.showHint({ title }, "No tensor of this kind matches the search.");
    } else if (!tensors.holds(statistic)) {
      const text = "For a model of this size, the past of this statistic is read from the file";
      if (run.kernel) card.showHint({ title }, `${text} when the kernel is idle.`);
      else card.showHint({ title }, `${text}:`, "nbmonitor.open_run(path).dashboard()");
    } else {
      this.#heatmap.show({
        title,
        remark: [plural(this.#rows.length, "tensor"), remarksOn(run.notes, [kind, "tensors"])]
          .filter(Boolean)
          .join(" · "),
        tensors,
        grid: tensors.grid(statistic),
        statistic: describeStatistic(statistic),
        names: this.#rows,
        chosen,
        timeline: run.timeline,
        marks: [...marksFor(run, stage, [kind, "tensors"], () => true), ...pickedMark(run, stage)],
        onPick: (tensor, step) => stage.change({ tensor, step }),
      });
    }
  }
}
