"""The tables of every parameter's gradient norm at every step, at four bytes a value."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from nbmonitor.records import UNMEASURED, Ints, LayerNorms
from nbmonitor.store.name_table import NameTable
from nbmonitor.store.tables import DamageError, File, Hdf5Table, TableType

# Rows lie end to end, so that neither a narrow model nor a name that comes late wastes room. A span
# is rows of one width at consecutive steps, and lasts until the next one's start.
_VALUES = TableType("<f4", (4096,))
_SPANS = TableType([("step", "<i8"), ("start", "<i8"), ("width", "<i8")], (170,))
_BLOCK_VALUES = 1 << 20
_BLOCK_SPANS = 1 << 14


class LayerNormTables:
    """A row for each step that has norms, and a column for each parameter seen until then."""

    def __init__(self, file: File, path: str) -> None:
        self._file, self._path = file, path
        self._names = NameTable(file, f"{path}/names")
        self._values = Hdf5Table(file, f"{path}/values", _VALUES)

    @cached_property
    def _spans(self) -> Hdf5Table:
        return Hdf5Table(self._file, f"{self._path}/spans", _SPANS)

    @property
    def names(self) -> tuple[str, ...]:
        return self._names.names

    def block(self, first: int | None, last: int | None) -> LayerNorms | None:
        """The first rows from step `first` to step `last`, with every name. None if none are."""
        span, start, step = self._place(first)
        if start == len(self._values) or (last is not None and step > last):
            return None
        # One span more, whose start ends the last.
        spans = self._spans.read(range(span, min(span + _BLOCK_SPANS + 1, len(self._spans))))
        spans["step"][0], spans["start"][0] = step, start
        sizes = np.diff(spans["start"], append=len(self._values))[:_BLOCK_SPANS]
        spans, widths = spans[: len(sizes)], spans["width"][: len(sizes)]
        if (widths < 1).any() or (widths > len(self.names)).any() or (sizes < 1).any():
            raise DamageError("the spans of the layer norms do not fit their names or values")
        counts, remainders = np.divmod(sizes, widths)
        if remainders.any() or (np.diff(spans["step"]) < counts[:-1]).any():
            raise DamageError("the spans of the layer norms overlap")
        ends = np.minimum(np.cumsum(counts), max(_BLOCK_VALUES // len(self.names), 1))
        counts = np.diff(ends, prepend=0)
        steps = np.repeat(spans["step"] - (ends - counts), counts) + np.arange(ends[-1])
        steps = steps if last is None else steps[steps <= last]
        widths = np.repeat(widths, counts)[: len(steps)]
        stored = self._values.read(range(start, start + int(widths.sum())))
        if len(stored) == len(steps) * len(self.names):
            return LayerNorms(steps, self.names, stored.reshape(len(steps), -1))
        values = np.full((len(steps), len(self.names)), UNMEASURED, np.float32)
        values[np.arange(len(self.names)) < widths[:, None]] = stored
        return LayerNorms(steps, self.names, values)

    def add(self, records: Sequence[LayerNorms]) -> None:
        """Records of one step share a row, in which the later supersedes what it has measured."""
        steps, key = np.concatenate([record.steps for record in records]), f"{self._path}/values"
        follows = self._file.last_steps.get(key) == steps[0] - 1 and (np.diff(steps) == 1).all()
        if follows and all(record.names == self.names for record in records):
            # The last span goes on, as in nearly every commit.
            values = np.concatenate([record.values for record in records])
            self._values.write((len(self._values),), values.ravel())
            self._file.last_steps[key] = int(steps[-1])
        else:
            self._file.last_steps[key] = self._merge(records)

    def _merge(self, records: Sequence[LayerNorms]) -> int:
        """Returns the last step."""
        first = min(int(record.steps[0]) for record in records)
        span, start, step = self._place(first)
        if start < len(self._values):
            records = [*self._blocks(first), *records]
            self._shorten(first)
            span, start, step = self._place(first)
        columns = self._make_room(records)
        steps = np.unique(np.concatenate([record.steps for record in records]))
        values = np.full((len(steps), len(self.names)), UNMEASURED, np.float32)
        for record in records:
            rows = np.searchsorted(steps, record.steps)
            at = rows if record.names == self.names else np.ix_(rows, columns[record.names])
            values[at] = np.where(record.values == UNMEASURED, values[at], record.values)
        begins = np.flatnonzero(np.diff(steps, prepend=steps[0]) != 1)
        if step == first and start and self._spans.last()["width"][0] == len(self.names):
            begins = begins[1:]
        if len(begins):
            spans = np.empty(len(begins), _SPANS.dtype)
            spans["step"], spans["width"] = steps[begins], len(self.names)
            spans["start"] = start + begins * len(self.names)
            self._spans.write((span,), spans)
        self._values.write((start,), values.ravel())
        return int(steps[-1])

    def move_after(self, step: int, target: "LayerNormTables") -> bool:
        moved = False
        for block in self._blocks(step + 1):
            target.add([block])
            moved = True
        self._shorten(step + 1)
        return moved

    def _blocks(self, first: int) -> Iterator[LayerNorms]:
        while block := self.block(first, None):
            yield block
            first = int(block.steps[-1]) + 1

    def _place(self, first: int | None) -> tuple[int, int, int]:
        """The span, the offset in the values, and the step of the first row from step `first` on.

        Past the last row, those are the two tables' lengths and the step that follows that row's.
        """
        count, size = len(self._spans), len(self._values)
        if not count:
            if size:
                raise DamageError("the layer norms have no spans")
            return 0, 0, 0
        span = 0 if first is None else max(self._spans.find(first + 1) - 1, 0)
        (step, start, width), *after = self._spans.read(range(span, min(span + 2, count))).tolist()
        stop = after[0][1] if after else size
        if width < 1 or not 0 <= start < stop <= size or (stop - start) % width:
            raise DamageError("the spans of the layer norms do not fit their values")
        rows, skipped = (stop - start) // width, 0 if first is None else max(first - step, 0)
        if skipped < rows:
            return span, start + skipped * width, step + skipped
        return span + 1, stop, after[0][0] if after else step + rows

    def _shorten(self, first: int) -> None:
        """Drop the rows from step `first` on."""
        self._values.shorten(self._place(first)[1])
        self._spans.shorten(self._spans.find(first))

    def _make_room(self, records: Sequence[LayerNorms]) -> dict[tuple[str, ...], Ints]:
        """Give each new name a column. Returns the columns for each record's names."""
        others = dict.fromkeys(record.names for record in records)
        self._names.add(name for names in others for name in names)
        columns = {name: column for column, name in enumerate(self.names)}
        return {names: np.array([columns[name] for name in names]) for names in others}
