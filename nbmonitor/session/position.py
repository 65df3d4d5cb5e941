"""Where a run is: its step, epoch and phase."""

from dataclasses import dataclass

from nbmonitor.schema import TRAIN


@dataclass
class Position:
    """`step` is the last finished one. Only the loop that drives the session changes this."""

    step: int
    epoch: int | None = None
    phase: str = TRAIN

    @property
    def open_step(self) -> int:
        """The step that work done now belongs to; a pass stands at the last finished one."""
        return self.step + (self.phase == TRAIN)
