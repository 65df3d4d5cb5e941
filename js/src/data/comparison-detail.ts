/** The points that thinning took from compared runs, asked back for the steps in a zoom. */

import { last, type Range } from "../numbers";
import { decode } from "../wire";
import type { Candidate } from "./comparison";
import type { Kernel } from "./kernel";
import { recorded } from "./run";
import { readTable, refine, type Series } from "./series";

interface Zoomed {
  key: string;
  zoomSteps: Range | undefined;
}

export class RunDetails {
  #details = new Map<Candidate, Map<string, Series>>();
  readonly #refined = new WeakMap<Series, [coarse: Series, refined: Series]>();

  /** Each run has a question of its own, so that only one that grows is read again. */
  ask(
    kernel: Kernel | undefined,
    runs: Candidate[],
    drawn: string[],
    rulerOf: (name: string) => Zoomed,
  ): void {
    this.#details = new Map();
    if (!kernel) return;
    for (const ruler of new Set(drawn.map(rulerOf))) {
      const zoom = ruler.zoomSteps;
      if (!zoom) continue;
      const own = drawn.filter((name) => rulerOf(name) === ruler);
      const steps = { first: Math.floor(zoom[0]), last: Math.ceil(zoom[1]) };
      // Rounded, or every run would be asked again whenever one comes or is hidden.
      const among = 2 ** Math.ceil(Math.log2(runs.length));
      for (const run of runs) {
        const names = own.filter((name) => run.series.get(name)?.thinned);
        if (!names.length) continue;
        const reached = Math.max(...names.map((name) => last(run.series.get(name)?.steps ?? [])));
        const about = { topic: `${run.id} ${ruler.key}`, run: run.id, session: run.version };
        const query = { about: "series", ...about, names, among, ...steps } as const;
        const read = (frame: DataView) => recorded(readTable(decode(frame)));
        const found = kernel.ask(query, Math.min(reached, steps.last), read) ?? [];
        this.#details.set(run, new Map([...(this.#details.get(run) ?? []), ...found]));
      }
    }
  }

  /** A run's series with its detail, if that has come. */
  of(run: Candidate, name: string): Series | undefined {
    const [coarse, detail] = [run.series.get(name), this.#details.get(run)?.get(name)];
    if (!coarse || !detail) return undefined;
    if (this.#refined.get(detail)?.[0] !== coarse) {
      this.#refined.set(detail, [coarse, refine(coarse, detail)]);
    }
    return this.#refined.get(detail)?.[1];
  }
}
