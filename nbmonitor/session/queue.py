"""The queue between the training loop and the records.

A step only appends a row. Whichever of the training thread and the writer's comes next turns the
rows into records, so the file keeps up even when the loop stalls.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbmonitor import signals
from nbmonitor.records import Record
from nbmonitor.session.rows import RecordRow, Resolver, Row, Totals, without_device_values


class _Fence(NamedTuple):
    """The rows after this may be read once the event has completed."""

    event: Any


class RecordQueue:
    """`put` appends to `rows`. The training thread takes what is `undelivered`, and `errors`."""

    def __init__(self, write: Callable[[Record], None], totals: Totals, loss_every: int) -> None:
        self._write, self.totals, self._loss_every = write, totals, loss_every
        self.rows: list[Any] = []
        self.put: Callable[[Row], None] = self.rows.append
        self.lock = threading.RLock()
        self._unwritten: deque[RecordRow] = deque()
        self.undelivered: deque[RecordRow] = deque()
        self.errors: deque[tuple[str, Exception]] = deque(maxlen=100)
        self._device_failed = False

    def wait_for(self, event: Any) -> None:
        """Hold later rows back until a device's event, with `query` and `synchronize`, is past."""
        self.rows.append(_Fence(event))

    def put_first(self, rows: Sequence[Row]) -> None:
        """Queue rows that need no device, ahead of any that do. Any thread may call this."""
        with self.lock:
            place = self._next_fence(0, list(map(type, self.rows)))
            self.rows[place:place] = rows

    def drain(self, *, wait: bool) -> None:
        """Turn rows into records: all of them, or those that need no wait for a device."""
        with signals.deferred(), self.lock:
            rows, done = self.rows[:], 0
            kinds, resolver = list(map(type, rows)), Resolver(self.totals, self._loss_every)
            ready: list[Row] = []
            while done < len(rows) and (
                kinds[done] is not _Fence or self._is_past(rows[done], wait)
            ):
                first = done + (kinds[done] is _Fence)
                done = self._next_fence(first, kinds)
                part = rows[first:done]
                ready += map(without_device_values, part) if self._device_failed else part
            resolver.add(ready)
            unwritten = deque([*self._unwritten, *resolver.records()])
            # In one statement, so that the rows count once wherever an exception strikes.
            self.totals, self._unwritten, self.rows[:done] = resolver.totals, unwritten, ()
            self.errors += resolver.errors
            while unwritten:
                if not unwritten[0].private:
                    self._write(unwritten[0].record)
                self.undelivered.append(unwritten.popleft())

    @staticmethod
    def _next_fence(start: int, kinds: list[type]) -> int:
        try:
            return kinds.index(_Fence, start)
        except ValueError:
            return len(kinds)

    def _is_past(self, fence: _Fence, wait: bool) -> bool:
        """Whether the values before this fence have arrived, or never will."""
        try:
            if not wait:
                return bool(fence.event.query())
            fence.event.synchronize()
        except RuntimeError as error:
            # A CUDA error lasts, and the memory that waits for the values holds anything.
            if not self._device_failed:
                self.errors.append(("the values of a device", error))
            self._device_failed = True
        return True
