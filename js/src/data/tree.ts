/** Dotted names as a tree, in execution order. */

import type { Model, Module, Parameter } from "./run-info";

export interface TreeNode {
  name: string;
  /** The name's last part. */
  label: string;
  depth: number;
  children: TreeNode[];
  module?: Module;
  parameter?: Parameter;
}

/** The roots of a tree that holds `names` and what encloses them. */
export function buildTree(names: Iterable<string>, model: Model): TreeNode[] {
  const modules = new Map(model.modules?.map((module) => [module.name, module]));
  const parameters = new Map(model.parameters?.map((parameter) => [parameter.name, parameter]));
  const defined = new Map([...parameters.keys(), ...modules.keys()].map((name, i) => [name, i]));
  const root: TreeNode = { name: "", label: "", depth: -1, children: [] };
  const nodes = new Map<string, TreeNode>();

  const place = (name: string): TreeNode => {
    let node = nodes.get(name);
    if (node) return node;
    const dot = name.lastIndexOf(".");
    const parent = dot > 0 ? place(name.slice(0, dot)) : root;
    node = {
      name,
      label: dot > 0 ? name.slice(dot + 1) : name,
      depth: parent.depth + 1,
      children: [],
      module: modules.get(name) ?? modules.get(moduleOf(name)),
      parameter: parameters.get(name),
    };
    nodes.set(name, node);
    parent.children.push(node);
    return node;
  };
  for (const name of names) place(name);

  /** Sorts the node's children, and returns when the first module in it ran. */
  const sort = (node: TreeNode): number => {
    const definedAt = ({ module, name }: TreeNode) => defined.get(module?.name ?? name) ?? 1e9;
    // A module that never ran stays behind the one defined before it.
    let previous = -1;
    let first = node.module?.order ?? Number.POSITIVE_INFINITY;
    const keyed = node.children
      .sort((a, b) => definedAt(a) - definedAt(b))
      .map((child) => {
        const ran = sort(child);
        first = Math.min(first, ran);
        if (Number.isFinite(ran)) previous = ran;
        // The whole model's output comes after its layers.
        return { child, key: moduleOf(child.name) === "(model)" ? Number.MAX_VALUE : previous };
      });
    node.children = keyed.sort((a, b) => a.key - b.key).map(({ child }) => child);
    return first;
  };
  sort(root);
  return root.children;
}

/** An activation's module: its name without the marks of a further call or output. */
function moduleOf(name: string): string {
  return name.replace(/[#:][^.]*$/, "");
}

/** Nodes from top to bottom, going into those that are `open`. */
export function flatten(roots: TreeNode[], open = (_: TreeNode) => true): TreeNode[] {
  return roots.flatMap((node) => [node, ...(open(node) ? flatten(node.children, open) : [])]);
}

/** The depth to which the tree can stand open with at most `rows` rows. */
export function fittingDepth(roots: TreeNode[], rows: number): number {
  let depth = 0;
  let level = roots;
  for (let shown = level.length; level.length; depth++) {
    level = level.flatMap((node) => node.children);
    shown += level.length;
    if (shown > rows) break;
  }
  return depth;
}

/** For a tensor's name, the types of its module and of those around that. */
export function typesIn(model: Model): (name: string) => string[] {
  const types = new Map(model.modules?.map(({ name, type }) => [name, type]));
  return (name) =>
    moduleOf(name)
      .split(".")
      .flatMap((_, depth, parts) => types.get(parts.slice(0, depth + 1).join(".")) ?? []);
}

/** A test for names that hold every word of `search`, between them. A `*` stands for any text. */
export function matcher(search: string): (names: string | string[]) => boolean {
  const words = search.toLowerCase().split(/\s+/);
  const patterns = words.map((word) => word.split("*"));
  return (names) => {
    const texts = [names].flat().map((name) => name.toLowerCase());
    return patterns.every((parts) => texts.some((text) => holdsInOrder(text, parts)));
  };
}

function holdsInOrder(text: string, parts: string[]): boolean {
  let from = 0;
  return parts.every((part) => {
    const found = text.indexOf(part, from);
    from = found + part.length;
    return found >= 0;
  });
}
