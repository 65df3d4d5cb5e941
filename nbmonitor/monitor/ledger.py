"""The queue between the training loop and the records.

A step only appends a row. Whichever of the training and writing threads comes next turns the rows
into records, so the file keeps up even when the loop stalls.
"""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nbmonitor.capture.batch import Counts, Heads, Value
from nbmonitor.capture.devices import Transfers
from nbmonitor.monitor.tally import (
    Batch,
    LossMeans,
    Tally,
    invalid_targets,
    mean_losses,
    results_of,
)
from nbmonitor.records import NO_EPOCH, Clock, Points, Record, Scalars
from nbmonitor.schedule import is_due


class StepRow(NamedTuple):
    """A finished step. In a distributed job its batches come later, in a `BatchesRow`."""

    step: int
    time: float
    epoch: int
    values: Mapping[str, Value]
    batches: list[Batch]
    counts: Counts | None
    timed: bool


class BatchesRow(NamedTuple):
    """What all ranks observed in a step."""

    step: int
    epoch: int
    tally: Tally
    timed: bool


class ValuesRow(NamedTuple):
    """Points of any series."""

    step: int
    values: Mapping[str, Value]


class PaceRow(NamedTuple):
    """Asks for totals, and for the throughput over the training `seconds` since the last one."""

    step: int
    seconds: float


class Fence(NamedTuple):
    """The rows after this one may be read once its events have completed."""

    events: list[Any]


class Routed(NamedTuple):
    """A record, for everyone but the listeners with these `tensor_stats_every` values.

    A `private` one is for those listeners alone, and is not stored.
    """

    record: Record
    intervals: frozenset[int] = frozenset()
    private: bool = False


Row = StepRow | BatchesRow | ValuesRow | PaceRow | Fence | Routed


class Ledger:
    """`outbox` and `faults` are for the training thread to take."""

    def __init__(
        self, write: Callable[[Record], None], heads: Heads, transfers: Transfers, loss_every: int
    ) -> None:
        self._write, self._heads, self._transfers = write, heads, transfers
        self._loss_every = loss_every
        self._rows: list[Row] = []
        self._lock = threading.RLock()
        self._unsent: deque[Routed] = deque()
        self.outbox: deque[Routed] = deque()
        self.faults: deque[tuple[str, Exception]] = deque(maxlen=100)
        self.epoch_losses = LossMeans()
        self.total_examples = self.total_batches = 0.0
        self._timed_examples = self._timed_batches = 0.0

    def add(self, row: Row) -> None:
        """Queue a row, behind any values that are still on their way from a device."""
        if self._transfers.events:
            self._rows.append(Fence(self._transfers.take_events()))
        self._rows.append(row)

    def emit(self, record: Record) -> None:
        """Queue a finished record."""
        self._rows.append(Routed(record))

    def catch_up(self) -> None:
        """Wait until every value sent so far is on the host, and turn all rows into records."""
        self._rows.append(Fence(self._transfers.take_events()))
        self.drain(wait=True)

    def drain(self, *, wait: bool) -> None:
        """Turn rows into records: all of them, or those that need no wait for a device."""
        with self._lock:
            sheet, done = _Sheet(), 0
            for row in self._rows[:]:
                if not wait and type(row) is Fence and not all(e.query() for e in row.events):
                    break
                try:
                    self._enter(row, sheet)
                except Exception as error:
                    self.faults.append(("values", error))
                done += 1
            # Rows go only once their records exist, so an interrupt in here loses nothing.
            self._unsent.extend(sheet.finish())
            del self._rows[:done]
            while self._unsent:
                if not self._unsent[0].private:
                    self._write(self._unsent[0].record)
                self.outbox.append(self._unsent.popleft())

    def _enter(self, row: Row, sheet: "_Sheet") -> None:
        if type(row) is StepRow:
            step, time, epoch, values, batches, counts, timed = row
            sheet.clock.append((step, time, epoch))
            for name, value in values.items():
                sheet.put(name, step, float(value))
            if batches:
                self._enter_batches(step, epoch, batches, counts, timed, sheet)
        elif isinstance(row, BatchesRow):
            tally = row.tally
            self._enter_batches(row.step, row.epoch, tally.batches, tally.counts, row.timed, sheet)
        elif isinstance(row, ValuesRow):
            for name, value in row.values.items():
                sheet.put(name, row.step, float(value))
        elif isinstance(row, PaceRow):
            for name, value in self._pace(row.seconds).items():
                sheet.put(f"system/{name}", row.step, value)
        elif isinstance(row, Fence):
            for event in row.events:
                event.synchronize()
        elif isinstance(row, Routed):
            sheet.others.append(row)

    def _enter_batches(
        self,
        step: int,
        epoch: int,
        batches: list[Batch],
        counts: Counts | None,
        timed: bool,
        sheet: "_Sheet",
    ) -> None:
        examples = 0.0
        for _, size in batches:
            if size is not None:
                examples += float(size)
        self.total_examples += examples
        self.total_batches += len(batches)
        if timed:
            self._timed_examples += examples
            self._timed_batches += len(batches)
        if epoch != NO_EPOCH:
            self.epoch_losses.add(batches)
        if is_due(self._loss_every, step):
            for name, value in mean_losses(batches).items():
                sheet.put("loss/" + name, step, value)
        if counts:
            for name, value in results_of({}, counts, self._heads).items():
                sheet.put(f"train/{name}", step, value)
            self.faults.extend(("metrics", e) for e in invalid_targets(counts, self._heads))

    def _pace(self, seconds: float) -> dict[str, float]:
        values = {"total_batches": self.total_batches}
        if self.total_examples:
            values["total_examples"] = self.total_examples
        if seconds > 0 and self._timed_batches:
            values["batches_per_second"] = self._timed_batches / seconds
            if self._timed_examples:
                values["examples_per_second"] = self._timed_examples / seconds
        self._timed_examples = self._timed_batches = 0.0
        return values


class _Sheet:
    """The records of one drain."""

    def __init__(self) -> None:
        self.clock: list[tuple[int, float, int]] = []
        self.others: list[Routed] = []
        self._pages: list[dict[str, tuple[list[int], list[float]]]] = [{}]

    def put(self, name: str, step: int, value: float) -> None:
        column = self._pages[-1].get(name)
        if column is not None and step > column[0][-1]:
            column[0].append(step)
            column[1].append(value)
            return
        # A second value for a step goes in a record of its own, and supersedes the first.
        if column is not None:
            self._pages.append({})
        self._pages[-1][name] = ([step], [value])

    def finish(self) -> list[Routed]:
        records: list[Record] = []
        if self.clock:
            steps, times, epochs = zip(*self.clock, strict=True)
            records.append(
                Clock(np.array(steps, np.int64), np.array(times), np.array(epochs, np.int64))
            )
        for page in filter(None, self._pages):
            series = {
                name: Points(np.array(at, np.int64), np.array(values, np.float64))
                for name, (at, values) in page.items()
            }
            records.append(Scalars(series))
        return [*map(Routed, records), *self.others]
