/** The model's structure, the user's config, and the optimizers. */

import { FINITE } from "../data/cells";
import { type ModelRow, modelRows } from "../data/model-rows";
import type { Run } from "../data/run";
import type { Model, Parameter } from "../data/run-info";
import { frozenIn } from "../data/sampled-cells";
import { fittingDepth, flatten, type TreeNode } from "../data/tree";
import { compact, integer, plural } from "../format";
import { button } from "../ui/controls";
import { type Child, changeDetector, clipped, el, fill, hint, refill, set } from "../ui/dom";
import type { Part } from "../ui/shell";
import type { Stage } from "../ui/stage";
import { flatSettings, pairs, table, tableCard } from "../ui/table";
import { optimizerCards } from "./optimizer-cards";

const OPEN_ROWS = 45;

export class ModelPanel implements Part {
  readonly element = el("div", "columns");
  readonly #optimizers = el("div", "stack");
  readonly #changed = changeDetector();
  #frozen = new Set<string>();

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
  ) {}

  update(): void {
    const { structure, hasModel, norms } = this.run;
    // A GAN freezes a model only between its updates, and then it has norms.
    const learns = (name: string) => norms?.state(name, norms.firsts.length - 1) === FINITE;
    this.#frozen = new Set([...frozenIn(structure.model)].filter((name) => !learns(name)));
    if (this.#changed(structure, hasModel, this.#frozen.size)) this.#build();
    refill(this.#optimizers, ...optimizerCards(this.run));
  }

  #build(): void {
    const { model, session } = this.run.structure;
    const config = flatSettings(session.config);
    this.element.className = this.run.hasModel ? "nbm-columns" : "nbm-findings";
    if (!this.run.hasModel) {
      fill(this.element, tableCard("Config", "", pairs(config)));
      return;
    }
    const noConfig = hint("No config was given.", 'nbmonitor.watch(..., config={"lr": 0.01})');
    const side = el(
      "div",
      "stack",
      tableCard("Config", "", config.length ? pairs(config) : noConfig),
      this.#optimizers,
    );
    fill(this.element, this.#structure(model), side);
  }

  #structure(model: Model): HTMLElement {
    const parameters = model.parameters ?? [];
    const roots = modelRows(model, ({ name }) => this.#frozen.has(name));
    if (!roots.length)
      return tableCard("Structure", "", hint("No model yet.", "nbmonitor.watch(model)"));
    const onlyModules = (nodes: TreeNode[]): TreeNode[] =>
      nodes
        .filter((node) => !node.parameter)
        .map((n) => ({ ...n, children: onlyModules(n.children) }));
    const depth = fittingDepth(onlyModules(roots), OPEN_ROWS);
    const isOpen = (node: TreeNode) => {
      const holdsModules = node.children.some((child) => !child.parameter);
      return this.stage.isOn(`model ${node.name}`, holdsModules && node.depth < depth);
    };
    const total = countOf(parameters);
    const trainable = countOf(parameters.filter(({ name }) => !this.#frozen.has(name)));
    const content = table<ModelRow>(
      [
        { title: "Layer", cell: (row) => this.#label(row, isOpen(row)) },
        { title: "Type", cell: typeCell },
        { title: "Output shape", cell: shapeCell },
        { title: "Parameters", numeric: true, cell: countCell },
        { title: "", cell: ({ own }) => own > 0 && shareBar(own / total) },
      ],
      flatten(roots, isOpen) as ModelRow[],
    );
    const frozen = trainable < total ? `, ${compact(trainable)} trainable` : "";
    return tableCard(model.class ?? "Structure", plural(total, "parameter") + frozen, content);
  }

  #label(node: TreeNode, open: boolean): HTMLElement {
    const toggle = () => {
      this.stage.turn(`model ${node.name}`, !open);
      const row = [...this.element.querySelectorAll(".nbm-branch")].indexOf(label);
      this.#build();
      this.element
        .querySelectorAll<HTMLElement>(".nbm-branch")
        [row]?.focus({ preventScroll: true });
    };
    const text = el("span", "clip", node.label);
    const label: HTMLElement = node.children.length
      ? set(button("branch", toggle, el("span", "twisty"), text), { "aria-expanded": open })
      : el("span", "branch", el("span", "twisty leaf"), text);
    label.style.paddingLeft = `${node.depth * 14}px`;
    return set(label, { title: node.name });
  }
}

function countOf(parameters: Parameter[]): number {
  return parameters.reduce((sum, { count }) => sum + (count ?? 0), 0);
}

function typeCell(row: ModelRow): HTMLElement {
  const { module, parameter, own, borrowed, ties } = row;
  const frozen = row.frozen + row.borrowedFrozen;
  const group = !frozen && typeof parameter?.group === "string" && `group ${parameter.group}`;
  const text = parameter ? [parameter.dtype, group].filter(Boolean).join(", ") : module?.type;
  const badge = (words: string, title = words) => set(el("span", "badge clip", words), { title });
  const more = ties.length > 1 ? ` and ${ties.length - 1} more` : "";
  return el(
    "span",
    "layer-type",
    clipped(parameter ? "remark" : "", text ?? ""),
    frozen > 0 && badge(frozen < own + borrowed ? "partly frozen" : "frozen"),
    ties.length > 0
      ? badge(`tied to ${ties[0]}${more}`, `Tied to ${ties.join(", ")}`)
      : borrowed > 0 && badge(own ? "partly tied" : "tied"),
  );
}

function shapeCell({ module, parameter }: ModelRow): HTMLElement {
  const shapes = parameter ? [parameter.shape] : (module?.outputs ?? []);
  const text = shapes
    .flatMap((shape) => (Array.isArray(shape) ? [shape.join(" × ") || "scalar"] : []))
    .join(", ");
  const why = parameter
    ? "lazy, not built yet"
    : module && (module.why_no_outputs ?? "not recorded");
  return clipped(parameter || !text ? "remark" : "", text || (why ?? ""));
}

/** Tied parameters count under their first name, so that the rows add up to the whole. */
function countCell({ own, borrowed }: ModelRow): Child {
  if (own || !borrowed) return own > 0 && integer(own);
  return set(el("span", "remark", `(${integer(borrowed)})`), {
    title: "Counted where it is tied to",
  });
}

export function shareBar(share: number): HTMLElement {
  const bar = el("span");
  bar.style.width = `${Math.min(share, 1) * 100}%`;
  return set(el("span", "share", bar), { title: `${(share * 100).toFixed(1)}%` });
}
