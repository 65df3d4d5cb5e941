"""Layer norms as the columns of a heatmap. js/src/data/layer-norms.ts reads their frames."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmonitor.records import UNMEASURED, Ints
from nbmonitor.view import wire

# A rounded norm is a float32 without its sign and its last 15 bits. The highest codes, which would
# all be NaN, stand for the negative values -1, -2 and so on.
_DROPPED_BITS = 15
_LARGEST, _INFINITY, _NAN = 0xFEFF, 0xFF00, 0xFF80


class Columns(NamedTuple):
    """`values` has each parameter's highest norm over the steps from `firsts` to `lasts`.

    So NaN beats every number, and any norm beats the negative values that stand for none.
    """

    firsts: Ints
    lasts: Ints
    values: NDArray[np.float32]

    @property
    def size(self) -> int:
        return len(self.firsts)


NO_COLUMNS = Columns(np.empty(0, np.int64), np.empty(0, np.int64), np.empty((0, 0), np.float32))


def join(parts: Sequence[Columns]) -> Columns:
    """The parts one after another. Later ones may have further parameters."""
    filled = [part for part in parts if part.size]
    if len(filled) < 2:
        return filled[0] if filled else NO_COLUMNS
    firsts, lasts, values = zip(*filled, strict=True)
    padded = [widen(each, values[-1].shape[1]) for each in values]
    return Columns(np.concatenate(firsts), np.concatenate(lasts), np.concatenate(padded))


def widen(values: NDArray[np.float32], parameters: int) -> NDArray[np.float32]:
    missing = parameters - values.shape[1]
    return np.pad(values, [(0, 0), (0, missing)], constant_values=UNMEASURED) if missing else values


def thin(columns: Columns, limit: int, pinned: Ints) -> Columns:
    """At most `limit` columns of one width. Those at the positions `pinned` begin one."""
    # An edge ranks by the highest bit that changes at it, so a wider column is a union of narrower.
    ranks = np.frexp(columns.firsts[1:] ^ columns.lasts[:-1])[1].astype(np.uint8)
    ranks[pinned[pinned > 0] - 1] = np.iinfo(np.uint8).max
    # Whole ranks only. The maxima of two widths side by side would look like a change of level.
    needed = np.sort(ranks)[-limit] if columns.size > limit else 0
    within = np.frexp(columns.firsts ^ columns.lasts)[1].max()
    highest_dropped = min(max(needed, within), np.iinfo(np.uint8).max - 1)
    starts = np.concatenate([[0], np.flatnonzero(ranks > highest_dropped)[: limit - 1] + 1])
    stops = np.append(starts[1:], columns.size)
    values, merged = columns.values[starts], np.flatnonzero(stops - starts > 1)
    # Most columns stay as they are, and `reduceat` is slow along this axis. Of the merged ones,
    # most are pairs, which one operation takes care of.
    with np.errstate(invalid="ignore"):
        values[merged] = np.maximum(values[merged], columns.values[stops[merged] - 1])
        for each in np.flatnonzero(stops - starts > 2).tolist():
            np.maximum.reduce(columns.values[starts[each] : stops[each]], out=values[each])
    return Columns(columns.firsts[starts], columns.lasts[stops - 1], values)


def pack_columns(columns: Columns, names: Sequence[str], cells: int) -> bytes:
    """A frame with two bytes for each of `cells`. Half as many norms, or fewer, are not rounded."""
    values = columns.values
    arrays = {
        "firsts": wire.whole(columns.firsts),
        "lasts": wire.whole(columns.lasts),
        **({"values": values} if 2 * values.size <= cells else _rounded(values)),
    }
    return wire.pack({"names": names}, arrays)


def _rounded(values: NDArray[np.float32]) -> dict[str, wire.Array]:
    """To within 0.2%. The bytes travel apart, because the high ones compress well."""
    halves = (values.view(np.uint32) >> (_DROPPED_BITS - 1)) & 0x1FFFF
    codes = np.minimum((halves + 1) >> 1, _LARGEST).astype(np.uint16)
    codes[values == np.inf] = _INFINITY
    codes[np.isnan(values)] = _NAN
    none = values < 0
    codes[none] = values[none].astype(np.int16).view(np.uint16)
    return {"high_bytes": (codes >> 8).astype(np.uint8), "low_bytes": codes.astype(np.uint8)}
