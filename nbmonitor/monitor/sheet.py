"""Gathers steps and points into the records of one drain."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from nbmonitor.capture.batch import Value
from nbmonitor.records import Clock, Points, Record, Scalars


class Sheet:
    """A second value for a step goes on a new page, whose record supersedes the first."""

    def __init__(self) -> None:
        self._clock: tuple[list[int], list[float], list[int]] = [], [], []
        self._pages: list[dict[str, tuple[list[int], list[float]]]] = [{}]

    def add_clock(
        self, steps: Sequence[int], times: Sequence[float], epochs: Sequence[int]
    ) -> None:
        """Add finished steps."""
        self._clock[0].extend(steps)
        self._clock[1].extend(times)
        self._clock[2].extend(epochs)

    def put(self, step: int, values: Mapping[str, Value], prefix: str = "") -> None:
        """Add one step's values."""
        for name, value in values.items():
            self._extend(prefix + name, [step], [float(value)])

    def put_all(
        self, steps: Sequence[int], values: Sequence[Mapping[str, Value]], prefix: str = ""
    ) -> None:
        """Add the values of each of some ascending steps."""
        for name in dict.fromkeys(itertools.chain.from_iterable(values)):
            present = [name in each for each in values]
            numbers = [float(each[name]) for each in itertools.compress(values, present)]
            self._extend(prefix + name, list(itertools.compress(steps, present)), numbers)

    def records(self) -> list[Record]:
        """The clock, and then each page."""
        steps, times, epochs = self._clock
        records: list[Record] = []
        if steps:
            records.append(
                Clock(np.array(steps, np.int64), np.array(times), np.array(epochs, np.int64))
            )
        for page in filter(None, self._pages):
            series = {
                name: Points(np.array(at, np.int64), np.array(values, np.float64))
                for name, (at, values) in page.items()
            }
            records.append(Scalars(series))
        return records

    def _extend(self, name: str, steps: list[int], values: list[float]) -> None:
        column = self._pages[-1].get(name)
        if column is not None and steps[0] > column[0][-1]:
            column[0].extend(steps)
            column[1].extend(values)
            return
        if column is not None:
            self._pages.append({})
        self._pages[-1][name] = steps, values
