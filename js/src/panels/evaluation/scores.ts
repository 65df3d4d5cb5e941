/** A pass's results, over those of always guessing the commonest class or the mean. */

import { className, type Detail, toNumber } from "../../data/passes";
import { inUnit } from "../../format";
import { changeDetector, el, fill, set } from "../../ui/dom";
import { type Column, table } from "../../ui/table";
import type { Pass } from "./pass";

const UNKNOWN_FOR_GUESS = "Unknown for the guess: it needs more than the totals that a pass keeps.";

export class Scores {
  readonly element = set(el("div", "pass-scores"), { role: "group", "aria-label": "Results" });
  readonly #changed = changeDetector();

  update({ evaluation, confusion }: Pass): void {
    const part: Detail | undefined = evaluation?.scores?.length ? evaluation : confusion;
    if (!this.#changed(part)) return;
    const scores = part?.scores ?? [];
    const hasBaseline = scores.some(([, , ofGuess]) => ofGuess !== null);
    const columns: Column<1 | 2>[] = [
      { title: "", cell: (row) => (row === 1 ? "The model" : guessing(part)) },
      ...scores.map((each) => ({
        title: each[0],
        numeric: true,
        cell: (row: 1 | 2) => {
          const why = row === 2 && each[row] === null ? UNKNOWN_FOR_GUESS : undefined;
          return set(el("span", "", inUnit(toNumber(each[row]))), { title: why });
        },
      })),
    ];
    fill(this.element, scores.length > 0 && table(columns, hasBaseline ? [1, 2] : [1]));
  }
}

function guessing(part: Detail | undefined): HTMLElement {
  const guess = toNumber(part?.guess);
  const label = (text: string, title: string) => set(el("span", "clip", text), { title });
  if (part?.task === "regression") {
    const mean = guess === undefined ? "of each column" : `of the targets, ${inUnit(guess)}`;
    return label("Always guessing the mean", `The mean ${mean}`);
  }
  if (guess === undefined) return label("Always the same guess", "Each label's commoner value");
  const name = className(part, guess);
  return label(`Always guessing ${name}`, `The commonest class is ${name}`);
}
