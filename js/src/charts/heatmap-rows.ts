/** What to write beside a heatmap's rows. */

/** Rows `from` up to `to`, whose names all start with `name`. */
export interface Block {
  name: string;
  from: number;
  to: number;
}

// More blocks than can be labelled are still better than a few that say nothing.
const FEW_BLOCKS = 6;

/** The finest division of `names` by their leading parts of which about `room` can be labelled. */
export function blocksOf(names: string[], room: number): Block[] {
  if (names.length <= room) return names.map((name, row) => ({ name, from: row, to: row + 1 }));
  const parts = names.map((name) => name.split("."));
  const deepest = Math.max(...parts.map(({ length }) => length));
  let best: Block[] = [];
  for (let depth = 1; depth <= deepest; depth++) {
    const blocks: Block[] = [];
    parts.forEach((each, row) => {
      const name = each.slice(0, depth).join(".");
      const last = blocks.at(-1);
      if (last?.name === name) last.to = row + 1;
      else blocks.push({ name, from: row, to: row + 1 });
    });
    const largest = Math.max(...best.map(({ from, to }) => to - from));
    if (depth > 1 && blocks.length > 2 * room && largest <= names.length / FEW_BLOCKS) break;
    best = blocks;
  }
  return best;
}

/** The blocks whose labels fit when labels are `apart` rows high. Larger blocks go first. */
export function labelled(blocks: Block[], apart: number): Block[] {
  const middle = ({ from, to }: Block) => (from + to) / 2;
  const placed: Block[] = [];
  for (const block of [...blocks].sort((a, b) => b.to - b.from - (a.to - a.from))) {
    if (placed.every((other) => Math.abs(middle(other) - middle(block)) >= apart))
      placed.push(block);
  }
  return placed;
}
