/** The colours of a heatmap: their scale, their key, and the image that they make. */

import { type Cells, FINITE } from "../data/cells";
import type { Statistic } from "../data/statistics";
import { times } from "../format";
import { at, quantile, type Range } from "../numbers";
import { el } from "../ui/dom";
import type { Theme } from "../ui/theme";
import { RAMP, type Rgb, rampColor, rgb } from "./colors";
import type { KeyEntry } from "./download";
import { BLANK, FROZEN, NO_GRADIENT, NON_FINITE, TOP } from "./heatmap-looks";
import type { Pixels } from "./heatmap-pixels";
import { linearScale, logScale, type Scale } from "./scales";
import { textWidth } from "./text";

// It lies among the ramp's colours, which are the same in both themes.
const HATCH = ["#f6e3c5", "#b8762b"] as const;

const RATIO_TICKS = [0.3, 1, 3, 10, 30];

/** Colours span all but the outermost values, so that one outlier does not flatten the rest. */
export function colorScale(cells: Cells, statistic: Statistic, log: boolean): Scale {
  if (statistic.colors && cells.ratios) {
    const scale = logScale(statistic.colors);
    const tick = (ratio: number) => ({ position: scale.position(ratio), label: times(ratio) });
    return { ...scale, ticks: () => RATIO_TICKS.map(tick) };
  }
  if (statistic.colors) return linearScale(statistic.colors, statistic.unit);
  const sample: number[] = [];
  // An odd stride, so that it seldom falls in step with the rows.
  const stride = Math.floor(cells.values.length / 4000) | 1;
  for (let i = 0; i < cells.values.length; i += stride) {
    const value = at(cells.values, i);
    const usable = cells.states[i] === FINITE && Number.isFinite(value);
    if (usable && (!log || value > 0)) sample.push(value);
  }
  const sorted = new Float64Array(sample).sort();
  let range: Range = sorted.length ? [quantile(sorted, 0.02), quantile(sorted, 0.98)] : [1, 1];
  const [low] = range;
  if (low === range[1]) range = log ? [low / 10, low * 10] : [low, low + (Math.abs(low) || 1)];
  return (log ? logScale : linearScale)(range, statistic.unit);
}

/** The looks beside the ramp that are `used`. */
function specials(used: Uint8Array, theme: Theme): (KeyEntry & { background?: string })[] {
  const background = `repeating-linear-gradient(135deg, ${HATCH[0]} 0 2px, ${HATCH[1]} 2px 4px)`;
  return [
    { look: NON_FINITE, label: "NaN or ∞", color: theme.error },
    { look: FROZEN, label: "frozen", color: theme.frozen },
    { look: NO_GRADIENT, label: "no gradient", color: HATCH[1], background },
    { look: BLANK, label: "no value", color: theme.grid },
  ].filter(({ look }) => used[look]);
}

const RAMP_PIXELS = 260;

export function keyElements(colors: Scale, used: Uint8Array, theme: Theme): HTMLElement[] {
  const widest = Math.max(0, ...colors.ticks(6).map(({ label }) => textWidth(label)));
  const labels = colors
    .ticks(Math.min(RAMP_PIXELS / (widest + 10), 6))
    .map(({ position, label }) => {
      const element = el("span", "", label);
      element.style.left = `${position * 100}%`;
      return element;
    });
  const ramp = el("div", "ramp", ...labels);
  ramp.style.width = `${RAMP_PIXELS}px`;
  ramp.style.setProperty("--nbm-ramp", `linear-gradient(to right, ${RAMP.join()})`);
  const items = specials(used, theme).map(({ label, color, background = color }) => {
    const chip = el("span", "chip");
    chip.style.background = background;
    return el("span", "key-item", chip, label);
  });
  return [...items, ramp];
}

/** The key of a downloaded picture. */
export function keyEntries(
  colors: Scale,
  label: (value: number) => string,
  used: Uint8Array,
  theme: Theme,
): KeyEntry[] {
  const ramp = RAMP.map((color, i) => ({
    color,
    label: label(colors.value(i / (RAMP.length - 1))),
  }));
  return [...ramp.filter((_, i) => i % 2 === 0), ...specials(used, theme)];
}

function packed([red, green, blue]: Rgb): number {
  return new Uint32Array(Uint8Array.of(red, green, blue, 255).buffer)[0] ?? 0;
}

function paletteAt(brightness: number): Uint32Array {
  const dimmed = (look: number) => rampColor(look / TOP).map((level) => level * brightness) as Rgb;
  return new Uint32Array(BLANK + 1).map((_, look) => packed(dimmed(look)));
}

const PALETTES = [paletteAt(1), paletteAt(0.72)];
const STRIPES = HATCH.map((color) => packed(rgb(color)));

/**
 * Paints `pixels` on `canvas`, with their rows stretched to `height`. The rows of pixels `rules`
 * are darker: a line over them could hide a frozen layer, or pass for one.
 */
export function paintPixels(
  canvas: HTMLCanvasElement,
  pixels: Pixels,
  height: number,
  rules: Set<number>,
  theme: Theme,
): void {
  const { width, looks } = pixels;
  for (const palette of PALETTES) {
    palette[NON_FINITE] = packed(rgb(theme.error));
    palette[FROZEN] = packed(rgb(theme.frozen));
    palette[BLANK] = packed(rgb(theme.grid));
  }
  const image = new ImageData(width, height);
  const colors = new Uint32Array(image.data.buffer);
  let repeatable = -1;
  for (let y = 0; y < height; y++) {
    const row = Math.floor(((y + 0.5) * pixels.height) / height);
    const isRule = rules.has(y);
    if (row === repeatable && !isRule) {
      colors.copyWithin(y * width, (y - 1) * width, y * width);
      continue;
    }
    const palette = PALETTES[Number(isRule)] as Uint32Array;
    repeatable = isRule ? -1 : row;
    for (let x = 0; x < width; x++) {
      const look = looks[x * pixels.height + row] as number;
      if (look === NO_GRADIENT) repeatable = -1;
      const color = look === NO_GRADIENT ? STRIPES[Number((x + y) % 6 < 3)] : palette[look];
      colors[y * width + x] = color as number;
    }
  }
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  canvas.getContext("2d")?.putImageData(image, 0, 0);
}
