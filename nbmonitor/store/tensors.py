"""The tables of one tensor kind in a run file: its statistics and histograms."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from nbmonitor.records import Floats, Ints, TensorStats, histogram_edges
from nbmonitor.schema import STATISTICS, Kind
from nbmonitor.store.name_table import NameTable
from nbmonitor.store.tables import DamageError, File, Hdf5Table, TableType

STEPS = TableType("<i8", (256,))

_ABSENT = -1
_STATISTICS = TableType("<f8", (16, 32, 1), fillvalue=np.nan)
_BINS = TableType("<i2", (64, 32), fillvalue=_ABSENT)
# A chunk is one sample tall, so it is compressed once, and a sample without histograms has none.
_COUNTS = TableType("<i8", (1, 32, 64), shuffle=True, compression="gzip", compression_opts=1)
_NARROWEST_CHUNK = 8


@dataclass(frozen=True, eq=False)
class Histograms:
    """One tensor's histograms, a row for each sample.

    `counts[i, j]` values lay between `edges[i, j]` and `edges[i, j + 1]` at `steps[i]`. Row `i`
    has `bins[i]` bins. If the run was continued with another number of bins, the shorter rows are
    padded with empty bins of no width.
    """

    steps: Ints
    edges: Floats
    counts: Ints
    bins: Ints

    @classmethod
    def join(cls, parts: Sequence["Histograms"]) -> "Histograms":
        parts = [part for part in parts if len(part.steps)]
        if not parts:
            none = np.empty(0, np.int64)
            return cls(none, np.empty((0, 1)), np.empty((0, 0), np.int64), none)
        width = max(part.counts.shape[1] for part in parts)
        padded = [(part, ((0, 0), (0, width - part.counts.shape[1]))) for part in parts]
        return cls(
            np.concatenate([part.steps for part in parts]),
            np.concatenate([np.pad(part.edges, pad, mode="edge") for part, pad in padded]),
            np.concatenate([np.pad(part.counts, pad) for part, pad in padded]),
            np.concatenate([part.bins for part in parts]),
        )


class TensorTables:
    """Tables with a row for each sampled step, and a column for each tensor ever seen.

    Statistics are found by name, since the file may be from a version that has fewer or more.
    """

    def __init__(self, file: File, path: str, kind: Kind) -> None:
        self._file, self._path, self._kind = file, path, kind
        self.steps = Hdf5Table(file, f"{path}/steps", STEPS)
        self._names = NameTable(file, f"{path}/names")
        self._statistics = Hdf5Table(file, f"{path}/statistics", _STATISTICS)
        self._bins = Hdf5Table(file, f"{path}/bins", _BINS)
        self._counts = Hdf5Table(file, f"{path}/counts", _COUNTS)

    @property
    def names(self) -> tuple[str, ...]:
        return self._names.names

    @cached_property
    def _stored(self) -> tuple[str, ...]:
        """The names along the last axis of `_statistics`."""
        if known := self._file.labels.get(f"{self._path}/statistics"):
            return known
        if not self._statistics.exists:
            return ()
        names = json.loads(self._statistics.text_attribute("columns"))
        if not isinstance(names, list) or len(names) != self._statistics.shape[2]:
            raise DamageError(f"the columns of the {self._kind} do not fit their statistics")
        return tuple(names)

    def statistics(self, names: Sequence[str]) -> list[tuple[Ints, Floats]]:
        """For each tensor, the steps at which it was sampled and its statistics there."""
        steps, statistics = self.steps.read(), STATISTICS[self._kind]
        wanted, rows, found = set(names), range(len(steps)), {}
        columns = (column for column, name in enumerate(self.names) if name in wanted)
        # Neighbours share chunks, which are then read once.
        for _, group in groupby(columns, key=lambda column: column // _STATISTICS.chunks[1]):
            near = list(group)
            span = range(near[0], near[-1] + 1)
            bins, values = self._bins.read(rows, span), self._values(rows, span, statistics)
            for column in near:
                present = bins[:, column - span.start] != _ABSENT
                found[self.names[column]] = steps[present], values[present, column - span.start]
        return [found.get(name, (steps[:0], np.empty((0, len(statistics))))) for name in names]

    def histograms(self, name: str, first: int | None, last: int | None) -> Histograms:
        if name not in self.names:
            return Histograms.join([])
        rows, column = self.steps.between(first, last), self._column(name)
        steps, bins = self.steps.read(rows), self._bins.read(rows, column)[:, 0].astype(np.int64)
        low, high = self._values(rows, column, ("min", "max"))[:, 0].T
        counts = self._counts.read(rows, column, range(bins.max(initial=0)))[:, 0]
        with_histogram = np.flatnonzero(bins > 0)
        parts = []
        for width, group in groupby(with_histogram, key=lambda row: int(bins[row])):
            same = list(group)
            edges = histogram_edges(low[same], high[same], width)
            parts.append(Histograms(steps[same], edges, counts[same, :width], bins[same]))
        return Histograms.join(parts)

    def sample(self, row: int, *, histograms: bool = True) -> list[TensorStats]:
        """The tensors of one row, in a record for each number of bins among them."""
        return self._sample(row, STATISTICS[self._kind], histograms=histograms)

    def add(self, records: Sequence[TensorStats]) -> None:
        """Add samples. Records of one step share a row."""
        self._add(records, STATISTICS[self._kind])

    def move_after(self, step: int, target: "TensorTables") -> bool:
        rows = self.steps.between(step + 1, None)
        for row in rows:
            target._add(self._sample(row, self._stored), self._stored)
        self._shorten(rows.start)
        return bool(rows)

    def _values(self, rows: range, tensors: range, statistics: tuple[str, ...]) -> Floats:
        """(sample, tensor, statistic)"""
        return _selected(self._statistics.read(rows, tensors), self._stored, statistics)

    def _sample(
        self, row: int, statistics: tuple[str, ...], *, histograms: bool = True
    ) -> list[TensorStats]:
        """`sample`, whose records' values have the columns `statistics`."""
        rows, everyone = range(row, row + 1), range(len(self.names))
        step = int(self.steps.read(rows)[0])
        values = self._values(rows, everyone, statistics)[0]
        bins = self._bins.read(rows, everyone)[0]
        if not histograms:
            bins = np.minimum(bins, 0)
        counts = self._counts.read(rows, everyone, range(bins.max(initial=0)))[0]
        records = []
        for width in np.unique(bins[bins != _ABSENT]):
            same = np.flatnonzero(bins == width)
            names = tuple(self.names[column] for column in same.tolist())
            records.append(TensorStats(step, self._kind, names, values[same], counts[same, :width]))
        return records

    def _add(self, records: Sequence[TensorStats], statistics: tuple[str, ...]) -> None:
        """`add`, of records whose values have the columns `statistics`."""
        # New statistics go last, so that the stored ones stay where they are.
        every = tuple(dict.fromkeys((*self._stored, *statistics)))
        start = self.steps.find(min(record.step for record in records))
        stored = [old for row in range(start, len(self.steps)) for old in self._sample(row, every)]
        if every != statistics:
            records = [replace(r, values=_selected(r.values, statistics, every)) for r in records]
        records = sorted([*stored, *records], key=lambda record: record.step)
        self._shorten(start)
        columns = self._make_room(records, every)
        steps = list(dict.fromkeys(record.step for record in records))
        values = np.full((len(steps), len(columns), len(every)), np.nan)
        bins = np.full(values.shape[:2], _ABSENT, _BINS.dtype)
        for row, (_, group) in enumerate(groupby(records, key=lambda record: record.step)):
            together = list(group)
            counts = np.zeros((len(columns), max(r.counts.shape[1] for r in together)), np.int64)
            for record in together:
                where = np.array([columns[name] for name in record.names])
                values[row, where] = record.values
                bins[row, where] = record.counts.shape[1]
                counts[where] = 0
                counts[where, : record.counts.shape[1]] = record.counts
            if counts.size:
                self._counts.write((start + row, 0, 0), counts[np.newaxis])
        self._counts.grow((start + len(steps), len(columns), 0))
        self._statistics.write((start, 0, 0), values)
        self._bins.write((start, 0), bins)
        self.steps.write((start,), np.array(steps))
        self._file.last_steps[f"{self._path}/steps"] = steps[-1]

    def _column(self, name: str) -> range:
        column = self.names.index(name)
        return range(column, column + 1)

    def _shorten(self, length: int) -> None:
        for table in (self.steps, self._statistics, self._bins, self._counts):
            table.shorten(length)

    def _make_room(
        self, records: Sequence[TensorStats], statistics: tuple[str, ...]
    ) -> dict[str, int]:
        """Give each new tensor and statistic a column, and return every tensor's."""
        self._names.add(name for record in records for name in record.names)
        if not self._statistics.exists:
            # Uncompressed chunks as wide as a large model's would be mostly padding in a small one.
            height, width, _ = _STATISTICS.chunks
            width = min(max(len(self.names), _NARROWEST_CHUNK), width)
            self._statistics.create((height, width, len(statistics)))
        if statistics != self._stored:
            self._statistics.set_text_attribute("columns", json.dumps(statistics).encode("ascii"))
            self._stored = statistics
        self._file.labels[f"{self._path}/statistics"] = statistics
        return {name: column for column, name in enumerate(self.names)}


def _selected(values: Floats, names: tuple[str, ...], wanted: tuple[str, ...]) -> Floats:
    """The `wanted` statistics of `values`, whose last axis holds `names`. NaN for an absent one."""
    if names == wanted:
        return values
    selected = np.full((*values.shape[:-1], len(wanted)), np.nan)
    for column, name in enumerate(wanted):
        if name in names:
            selected[..., column] = values[..., names.index(name)]
    return selected
