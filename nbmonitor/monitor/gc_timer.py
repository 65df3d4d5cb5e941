"""Counts and times Python's garbage collections, without running any Python code in them.

A signal that arrives during a collection is handled in the first Python code to run. Were that a
callback of the collector's, Python would drop the KeyboardInterrupt. So the callbacks are put
together from built-in functions.
"""

import functools
import gc
import itertools
import operator
import time
from collections.abc import Callable

_GENERATIONS = range(3)


class CollectionTimer:
    """Measures from its creation, and times only between `start` and `stop`."""

    def __init__(self) -> None:
        self._earlier_counts = _counts()
        self._nanoseconds = totals = [0 for _ in _GENERATIONS]
        infos: dict[str, dict[str, int]] = {}

        def add_clock(phase: str, operation: Callable[[int, int], int]) -> property:
            """Reading it does: totals[generation] = operation(totals[generation], now)."""
            latest = map(infos.__getitem__, itertools.repeat(phase))
            generations = map(operator.itemgetter("generation"), latest)
            now = iter(time.perf_counter_ns, None)
            sums = map(operation, map(totals.__getitem__, generations), now)
            return property(functools.partial(next, map(totals.__setitem__, generations, sums)))

        class Phases:
            start, stop = add_clock("start", operator.sub), add_clock("stop", operator.add)

        # Each is called with (phase, info).
        self._callbacks = [infos.__setitem__, functools.partial(getattr, Phases())]

    def start(self) -> None:
        """Begin timing."""
        gc.callbacks.extend(self._callbacks)  # type: ignore[arg-type]

    def stop(self) -> None:
        """Leave the collector as it was."""
        gc.callbacks[:] = [each for each in gc.callbacks if each not in self._callbacks]

    def values(self) -> dict[str, float]:
        """The `system/gc/` series."""
        values, counts = {}, _counts()
        for index, total in enumerate(self._nanoseconds):
            # A total is negative while a collection runs a finalizer.
            seconds = (total + time.perf_counter_ns() * (total < 0)) / 1e9
            values[f"system/gc/{index}/collections"] = counts[index] - self._earlier_counts[index]
            values[f"system/gc/{index}/seconds"] = seconds
        return values


def _counts() -> list[float]:
    return [float(generation["collections"]) for generation in gc.get_stats()]
