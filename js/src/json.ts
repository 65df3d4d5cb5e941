/** JSON whose integers keep all their digits. */

/** An integer that a number cannot hold, such as a seed. In arithmetic it is the nearest number. */
export class LongInteger {
  readonly #value: bigint;

  constructor(digits: string) {
    this.#value = BigInt(digits);
  }

  get exact(): bigint {
    return this.#value;
  }

  valueOf(): number {
    return Number(this.#value);
  }

  toString(): string {
    return String(this.#value);
  }

  toJSON(): string {
    return this.toString();
  }
}

/** A value that compares exactly with other numbers, or undefined if it is no number. */
export function numeric(value: unknown): number | bigint | undefined {
  if (value instanceof LongInteger) return value.exact;
  return typeof value === "number" ? value : undefined;
}

const MAY_BE_LONG = /[:,[]-?\d{16,}[,\]}]/;
const TEXT_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.e+-]*/g;

/** Python writes a float with a point or an exponent, so any other number is an integer. */
export function parseJson<Value>(text: string): Value {
  if (!MAY_BE_LONG.test(text)) return JSON.parse(text);
  // Random, so that no user's text can pass for an integer.
  const mark = `${Math.random()}:`;
  const marked = text.replace(TEXT_OR_NUMBER, (token) =>
    /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? `"${mark}${token}"` : token,
  );
  return JSON.parse(marked, (_, value) =>
    typeof value === "string" && value.startsWith(mark)
      ? new LongInteger(value.slice(mark.length))
      : value,
  );
}

/** As `JSON.stringify`, which would put a long integer in quotes. */
export function jsonText(value: unknown): string {
  if (value instanceof LongInteger) return String(value);
  if (Array.isArray(value)) return `[${value.map(jsonText).join()}]`;
  if (!value || typeof value !== "object") return JSON.stringify(value);
  const pairs = Object.entries(value).map(([key, item]) => `${jsonText(key)}:${jsonText(item)}`);
  return `{${pairs.join()}}`;
}
