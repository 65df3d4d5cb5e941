"""What users see of either framework's callback."""

import os
from typing import Any

from nbmonitor.frameworks.callback_run import CallbackRun
from nbmonitor.goal import read_goal
from nbmonitor.monitor import Monitor
from nbmonitor.run import Run


class BaseCallback:
    """The arguments and attributes that the callbacks share."""

    def __init__(self, path: str | os.PathLike[str] | None = None, **options: Any) -> None:
        if goal := read_goal(options.get("goal")):
            options["goal"] = self._series_of(goal.series), goal.direction
        self._run = CallbackRun(path, options)

    @staticmethod
    def _series_of(name: str) -> str:
        """The series in which a value is recorded that has this name in the framework."""
        return name

    @property
    def monitor(self) -> Monitor | None:
        """The monitor of the trainer's current or latest call; None before the first."""
        return self._run.monitor

    @property
    def run(self) -> Run:
        """The run as recorded so far, during and after training."""
        return self._run.run
