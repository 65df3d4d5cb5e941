"""Samples of throughput, totals, memory and garbage collection, and profiles of a step."""

import functools
import time

from torch.profiler import record_function

from nbmonitor.monitor.clock import Timings, TrainingClock
from nbmonitor.monitor.gc_timer import CollectionTimer
from nbmonitor.monitor.options import Options
from nbmonitor.records import Entry
from nbmonitor.schedule import is_due
from nbmonitor.schema import system_series
from nbmonitor.session.rows import ThroughputRow, ValuesRow
from nbmonitor.session.series import Quota
from nbmonitor.session.session import Session
from nbmonitor.torch_utils.data_wait import WaitTimer
from nbmonitor.torch_utils.memory import memory_values
from nbmonitor.torch_utils.profiler import OWN_WORK, StepProfile

# Each a little under a whole number of ticks, so that the last of those is never too early.
_SECONDS = 0.9
# Every series adds to each commit, so a long run's slowest ones get fewer points.
_SLOW_SECONDS = 4.9
_FIXED_SERIES = (
    *("examples_per_second", "batches_per_second", "total_examples", "total_batches"),
    *("run_seconds", "epoch_seconds", "data_wait_seconds", "data_wait_fraction"),
    *("monitor_seconds", "monitor_fraction"),
)


class SystemSampler:
    """At most one sample for each step. A profile runs from one step's end to the next one's."""

    def __init__(self, session: Session, options: Options, clock: TrainingClock) -> None:
        self._session, self._position, self._guard = session, session.position, session.guard
        self._models, self._every, self._clock = options.models, options.every, clock
        self._collections, self._devices = CollectionTimer(), options.models.devices()
        self._step, self._timings, self._own_seconds = session.position.step, Timings(), 0.0
        self._next = self._next_slow = 0.0
        self.profile: StepProfile | None = None
        self.wants_profile = False

    def start(self) -> None:
        """Claim the series, and begin timing collections."""
        self._session.series.claim(system_series(f"system/{name}") for name in _FIXED_SERIES)
        self._collections.start()

    def stop(self) -> None:
        """Leave the collector and the profiler as they were."""
        self._collections.stop()
        self.suspend_profile()

    def sample_if_due(self, now: float, *, short_run: bool) -> None:
        """Keep to `Every(system="auto")`."""
        if self._every.system == "auto" and now >= self._next:
            self.sample(slow_too=short_run or now >= self._next_slow)

    def sample(self, *, slow_too: bool = True) -> None:
        """Record a sample at the last finished step."""
        step, now = self._position.step, time.perf_counter()
        if step == self._step or not self._every.system:
            return
        with self._guard("system values"):
            window = self._clock.since(self._timings)
            self._session.queue.put(ThroughputRow(step, window.training))
            self._step, self._next, self._timings = step, now + _SECONDS, self._clock.timings()
            if step == self._session.start.step + 1:
                # The model may have moved since `watch`.
                self._devices = self._models.devices()
            values = self._time_values(window) | memory_values(self._devices, slow_too=slow_too)
            if slow_too:
                self._next_slow = now + _SLOW_SECONDS
                values |= self._collections.values()
            self.record(values)

    def record(self, values: dict[str, float], quota: Quota | None = None) -> None:
        """Record system values at the last finished step, unless they are turned off."""
        if self._every.system:
            with self._guard("system values"):
                self._session.series.claim(map(system_series, values), quota)
                self._session.queue.put(ValuesRow(self._position.step, values))

    def wait_timer(self) -> WaitTimer:
        """For a loop over batches that is about to begin, with the model where it is now."""
        explain = functools.partial(self._guard.unavailable, "the wait for data")
        return WaitTimer(self._models.devices(), explain)

    def request_profile(self) -> None:
        """Profile the next step to begin."""
        self.wants_profile = True

    def begin_profile(self) -> None:
        """A step is about to begin: profile it if that is wanted or due."""
        if self.profile is None and (
            self.wants_profile or is_due(self._every.profile, self._position.step + 1)
        ):
            self.wants_profile = False
            with self._guard("the profile"), self._clock.outside_step():
                self.profile = StepProfile()
                self._guard.annotation = functools.partial(record_function, OWN_WORK)

    def end_profile(self) -> None:
        """Record the step's profile."""
        profile, self.profile, self._guard.annotation = self.profile, None, None
        if profile is not None:
            with self._guard("the profile"):
                self._session.emit(Entry(self._position.open_step, "profile", profile.finish()))

    def suspend_profile(self) -> None:
        """Stop without a record; `begin_profile` starts again."""
        profile, self.profile, self._guard.annotation = self.profile, None, None
        if profile is not None:
            self.wants_profile = True
            with self._guard("the profile"):
                profile.cancel()

    def _time_values(self, window: Timings) -> dict[str, float]:
        own = self._clock.own_seconds + self._guard.seconds + self._session.writer_seconds
        own_in_window, self._own_seconds = own - self._own_seconds, own
        values = {
            "system/run_seconds": self._session.start.seconds + self._timings.elapsed,
            "system/monitor_seconds": own,
        }
        if window.elapsed > 0:
            values["system/monitor_fraction"] = min(own_in_window / window.elapsed, 1.0)
        if window.waits and window.training > 0:
            values["system/data_wait_seconds"] = window.data_wait / window.waits
            values["system/data_wait_fraction"] = min(window.data_wait / window.training, 1.0)
        return values
