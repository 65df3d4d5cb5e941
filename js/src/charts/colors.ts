/** Colours for values. */

import { at, clamp } from "../numbers";
import { el } from "../ui/dom";

/** Viridis, which is even to the eye and safe under colour blindness. */
export const RAMP = "#440154 #472d7b #3b528b #2c728e #21918c #28ae80 #5ec962 #addc30 #fde725".split(
  " ",
);

export type Rgb = [red: number, green: number, blue: number];

export function rgb(color: string): Rgb {
  const channel = (index: number) => Number.parseInt(color.slice(index, index + 2), 16);
  return [channel(1), channel(3), channel(5)];
}

const TABLE = Array.from({ length: 256 }, (_, level): Rgb => {
  const position = (level / 255) * (RAMP.length - 1);
  const [from, to] = [Math.floor(position), Math.ceil(position)].map((i) => rgb(RAMP[i] ?? ""));
  const mix = (i: number) =>
    at(from ?? [], i) * (1 - (position % 1)) + at(to ?? [], i) * (position % 1);
  return [mix(0), mix(1), mix(2)];
});

/** The colour at a position from 0 to 1. */
export function rampColor(position: number): Rgb {
  return TABLE[Math.round(clamp(position, 0, 1) * 255)] ?? [0, 0, 0];
}

/** An image of one pixel for each cell, with row 0 at the top. */
export class Raster {
  readonly #pixels: ImageData;

  constructor(columns: number, rows: number) {
    this.#pixels = new ImageData(Math.max(columns, 1), Math.max(rows, 1));
  }

  put(column: number, row: number, color: Rgb, opacity = 1): void {
    const { data, width } = this.#pixels;
    const offset = 4 * (row * width + column);
    data[offset] = color[0];
    data[offset + 1] = color[1];
    data[offset + 2] = color[2];
    data[offset + 3] = opacity * 255;
  }

  toCanvas(): HTMLCanvasElement {
    const { width, height } = this.#pixels;
    const canvas = Object.assign(el("canvas"), { width, height });
    canvas.getContext("2d")?.putImageData(this.#pixels, 0, 0);
    return canvas;
  }
}
