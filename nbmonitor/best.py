"""A run's best step by its goal, and every result at that one step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nbmonitor.goal import Goal, default_goal, recorded_goal, resolve, series_for
from nbmonitor.records import NO_EPOCH, Points
from nbmonitor.schema import CLIPPED, TRAINING_LOSS, SeriesInfo, is_restored
from nbmonitor.store.leftovers import latest_attempt

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader

_RESULT_ROLES = ("loss", "metric", "other")


class OwnStep(int):
    """A step that the user chose, such as an epoch's number, and the step that the loop was at."""

    in_loop: int


@dataclass(frozen=True, repr=False)
class Best:
    """The step at which a run did best, its epoch as the loop numbered it, and its `results`.

    `by_default` says that no goal was given. `ended_in_nan` says that the last value of the goal,
    or of the training loss, is not finite.
    """

    step: int
    epoch: int | None
    results: dict[str, float]
    goal: Goal
    by_default: bool
    ended_in_nan: bool

    @property
    def value(self) -> float:
        """The goal's result."""
        return self.results[self.goal.series]

    def __repr__(self) -> str:
        extreme = "highest" if self.goal.direction == "max" else "lowest"
        which = "last" if self.goal.counts_last else extreme
        epoch = "" if self.epoch is None else f", epoch {self.epoch}"
        default = " (the default goal)" if self.by_default else ""
        ending = "; the run ended in NaN" if self.ended_in_nan else ""
        return (
            f"<Best: step {self.step}{epoch}, with the {which} {self.goal.series}{default}, "
            f"{self.value:.6g}{ending}>"
        )


def stored_goal(reader: RunReader) -> Goal | None:
    """The goal that `watch` was last given."""
    goals = (recorded_goal(entry.data) for entry in reversed(reader.entries("session")))
    return next(filter(None, goals), None)


def check_goal(reader: RunReader) -> None:
    """Raise `ValueError` if the run has finished without a series of its goal's name."""
    # A metric that was undefined is described, though it may have no points.
    if (goal := stored_goal(reader)) and reader.status() == "finished":
        resolve(goal, reader.stored_schema() | reader.schema())


def best_of(reader: RunReader, goal: Goal | None = None) -> Best | None:
    """By `goal`, or else the run's own, or else the default. None if that has no finite value."""
    return reader.at_once(lambda held: _best_of(held, goal))


def best_index(points: Points, goal: Goal) -> int | None:
    """Which of the points is best: a finite one, and the earliest of equals."""
    finite = np.flatnonzero(np.isfinite(points.values))
    if not len(finite):
        return None
    choose = np.argmax if goal.direction == "max" else np.argmin
    return int(finite[-1 if goal.counts_last else choose(points.values[finite])])


def is_result(info: SeriesInfo) -> bool:
    """Whether a series says how well the model does."""
    return info.role in _RESULT_ROLES and info.name != CLIPPED


def _best_of(reader: RunReader, given: Goal | None) -> Best | None:
    schema, given = reader.schema(), given or stored_goal(reader)
    goal = given or default_goal(schema)
    if goal is None or series_for(goal.series, schema) is None:
        return None
    goal = resolve(goal, schema)
    points = latest_attempt(reader, goal.series)
    if (index := best_index(points, goal)) is None:
        return None
    judged, step = schema[goal.series], int(points.steps[index])
    moment = _time_of(reader, judged, step)
    in_loop = _loop_step(reader, judged, points, index, moment)
    results = {goal.series: float(points.values[index])}
    for name, info in schema.items():
        # A restored pass ran with the weights of another step.
        if name == goal.series or not is_result(info) or is_restored(info) != is_restored(judged):
            continue
        at = step if info.own_steps or in_loop is None else in_loop
        values = reader.series(name, first=at, last=at).values
        counts_alike = not info.own_steps and in_loop is not None
        if len(values) and (counts_alike or _coincides(reader, info, step, moment, points)):
            results[name] = float(values[0])
    endings = [points.values[-1]]
    if TRAINING_LOSS in schema:
        # The last step may have had no loss yet.
        endings += list(reader.series(TRAINING_LOSS, first=reader.last_step() - 1).values[-1:])
    epoch = _epoch_of(reader, judged, step, moment)
    if epoch is None and results.get("epoch", math.nan).is_integer():
        epoch = int(results["epoch"])
    if in_loop is not None and in_loop != step:
        step = OwnStep(step)
        step.in_loop = in_loop
    return Best(step, epoch, results, goal, given is None, not np.isfinite(endings).all())


def _loop_step(
    reader: RunReader, judged: SeriesInfo, points: Points, index: int, moment: float
) -> int | None:
    """Where the loop was when a point was logged. None without one, or if several came at once."""
    step = int(points.steps[index])
    if not judged.own_steps:
        return step
    clock = reader.clock()

    def at(when: float) -> int:
        return int(clock.steps[clock.times <= when].max(initial=0))

    beside = [each for each in points.steps[max(index - 1, 0) : index + 2].tolist() if each != step]
    found = at(moment)
    if not len(clock.steps) or found in (at(_time_of(reader, judged, each)) for each in beside):
        return None
    # A value may be logged at a step's number just before the step ends.
    return step if step == found + 1 else found


def _time_of(reader: RunReader, info: SeriesInfo, step: int) -> float:
    own = reader.times(info.name, np.array([step])) if info.own_steps else None
    if own is not None and np.isfinite(own[0]):
        return float(own[0])
    return float(next(iter(reader.clock(first=step, last=step).times), math.nan))


def _coincides(reader: RunReader, info: SeriesInfo, step: int, moment: float, goal: Points) -> bool:
    """Whether a series' `step` is the goal's. Step 3 may be a batch in one and an epoch in another.

    It is if both have the same steps, or if no other of its points came in between the two.
    """
    steps = reader.series(info.name).steps
    if np.array_equal(steps, goal.steps):
        return True
    at = int(np.searchsorted(steps, step))
    before = _time_of(reader, info, int(steps[at - 1])) if at else -math.inf
    after = _time_of(reader, info, int(steps[at + 1])) if at + 1 < len(steps) else math.inf
    return not (before > moment or after < moment)


def _epoch_of(reader: RunReader, judged: SeriesInfo, step: int, moment: float) -> int | None:
    if judged.own_steps:
        clock = reader.clock()
        epochs = clock.epochs[clock.times <= moment]
    else:
        epochs = reader.clock(first=step, last=step).epochs
    return int(epochs[-1]) if len(epochs) and epochs[-1] != NO_EPOCH else None
