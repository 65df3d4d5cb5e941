"""What waits in the record queue, and how it becomes records.

A row's values are anything that `float` takes, such as a tensor on its way from a device.
Resolving rows changes nothing outside the `Resolver`, so it can be interrupted and done again.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from nbmonitor.records import NO_EPOCH, Clock, Entry, Floats, LayerNorms, Points, Record, Scalars
from nbmonitor.schedule import is_due
from nbmonitor.schema import TRAIN, loss_series
from nbmonitor.session.losses import (
    Batch,
    LossSum,
    add_batches,
    count_examples,
    mean_losses,
    without_empty,
)

Values = Mapping[str, SupportsFloat]
# A finished step: number, Unix time, epoch, values, batches, and whether it counts for throughput.
# A plain tuple is the quickest to make.
StepRow = tuple[int, float, int, Values, list[Batch], bool]


class BatchesRow(NamedTuple):
    """The batches of all ranks in a step, whose own row had none."""

    step: int
    epoch: int
    batches: list[Batch]
    timed: bool


class ValuesRow(NamedTuple):
    """Points of any series."""

    step: int
    values: Values


class OwnPoint(NamedTuple):
    """A point at a step of the user's own, and its Unix time."""

    name: str
    step: int
    time: float
    value: SupportsFloat


class MetricsRow(NamedTuple):
    """Points that are computed once their counts have arrived. Those before an error are kept."""

    step: int
    compute: Callable[[], Iterable[tuple[str, float]]]


class NormsRow(NamedTuple):
    """A step's layer norms by `names`, and its points, which are computed once they have arrived.

    There are none for a step that a GradScaler has skipped.
    """

    step: int
    names: tuple[str, ...]
    compute: Callable[[], tuple[Floats, Values] | None]


class ThroughputRow(NamedTuple):
    """Asks for the totals, and the throughput over the training `seconds` since the last one."""

    step: int
    seconds: float


class EpochRow:
    """An epoch begins, and its loss sums start again."""


class RecordRow(NamedTuple):
    """A record, for everyone but the listeners with these `tensor_stats_every` values.

    A `private` one is for those listeners alone, and is not stored.
    """

    record: Record
    intervals: frozenset[int] = frozenset()
    private: bool = False


Row = (
    StepRow
    | BatchesRow
    | ValuesRow
    | OwnPoint
    | MetricsRow
    | NormsRow
    | ThroughputRow
    | EpochRow
    | RecordRow
)


class Totals(NamedTuple):
    """What the steps resolved so far add up to. The timed ones are since the last throughput."""

    examples: float = 0.0
    batches: float = 0.0
    timed_examples: float = 0.0
    timed_batches: float = 0.0
    epoch_losses: Mapping[str, LossSum] = {}


