"""All that the file has of a chart, a page at a time. js/src/data/pages.ts asks for them.

A page begins at the query's step `first`. Its header has the step at which the `next` does, if any.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from nbmonitor.records import UNMEASURED, Ints
from nbmonitor.schema import STATISTICS, Kind
from nbmonitor.view import wire
from nbmonitor.view.histograms import EXACT_ROW_BYTES, exact_histograms, histogram_arrays
from nbmonitor.view.tensor_frames import ABSENT, FINITE, NON_FINITE

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader

_PAGE_BYTES = 1_600_000
# A browser's tab has no memory for a much larger table.
_MOST_VALUES = 10_000_000


def page(reader: RunReader, query: Mapping[str, Any]) -> bytes:
    first = query.get("first")
    match query["of"]:
        case "series":
            return _series(reader, query["name"], first)
        case "norms":
            return _norms(reader, query["names"], first)
        case "statistic":
            return _statistic(reader, query["kind"], query["names"], query["statistic"], first)
        case "histograms":
            return _histograms(reader, query["kind"], query["name"], first, query.get("last"))
    raise ValueError(f"There are no pages of {query['of']!r}.")


def _series(reader: RunReader, name: str, first: int | None) -> bytes:
    steps, values = reader.series(name, first=first)
    _check_size(len(steps))
    rows, header = _rows(steps, first, 16)
    return wire.pack(header, {"steps": wire.whole(steps[rows]), "values": wire.exact(values[rows])})


def _norms(reader: RunReader, names: list[str], first: int | None) -> bytes:
    """Step after step, a norm for each of `names`."""
    block = next(iter(reader.layer_norms(first)), None)
    if block is None:
        return wire.pack({"next": None})
    _check_size((reader.last_step() - int(block.steps[0])) * len(names))
    rows, _ = _rows(block.steps, first, 8 + 4 * len(names))
    steps, columns = block.steps[rows], {name: at for at, name in enumerate(block.names)}
    padded = np.pad(block.values[rows], [(0, 0), (0, 1)], constant_values=UNMEASURED)
    values = padded[:, [columns.get(name, -1) for name in names]]
    return wire.pack({"next": int(steps[-1]) + 1}, {"steps": wire.whole(steps), "values": values})


def _statistic(
    reader: RunReader, kind: Kind, names: list[str], statistic: str, first: int | None
) -> bytes:
    """Step after step, a value and a state for each of `names`."""
    steps = reader.tensor_steps(kind)
    _check_size(len(steps) * len(names))
    rows, header = _rows(steps, first, 8 + 9 * len(names))
    steps = steps[rows]
    values = np.full((len(steps), len(names)), np.nan)
    states = np.full(values.shape, ABSENT, np.uint8)
    wanted, non_finite = (STATISTICS[kind].index(name) for name in (statistic, "non_finite"))
    for column, (own_steps, table) in enumerate(reader.each_tensor_stats(kind, names)):
        _, at, own = np.intersect1d(steps, own_steps, return_indices=True)
        values[at, column] = table[own, wanted]
        states[at, column] = np.where(table[own, non_finite] > 0, NON_FINITE, FINITE)
    arrays = {"steps": wire.whole(steps), "values": wire.exact(values), "states": states}
    return wire.pack(header, arrays)


def _histograms(
    reader: RunReader, kind: Kind, name: str, first: int | None, last: int | None
) -> bytes:
    recorded, (sampled, table) = reader.histograms(kind, name), reader.tensor_stats(kind, name)
    steps = recorded.steps if last is None else recorded.steps[recorded.steps <= last]
    bins = recorded.counts.shape[1]
    rows, header = _rows(steps, first, EXACT_ROW_BYTES + 8 * bins)
    _check_size((len(steps) - rows.start) * bins)
    ends = table[:, [STATISTICS[kind].index(end) for end in ("min", "max")]]
    parts = []
    for row in range(rows.start, rows.stop):
        lows, highs = ends[np.searchsorted(sampled, steps[[row]])].T
        counts = recorded.counts[[row], : recorded.bins[row]]
        parts.append(exact_histograms(np.zeros(1, np.int64), steps[[row]], lows, highs, counts))
    return wire.pack(header, histogram_arrays(parts))


def _rows(steps: Ints, first: int | None, row_bytes: int) -> tuple[slice, dict[str, int | None]]:
    """The part of `steps` that a page holds, and its header."""
    start = 0 if first is None else int(np.searchsorted(steps, first))
    stop = min(start + max(_PAGE_BYTES // row_bytes, 1), len(steps))
    return slice(start, stop), {"next": int(steps[stop]) if stop < len(steps) else None}


def _check_size(values: int) -> None:
    if values > _MOST_VALUES:
        raise ValueError(f"{values:,} values are too many for a browser. Use `nbmonitor export`.")
