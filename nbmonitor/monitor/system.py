"""Samples of throughput, totals, memory and garbage collection."""

import time

from nbmonitor.capture.memory import GarbageMeter, memory_values
from nbmonitor.monitor.context import Context
from nbmonitor.monitor.ledger import PaceRow, ValuesRow
from nbmonitor.monitor.opening import devices_of

# Each a little under a whole number of ticks, so that the last of those is never too early.
_SECONDS = 0.9
# Every series adds to each commit, so a long run's slowest ones get fewer points.
_SLOW_SECONDS = 4.9


class SystemSamples:
    """At most one for each step."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.garbage = GarbageMeter()
        self._devices = devices_of(context.options.network)
        self._step = self._start_step = context.position.step
        self._next = self._next_slow = 0.0

    def take_if_due(self, now: float, *, short_run: bool) -> None:
        """Keep to `Every(system="auto")`."""
        if now >= self._next:
            self.take(slow_too=short_run or now >= self._next_slow)

    def take(self, *, slow_too: bool = True) -> None:
        """Record a sample at the last finished step."""
        context, now = self._context, time.perf_counter()
        step = context.position.step
        if step == self._step or not context.options.every.system:
            return
        self._step, self._next = step, now + _SECONDS
        with context.problems.guard("system values"):
            seconds, values = context.pace.close_window()
            context.ledger.add(PaceRow(step, seconds))
            if step == self._start_step + 1:
                # The model may have moved since `watch`.
                self._devices = devices_of(context.options.network)
            values |= memory_values(self._devices)
            if slow_too:
                self._next_slow = now + _SLOW_SECONDS
                values |= self.garbage.values()
            else:
                values = {k: v for k, v in values.items() if not k.endswith("capacity_bytes")}
            context.ledger.add(ValuesRow(step, values))
