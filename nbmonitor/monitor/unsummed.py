"""A rank's steps since the ranks last met, and how they reach rank 0 if there is no next meeting.

Ranks may close at different times, or after the process group is gone, and when one fails the
others may hang in a collective until they are killed. So these steps go through the job's store,
and a thread hands them in for a loop that has stalled.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from nbmonitor.monitor.context import Context
from nbmonitor.monitor.ledger import BatchesRow
from nbmonitor.monitor.tally import merged

# How long rank 0 waits for the others: at a usual end, and after trouble.
_END_SECONDS, _TROUBLE_SECONDS = 20.0, 3.0
_STALL_SECONDS, _POLL_SECONDS = 0.5, 0.01
_ALARM, _KEPT = "alarm", "kept"


class _HandIn(NamedTuple):
    rows: list[BatchesRow]
    is_last: bool
    failure: str | None


class Unsummed:
    """`commit` writes what the ledger has, from any thread."""

    def __init__(self, context: Context, commit: Callable[[], None]) -> None:
        self._context, self._ranks, self._commit = context, context.ranks, commit
        # Each with the events after which its values have arrived from their device.
        self._rows: list[tuple[BatchesRow, list[Any]]] = []
        self._summed_step = -1
        self._lock, self._ended = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._stand_by, name="nbmonitor-ranks", daemon=True)
        self._thread.start()

    def __bool__(self) -> bool:
        return any(row.step > self._summed_step for row, _ in self._rows)

    def add(self, row: BatchesRow, events: list[Any]) -> None:
        """A step has ended."""
        self._rows.append((row, events))

    def ready(self) -> list[BatchesRow]:
        """The steps whose values have arrived, fit to send. This never waits for a device."""
        rows = []
        with contextlib.suppress(RuntimeError):  # After a device's error, nothing more arrives.
            for row, events in self._rows[:]:
                if not all(event.query() for event in events):
                    break
                if row.step > self._summed_step:
                    rows.append(row._replace(tally=row.tally.on_host()))
        return rows

    def record(self, own: list[BatchesRow], others: Iterable[Sequence[BatchesRow]]) -> list[int]:
        """Add up rank 0's steps with those of the `others`. Returns the steps that any lacks."""
        by_step = [{row.step: row for row in rows} for rows in others]
        summed, partial = [], []
        with self._lock:
            for row in (row for row in own if row.step > self._summed_step):
                parts = [row, *(rows[row.step] for rows in by_step if row.step in rows)]
                total = merged((part.tally for part in parts), self._context.heads)
                summed.append(row._replace(tally=total))
                partial += [row.step] * (len(parts) < self._ranks.size)
                self._summed_step = row.step
            self._context.ledger.add_ready(summed)
            del self._rows[: sum(row.step <= self._summed_step for row, _ in self._rows)]
        return partial

    def hand_in(self, failure: str | None = None) -> str | None:
        """The ranks will not meet again. On rank 0, returns how another one failed, if any did."""
        is_first, trouble = not self._ended.is_set(), failure or self._ranks.parted
        self._ended.set()
        self._thread.join(2 * _TROUBLE_SECONDS)
        if self._ranks.rank:
            self._ranks.post(str(self._ranks.rank), _HandIn(self.ready(), True, failure))
        if failure is not None:
            self._ranks.post(_ALARM, True)
        # Whoever waits for this rank at a meeting hears at once.
        self._ranks.leave()
        if not self._ranks.rank:
            seconds = (_TROUBLE_SECONDS if trouble else _END_SECONDS) * is_first
            return self._gather(seconds, until_last=not trouble)
        if failure is not None:
            # The launcher kills every rank once one has exited.
            self._wait(lambda: self._ranks.read(_KEPT), 2 * _TROUBLE_SECONDS)
        return None

    def _stand_by(self) -> None:
        seen = None
        while not self._ended.wait(_STALL_SECONDS):
            before, seen = seen, self._context.position.step
            if seen == before and self._rows and self._ranks.read(_ALARM):
                if self._ranks.rank:
                    self._ranks.post(str(self._ranks.rank), _HandIn(self.ready(), False, None))
                else:
                    self._gather(_TROUBLE_SECONDS, until_last=False)

    def _gather(self, seconds: float, *, until_last: bool) -> str | None:
        """Wait until the others have ended, or else have handed in all of our steps."""
        own, others = self.ready(), range(1, self._ranks.size)
        last_step = own[-1].step if own else -1
        found: dict[int, _HandIn] = {}

        def is_enough(rank: int) -> bool:
            if (theirs := found.get(rank)) is None or not theirs.is_last:
                if (theirs := self._ranks.read(str(rank))) is None:
                    return not (own or until_last)
                found[rank] = theirs
            has_all = not own or (theirs.rows and theirs.rows[-1].step >= last_step)
            return bool(theirs.is_last or (has_all and not until_last))

        self._wait(lambda: sum(map(is_enough, others)) == len(others), seconds)
        if partial := self.record(own, (each.rows for each in found.values())):
            text = f"steps {partial[0]} to {partial[-1]}: only the ranks that got so far"
            self._context.problems.label("loss", text)
        failures = [f"rank {rank}: {each.failure}" for rank, each in found.items() if each.failure]
        if failures:
            self._context.problems.missing("the other ranks' values", failures[0])
        if self._ranks.read(_ALARM):
            self._commit()
            self._ranks.post(_KEPT, True)
        return next(iter(failures), None)

    def _wait(self, is_done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_done() and self._ranks.has_store and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
