"""How far the loops over epochs, steps and batches have come, and the time that is left."""

from dataclasses import dataclass

from nbmonitor.monitor.clock import TrainingClock
from nbmonitor.records import Entry
from nbmonitor.session.session import Session


@dataclass
class _Loop:
    total: int | None
    started: float
    done: int = 0


class Progress:
    """The outer loop is over epochs, or over steps if their number is known."""

    def __init__(self, session: Session, clock: TrainingClock) -> None:
        self._session, self._position, self._clock = session, session.position, clock
        self._outer: _Loop | None = None
        self.batches: _Loop | None = None
        self._last_epoch: int | None = None
        self._from_step: int | None = None
        self._first_epoch = session.start.first_epoch

    def plan(self, epochs: int | None, last_epoch: int | None, steps: int | None) -> None:
        """An outer loop begins."""
        self._outer, self.batches = _Loop(steps or epochs, self._clock.elapsed()), None
        self._last_epoch, self._from_step = last_epoch, self._position.step if steps else None

    def plan_batches(self, total: int | None, skipped: int) -> None:
        """A loop over batches begins."""
        if self._from_step is None:
            self.batches = _Loop(total, self._clock.elapsed(), skipped)

    def begin_epoch(self, epoch: int) -> None:
        """The run's first shows whether the user counts from 1."""
        if not self._position.step:
            self._first_epoch = epoch

    def end_epoch(self, *, whole: bool) -> None:
        """Only a `whole` one counts."""
        self.batches = None
        if whole and self._outer is not None:
            self._outer.done += 1

    def record(self) -> None:
        """Record a "progress" entry."""
        position, outer, batches = self._position, self._outer, self.batches
        now = self._clock.elapsed()
        if outer and self._from_step is not None:
            outer.done = position.step - self._from_step
        within = min(batches.done / batches.total, 1.0) if batches and batches.total else None
        fraction, started = within, batches.started if batches else now
        if outer:
            fraction = min((outer.done + (within or 0)) / outer.total, 1.0) if outer.total else None
            started = outer.started
        data = {
            "phase": position.phase,
            "epoch": position.epoch,
            "last_epoch": self._last_epoch,
            "epoch_base": int(self._first_epoch == 1),
            "batch": batches.done if batches else None,
            "batches": batches.total if batches else None,
            "fraction": fraction,
            "seconds_left": (now - started) * (1 - fraction) / fraction if fraction else None,
        }
        self._session.emit(Entry(position.step, "progress", data))
