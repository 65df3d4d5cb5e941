"""The curves of a comparison: each run's, and the mean and spread of each group's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbmonitor.records import NO_EPOCH, Clock, Floats, Points
from nbmonitor.store.steps import all_steps
from nbmonitor.view.history import begins_pause
from nbmonitor.view.series_history import SeriesHistory
from nbmonitor.view.thinning import pack_table

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader

# Shared by all the curves, which keeps the page near 2 MB at most.
_TOTAL_POINTS = 150_000


def pack_curves(
    readers: Sequence[RunReader], groups: Sequence[Sequence[RunReader]]
) -> dict[str, bytes]:
    """Frames named "run 0", and "mean 0", "low 0" and "high 0" for each group."""
    budget = _TOTAL_POINTS // (len(readers) + 3 * len(groups))
    curves = {}
    for number, reader in enumerate(readers):
        curves[f"run {number}"] = history = _with_clock(reader, budget)
        for name in _drawn(reader):
            points = reader.series(name)
            history.add({name: points}, {name: reader.times(name, points.steps)})
    for number, members in enumerate(groups):
        longest = max(members, key=lambda member: member.last_step())
        curves[f"mean {number}"] = means = _with_clock(longest, budget)
        curves[f"low {number}"] = lows = SeriesHistory(budget)
        curves[f"high {number}"] = highs = SeriesHistory(budget)
        names = [_drawn(member) for member in members]
        for name in dict.fromkeys(name for each in names for name in each):
            having = {
                m: m.series(name) for m, own in zip(members, names, strict=True) if name in own
            }
            mean, spread = mean_and_spread(list(having.values()))
            # Like the clock, own times are those of the longest run.
            member, (steps, _) = max(having.items(), key=lambda pair: len(pair[1].steps))
            times = member.times(name, steps)
            times = None if times is None else np.interp(mean.steps, steps, times)
            means.add({name: mean}, {name: times})
            lows.add({name: Points(mean.steps, mean.values - spread)})
            highs.add({name: Points(mean.steps, mean.values + spread)})
    return {key: pack_table(each.table(), each.wire_names) for key, each in curves.items()}


def mean_and_spread(series: Sequence[Points]) -> tuple[Points, Floats]:
    """The mean and sample standard deviation at each step, over the runs that reached it.

    A run that has no point at a step counts with the straight line between its neighbours.
    """
    steps = all_steps([points.steps for points in series])
    filled = [points for points in series if len(points.steps)]
    if not filled:
        return series[0], np.empty(0)
    reached = np.array([(steps >= each.steps[0]) & (steps <= each.steps[-1]) for each in filled])
    values = np.array([np.interp(steps, *points) for points in filled])
    counts = reached.sum(axis=0)
    with np.errstate(all="ignore"):
        mean = values.sum(axis=0, where=reached) / counts
        squares = ((values - mean) ** 2).sum(axis=0, where=reached)
        spread = np.sqrt(squares / np.maximum(counts - 1, 1))
    return Points(steps, mean), np.where(np.isfinite(spread), spread, np.nan)


def _drawn(reader: RunReader) -> list[str]:
    return [name for name, info in reader.schema().items() if info.role != "system"]


def _with_clock(reader: RunReader, budget: int) -> SeriesHistory:
    history = SeriesHistory(budget)
    for entry in filter(begins_pause, [*reader.entries("session"), *reader.entries("status")]):
        history.pause(entry.step)
    clock, progress = reader.clock(), reader.latest("progress")
    if progress and progress.data.get("epoch_base"):
        # Runs that count their epochs from 0 and from 1 share one axis.
        clock = Clock(clock.steps, clock.times, np.maximum(clock.epochs - 1, NO_EPOCH))
    history.add_clock(clock)
    return history
