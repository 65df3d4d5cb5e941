import { expect, test } from "vitest";
import { Inbox } from "../src/data/inbox";

/** A message of the `sent` frames, each of which is one byte: its serial. */
function message(serials: Record<string, number>, sent: string[], feed = "first") {
  const header = new TextEncoder().encode(JSON.stringify({ data: { feed, serials }, arrays: {} }));
  const pulse = new Uint8Array([header.length, 0, 0, 0, ...header]);
  const frames = sent.map((name) => [name, new Uint8Array([serials[name] ?? 0])] as const);
  return new Map([...frames, ["pulse", pulse]]);
}

function taken(inbox: Inbox) {
  return Object.fromEntries([...inbox.take()].map(([name, it]) => [name, (it as Uint8Array)[0]]));
}

const ALL = ["base", "tail", "structure"];

test("a tail waits for the base that was missed, and nothing is taken twice", () => {
  const inbox = new Inbox();
  inbox.add(message({ base: 1, tail: 1, structure: 1 }, ALL));
  expect(taken(inbox)).toEqual({ base: 1, tail: 1, structure: 1 });

  const later = { base: 2, tail: 3, structure: 1 };
  inbox.add(message(later, ["tail"]));
  expect([inbox.hasEssentials, inbox.lacksFrames, taken(inbox)]).toEqual([false, true, {}]);
  inbox.add(message(later, ALL));
  expect([inbox.hasEssentials, inbox.lacksFrames]).toEqual([true, false]);
  expect(taken(inbox)).toEqual({ base: 2, tail: 3 });
});

test("a new feed starts from nothing, and has none of the old one's frames", () => {
  const [inbox, serials] = [new Inbox(), { base: 1, tail: 1, structure: 1 }];
  inbox.add(message({ ...serials, norms: 1 }, [...ALL, "norms"]));
  inbox.add(message(serials, ["tail"], "second"));
  expect(inbox.hasEssentials).toBe(false);
  inbox.add(message(serials, [...ALL, "norms"], "second"));
  expect(taken(inbox)).toEqual(serials);
});
