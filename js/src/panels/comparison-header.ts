/** Says which run or group was best and by what, what it reached, and why to doubt it. */

import { type Candidate, type Comparison, stateOf } from "../data/comparison";
import { shortPhase } from "../data/schema";
import { integer, inUnit, literal, plural, sentence } from "../format";
import { el, refill, set, setText } from "../ui/dom";
import type { Part } from "../ui/shell";
import type { Stage } from "../ui/stage";
import { tile } from "../ui/table";

const MAX_TILES = 3;

export function comparisonHeader(stage: Stage, comparison: Comparison): Part {
  const [outcome, tiles] = [el("div", "position clip"), el("div", "tiles")];
  const [count, running] = [el("h2", "clip"), el("span", "status")];
  const title = el("div", "title", count, set(running, { "data-status": "running" }));
  const [basis, caveats] = [el("div", "basis clip"), el("div", "caveat")];
  const update = () => {
    const { runs, groups, keys, kernel } = comparison;
    const going = kernel ? runs.filter(({ status }) => status === "running").length : 0;
    setText(count, `${plural(runs.length, "run")} compared`);
    setText(running, going ? `${integer(going)} running` : "");
    running.hidden = !going;
    const listed = groups.length && stage.state.tab !== "runs" ? "groups" : "runs";
    const verdict = comparison.verdicts[listed];
    const best = comparison[listed].find(({ rank }) => verdict.hasWinner && rank === 0);
    const settings = keys.flatMap(
      (key, i) => best?.config[i]?.map((value) => `${key} = ${literal(value)}`) ?? [],
    );
    const text = best ? [nameOf(best), ...(listed === "runs" ? settings : [])].join(" · ") : "";
    setText(set(outcome, { title: text }), text);
    setText(set(basis, { title: comparison.basis }), comparison.basis);
    refill(caveats, ...verdict.caveats.map((caveat) => el("div", "", caveat)));
    caveats.hidden = !verdict.caveats.length;
    refill(tiles, ...(best ? reached(comparison, best) : []));
  };
  const header = el("header", "header", el("div", "identity", title, outcome), tiles);
  return { element: el("div", "top", header, basis, caveats), update };
}

function nameOf(best: Candidate): string {
  const { name, size, leftOut = [], status } = best;
  if (leftOut.length) return `Leads: ${name} (${size} of ${size + leftOut.length} runs)`;
  const state = status && stateOf(best);
  return state && state !== "finished" ? `Best: ${name} (${state})` : `Best: ${name}`;
}

/** Results of one step, since those of several would describe no checkpoint. */
function reached({ measures, ranking, schema }: Comparison, best: Candidate): HTMLElement[] {
  const tiles = measures.flatMap(({ which, series }, index) => {
    const value = best.values[index];
    if (which !== measures[ranking ?? -1]?.which || value === undefined) return [];
    const { phase, quantity } = schema.of(series);
    const short = phase === "validation" ? `${shortPhase(phase)} ${quantity}` : series;
    const title = sentence(`${which} ${series} of ${best.name}`);
    return [set(tile(`Its ${short}`, inUnit(value)), { title })];
  });
  const { bestStep, bestEpoch } = best;
  const at = bestEpoch ?? bestStep;
  const when = at !== undefined && tile(`At ${bestEpoch === at ? "epoch" : "step"}`, integer(at));
  return [...tiles.slice(0, MAX_TILES), ...(when ? [when] : [])];
}
