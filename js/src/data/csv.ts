/** Rows as CSV text. */

export type Cell = string | number | bigint | null | undefined;

/** Text that a spreadsheet would run as a formula goes behind an apostrophe, as in text.py. */
function field(cell: Cell): string {
  if (typeof cell !== "string") return String(cell ?? "").replace("Infinity", "inf");
  const text = /^ *[=+\-@\t\r]/.test(cell) ? `'${cell}` : cell;
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

export function toCsv(rows: Cell[][]): string {
  return rows.map((row) => `${row.map(field).join(",")}\r\n`).join("");
}
