"""Many series in one table, thinned without hiding a spike or biasing a running mean."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmonitor.records import Floats, Ints, Points
from nbmonitor.view import wire

# Of a series that cannot stay whole: about two points for each pixel of a wide chart.
MAX_POINTS = 2_000
_MIN_POINTS = 8
_LIMITS = np.geomspace(MAX_POINTS, _MIN_POINTS, 32)


class PointTable(NamedTuple):
    """Points, ordered by series number and then by step.

    A point stands for the `weights` finite values that were recorded since the point before it,
    its own included, and `means` is their mean. Smoothing reads those; the line joins `values`.
    `times` is NaN but for points at the user's own steps. `merged` marks the points that stand for
    any others, finite or not.
    """

    series: Ints
    steps: Ints
    values: Floats
    means: Floats
    weights: Floats
    times: Floats
    merged: NDArray[np.bool_]

    @property
    def size(self) -> int:
        return len(self.steps)

    def take(self, rows: Ints | slice) -> "PointTable":
        return PointTable(*(column[rows] for column in self))  # type: ignore[arg-type]

    def only(self, number: int) -> "PointTable":
        return self.take(slice(*np.searchsorted(self.series, [number, number + 1])))


def tabulate(
    series: Sequence[tuple[int, Points]], times: Mapping[int, Floats | None] | None = None
) -> PointTable:
    """A table of recorded points, from pairs of series number and points, and times by number."""
    ordered = sorted(series, key=lambda pair: pair[0])
    numbers = np.array([number for number, _ in ordered], np.int64)
    lengths = np.array([len(points.steps) for _, points in ordered], np.int64)
    steps = np.concatenate([np.empty(0, np.int64), *(points.steps for _, points in ordered)])
    values = np.concatenate([np.empty(0), *(points.values for _, points in ordered)])
    finite = np.isfinite(values)
    means, when = np.where(finite, values, 0), np.full(len(steps), np.nan)
    if times:
        for (number, _), end in zip(ordered, lengths.cumsum().tolist(), strict=True):
            if (own := times.get(number)) is not None:
                when[end - len(own) : end] = own
    weights, merged = finite.astype(float), np.zeros(len(steps), bool)
    return PointTable(numbers.repeat(lengths), steps, values, means, weights, when, merged)


EMPTY = tabulate([])


def merge(tables: Sequence[PointTable]) -> PointTable:
    """One table of all the points. Of two at one series and step, the later table's stays."""
    filled = [table for table in tables if table.size]
    if len(filled) < 2:
        return filled[0] if filled else EMPTY
    joined = PointTable(*map(np.concatenate, zip(*filled, strict=True)))
    # Complex numbers sort by both parts, hold any step exactly, and merge as sorted runs do.
    keys = np.empty(joined.size, complex)
    keys.real, keys.imag = joined.series, joined.steps
    order = np.argsort(keys, kind="stable")
    return joined.take(order[_ends(keys[order])])


