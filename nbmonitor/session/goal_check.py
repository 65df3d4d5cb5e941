"""Warns, once, of a goal whose series does not appear."""

from collections import Counter

from nbmonitor.errors import unknown_name, warn
from nbmonitor.goal import Goal, series_for
from nbmonitor.session.series import SeriesRegistry


class GoalCheck:
    """The user may log any name, so a goal is known to be wrong only as the run goes on."""

    def __init__(self, goal: Goal | None, series: SeriesRegistry) -> None:
        self._name, self._series = goal.series if goal else None, series
        self._passes = Counter[str]()

    def after_pass(self, phase: str) -> None:
        """A result may be logged after its pass, so the first does not settle it."""
        if self._name and self._name.startswith(f"{phase}/"):
            self._passes[phase] += 1
            if self._passes[phase] > 1:
                self.conclude()

    def conclude(self) -> None:
        """The series should have appeared by now."""
        name, self._name = self._name, None
        if name and series_for(name, known := self._series.known()) is None:
            problem = unknown_name("goal", name, known)
            warn(f"{problem} Until it is recorded, the run has no best step.")
