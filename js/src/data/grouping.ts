/** Which series share a chart, and in what order the charts come. */

export interface Member {
  name: string;
  label: string;
  /** "train", "train_epoch" or a pass's name, where the chart compares phases. */
  phase?: string;
}

export interface Group {
  key: string;
  title: string;
  rank: number;
  members: Member[];
}

const METRICS = new Map([
  ["accuracy", "Accuracy"],
  ["f1", "F1"],
  ["precision", "Precision"],
  ["recall", "Recall"],
  ["g_measure", "G-measure"],
  ["mcc", "MCC"],
  ["mae", "MAE"],
  ["rmse", "RMSE"],
  ["r2", "R²"],
]);

export const RANKS = { loss: 0, metric: 1, namedLoss: 2, rate: 3, user: 4, norm: 5, other: 6 };

/** The names of evaluation passes, "validation" first. */
export function passesAmong(names: string[]): string[] {
  const found = names.map(
    (name) => (/^system\/pass_seconds\/(.+)$/s.exec(name) ?? /^([^/]+)\/loss$/.exec(name))?.[1],
  );
  const ours = [undefined, "train", "train_epoch", "loss", "learning_rate", "gradient_norm"];
  const passes = [...new Set(found)].filter((name): name is string => !ours.includes(name));
  return passes.sort((a, b) => Number(b === "validation") - Number(a === "validation"));
}

/** Every series outside system/, with training and validation together. */
export function groupSeries(names: string[]): Group[] {
  const phases = ["train", ...passesAmong(names), "train_epoch"];
  const groups = new Map<string, Group>();
  for (const name of names) {
    if (name.startsWith("system/")) continue;
    const [{ key, title, rank }, member] = classify(name, phases);
    const group = groups.get(key) ?? { key, title, rank, members: [] };
    groups.set(key, group);
    const taken = group.members.some(({ label }) => label === member.label);
    group.members.push(taken ? { name, label: name } : member);
  }
  const position = ({ phase }: Member) => phases.indexOf(phase ?? "train");
  for (const group of groups.values()) {
    group.members.sort((a, b) => position(a) - position(b));
    // A series of the user's that stands alone keeps its full name.
    const [only, other] = group.members;
    if (group.rank === RANKS.user && only && !other) group.title = only.label = only.name;
  }
  const order = ({ key, rank }: Group) => rank + metricOrder(key) / 100;
  return [...groups.values()].sort((a, b) => order(a) - order(b));
}

function metricOrder(key: string): number {
  return [...METRICS.keys()].indexOf(key.slice(key.lastIndexOf("/") + 1));
}

function classify(name: string, phases: string[]): [Omit<Group, "members">, Member] {
  const together = [
    ["learning_rate", "Learning rate", RANKS.rate],
    ["gradient_norm", "Gradient norm", RANKS.norm],
  ] as const;
  for (const [key, title, rank] of together) {
    if (!name.startsWith(`${key}/`)) continue;
    const label = name.slice(key.length + 1).replace(/^\d+$/, "group $&");
    return [
      { key, title, rank },
      { name, label },
    ];
  }
  if (name === "amp/loss_scale" || name === "amp/skipped") {
    const title = name === "amp/skipped" ? "Skipped steps" : "Loss scale";
    return [
      { key: name, title, rank: RANKS.other },
      { name, label: name },
    ];
  }
  const prefix = phases.find((phase) => name.startsWith(`${phase}/`));
  const phase = prefix ?? "train";
  const key = (prefix ? name.slice(prefix.length + 1) : name).replace(/^loss\/total$/, "loss");
  const label = phase === "train_epoch" ? "by epoch" : phase;
  return [
    { key, ...describe(key, prefix !== undefined) },
    { name, label, phase },
  ];
}

function describe(key: string, inPhase: boolean): { title: string; rank: number } {
  if (key === "loss") return { title: "Loss", rank: RANKS.loss };
  if (key.startsWith("loss/")) return { title: `Loss · ${key.slice(5)}`, rank: RANKS.namedLoss };
  const slash = key.lastIndexOf("/");
  const metric = METRICS.get(key.slice(slash + 1));
  if (!metric || (slash >= 0 && !inPhase)) return { title: key, rank: RANKS.user };
  return { title: slash < 0 ? metric : `${metric} · ${key.slice(0, slash)}`, rank: RANKS.metric };
}
