"""The queue between the training loop and the records.

A step only appends a row. Whichever of the training and writing threads comes next turns the rows
into records, so the file keeps up even when the loop stalls.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from nbmonitor.capture.batch import Counts, Heads, Value
from nbmonitor.capture.devices import Transfers
from nbmonitor.monitor.sheet import Sheet
from nbmonitor.monitor.tally import (
    Batch,
    LossMeans,
    Tally,
    invalid_targets,
    mean_losses,
    results_of,
)
from nbmonitor.records import NO_EPOCH, Record
from nbmonitor.redaction import Redactor
from nbmonitor.schedule import is_due

# A finished step: its number, time, epoch, values, batches, any counts that are due, and whether it
# was timed. In a distributed job its batches come later, in a `BatchesRow`. A plain tuple is the
# quickest to make.
StepRow = tuple[int, float, int, Mapping[str, Value], list[Batch], Counts | None, bool]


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
        self,
        write: Callable[[Record], None],
        heads: Heads,
        transfers: Transfers,
        loss_every: int,
        redactor: Redactor,
    ) -> None:
        self._write, self._heads, self._transfers = write, heads, transfers
        self._loss_every, self.redactor = loss_every, redactor
        self._rows: list[Row] = []
        self.lock = threading.RLock()
        self._unsent: deque[Routed] = deque()
        self.outbox: deque[Routed] = deque()
        self.faults: deque[tuple[str, Exception]] = deque(maxlen=100)
        self._device_failed = False
        self.epoch_losses = LossMeans()
        self.total_examples = self.total_batches = 0.0
        self._timed_examples = self._timed_batches = 0.0

    def add(self, row: Row) -> None:
        """Queue a row, behind any values that are still on their way from a device."""
        if self._transfers.events:
            self._rows.append(Fence(self._transfers.take_events()))
        self._rows.append(row)

    def add_ready(self, rows: Sequence[Row]) -> None:
        """Queue rows that need no device, ahead of any that do. Any thread may call this."""
        with self.lock:
            fences = (index for index, row in enumerate(self._rows) if type(row) is Fence)
            place = next(fences, len(self._rows))
            self._rows[place:place] = rows

    def emit(self, record: Record) -> None:
        """Queue a finished record. All collected text comes this way, and is redacted here."""
        self._rows.append(Routed(self.redactor.record(record)))

    def catch_up(self) -> None:
        """Wait until every value sent so far is on the host, and turn all rows into records."""
        self._rows.append(Fence(self._transfers.take_events()))
        self.drain(wait=True)

    def drain(self, *, wait: bool) -> None:
        """Turn rows into records: all of them, or those that need no wait for a device."""
        with self.lock:
            sheet, done = Sheet(), 0
            others: list[Routed] = []
            for kind, group in itertools.groupby(self._rows[:], type):
                rows: list[Any] = list(group)
                if kind is Fence and not self._is_past(rows, wait=wait):
                    break
                done += len(rows)
                if kind is Routed:
                    others += rows
                if kind in (Fence, Routed):
                    continue
                try:
                    self._enter([*map(_on_host, rows)] if self._device_failed else rows, sheet)
                except Exception as error:
                    self.faults.append(("values", error))
            # Rows go only once their records exist, so an interrupt in here loses nothing.
            self._unsent.extend([*map(Routed, sheet.records()), *others])
            del self._rows[:done]
            while self._unsent:
                if not self._unsent[0].private:
                    self._write(self._unsent[0].record)
                self.outbox.append(self._unsent.popleft())

    def _is_past(self, fences: list[Fence], *, wait: bool) -> bool:
        """Whether the values before these fences have arrived, or never will."""
        try:
            for event in (event for fence in fences for event in fence.events):
                if wait:
                    event.synchronize()
                elif not event.query():
                    return False
        except RuntimeError as error:
            # A CUDA error lasts, and the memory that waits for the values holds anything.
            if not self._device_failed:
                self.faults.append(("the values of a device", error))
            self._device_failed = True
        return True

    def _enter(self, rows: list[Any], sheet: Sheet) -> None:
        """Rows of one type. Steps go in column by column, as there may be thousands."""
        first = rows[0]
        if type(first) is tuple:
            steps, times, epochs, values, *observed = zip(*rows, strict=True)
            sheet.add_clock(steps, times, epochs)
            sheet.put_all(steps, values)
            self._enter_batches(sheet, steps, epochs, *observed)
        elif isinstance(first, BatchesRow):
            for step, epoch, tally, timed in rows:
                self._enter_batches(
                    sheet, [step], [epoch], [tally.batches], [tally.counts], [timed]
                )
        elif isinstance(first, ValuesRow):
            for step, values in rows:
                sheet.put(step, values)
        else:
            for step, seconds in rows:
                sheet.put(step, self._pace(seconds), "system/")

    def _enter_batches(
        self,
        sheet: Sheet,
        steps: Sequence[int],
        epochs: Sequence[int],
        batches: Sequence[list[Batch]],
        counts: Sequence[Counts | None],
        timed: Sequence[bool],
    ) -> None:
        for was_timed in set(timed):
            chosen = Tally(_chosen(batches, [each == was_timed for each in timed]))
            examples = chosen.examples()
            self.total_examples += examples
            self.total_batches += len(chosen.batches)
            self._timed_examples += examples * was_timed
            self._timed_batches += len(chosen.batches) * was_timed
        self.epoch_losses.add(_chosen(batches, [epoch != NO_EPOCH for epoch in epochs]))
        if self._loss_every != 1:
            pairs = zip(steps, batches, strict=True)
            batches = [its if is_due(self._loss_every, step) else [] for step, its in pairs]
        losses = [
            its[0][0] if len(its) == 1 and "total" in its[0][0] else mean_losses(its)
            for its in batches
        ]
        sheet.put_all(steps, losses, "loss/")
        for step, due in zip(steps, counts, strict=True):
            if due:
                sheet.put(step, results_of({}, due, self._heads), "train/")
                self.faults.extend(("metrics", e) for e in invalid_targets(due, self._heads))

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


def _on_host(row: Any) -> Any:
    """The row without the values that were to come from a device."""

    def plain(values: Mapping[str, Value]) -> dict[str, Value]:
        return {name: value for name, value in values.items() if not isinstance(value, Tensor)}

    if type(row) is tuple:
        step, time, epoch, values, batches, _, timed = row
        sent = any(isinstance(each, Tensor) for b in batches for each in (*b[0].values(), b[1]))
        return step, time, epoch, plain(values), [] if sent else batches, None, timed
    return row._replace(values=plain(row.values)) if isinstance(row, ValuesRow) else row


def _chosen(batches: Sequence[list[Batch]], wanted: list[bool]) -> list[Batch]:
    return list(itertools.chain.from_iterable(itertools.compress(batches, wanted)))