def thin(
    table: PointTable,
    budget: int,
    shares: Floats | None = None,
    pinned: Mapping[int, Ints] | None = None,
) -> PointTable:
    """About `budget` points in all. Series stay whole where that leaves room for them.

    Any other gets an allowance of at most `MAX_POINTS`, which `shares` scales. It keeps its first
    point and its last two (the last may yet be superseded), and each bucket's minimum, maximum and
    first non-finite value. Beyond its allowance, it keeps the steps that are `pinned` under its
    number. It also keeps its first fall, so that only a series that ascends looks as if it did.
    """
    if table.size <= budget and not is_thinned(table):
        return table
    lasts = np.flatnonzero(_ends(table.series))
    lengths = np.diff(lasts, prepend=-1)
    firsts = lasts - lengths + 1
    own_shares = np.ones(len(lasts)) if shares is None else shares[table.series[lasts]]
    limits = _limits(lengths, budget, own_shares, ~_thinned_series(table, lasts))
    if (lengths <= limits).all():
        return table

    # Widths are powers of two, so that a wider bucket is a union of narrower ones.
    spans = table.steps[lasts] - table.steps[firsts] + 1
    shifts = np.ceil(np.log2(spans / (limits // 2 - 2))).astype(np.int64)
    buckets = table.steps >> np.where(lengths > limits, shifts, 0).repeat(lengths)
    ends = _ends(buckets)
    ends[lasts] = ends[lasts - 1] = True
    keep = _extremes(table.values, np.flatnonzero(ends))
    keep[firsts] = keep[lasts] = keep[np.maximum(lasts - 1, firsts)] = True
    falls = np.append(np.flatnonzero(table.values[1:] < table.values[:-1]), table.size)
    falls = falls[np.searchsorted(falls, firsts)]
    keep[falls[falls < lasts]] = keep[falls[falls < lasts] + 1] = True
    for number, steps in (pinned or {}).items():
        rows = slice(*np.searchsorted(table.series, [number, number + 1]))
        keep[rows] |= np.isin(table.steps[rows], steps)
    return _absorb(table, np.flatnonzero(keep))


def pack_table(table: PointTable, names: Sequence[str], **data: object) -> bytes:
    """The table as a frame, with further `data` in its header."""
    lasts = np.flatnonzero(_ends(table.series))
    arrays = {
        "ends": wire.whole(lasts + 1),
        "steps": wire.whole(table.steps),
        "values": wire.exact(table.values),
    }
    if is_thinned(table):
        arrays |= {"means": wire.rounded(table.means), "weights": wire.whole(table.weights)}
        arrays["thinned"] = _thinned_series(table, lasts).astype(np.uint8)
    if np.isfinite(origin := np.fmin.reduce(table.times, initial=np.inf)):
        arrays["times"], data["origin"] = (table.times - origin).astype(np.float32), float(origin)
    return wire.pack({"names": [names[n] for n in table.series[lasts].tolist()], **data}, arrays)


def is_thinned(table: PointTable) -> bool:
    """Whether any point stands for others."""
    return bool(table.merged.any())


def spread_evenly(steps: Ints, limit: int, pinned: Sequence[int] = ()) -> Ints:
    """Positions of up to `limit` of the ascending `steps`, evenly spaced from first to last.

    Up to half are those of the first steps in `pinned`.
    """
    if len(steps) <= limit:
        return np.arange(len(steps))
    kept = np.array(pinned_among(steps.tolist() if pinned else (), limit, pinned), np.int64)
    targets = np.linspace(steps[-1], steps[0], limit - len(kept))
    return np.unique(np.searchsorted(steps, np.concatenate([targets, kept])))


def pinned_among(steps: Iterable[int], limit: int, pinned: Sequence[int]) -> list[int]:
    """The first of `pinned` that are in `steps`: as many as may stay where `limit` steps do."""
    present = set(steps)
    return [step for step in pinned if step in present][: limit // 2]


def _ends(keys: wire.Array) -> NDArray[np.bool_]:
    """Marks the last of each run of equal keys."""
    ends = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=ends[:-1])
    return ends


def _thinned_series(table: PointTable, lasts: Ints) -> NDArray[np.bool_]:
    """Whether each series, which ends at one of the rows `lasts`, has lost any point."""
    return np.logical_or.reduceat(table.merged, np.append(0, lasts + 1)[:-1])


def _limits(lengths: Ints, budget: int, shares: Floats, is_whole: NDArray[np.bool_]) -> Ints:
    """Each series' allowance: short series leave what they do not need to the long ones."""
    candidates = np.clip(_LIMITS[:, None] * shares, _MIN_POINTS, MAX_POINTS).astype(np.int64)
    too_many = np.count_nonzero(np.minimum(candidates, lengths).sum(axis=1) > budget)
    limits = np.asarray(candidates[min(int(too_many), len(candidates) - 1)])
    spare, excess = budget - np.minimum(limits, lengths).sum(), lengths - limits
    # What is left keeps whole series whole: the important ones first, and then the short.
    wanting = np.flatnonzero(is_whole & (excess > 0) & (excess <= spare))
    wanting = wanting[np.argsort(excess[wanting] / shares[wanting], kind="stable")]
    spared = wanting[excess[wanting].cumsum() <= spare]
    limits[spared] = lengths[spared]
    return limits


def _extremes(values: Floats, lasts: Ints) -> NDArray[np.bool_]:
    """Marks the first minimum, last maximum and first non-finite value of each bucket."""
    sizes = np.diff(lasts, prepend=-1)
    firsts = lasts - sizes + 1
    bucket = np.arange(len(lasts)).repeat(sizes)
    finite = np.isfinite(values)
    usable = np.where(finite, values, np.nan)
    lowest = np.flatnonzero(usable == np.fmin.reduceat(usable, firsts).repeat(sizes))[::-1]
    highest = np.flatnonzero(usable == np.fmax.reduceat(usable, firsts).repeat(sizes))
    keep = np.zeros(len(values), bool)
    for rows in (lowest, highest, np.flatnonzero(~finite)[::-1]):
        keep[rows[_ends(bucket[rows])]] = True
    return keep


def _absorb(table: PointTable, kept: Ints) -> PointTable:
    """The kept rows, each standing also for the dropped ones just before it."""
    starts = np.concatenate([[0], kept[:-1] + 1])
    weights = np.add.reduceat(table.weights, starts)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(table.means * table.weights, starts) / np.maximum(weights, 1)
    merged = table.merged[kept] | (kept > starts)
    return table.take(kept)._replace(means=means, weights=weights, merged=merged)