class Resolver:
    """Turns rows into `records()`, new `totals` and `errors`."""

    def __init__(self, totals: Totals, loss_every: int) -> None:
        self.totals, self._loss_every = totals, loss_every
        self.errors: list[tuple[str, Exception]] = []
        self._clock: list[list[Any]] = [[], [], []]
        self._points = _PointColumns()
        self._finished: list[RecordRow] = []

    def add(self, rows: Iterable[Row]) -> None:
        """Resolve rows whose values have arrived."""
        # Apart, so that they do not come between steps.
        apart: dict[type, list[Any]] = {NormsRow: [], OwnPoint: []}
        others: list[Any] = []
        for each in rows:
            apart.get(type(each), others).append(each)
        if apart[OwnPoint]:
            self._finished.append(RecordRow(_own_points(apart[OwnPoint])))
        for names, same in itertools.groupby(apart[NormsRow], operator.attrgetter("names")):
            try:
                self._add_norms(names, same)
            except Exception as error:
                self.errors.append(("layer norms", error))
        for kind, group in itertools.groupby(others, type):
            # Steps go in column by column, as there may be thousands.
            for row in [list(group)] if kind is tuple else group:
                try:
                    self._add(row)
                except Exception as error:
                    self.errors.append(("metrics" if kind is MetricsRow else "values", error))

    def records(self) -> list[RecordRow]:
        """The series' descriptions, the clock, the points, and then the other records."""
        steps, times, epochs = self._clock
        made: list[Record] = []
        if steps:
            made.append(
                Clock(np.array(steps, np.int64), np.array(times), np.array(epochs, np.int64))
            )
        made += self._points.records()
        rows = [*map(RecordRow, made), *self._finished]
        return sorted(rows, key=lambda row: getattr(row.record, "topic", None) != "series")

    def _add(self, row: Any) -> None:
        match row:
            case RecordRow():
                self._finished.append(row)
            case list():
                steps, times, epochs, values, batches, timed = zip(*row, strict=True)
                for column, more in zip(self._clock, (steps, times, epochs), strict=True):
                    column.extend(more)
                self._points.add(steps, values)
                self._add_batches(steps, epochs, batches, timed)
            case BatchesRow(step, epoch, batches, timed):
                self._add_batches([step], [epoch], [batches], [timed])
            case ValuesRow(step, values):
                self._points.add([step], [values])
            case MetricsRow(step, compute):
                for name, value in compute():
                    self._points.add([step], [{name: value}])
            case ThroughputRow(step, seconds):
                self._points.add([step], [self._take_throughput(seconds)])
            case EpochRow():
                self.totals = self.totals._replace(epoch_losses={})

    def _add_batches(
        self,
        steps: Sequence[int],
        epochs: Sequence[int],
        batches: Sequence[list[Batch]],
        timed: Sequence[bool],
    ) -> None:
        totals, every = self.totals, self._loss_every
        timed_ones = _joined(itertools.compress(batches, timed))
        others = _joined(itertools.compress(batches, map(operator.not_, timed)))
        in_epoch = _joined(itertools.compress(batches, map(NO_EPOCH.__ne__, epochs)))
        timed_examples = count_examples(timed_ones)
        self.totals = Totals(
            totals.examples + timed_examples + count_examples(others),
            totals.batches + len(timed_ones) + len(others),
            totals.timed_examples + timed_examples,
            totals.timed_batches + len(timed_ones),
            add_batches(totals.epoch_losses, in_epoch),
        )
        given, batches = batches, list(map(without_empty, batches))
        if empty := [at for at, a, b in zip(steps, given, batches, strict=True) if a and not b]:
            gap = {"what": "loss", "reason": "no target counted", "last_step": empty[-1]}
            self._finished.append(RecordRow(Entry(empty[0], "gap", gap)))
        if every != 1:
            due = [is_due(every, step) for step in steps]
            steps, batches = [*itertools.compress(steps, due)], [*itertools.compress(batches, due)]
        losses = [
            its[0][0] if len(its) == 1 and "total" in its[0][0] else mean_losses(its) if its else {}
            for its in batches
        ]
        self._points.add(steps, losses, lambda part: loss_series(TRAIN, part).name)

    def _add_norms(self, names: tuple[str, ...], rows: Iterable[NormsRow]) -> None:
        found = {row.step: result for row in rows if (result := row.compute())}
        if found:
            layers, values = zip(*found.values(), strict=True)
            self._points.add([*found], values)
        if found and names:
            table = np.array(layers)
            # A finite norm beyond float32's range stays finite.
            np.minimum(table, np.finfo(np.float32).max, out=table, where=np.isfinite(table))
            record = LayerNorms(np.array([*found], np.int64), names, table.astype(np.float32))
            self._finished.append(RecordRow(record))

    def _take_throughput(self, seconds: float) -> dict[str, float]:
        totals = self.totals
        self.totals = totals._replace(timed_examples=0.0, timed_batches=0.0)
        values = {
            "system/total_examples": totals.examples,
            "system/batches_per_second": seconds and totals.timed_batches / seconds,
            "system/examples_per_second": seconds and totals.timed_examples / seconds,
        }
        known = {name: value for name, value in values.items() if value > 0}
        return {"system/total_batches": totals.batches, **known}


