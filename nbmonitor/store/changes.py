"""What a file's series have gained since a reader last looked, in whatever order of steps."""

from typing import NamedTuple

import numpy as np

from nbmonitor.records import Floats, Ints, Points
from nbmonitor.store.layout import Section
from nbmonitor.store.tables import File


class SeriesCursor(NamedTuple):
    """How much of a series has been read, and of the values that were replaced in it."""

    length: int = 0
    last_step: int = 0
    replaced: int = 0


class SeriesChange(NamedTuple):
    """New points, of which the first may replace the last known one.

    If the change lies further back, they are the `whole` series. `times` is as in `Scalars`.
    """

    name: str
    points: Points
    times: Floats | None
    whole: bool
    cursor: SeriesCursor


def read_change(file: File, name: str, known: SeriesCursor | None) -> SeriesChange | None:
    """None if the series is as it was."""
    table, replaced = Section(file).series(name), Section(file, 0).series(name)
    length, last_step, seen = known or SeriesCursor()
    if not len(table) or (len(table), len(replaced)) == (length, seen):
        return None
    start = 0
    if 0 < length <= len(table) and (replaced.tail(seen)["step"] >= last_step).all():
        # A point that came in before the last known one has moved that on.
        is_in_place = table.read(range(length - 1, length))["step"][0] == last_step
        start = length - 1 if is_in_place else 0
    rows = table.tail(start)
    points = Points(rows["step"].copy(), rows["value"].copy())
    cursor = SeriesCursor(len(table), int(points.steps[-1]), len(replaced))
    return SeriesChange(name, points, own_times(file, name, points.steps), not start, cursor)


def own_times(file: File, name: str, steps: Ints) -> Floats | None:
    """When these ascending steps of a series were logged, if it has steps of its own.

    A point that the loop drove has NaN.
    """
    table = Section(file).times(name)
    if not len(table) or not len(steps):
        return None
    rows = table.read(table.between(int(steps[0]), int(steps[-1])))
    if np.array_equal(rows["step"], steps):
        return rows["value"].copy()
    times = np.full(len(steps), np.nan)
    _, here, there = np.intersect1d(steps, rows["step"], assume_unique=True, return_indices=True)
    times[here] = rows["value"][there]
    return times
