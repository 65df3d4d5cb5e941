/**
 * Decides which cell each pixel of a heatmap shows, so that no bad one is lost. No DOM.
 *
 * An idle layer hides ordinary values, but not in two pixels running: among frozen weights, their
 * adapters must show too, and so must the steps between those that a layer sits out.
 */

import { at, type Range } from "../numbers";
import { BLANK, FROZEN, isIdle, type Looks, ranksFrom, TOP } from "./heatmap-looks";

// An alarm is a NaN, a spike or a value far from the rest. One that stands alone, and is smaller
// than this, takes a pixel more on each side, unless it is one of many in its column.
const ALARM_PIXELS = 3;
const MANY = 0.05;

/** An image, column after column. Its rows are stretched over the chart's height. */
export interface Pixels {
  width: number;
  height: number;
  looks: Uint8Array;
  /** The position in `Looks.looks` of the cell that a pixel shows, or -1. */
  cells: Int32Array;
}

/** A column of pixels for each column of cells. */
export interface Strips extends Pixels {
  /** How each look ranks from side to side. */
  ranks: Int16Array;
  /** Whether each column has an alarm. */
  alarmed: Uint8Array;
}

/** Fits the rows into `room` pixels. Strips `before` must be of the same base and room. */
export function fitRows(all: Looks, room: number, before?: Strips): Strips {
  const [width, height] = [all.usual.length, Math.min(all.rows, room)];
  const [looks, cells] = [new Uint8Array(width * height), new Int32Array(width * height)];
  const overall = all.usual.reduce((sum, look) => sum + look, 0) / (width || 1);
  const ranks = ranksFrom(Math.round(overall), all.spike);
  const strips = { width, height, looks, cells, ranks, alarmed: new Uint8Array(width) };
  const ends = new Int32Array(height).map((_, y) => Math.floor(((y + 1) * all.rows) / height));
  const kept = before ? all.kept : 0;
  looks.set(before?.looks.subarray(0, kept * height) ?? []);
  cells.set(before?.cells.subarray(0, kept * height) ?? []);
  strips.alarmed.set(before?.alarmed.subarray(0, kept) ?? []);
  for (let column = kept; column < width; column++) {
    const within = ranksFrom(at(all.usual, column), all.spike);
    const alarms = chooseCells(all, column, ends, within, strips);
    const areThin = room / height < ALARM_PIXELS - 1;
    if (alarms && areThin && alarms <= MANY * height) thickenAlarms(strips, column, within);
    strips.alarmed[column] = Number(alarms > 0);
  }
  return strips;
}

/** Row `y` of pixels is shared by the cells up to `ends[y]`. Returns the number of alarms. */
function chooseCells(
  all: Looks,
  column: number,
  ends: Int32Array,
  ranks: Int16Array,
  strips: Strips,
): number {
  const [source, start] = [all.looks, column * all.rows];
  const { looks, cells, height } = strips;
  let cell = start;
  let hid = false;
  let alarms = 0;
  for (let y = 0; y < height; y++) {
    let best = cell;
    let bestRank = -2;
    let value = -1;
    let valueRank = -2;
    for (const end = start + (ends[y] as number); cell < end; cell++) {
      const look = source[cell] as number;
      const rank = ranks[look] as number;
      if (rank > bestRank) {
        best = cell;
        bestRank = rank;
      }
      if (look <= TOP && rank > valueRank) {
        value = cell;
        valueRank = rank;
      }
    }
    const hides: boolean = value !== best && value >= 0 && isIdle(source[best] as number);
    if (hides && hid) best = value;
    hid = hides && !hid;
    const look = source[best] as number;
    looks[column * height + y] = look;
    cells[column * height + y] = best;
    if (isAlarm(ranks, look)) alarms++;
  }
  return alarms;
}

function thickenAlarms(strips: Strips, column: number, ranks: Int16Array): void {
  const [from, to] = [column * strips.height, (column + 1) * strips.height];
  const own = {
    ...strips,
    ranks,
    looks: strips.looks.slice(from, to),
    cells: strips.cells.slice(from, to),
  };
  for (let y = 0; y < strips.height; y++) {
    if (isAlarm(ranks, own.looks[y - 1]) || isAlarm(ranks, own.looks[y + 1])) continue;
    if (y > 0) spread(own, y, strips, from + y - 1);
    if (y + 1 < strips.height) spread(own, y, strips, from + y + 1);
  }
}

