/** Decides which cell each pixel of a heatmap shows, so that no bad one is lost. No DOM. */

import * as states from "../data/cells";
import { ABSENT, type Cells, FINITE } from "../data/cells";
import { at, type Range } from "../numbers";

/** A cell's look is a place on the ramp up to `TOP`, or one of the four after it. */
export const TOP = 251;
export const NON_FINITE = 252;
export const FROZEN = 253;
export const NO_GRADIENT = 254;
export const BLANK = 255;

const LOOKS = new Uint8Array(5);
LOOKS[ABSENT] = LOOKS[FINITE] = BLANK;
LOOKS[states.NON_FINITE] = NON_FINITE;
LOOKS[states.FROZEN] = FROZEN;
LOOKS[states.NO_GRADIENT] = NO_GRADIENT;

// A value this far along the ramp from the rest of its column is as notable as a frozen layer.
const FAR = 0.3 * TOP;
// A spike or a NaN takes at least this many pixels each way.
const ALARM_PIXELS = 3;

/** The looks of the tensors that are shown, column after column. */
export interface Looks {
  rows: number;
  looks: Uint8Array;
  /** For each column, the look from which others stand out. */
  usual: Uint8Array;
  /** The look from which a value is a spike. Where there is one, only high values stand out. */
  spike: number | undefined;
  /** Whether each look occurs. */
  used: Uint8Array;
}

/** `position` places a value on the ramp, from 0 to 1. */
export function looksOf(
  cells: Cells,
  names: string[],
  position: (value: number) => number,
  spike?: number,
): Looks {
  const shaded = cells.ratios ?? cells.values;
  const shade = (value: number) => Math.round(Math.min(Math.max(position(value), 0), 1) * TOP);
  const rows = Int32Array.from(names, (name) => cells.index.get(name) ?? -1);
  const [columns, count, width] = [cells.firsts.length, rows.length, cells.index.size];
  const looks = new Uint8Array(columns * count);
  const [usual, used] = [new Uint8Array(columns), new Uint8Array(BLANK + 1)];
  for (let column = 0; column < columns; column++) {
    let sum = 0;
    let values = 0;
    for (let row = 0; row < count; row++) {
      const cell = column * width + (rows[row] as number);
      const state = (rows[row] as number) < 0 ? ABSENT : (cells.states[cell] as number);
      let look = state === FINITE ? shade(shaded[cell] as number) : Number.NaN;
      if (look >= 0) {
        sum += look;
        values++;
      } else look = LOOKS[state] as number;
      looks[column * count + row] = look;
      used[look] = 1;
    }
    usual[column] = spike === undefined ? sum / (values || 1) : 0;
  }
  return { rows: count, looks, usual, used, spike: spike === undefined ? spike : shade(spike) };
}

/** An image of `width` by `height` pixels, column after column. */
export interface Pixels {
  width: number;
  height: number;
  looks: Uint8Array;
  /** The position in `Looks.looks` of the cell that a pixel shows, or -1. */
  cells: Int32Array;
}

/**
 * Lays out columns over their `spans` of pixels. Each row is one pixel high, to be stretched over
 * the `room`, unless there are too many for that.
 */
