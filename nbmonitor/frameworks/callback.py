"""What users see of either framework's callback."""

import os
from typing import Any

from nbmonitor.frameworks.callback_run import CallbackRun
from nbmonitor.monitor import Monitor
from nbmonitor.run import Run


class BaseCallback:
    """The arguments and attributes that the callbacks share."""

    def __init__(self, path: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._run = CallbackRun(path, options)

    @property
    def monitor(self) -> Monitor | None:
        """The monitor of the trainer's current or latest call; None before the first."""
        return self._run.monitor

    @property
    def run(self) -> Run:
        """The run as recorded so far, during and after training."""
        return self._run.run
