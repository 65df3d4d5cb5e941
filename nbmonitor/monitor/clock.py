"""The training's clock."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple


class Timings(NamedTuple):
    """A session's seconds so far, and the number of batches whose wait was measured."""

    elapsed: float = 0.0
    training: float = 0.0
    data_wait: float = 0.0
    waits: int = 0


class TrainingClock:
    """Time between a notebook's cells counts nowhere. `step_began` is a `perf_counter` value."""

    def __init__(self) -> None:
        self._started = self._resumed_at = self._origin = self.step_began = time.perf_counter()
        self._paused_at: float | None = None
        self.data_wait_seconds = 0.0
        self.waits = 0
        # Spent in `step` itself, apart from what the guard has timed.
        self.own_seconds = 0.0

    @property
    def training_seconds(self) -> float:
        """The time of this session's finished steps."""
        return self.step_began - self._origin

    def restart_step(self) -> None:
        """Leave the open step's time so far out of `training_seconds`."""
        self._skip(time.perf_counter() - self.step_began)

    def elapsed(self) -> float:
        """This session's time, passes included."""
        return (self._paused_at or time.perf_counter()) - self._started

    def timings(self) -> Timings:
        """The totals as they are now."""
        return Timings(self.elapsed(), self.training_seconds, self.data_wait_seconds, self.waits)

    def since(self, earlier: Timings) -> Timings:
        """What they have grown by."""
        return Timings._make(now - then for now, then in zip(self.timings(), earlier, strict=True))

    def pause(self, *, counted: bool) -> None:
        """The cell has ended. Unless it is `counted`, it had nothing to do with the run."""
        if self._paused_at is None:
            self._paused_at = time.perf_counter() if counted else self._resumed_at

    def resume(self) -> None:
        """A cell begins, and may turn out to train."""
        if self._paused_at is not None:
            self.restart_step()
            self._resumed_at = self.step_began
            self._started += self.step_began - self._paused_at
            self._paused_at = None

    @contextlib.contextmanager
    def outside_step(self) -> Iterator[None]:
        """Keep some time out of the throughput."""
        began, step_began = time.perf_counter(), self.step_began
        try:
            yield
        finally:
            self._skip(step_began + time.perf_counter() - began - self.step_began)

    def _skip(self, seconds: float) -> None:
        self.step_began, self._origin = self.step_began + seconds, self._origin + seconds
