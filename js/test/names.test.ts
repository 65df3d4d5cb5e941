import { expect, test } from "vitest";
import { blocksOf, labelled } from "../src/charts/heatmap-rows";
import { sortedBy } from "../src/data/comparison";
import { toCsv } from "../src/data/csv";
import { buildTree, flatten, matcher } from "../src/data/tree";

test("the tree is in execution order, with each module's tensors under it", () => {
  const modules = [
    { name: "head", order: 3 },
    { name: "unused", order: null },
    { name: "body" },
    { name: "body.b", order: 2 },
    { name: "body.a", order: 1 },
  ];
  const names = [
    "(model)",
    "head.weight",
    "unused.weight",
    "body.b",
    "body.a",
    "body.a#2",
    "scale",
  ];
  const tree = buildTree(names, { modules, parameters: [{ name: "scale" }] });
  expect(flatten(tree).map(({ name }) => name)).toEqual([
    ...["scale", "body", "body.a", "body.a#2", "body.b"],
    ...["head", "head.weight", "unused", "unused.weight", "(model)"],
  ]);
});

test("a search needs every word, and is no regular expression", () => {
  const names = ["blocks.1.attn.weight", "blocks.1.mlp.bias", "(model)"];
  expect(names.filter(matcher("WEIGHT blocks.*attn"))).toEqual(["blocks.1.attn.weight"]);
  expect(names.filter(matcher("("))).toEqual(["(model)"]);
  expect(names.filter(matcher(" "))).toEqual(names);
});

test("a deep model's rows are labelled by block, without overlap", () => {
  const block = (i: number) =>
    Array.from({ length: 12 }, (_, part) => `model.layers.${i}.p${part}.weight`);
  const names = ["embed.weight", ...Array.from({ length: 40 }, (_, i) => block(i)).flat()];
  const blocks = blocksOf(names, 17);
  expect(blocks.slice(0, 2)).toEqual([
    { name: "embed.weight", from: 0, to: 1 },
    { name: "model.layers.0", from: 1, to: 13 },
  ]);
  const starts = labelled(blocks, 30).map(({ from }) => from);
  expect(starts).toEqual(Array.from({ length: 14 }, (_, i) => 1 + 36 * i));
});

test("sorting puts NaN and missing values last, both ways", () => {
  const values = [2, Number.NaN, 10, undefined, 1e-3];
  const sort = (descending: boolean) => sortedBy([0, 1, 2, 3, 4], (i) => values[i], descending);
  expect([sort(false), sort(true)]).toEqual([
    [4, 0, 2, 1, 3],
    [2, 0, 4, 1, 3],
  ]);
});

test("CSV keeps numbers as numbers, and text as text", () => {
  const row = ["=1+1", " @x", 'a,"b"', -1.5, Number.NEGATIVE_INFINITY, null, "plain"];
  expect(toCsv([row])).toBe(`'=1+1,' @x,"a,""b""",-1.5,-inf,,plain\r\n`);
});
