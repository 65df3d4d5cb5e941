/** Draws on a plot's canvas in the plot's own terms: 0..1 across, and 0..1 upwards. */

import type uPlot from "uplot";
import { clamp, type Range } from "../numbers";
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

  /** A frame around rows, which shows on any colour. Thin rows it would hide, so they get arrows. */
  outline(x0: number, x1: number, y0: number, y1: number): void {
    const { context, ratio, theme } = this;
    const [left, right] = [Math.round(this.x(x0)), Math.round(this.x(x1))];
    const [top, bottom] = [Math.round(this.y(y1)), Math.round(this.y(y0))];
    Object.assign(context, { strokeStyle: theme.card, fillStyle: theme.text, lineWidth: ratio });
    if (bottom - top >= 6 * ratio) {
      const frame = (edge: number) =>
        context.strokeRect(
          left + edge,
          top + edge,
          right - left - 2 * edge,
          bottom - top - 2 * edge,
        );
      frame(1.5 * ratio);
      context.strokeStyle = theme.text;
      frame(0.5 * ratio);
      return;
    }
    const middle = (top + bottom) / 2;
    for (const [end, inwards] of [
      [this.x(0), ratio],
      [this.x(1), -ratio],
    ] as const) {
      context.beginPath();
      context.lineTo(end, middle - 5 * ratio);
      context.lineTo(end + 8 * inwards, middle);
      context.lineTo(end, middle + 5 * ratio);
      context.fill();
      context.stroke();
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

  /** A small triangle that points inwards from the top edge, or the bottom one. */
  flag(x: number, color: string, edge: 0 | 1 = 1): void {
    const [half, drop] = [(4.5 * this.ratio) / this.width, (7 * this.ratio) / this.height];
    this.polygon([x - half, x + half, x], [edge, edge, edge ? 1 - drop : drop], color);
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

  /** The plotting area's size in whole CSS pixels, or in the canvas's where those are fewer. */
  get pixels(): [width: number, height: number] {
    const ratio = Math.max(this.ratio, 1);
    return [Math.floor(this.width / ratio), Math.floor(this.height / ratio)];
  }

  /** Stretches `image` over the plotting area. */
  image(image: HTMLCanvasElement): void {
    this.context.imageSmoothingEnabled = false;
    this.context.drawImage(image, this.x(0), this.y(1), this.width, this.height);
  }

  /** Draws each column of `image` over its span of `pixels`, and the whole height. */
  columns(image: HTMLCanvasElement, spans: Range[]): void {
    this.context.imageSmoothingEnabled = false;
    const [width] = this.pixels;
    const edge = (pixel: number) => Math.round(this.x(clamp(pixel / width, 0, 1)));
    spans.forEach(([from, to], column) => {
      const [left, right] = [edge(from), edge(to)];
      const source = [column, 0, 1, image.height] as const;
      if (right > left)
        this.context.drawImage(image, ...source, left, this.y(1), right - left, this.height);
    });
  }
}
