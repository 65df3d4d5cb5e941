/** One logged item as elements. What users log is only ever text or a picture's bytes. */

import { save, saveCsv } from "../charts/download";
import type { About, Item } from "../data/media";
import { duration, integer, plural } from "../format";
import { arrange, el, hint, set, setText } from "../ui/dom";
import { table } from "../ui/table";

// A picture that is enlarged this much shows its pixels as squares, and is not blurred.
const CRISP_SCALE = 1.5;
const CHUNK = 8192;

export class MediaView {
  readonly #body = el("div", "media-body");
  readonly #caption = el("p", "media-caption");
  readonly element = el("div", "media", this.#body, this.#caption);
  // These are reused, so that one picture stays until the next is ready.
  readonly #image = el("img", "media-image");
  readonly #audio = set(el("audio"), { controls: "" });
  #item: Item | string | undefined;

  constructor(
    private readonly name: string,
    onEnlarge: () => void,
  ) {
    this.#image.addEventListener("click", onEnlarge);
    for (const element of [this.#image, this.#audio]) {
      element.addEventListener("error", () => {
        if (element.isConnected) arrange(this.#body, [hint("It is damaged, and cannot be shown.")]);
      });
    }
  }

  get isPlaying(): boolean {
    return this.#audio.isConnected && !this.#audio.paused;
  }

  /** Shows an item, or a text that says why there is none. */
  show(item: Item | string): void {
    if (item === this.#item) return;
    this.#item = item;
    const caption = (typeof item !== "string" && item.about.caption) || "";
    setText(set(this.#caption, { title: caption }), caption);
    arrange(this.#body, [typeof item === "string" ? hint(item, this.#code()) : this.#build(item)]);
  }

  /** `width` and `height` are the room that a picture has. */
  fit(width: number, height: number): void {
    const about = typeof this.#item === "object" ? this.#item.about : undefined;
    if (!about || !("width" in about)) return;
    const scale = Math.min(width / about.width, height / about.height) * devicePixelRatio;
    set(this.#image, { "data-crisp": scale >= CRISP_SCALE && !about.reduced });
  }

  /** What saves the item as a file, if it is one. */
  saver({ step, about, data }: Item, run: string): (() => void) | undefined {
    const name = [run, this.name, `step ${step}`, about.reduced ? "preview" : ""];
    if (about.kind === "table") return () => saveCsv(name, about.rows);
    if (!("type" in about)) return undefined;
    const extension = about.type.replace(/.*\//, "").replace("plain", "txt").replace("apng", "png");
    return () => save(new Blob([data], { type: about.type }), name, extension);
  }

  #code(step?: number): string {
    return `run.media(${JSON.stringify(this.name)})${step === undefined ? "" : `[${step}]`}`;
  }

  #build({ step, about, data }: Item): HTMLElement {
    const label = `${this.name} at step ${integer(step)}`;
    const scrolling = (content: HTMLElement) =>
      set(el("div", "media-scroll", content), { tabindex: 0, role: "group", "aria-label": label });
    switch (about.kind) {
      case "image":
      case "video":
        return set(this.#image, { src: dataUrl(data, about.type), alt: label });
      case "audio":
        return set(this.#audio, { src: dataUrl(data, about.type), "aria-label": label });
      case "text":
        return scrolling(el("code", "", new TextDecoder().decode(data)));
      case "table": {
        const [heads = [], ...rows] = about.rows;
        const columns = heads.map((title, index) => ({
          title,
          numeric: about.numeric[index],
          cell: (row: string[]) =>
            about.numeric[index] ? shortened(row[index] ?? "") : row[index],
        }));
        return scrolling(table(columns, rows));
      }
      case "arrays": {
        const arrays = about.shapes.map(
          ([name, shape]) => `${name} (${shape.join(" × ") || "scalar"})`,
        );
        const more =
          about.count > arrays.length ? ` and ${integer(about.count - arrays.length)} more` : "";
        return hint(`Stored, but not drawn: ${arrays.join(", ")}${more}.`, this.#code(step));
      }
      default:
        return hint("text" in about ? about.text : "");
    }
  }
}

/** Unlike an object URL it needs no letting go, and cannot be let go while it loads. */
function dataUrl(data: Uint8Array, type: string): string {
  let text = "";
  for (let from = 0; from < data.length; from += CHUNK) {
    text += String.fromCharCode(...data.subarray(from, from + CHUNK));
  }
  return `data:${type};base64,${btoa(text)}`;
}

/** A float's seventeen digits would crowd a table. The download has them all. */
function shortened(text: string): string {
  return /\.\d{7}/.test(text) ? String(Number(Number(text).toPrecision(6))) : text;
}

/** The size of what was logged. */
export function sizeOf(about: About): string {
  if ("width" in about) return `${integer(about.width)} × ${integer(about.height)}`;
  if (about.kind === "audio") return duration(about.seconds);
  if (about.kind === "histogram" && about.non_finite)
    return `${integer(about.non_finite)} not finite`;
  if (about.kind !== "table") return "";
  return `${plural(about.shape[0], "row")}, ${plural(about.shape[1], "column")}`;
}
