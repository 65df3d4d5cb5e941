/** What the Model tab says of each module and parameter. Every parameter is counted once. */

import type { Model, Parameter } from "./run-info";
import { buildTree, type TreeNode } from "./tree";

export interface ModelRow extends TreeNode {
  children: ModelRow[];
  /** Of the parameters whose first name lies here, and of the frozen among them. */
  own: number;
  frozen: number;
  /** The same, of those that are counted under a name outside. */
  borrowed: number;
  borrowedFrozen: number;
  /** The names outside that its own parameters, and not its modules', also go by. */
  ties: string[];
}

export function modelRows(model: Model, isFrozen: (parameter: Parameter) => boolean): ModelRow[] {
  const parameters = model.parameters ?? [];
  const byName = new Map(
    parameters.flatMap((each) => namesOf(each).map((name) => [name, each] as const)),
  );
  const sum = (some: Parameter[]) => some.reduce((total, { count }) => total + (count ?? 0), 0);

  const describe = (node: TreeNode): [ModelRow, Parameter[]] => {
    const parameter = byName.get(node.name);
    const below = node.children.map(describe);
    const children = below.map(([row]) => row);
    const held = [...new Set(parameter ? [parameter] : below.flatMap(([, each]) => each))];
    const isHere = (name: string) => name === node.name || name.startsWith(`${node.name}.`);
    const [own, others] = [true, false].map((here) =>
      held.filter(({ name }) => isHere(name) === here),
    ) as [Parameter[], Parameter[]];
    const direct = parameter ? [parameter] : children.flatMap((child) => child.parameter ?? []);
    // An earlier version's file names no aliases, but counts them in their modules.
    const unnamed = Math.max((node.module?.parameter_count ?? 0) - sum(held), 0);
    const row = {
      ...node,
      parameter,
      children,
      own: sum(own),
      frozen: sum(own.filter(isFrozen)),
      borrowed: sum(others) + unnamed,
      borrowedFrozen: sum(others.filter(isFrozen)),
      ties: direct.flatMap(namesOf).filter((name) => !isHere(name)),
    };
    return [row, held];
  };
  const names = [...(model.modules ?? []).map(({ name }) => name), ...byName.keys()];
  // The root module is the whole table, so it needs no row.
  const roots = buildTree(names, model).filter(({ name }) => name && name !== "(model)");
  return roots.map((root) => describe(root)[0]);
}

function namesOf({ name, aliases }: Parameter): string[] {
  return [name, ...(aliases ?? [])];
}
