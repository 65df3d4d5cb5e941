/** The optimizers' settings. What a scheduler moves is never given as it stood at one step. */

import type { Run } from "../data/run";
import type { Settings } from "../data/run-info";
import { literal, number } from "../format";
import { hint } from "../ui/dom";
import { flatSettings, pairs, tableCard } from "../ui/table";

// An optimizer with one of these works out its rates from `lr`, which stays the setting.
const OWN_RATES = ["scheduled_lr", "growth_rate"];

export function optimizerCards(run: Run): HTMLElement[] {
  const { optimizers } = run.structure.model;
  if (!optimizers?.length) {
    return [tableCard("Optimizer", "", hint("No optimizer.", "nbmonitor.watch(model, optimizer)"))];
  }
  return optimizers.map(({ name, type, groups }) => {
    const settings = (groups ?? []).map((group) => {
      const rates = run.series.get(`learning_rate/${group.name}`)?.values ?? new Float64Array();
      return new Map(flatSettings(withSchedules(group.settings ?? {}, rates)));
    });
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

function withSchedules(settings: Settings, rates: Float64Array): Settings {
  const { initial_lr: initial, base_momentum: low, max_momentum: high, ...shown } = settings;
  // torch's schedulers leave the rate that they start from. A loop's own leaves only the rates.
  if (initial !== undefined) {
    const peak = settings.max_lr;
    shown.lr = peak ? `scheduled, up to ${literal(peak)}` : `${literal(initial)}, scheduled`;
  } else if (rates.length && !OWN_RATES.some((key) => key in settings)) {
    const highest = rates.filter(Number.isFinite).reduce((most, rate) => Math.max(most, rate), 0);
    const varies = rates.some((rate) => rate !== rates[0]);
    shown.lr = varies ? `scheduled, up to ${number(highest)}` : rates[0];
  }
  if (low !== undefined && high !== undefined) {
    const cycle = `${literal(low)} to ${literal(high)}`;
    const { betas } = settings;
    if (Array.isArray(betas)) shown.betas = `${literal([cycle, ...betas.slice(1)])}, scheduled`;
    else shown.momentum = `${cycle}, scheduled`;
  }
  return shown;
}