class _PointColumns:
    """Points in the order of their coming. There may be thousands of series, so numpy sorts."""

    def __init__(self) -> None:
        self._numbers: defaultdict[str, int] = defaultdict(itertools.count().__next__)
        # For each point.
        self._series: list[int] = []
        self._values: list[float] = []
        # For each row of points.
        self._steps: list[int] = []
        self._counts: list[int] = []

    def add(
        self,
        steps: Sequence[int],
        rows: Sequence[Values],
        series_of: Callable[[str], str] | None = None,
    ) -> None:
        """Add a row of values at each step, or raise and add none."""
        values = [float(value) for row in rows for value in row.values()]
        keys = list(itertools.chain.from_iterable(rows))
        numbers: dict[str, int] = self._numbers
        if series_of is not None:
            numbers = {key: numbers[series_of(key)] for key in dict.fromkeys(keys)}
        self._series += map(numbers.__getitem__, keys)
        self._values += values
        self._steps += steps
        self._counts += map(len, rows)

    def records(self) -> Iterator[Scalars]:
        """Where a series' steps fail to ascend, it goes on in the next record, which supersedes."""
        if not self._values:
            return
        series, names = np.fromiter(self._series, np.int32), list(self._numbers)
        order = np.argsort(series, kind="stable")
        series, values = series[order], np.fromiter(self._values, np.float64)[order]
        steps = np.fromiter(self._steps, np.int64).repeat(np.fromiter(self._counts, np.intp))[order]
        breaks = np.flatnonzero((series[1:] != series[:-1]) | (steps[1:] <= steps[:-1])) + 1
        starts = [0, *breaks.tolist()]
        tables: defaultdict[int, dict[str, Points]] = defaultdict(dict)
        previous = table = -1
        ends = [*starts[1:], len(steps)]
        for number, start, end in zip(series[starts].tolist(), starts, ends, strict=True):
            previous, table = number, table + 1 if number == previous else 0
            tables[table][names[number]] = Points(steps[start:end], values[start:end])
        yield from map(Scalars, tables.values())


def _own_points(points: Sequence[OwnPoint]) -> Scalars:
    """One record of points in any order, in which the later of two at a step stands."""
    names, *columns = zip(*points, strict=True)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    series = np.fromiter(map(numbers.__getitem__, names), np.int32)
    steps = np.array(columns[0], np.int64)
    order = np.lexsort((steps, series))
    series, steps, times = series[order], steps[order], np.array(columns[1], np.float64)[order]
    values = np.fromiter(map(float, columns[2]), np.float64)[order]
    stands = np.append((np.diff(series) != 0) | (np.diff(steps) != 0), True)

    def by_name(rows: Any) -> Iterator[tuple[str, Any]]:
        ends = np.searchsorted(series[rows], np.arange(len(numbers) + 1)).tolist()
        spans = zip(numbers, itertools.pairwise(ends), strict=True)
        return ((name, rows[start:end]) for name, (start, end) in spans if end > start)

    kept, replaced = dict(by_name(np.flatnonzero(stands))), by_name(np.flatnonzero(~stands))
    return Scalars(
        {name: Points(steps[rows], values[rows]) for name, rows in kept.items()},
        {name: times[rows] for name, rows in kept.items()},
        {name: Points(steps[rows], values[rows]) for name, rows in replaced},
    )


def without_device_values(row: Any) -> Any:
    """What is left of a row once the device that was to send its values has failed."""

    def plain(values: Values) -> Values:
        return {name: value for name, value in values.items() if isinstance(value, float)}

    if type(row) is tuple:
        step, time, epoch, values, batches, timed = row
        numbers = (each for losses, size in batches for each in (*losses.values(), size))
        whole = all(isinstance(each, float | int | None) for each in numbers)
        return step, time, epoch, plain(values), batches if whole else [], timed
    if isinstance(row, OwnPoint):
        return row if isinstance(row.value, float) else ValuesRow(row.step, {})
    if isinstance(row, ValuesRow | MetricsRow | NormsRow):
        return ValuesRow(row.step, plain(getattr(row, "values", {})))
    return row


def _joined(batches: Iterable[list[Batch]]) -> list[Batch]:
    return list(itertools.chain.from_iterable(batches))
