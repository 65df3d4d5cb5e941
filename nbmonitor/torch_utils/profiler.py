"""Time and calls per operator over one step, giving way to any other profiler.

torch has one profiler per process. A second one erases the first one's trace, or crashes.
"""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from nbmonitor.torch_utils import internals

OWN_WORK = "nbmonitor"

_FIELDS = {
    "self_cpu_seconds": "self_cpu_time_total",
    "cpu_seconds": "cpu_time_total",
    "self_device_seconds": "self_device_time_total",
    "device_seconds": "device_time_total",
}


class AnotherProfilerError(Exception):
    """The step could not be profiled."""

    def __init__(self) -> None:
        super().__init__("another profiler is in use, and torch allows only one")


class StepProfile:
    """Profiles from its creation until `finish` or `cancel`."""

    def __init__(self) -> None:
        if internals.profiler_is_active():
            raise AnotherProfilerError
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        self._profile = torch.profiler.profile(activities=activities)
        with warnings.catch_warnings():
            # It warns that each cycle clears the last one's events; there is only one.
            warnings.simplefilter("ignore")
            self._profile.start()
        self._began = time.perf_counter()
        self.running = True
        self._undo = internals.before_any_profiler(self.cancel)

    def cancel(self) -> None:
        """Stop profiling."""
        if self.running:
            self.running = False
            self._undo()
            self._profile.stop()

    def finish(self) -> dict[str, Any]:
        """The "profile" entry's data, slowest operator first."""
        if not self.running:
            raise AnotherProfilerError
        seconds = time.perf_counter() - self._began
        self.cancel()
        totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(int))
        for event in self._profile.events() or ():
            if event.name == OWN_WORK and not _is_own_work(event.cpu_parent):
                # Our hooks run inside such operators as `Adam.step`.
                seconds -= event.cpu_time_total / 1e6
                for outer in _enclosing(event.cpu_parent):
                    totals[outer.key]["cpu_seconds"] -= event.cpu_time_total / 1e6
                    totals[outer.key]["device_seconds"] -= event.device_time_total / 1e6
            elif not _is_own_work(event):
                totals[event.key]["calls"] += 1
                for name, attribute in _FIELDS.items():
                    totals[event.key][name] += getattr(event, attribute) / 1e6
        slowest = sorted(totals, key=lambda name: -totals[name]["self_cpu_seconds"])
        return {"seconds": seconds, "operators": [{"name": n, **totals[n]} for n in slowest]}


def _enclosing(event: Any) -> Iterator[Any]:
    """The event, and those that it is part of."""
    while event is not None:
        yield event
        event = event.cpu_parent


def _is_own_work(event: Any) -> bool:
    return any(each.name == OWN_WORK for each in _enclosing(event))