function isAlarm(ranks: Int16Array, look = BLANK): boolean {
  return (ranks[look] as number) > (ranks[FROZEN] as number);
}

/** Lets the cell at `from`, if it is an alarm, cover a `pixel` beside it. */
function spread(strips: Strips, from: number, image: Pixels, pixel: number): void {
  const [{ ranks }, look] = [strips, strips.looks[from] as number];
  if (!isAlarm(ranks, look)) return;
  if ((ranks[look] as number) <= (ranks[image.looks[pixel] as number] as number)) return;
  image.looks[pixel] = look;
  image.cells[pixel] = strips.cells[from] as number;
}

/** Lays the strips over their `spans` of pixels. Only a span's first pixel may be another's too. */
export function fitColumns(strips: Strips, spans: Range[], width: number): Pixels {
  const { height } = strips;
  const looks = new Uint8Array(width * height).fill(BLANK);
  const image = { width, height, looks, cells: new Int32Array(width * height).fill(-1) };
  // For each row, the last pixel in which an idle cell hid a value.
  const hid = new Int32Array(height).fill(-2);
  let free = 0;
  spans.forEach(([from, to], column) => {
    const [left, right] = [Math.max(from, 0), Math.min(to, width)];
    const rows = [column * height, (column + 1) * height] as const;
    for (let x = left; x < right; x++) {
      if (x < free) {
        share(strips, column, image, x, hid);
      } else {
        looks.set(strips.looks.subarray(...rows), x * height);
        image.cells.set(strips.cells.subarray(...rows), x * height);
      }
    }
    free = Math.max(free, right);
  });
  let own: Uint8Array | undefined;
  spans.forEach(([from, to], column) => {
    if (!strips.alarmed[column] || to - from >= ALARM_PIXELS || to <= 0 || from >= width) return;
    own ??= looks.slice();
    const beside = [from - 1, to].filter((x) => x >= 0 && x < width);
    for (let y = 0; y < height; y++) {
      const [before, after] = [own[(from - 1) * height + y], own[to * height + y]];
      if (isAlarm(strips.ranks, before) || isAlarm(strips.ranks, after)) continue;
      for (const x of beside) spread(strips, column * height + y, image, x * height + y);
    }
  });
  return image;
}

/** Puts a strip in a column of pixels that shows others already. */
function share(strips: Strips, column: number, image: Pixels, x: number, hid: Int32Array): void {
  const { height, ranks } = strips;
  for (let y = 0; y < height; y++) {
    const pixel = x * height + y;
    const look = strips.looks[column * height + y] as number;
    const held = image.looks[pixel] as number;
    let wins = (ranks[look] as number) > (ranks[held] as number);
    if (isIdle(wins ? look : held) && (wins ? held : look) <= TOP) {
      if (hid[y] === x - 1) wins = !wins;
      else hid[y] = x;
    }
    if (!wins) continue;
    image.looks[pixel] = look;
    image.cells[pixel] = strips.cells[column * height + y] as number;
  }
}

/** The pixel nearest to (`x`, `y`), within the reach, of an alarm too thin to hit. */
export function thinAlarmNear(
  { looks, width, height }: Pixels,
  ranks: Int16Array,
  [x, y]: [number, number],
  [across, up]: [number, number],
): [x: number, y: number] | undefined {
  const alarmAt = (column: number, row: number) => isAlarm(ranks, looks[column * height + row]);
  let [best, least]: [[number, number] | undefined, number] = [undefined, Number.POSITIVE_INFINITY];
  for (let column = Math.max(x - across, 0); column <= Math.min(x + across, width - 1); column++) {
    for (let row = Math.max(y - up, 0); row <= Math.min(y + up, height - 1); row++) {
      const distance = Math.hypot((column - x) / (across || 1), (row - y) / (up || 1));
      if (distance >= least || !alarmAt(column, row)) continue;
      const isWide = alarmAt(column - ALARM_PIXELS, row) || alarmAt(column + ALARM_PIXELS, row);
      if (!isWide || !distance) [best, least] = [[column, row], distance];
    }
  }
  return best;
}

/** `front`, with the idle cells of `behind` wherever it has no column. */
export function overIdle(front: Pixels, behind: Pixels): Pixels {
  const looks = front.looks.slice();
  for (let pixel = 0; pixel < looks.length; pixel++) {
    const look = behind.looks[pixel] as number;
    if (isIdle(look) && front.cells[pixel] === -1) looks[pixel] = look;
  }
  return { ...front, looks };
}