export function layOut(all: Looks, spans: Range[], width: number, room: number): Pixels {
  const height = Math.min(all.rows, room);
  const looks = new Uint8Array(width * height).fill(BLANK);
  const cells = new Int32Array(width * height).fill(-1);
  const ranks = new Int16Array(width * height).fill(-2);
  const overall = all.usual.reduce((sum, look) => sum + look, 0) / (all.usual.length || 1);
  const across = ranksFrom(Math.round(overall), all.spike);
  const strip = new Int32Array(height);
  const alarms: [cell: number, span: Range, y: number][] = [];
  // Where the last pixel to the left showed an idle cell in place of a value.
  const hid = new Int32Array(height).fill(-2);
  const alarm = all.spike ?? NON_FINITE;
  const thinRows = room / height < ALARM_PIXELS;

  const put = (pixel: number, cell: number, look: number) => {
    looks[pixel] = look;
    cells[pixel] = cell;
    ranks[pixel] = across[look] as number;
  };
  spans.forEach((span, column) => {
    const [left, right] = [Math.max(span[0], 0), Math.min(span[1], width)];
    if (right <= left) return;
    chooseRows(all, column, strip);
    const small = thinRows || right - left < ALARM_PIXELS;
    for (let y = 0; y < height; y++) {
      const cell = strip[y] as number;
      const look = all.looks[cell] as number;
      if (small && look >= alarm && look <= NON_FINITE) alarms.push([cell, span, y]);
      const pixel = left * height + y;
      const held = looks[pixel] as number;
      let wins = (across[look] as number) > (ranks[pixel] as number);
      if (cells[pixel] !== -1 && isIdle(wins ? look : held) && (wins ? held : look) <= TOP) {
        if (hid[y] === left - 1) wins = !wins;
        else hid[y] = left;
      }
      if (wins) put(pixel, cell, look);
      for (let x = left + 1; x < right; x++) put(x * height + y, cell, look);
    }
  });

  const [own, reach] = [looks.slice(), thinRows ? 1 : 0];
  for (const [cell, [left, right], row] of alarms) {
    const [look, grow] = [all.looks[cell] as number, right - left < ALARM_PIXELS ? 1 : 0];
    for (let x = Math.max(left - grow, 0); x < Math.min(right + grow, width); x++) {
      for (let y = Math.max(row - reach, 0); y <= Math.min(row + reach, height - 1); y++) {
        const [pixel, held] = [x * height + y, own[x * height + y] as number];
        const isAlarm = held >= alarm && held <= NON_FINITE;
        if (!isAlarm && (across[look] as number) > (ranks[pixel] as number)) put(pixel, cell, look);
      }
    }
  }
  return { width, height, looks, cells };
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

/** Whether a look is that of a layer without a gradient, frozen or not. */
export function isIdle(look: number): boolean {
  return look === FROZEN || look === NO_GRADIENT;
}

const knownRanks = new Map<string, Int16Array>();

/** How much each look stands out from `usual`. Of cells that share a pixel, the highest shows. */
function ranksFrom(usual: number, spike: number | undefined): Int16Array {
  const key = `${usual} ${spike}`;
  let ranks = knownRanks.get(key);
  if (!ranks) {
    ranks = new Int16Array(BLANK + 1).map((_, look) => 2 * Math.abs(look - usual));
    ranks[FROZEN] = ranks[NO_GRADIENT] = 2 * Math.round(spike ?? FAR) - 1;
    ranks[NON_FINITE] = 4 * TOP;
    ranks[BLANK] = -1;
    knownRanks.set(key, ranks);
  }
  return ranks;
}

/**
 * Fills `strip` with the cell that each row of pixels shows. An idle layer hides ordinary values,
 * but not in two rows running: among frozen weights, their adapters must show too.
 */
function chooseRows({ rows, looks, usual, spike }: Looks, column: number, strip: Int32Array): void {
  const ranks = ranksFrom(at(usual, column), spike);
  let cell = column * rows;
  let hid = false;
  for (let y = 0; y < strip.length; y++) {
    const end = column * rows + Math.floor(((y + 1) * rows) / strip.length);
    let best = cell;
    let bestValue = -1;
    for (; cell < end; cell++) {
      const look = looks[cell] as number;
      const rank = ranks[look] as number;
      if (rank > (ranks[looks[best] as number] as number)) best = cell;
      if (look <= TOP && (bestValue < 0 || rank > (ranks[looks[bestValue] as number] as number))) {
        bestValue = cell;
      }
    }
    const hides: boolean = bestValue >= 0 && isIdle(looks[best] as number);
    strip[y] = hides && hid ? bestValue : best;
    hid = hides && !hid;
  }
}
