/** The System tab's tables. */

import type { Run } from "../data/run";
import type { Operator, Profile, Session, Structure } from "../data/run-info";
import { integer, inUnit, plural, type Unit } from "../format";
import { last } from "../numbers";
import { clipped, el, hint } from "../ui/dom";
import { type Column, flatSettings, pairs, table, tableCard } from "../ui/table";
import { shareBar } from "./model";

function date(unix: number | null | undefined): string {
  if (!unix) return "";
  return new Date(unix * 1000).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "medium",
  });
}

function joined(...parts: unknown[]): string {
  return parts.filter(Boolean).join(", ");
}

export function hardwareCard(session: Session): HTMLElement {
  const { processors, memory_bytes: memory } = session;
  const cores = processors?.physical && plural(processors.physical, "core");
  const threads = processors?.logical && plural(processors.logical, "thread");
  const devices = (session.devices ?? [])
    .filter(({ id }) => id !== "cpu")
    .map(({ id, name, capacity_bytes: size }): [string, string] => [
      String(id),
      joined(name, size && inUnit(size, "bytes")),
    ]);
  const entries = pairs([
    ["Host", joined(session.host, session.process_id && `process ${session.process_id}`)],
    ["System", joined(session.os, session.architecture)],
    ["Processor", joined(processors?.name, cores, threads)],
    ["Memory", memory ? inUnit(memory, "bytes") : ""],
    ...devices,
    ["Python", session.python],
    ["torch", joined(session.torch, session.default_dtype)],
    ...flatSettings(session.backends, "torch."),
    ["nbmonitor", session.nbmonitor],
    ...flatSettings(session.environment),
  ]);
  return tableCard("Hardware and software", "", entries);
}

export function recordingCard({ session, sessions }: Structure): HTMLElement {
  const starts = sessions.map(({ step, started, host }, index): [string, string] => [
    index ? `Continued after step ${integer(step)}` : "Started",
    joined(date(started), sessions.length > 1 && host),
  ]);
  const entries = pairs([["Run id", session.run_id], ...starts, ...flatSettings(session.settings)]);
  return tableCard("Recording", "", entries);
}

export function ranksCard(run: Run): HTMLElement | undefined {
  const { ranks } = run.structure.session;
  if (!ranks?.length) return undefined;
  type Rank = (typeof ranks)[number];
  const latest = (title: string, series: string, unit: Unit): Column<Rank> => ({
    title,
    numeric: true,
    cell: ({ rank }) => {
      const values = run.series.get(`system/rank/${rank}/${series}`)?.values;
      return inUnit(values && last(values), unit);
    },
  });
  const columns: Column<Rank>[] = [
    { title: "Rank", cell: ({ rank }) => String(rank) },
    { title: "Host", cell: ({ host }) => host },
    { title: "Process", numeric: true, cell: (rank) => String(rank.process_id ?? "") },
    latest("Examples/s", "examples_per_second", "number"),
    latest("Data wait", "data_wait_fraction", "percent"),
    latest("Memory", "process_bytes", "bytes"),
  ];
  return tableCard("Processes", plural(ranks.length, "rank"), table(columns, ranks));
}

export function profileTable(profile: Profile | undefined): HTMLElement {
  if (!profile) return hint("No step has been profiled.", "monitor.profile_next_step()");
  const { operators, count } = profile;
  const onDevice = operators.some(([, , , , , device]) => device);
  const own = ([, , cpu, , device]: Operator) => (onDevice ? device : cpu) ?? 0;
  const total = onDevice ? profile.self_device_seconds : profile.self_cpu_seconds;
  const titles = ["Own CPU", "Total CPU", ...(onDevice ? ["Own device", "Total device"] : [])];
  const times = titles.map(
    (title, index): Column<Operator> => ({
      title,
      numeric: true,
      cell: ([, , ...seconds]) => inUnit(seconds[index], "seconds"),
    }),
  );
  const content = table<Operator>(
    [
      { title: "Operator", cell: ([name]) => clipped("", name ?? "") },
      { title: "Calls", numeric: true, cell: ([, calls]) => inUnit(calls) },
      ...times,
      { title: "", cell: (operator) => shareBar(own(operator) / (total || 1)) },
    ],
    [...operators].sort((a, b) => own(b) - own(a)),
  );
  const part = `The slowest ${integer(operators.length)} of ${plural(count, "operator")}.`;
  return el("div", "", content, operators.length < count && el("p", "grid-message", part));
}
