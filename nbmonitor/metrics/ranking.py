"""All of a pass's scores in order, in bounded memory, for its curves and the areas under them.

A score is a sortable key: its class, then the bits of its log-odds. Equal keys share a cell. When
there are too many cells, the keys lose their last bits. Cells then still nest, so the parts of
several ranks merge, and the positives and negatives that share a cell bound the error.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmonitor.records import Floats, Ints

Keys = NDArray[np.uint64]

EXACT_SCORES = 2**20
_SIGN = np.uint64(1 << 63)
_ONE = np.uint64(1)


class Ranked(NamedTuple):
    """One class against the rest: its cells, from the highest down, as keys without the class.

    `true` and `false` count the positives and the negatives down to each cell. The scores in a
    cell differ in their `lost_bits`, which matters unless it `is_exact`.
    """

    column: int
    cells: Keys
    true: Ints
    false: Ints
    lost_bits: int
    is_exact: bool

    def lowest(self, cells: Ints) -> Floats:
        """The log-odds at which these cells begin."""
        return _log_odds(self.cells[cells])

    def highest(self, cells: Ints) -> Floats:
        """The log-odds at which they end."""
        return _log_odds(self.cells[cells] | np.uint64((1 << self.lost_bits) - 1))

    def above(self, log_odds: float) -> int:
        """The number of cells above a score."""
        return int(np.count_nonzero(self.cells > _keys(np.array([log_odds]))[0]))


class Area(NamedTuple):
    """The area under a curve, and how far off it may be."""

    value: float
    error: float


class Ranking:
    """Scores with a column for each class."""

    def __init__(self, columns: int) -> None:
        self._columns, self._class_bits = columns, (columns - 1).bit_length()
        self.cells: Keys = np.empty(0, np.uint64)
        # Of each cell: its negatives, and its positives.
        self.counts: Ints = np.empty((2, 0), np.int64)
        # The last bit of a key that waits says whether it is a positive's.
        self._waiting: list[Keys] = []
        self.lost_bits = 1

    def add(
        self, log_odds: Floats, positive: NDArray[np.bool_], counted: NDArray[np.bool_]
    ) -> None:
        """Arrays of (examples, columns). NaN scores are left out."""
        keys = _keys(log_odds)
        if self._class_bits:
            keys >>= np.uint64(self._class_bits)
            keys |= np.arange(self._columns, dtype=np.uint64) << np.uint64(64 - self._class_bits)
        keys = (keys & ~_ONE) | positive
        self._waiting.append(keys[counted & ~np.isnan(log_odds)])
        if sum(map(len, self._waiting)) > EXACT_SCORES:
            self.settle()

    def settle(self, most: int = EXACT_SCORES) -> None:
        """Sort the scores that wait into cells, and keep at most so many of those."""
        if self._waiting:
            keys, self._waiting = np.concatenate(self._waiting), []
            keys.sort()
            counts = np.empty((2, len(keys)), np.int64)
            np.bitwise_and(keys.view(np.int64), 1, out=counts[1])
            np.subtract(1, counts[1], out=counts[0])
            self._join(keys, counts)
        if len(self.cells) > most:
            # Two neighbours merge once the highest bit in which they differ is lost.
            differing = np.frexp((self.cells[1:] ^ self.cells[:-1]).astype(np.float64))[1]
            left = len(differing) - np.bincount(differing, minlength=65).cumsum()
            enough = int(np.argmax(left < most // 4))
            # The class and the exponent stay, so that a cell has finite edges.
            self.lost_bits = max(min(enough, 52 - self._class_bits), self.lost_bits)
            self._join(self.cells[:0], self.counts[:, :0])

    def merge(self, other: "Ranking") -> None:
        """Take in another's scores, which have been settled."""
        self.lost_bits = max(self.lost_bits, other.lost_bits)
        self._join(other.cells.copy(), other.counts)
        self.settle()

    def classes(self) -> Iterator[Ranked]:
        """Those with a positive."""
        self.settle()
        columns = np.arange(1, self._columns, dtype=np.uint64)
        firsts = columns << np.uint64((64 - self._class_bits) % 64)
        bounds = [0, *np.searchsorted(self.cells, firsts).tolist(), len(self.cells)]
        for column in range(self._columns):
            cells = slice(bounds[column], bounds[column + 1])
            negatives, positives = self.counts[:, cells][:, ::-1]
            if positives.any():
                keys = self.cells[cells][::-1] << np.uint64(self._class_bits)
                counts, lost = (positives.cumsum(), negatives.cumsum()), self.lost_bits
                yield Ranked(column, keys, *counts, lost + self._class_bits, lost == 1)

    def _join(self, cells: Keys, counts: Ints) -> None:
        """With more cells, which are in order and may be written to."""
        if len(cells) and len(self.cells):
            cells = np.concatenate([self.cells, cells])
            order = np.argsort(cells, kind="stable")
            cells, self.cells = cells[order], cells[:0].copy()
            counts = np.hstack([self.counts, counts])
            self.counts = counts[:, :0].copy()
            for row in counts:
                row[:] = row[order]
        elif not len(cells):
            cells, counts = self.cells, self.counts
        cells &= ~np.uint64((1 << self.lost_bits) - 1)
        if not (is_first := np.append(True, cells[1:] != cells[:-1])).all():
            starts = np.flatnonzero(is_first)
            cells, counts = cells[starts], np.add.reduceat(counts, starts, axis=1)
        self.cells, self.counts = cells, counts


def areas(ranked: Ranked) -> dict[str, Area]:
    """By the metric's name. Without a negative there is no AUROC."""
    held = np.flatnonzero(np.append(ranked.true[0] > 0, ranked.true[1:] != ranked.true[:-1]))
    true, false = ranked.true[held].astype(np.float64), ranked.false[held]
    positives, all_false = true - np.append(0, true[:-1]), int(ranked.false[-1])
    negatives = false - np.where(held, ranked.false[held - 1], 0)
    precision = true / (true + false)
    # Within a cell, the positives may have come first or last.
    first = true - positives + 1
    doubt = np.maximum(
        true / (true + false - negatives) - precision, precision - first / (first + false)
    )
    shares, is_rough = positives / true[-1], not ranked.is_exact
    found = {
        "average_precision": Area(
            float((shares * precision).sum()), float((shares * doubt).sum()) * is_rough
        )
    }
    if all_false:
        tied = float((shares * negatives).sum()) / all_false / 2
        below = float((positives * (all_false - false)).sum() / true[-1]) / all_false
        found["auroc"] = Area(below + tied, tied * is_rough)
    return found


def _keys(log_odds: Floats) -> Keys:
    """Integers in the same order. Adding 0 makes -0.0 equal to 0.0 in its bits too."""
    bits = (log_odds + 0.0).view(np.int64)
    return np.asarray((bits ^ (bits >> 63 | _SIGN.view(np.int64))).view(np.uint64))


def _log_odds(keys: Keys) -> Floats:
    is_negative = keys < _SIGN
    values = np.where(is_negative, ~keys, keys ^ _SIGN).view(np.float64)
    # The last bits of an infinity make a NaN.
    return np.where(np.isnan(values), np.where(is_negative, -np.inf, np.inf), values)
