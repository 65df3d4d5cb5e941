/** Saves a chart as a file. */

import { type Cell, toCsv } from "../data/csv";
import type { Range } from "../numbers";
import { el } from "../ui/dom";
import { FONT, type Theme } from "../ui/theme";

export interface KeyEntry {
  label: string;
  color: string;
}

// Each part of a name is cut by itself, so that the last, which says "thinned", is never lost.
const PART_BYTES = 60;
const ROWS_AT_ONCE = 10_000;

function fileName(parts: string[], extension: string): string {
  const words = parts.map((part) => {
    const letters = [...part.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-")].slice(-PART_BYTES);
    // The end of a tensor's name tells it from the others.
    while (new TextEncoder().encode(letters.join("")).length > PART_BYTES) letters.shift();
    return letters.join("").replace(/^-|-$/g, "");
  });
  return `${words.filter(Boolean).join("-") || "chart"}.${extension}`;
}

/** Steps as a part of a name. */
export function stepsName(steps: Range | undefined): string {
  if (!steps || !(steps[0] <= steps[1])) return "";
  const [first, last] = steps.map((step) => String(step).replace("-", "minus "));
  return first === last ? `step ${first}` : `steps ${first} to ${last}`;
}

export function save(content: Blob, name: string[], extension: string): void {
  const link = el("a");
  link.href = URL.createObjectURL(content);
  link.download = fileName(name, extension);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export function saveCsv(name: string[], rows: Cell[][]): void {
  const parts: string[] = [];
  for (let row = 0; row < rows.length; row += ROWS_AT_ONCE) {
    parts.push(toCsv(rows.slice(row, row + ROWS_AT_ONCE)));
  }
  save(new Blob(parts, { type: "text/csv;charset=utf-8" }), name, "csv");
}

/** The chart's canvas under its title and over its key, on the theme's background. */
export function savePng(
  name: string[],
  title: string,
  key: KeyEntry[],
  chart: HTMLCanvasElement,
  theme: Theme,
) {
  const [margin, line, swatch] = [12, 20, 16];
  const { clientWidth: width, clientHeight: height } = chart;
  const ratio = chart.width / width;
  const canvas = el("canvas");
  const context = canvas.getContext("2d");
  if (!context) return;

  context.font = `12px ${FONT}`;
  let [x, y] = [margin, 2 * line + height + line / 2];
  const placed = key.map((entry) => {
    const needed = swatch + context.measureText(entry.label).width + margin;
    if (x > margin && x + needed > width) [x, y] = [margin, y + line];
    x += needed;
    return { ...entry, x: x - needed, y };
  });

  Object.assign(canvas, { width: chart.width, height: (y + line) * ratio });
  context.scale(ratio, ratio);
  context.fillStyle = theme.card;
  context.fillRect(0, 0, width, y + line);
  context.drawImage(chart, 0, 2 * line, width, height);
  Object.assign(context, {
    font: `600 13px ${FONT}`,
    fillStyle: theme.text,
    textBaseline: "middle",
  });
  context.fillText(title, margin, line, width - 2 * margin);
  context.font = `12px ${FONT}`;
  for (const entry of placed) {
    context.fillStyle = entry.color;
    context.fillRect(entry.x, entry.y - 3, swatch - 5, 5);
    context.fillStyle = theme.text;
    context.fillText(entry.label, entry.x + swatch, entry.y);
  }
  canvas.toBlob((blob) => blob && save(blob, name, "png"));
}
