"""Values that the user logs under one name at one step: the curve has their mean."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import SupportsFloat

from nbmonitor.session.queue import RecordQueue
from nbmonitor.session.rows import MetricsRow, ValuesRow

ValueLists = Mapping[str, Sequence[SupportsFloat]]


class LoggedValues:
    """Each value is recorded at once. The mean supersedes them, and so they stay readable."""

    def __init__(self, queue: RecordQueue) -> None:
        self._queue, self.step = queue, -1
        self._values: dict[str, list[SupportsFloat]] = {}
        self._repeated: set[str] = set()

    def add(self, step: int, values: Mapping[str, SupportsFloat]) -> None:
        """Record one call's values."""
        if step != self.step:
            self.restart()
            self.step = step
        self._queue.put(ValuesRow(step, values))
        for name, value in values.items():
            if name in self._values:
                self._repeated.add(name)
            self._values.setdefault(name, []).append(value)

    def record_means(self) -> None:
        """Record the means that have changed."""
        if repeated := {name: self._values[name][:] for name in self._repeated}:
            self._queue.put(MetricsRow(self.step, functools.partial(means, repeated)))
            self._repeated = set()

    def restart(self) -> None:
        """Later values make a point of their own, even at the same step."""
        self.record_means()
        self._values = {}


def means(values: ValueLists) -> Iterator[tuple[str, float]]:
    """Each name's mean, once its values are on the host."""
    return ((name, sum(map(float, each)) / len(each)) for name, each in values.items())
