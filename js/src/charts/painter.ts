/** Draws on a plot's canvas in the plot's own terms: 0..1 across, and 0..1 upwards. */

import type uPlot from "uplot";
import { clamp } from "../numbers";
import { FONT, type Theme } from "../ui/theme";

export class Painter {
  readonly context: CanvasRenderingContext2D;
  readonly #box: uPlot.BBox;
  /** Where captions stand so far, so that none is written over another. */
  readonly #captions: [number, number][] = [];

  constructor(
    plot: uPlot,
    readonly theme: Theme,
    /** Canvas pixels to a CSS pixel. */
    readonly ratio: number,
  ) {
    this.context = plot.ctx;
    this.#box = plot.bbox;
  }

  /** The plotting area's size, in canvas pixels. */
  get width(): number {
    return this.#box.width;
  }

  get height(): number {
    return this.#box.height;
  }

  x(position: number): number {
    return this.#box.left + clamp(position, -100, 100) * this.width;
  }

  y(position: number): number {
    return this.#box.top + (1 - clamp(position, -100, 100)) * this.height;
  }

  /** Runs `paint` with all that it draws kept inside the plotting area. */
  within(paint: (painter: Painter) => void): void {
    const { context } = this;
    context.save();
    context.beginPath();
    context.rect(this.#box.left, this.#box.top, this.width, this.height);
    context.clip();
    context.setLineDash([]);
    paint(this);
    context.restore();
  }

  /** A rectangle on whole pixels, at least `least` CSS pixels each way. */
  rectangle(x0: number, x1: number, y0: number, y1: number, color: string, least = 1): void {
    const span = (from: number, to: number) => {
      const size = Math.max(Math.round(to) - Math.round(from), Math.round(least * this.ratio));
      return [Math.round((Math.round(from) + Math.round(to) - size) / 2), size] as const;
    };
    const [left, width] = span(this.x(x0), this.x(x1));
    const [top, height] = span(this.y(y1), this.y(y0));
    this.context.fillStyle = color;
    this.context.fillRect(left, top, width, height);
  }

  rule(x: number, color: string, dashed = false): void {
    const { context, ratio } = this;
    context.beginPath();
    context.setLineDash(dashed ? [3 * ratio, 3 * ratio] : []);
    context.moveTo(Math.round(this.x(x)) + ratio / 2, this.y(0));
    context.lineTo(Math.round(this.x(x)) + ratio / 2, this.y(1));
    Object.assign(context, { strokeStyle: color, lineWidth: ratio });
    context.stroke();
    context.setLineDash([]);
  }

  /** A frame around a row, which shows on any colour. */
  outline(x0: number, x1: number, y0: number, y1: number): void {
    const { context, ratio, theme } = this;
    const [left, right] = [Math.round(this.x(x0)), Math.round(this.x(x1))];
    const grow = Math.max(5 * ratio - (this.y(y0) - this.y(y1)), 0) / 2;
    const [top, bottom] = [Math.round(this.y(y1) - grow), Math.round(this.y(y0) + grow)];
    for (const [strokeStyle, inset] of [
      [theme.card, -0.5],
      [theme.text, 0.5],
    ] as const) {
      const edge = inset * ratio;
      Object.assign(context, { strokeStyle, lineWidth: ratio });
      context.strokeRect(left + edge, top + edge, right - left - 2 * edge, bottom - top - 2 * edge);
    }
  }

  polygon(xs: number[], ys: number[], color: string): void {
    this.context.beginPath();
    for (const [i, x] of xs.entries()) this.context.lineTo(this.x(x), this.y(ys[i] ?? 0));
    this.context.fillStyle = color;
    this.context.fill();
  }

  dots(points: [x: number, y: number][], color: string, radius: number): void {
    const { context } = this;
    context.beginPath();
    for (const [x, y] of points) {
      context.moveTo(this.x(x), this.y(y));
      context.arc(this.x(x), this.y(y), radius * this.ratio, 0, 2 * Math.PI);
    }
    context.fillStyle = color;
    context.fill();
  }

  /** A small triangle that hangs from the top edge. */
  flag(x: number, color: string): void {
    const [half, drop] = [(4.5 * this.ratio) / this.width, (7 * this.ratio) / this.height];
    this.polygon([x - half, x + half, x], [1, 1, 1 - drop], color);
  }

  /** Words near the top edge beside `x`, unless others are there already. */
  caption(x: number, text: string, color: string): void {
    const { context, ratio } = this;
    context.font = `600 ${11 * ratio}px ${FONT}`;
    const width = context.measureText(text).width;
    const start = this.x(Math.max(x, 0)) + 6 * ratio;
    const left = start + width < this.x(1) ? start : start - width - 12 * ratio;
    if (this.#captions.some(([from, to]) => left < to + 4 * ratio && from < left + width)) return;
    this.#captions.push([left, left + width]);
    Object.assign(context, { textAlign: "left", textBaseline: "top", fillStyle: color });
    Object.assign(context, {
      strokeStyle: this.theme.card,
      lineWidth: 4 * ratio,
      lineJoin: "round",
    });
    context.strokeText(text, left, this.y(1) + 9 * ratio);
    context.fillText(text, left, this.y(1) + 9 * ratio);
  }

  /** Stretches each column of `image` between two of `edges`, over the whole height. */
  columns(image: HTMLCanvasElement, edges: number[]): void {
    this.context.imageSmoothingEnabled = false;
    const pixels = edges.map((edge) => Math.round(this.x(clamp(edge, 0, 1))));
    for (let column = 0; column < image.width; column++) {
      const [left = 0, right = 0] = [pixels[column], pixels[column + 1]];
      if (right <= left) continue;
      const source = [column, 0, 1, image.height] as const;
      this.context.drawImage(image, ...source, left, this.y(1), right - left, this.height);
    }
  }
}
