"""Where the run is, and how fast it goes."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbmonitor.listener import Event


@dataclass
class Position:
    """`step` is the last finished one."""

    step: int
    epoch: int | None = None
    phase: str = "train"
    # Whether the next step has a batch under way.
    begun: bool = False

    @property
    def open_step(self) -> int:
        """The step that work done now belongs to; a pass stands at the last finished one."""
        return self.step + (self.phase == "train")

    @property
    def logging_step(self) -> int:
        """The open step if a batch has begun, and otherwise the last finished one."""
        return self.open_step if self.begun else self.step

    def event(self) -> Event:
        """An event at the last finished step."""
        return Event(self.step, self.epoch, self.phase)


class Pace:
    """The run's clocks. Time between a notebook's cells is in none of them."""

    def __init__(self, earlier_seconds: float) -> None:
        self._earlier_seconds = earlier_seconds
        self._started = self._resumed_at = self.mark = time.perf_counter()
        self._paused_at: float | None = None
        self._closed_seconds = 0.0
        self._last_window = (0.0, 0.0)
        # Since the last system sample:
        self.window_seconds = self.window_wait = 0.0
        self.window_waits = 0
        # The monitor's own time, on the training thread and on the writer's.
        self.own_seconds = self.writer_seconds = 0.0

    @property
    def training_seconds(self) -> float:
        """The time of this session's finished steps."""
        return self._closed_seconds + self.window_seconds

    def elapsed(self) -> float:
        """This session's time, passes included."""
        return (self._paused_at or time.perf_counter()) - self._started

    def pause(self, *, counted: bool) -> None:
        """The cell has ended. Unless it is `counted`, it had nothing to do with the run."""
        if self._paused_at is None:
            self._paused_at = time.perf_counter() if counted else self._resumed_at

    def resume(self) -> None:
        """A cell begins, and may turn out to train."""
        if self._paused_at is not None:
            self._resumed_at = self.mark = time.perf_counter()
            self._started += self.mark - self._paused_at
            self._paused_at = None

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Keep some time out of the throughput."""
        began, mark = time.perf_counter(), self.mark
        try:
            yield
        finally:
            self.mark = mark + time.perf_counter() - began

    def close_window(self) -> tuple[float, dict[str, float]]:
        """The training time since the last call, and the series that come from clocks alone."""
        seconds, elapsed = self.window_seconds, self.elapsed()
        own = self.own_seconds + self.writer_seconds
        own_before, elapsed_before = self._last_window
        self._last_window = (own, elapsed)
        values = {
            "system/run_seconds": self._earlier_seconds + elapsed,
            "system/monitor_seconds": own,
        }
        if elapsed > elapsed_before:
            share = (own - own_before) / (elapsed - elapsed_before)
            values["system/monitor_fraction"] = min(share, 1.0)
        if self.window_waits and seconds > 0:
            values["system/data_wait_seconds"] = self.window_wait / self.window_waits
            values["system/data_wait_fraction"] = min(self.window_wait / seconds, 1.0)
        self._closed_seconds += seconds
        self.window_seconds = self.window_wait = 0.0
        self.window_waits = 0
        return seconds, values


@dataclass
class Count:
    """How far one `epochs` or `batches` loop has come."""

    total: int | None
    started: float
    done: int = 0
    last: int | None = None


def progress(
    position: Position, epochs: Count | None, batches: Count | None, now: float
) -> dict[str, Any]:
    """The "progress" entry's data. `now` is on the clock of the counts' `started`."""
    within = min(batches.done / batches.total, 1.0) if batches and batches.total else None
    fraction, started = within, batches.started if batches else now
    if epochs:
        fraction = min((epochs.done + (within or 0)) / epochs.total, 1.0) if epochs.total else None
        started = epochs.started
    return {
        "phase": position.phase,
        "epoch": position.epoch,
        "last_epoch": epochs.last if epochs else None,
        "batch": batches.done if batches else None,
        "batches": batches.total if batches else None,
        "fraction": fraction,
        "seconds_left": (now - started) * (1 - fraction) / fraction if fraction else None,
    }
