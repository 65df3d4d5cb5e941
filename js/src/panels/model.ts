/** The model's structure, the user's config, and the optimizers. */

import type { Run } from "../data/run";
import type { Model, Parameter } from "../data/run-info";
import { buildTree, fittingDepth, flatten, type TreeNode } from "../data/tree";
import { compact, integer, plural } from "../format";
import { button } from "../ui/controls";
import { changeDetector, clipped, el, fill, hint, set } from "../ui/dom";
import type { Part } from "../ui/shell";
import type { Stage } from "../ui/stage";
import { flatSettings, pairs, table, tableCard } from "../ui/table";

const OPEN_ROWS = 45;

export class ModelPanel implements Part {
  readonly element = el("div", "columns");
  readonly #changed = changeDetector();

  constructor(
    private readonly run: Run,
    private readonly stage: Stage,
  ) {}

  update(): void {
    if (this.#changed(this.run.structure, this.run.hasModel)) this.#build();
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
      ...optimizerCards(model),
    );
    fill(this.element, this.#structure(model), side);
  }

  #structure(model: Model): HTMLElement {
    const parameters = model.parameters ?? [];
    const names = [...(model.modules ?? []), ...parameters].map(({ name }) => name);
    // The root module is the whole table, so it needs no row.
    const roots = buildTree(names, model).filter(({ name }) => name && name !== "(model)");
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
    const trainable = countOf(parameters.filter((parameter) => parameter.trainable !== false));
    const size = (node: TreeNode) => node.parameter?.count ?? node.module?.parameter_count ?? 0;
    const content = table<TreeNode>(
      [
        { title: "Layer", cell: (node) => this.#label(node, isOpen(node)) },
        { title: "Type", cell: (node) => clipped(node.parameter ? "remark" : "", describe(node)) },
        {
          title: "Output shape",
          cell: (node) => clipped(node.parameter ? "remark" : "", shapeOf(node)),
        },
        {
          title: "Parameters",
          numeric: true,
          cell: (node) => size(node) > 0 && integer(size(node)),
        },
        { title: "", cell: (node) => size(node) > 0 && shareBar(size(node) / total) },
      ],
      flatten(roots, isOpen),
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

function describe({ module, parameter }: TreeNode): string {
  if (!parameter) return module?.type ?? "";
  const group = typeof parameter.group === "string" && `group ${parameter.group}`;
  return [parameter.dtype, parameter.trainable === false ? "frozen" : group]
    .filter(Boolean)
    .join(", ");
}

function shapeOf({ module, parameter }: TreeNode): string {
  const shapes = parameter ? [parameter.shape] : (module?.outputs ?? []);
  const text = (shape: unknown) => (Array.isArray(shape) ? shape.join(" × ") || "scalar" : "");
  return shapes.map(text).join(", ");
}

export function shareBar(share: number): HTMLElement {
  const bar = el("span");
  bar.style.width = `${Math.min(share, 1) * 100}%`;
  return set(el("span", "share", bar), { title: `${(share * 100).toFixed(1)}%` });
}

function optimizerCards({ optimizers }: Model): HTMLElement[] {
  if (!optimizers?.length) {
    return [tableCard("Optimizer", "", hint("No optimizer.", "nbmonitor.watch(model, optimizer)"))];
  }
  return optimizers.map(({ name, type, groups }) => {
    const settings = (groups ?? []).map((group) => new Map(flatSettings(group.settings)));
    const keys = [...new Set(settings.flatMap((group) => [...group.keys()]))];
    // A setting that all groups share is given once.
    const entries = keys.flatMap((key): [string, string | undefined][] => {
      const values = settings.map((group) => group.get(key));
      if (new Set(values).size === 1) return [[key, values[0]]];
      return values.map((value, i) => [`${key} (group ${groups?.[i]?.name ?? i})`, value]);
    });
    return tableCard(type ?? "Optimizer", name || "optimizer", pairs(entries));
  });
}
