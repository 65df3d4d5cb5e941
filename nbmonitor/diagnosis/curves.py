"""Series as the rules see them: points wait in a queue, and are summed up at each check."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from nbmonitor.records import Floats, Points

NO_POINTS = Points(np.empty(0, np.int64), np.empty(0))

# The loss's level is the median of at least this many of its latest points.
LEVEL_POINTS = 20
_OPENING_POINTS = 10
_MAX_LEVELS = 256


class PointQueue:
    """The points of one series that no check has taken yet."""

    def __init__(self) -> None:
        self._parts: deque[Points] = deque()
        self.last_step = -1

    def add(self, points: Points) -> None:
        """Queue the points that are later than all before."""
        steps, values = points
        if len(steps) and steps[0] <= self.last_step:
            new = steps > self.last_step
            points = Points(steps[new], values[new])
        if len(points.steps):
            self._parts.append(points)
            self.last_step = int(steps[-1])

    def take(self, step: int) -> Points:
        """Remove and return the points up to `step`."""
        taken = []
        while self._parts:
            steps, values = self._parts[0]
            cut = int(steps.searchsorted(step, "right"))
            if cut:
                taken.append(Points(steps[:cut], values[:cut]))
            if cut < len(steps):
                self._parts[0] = Points(steps[cut:], values[cut:])
                break
            self._parts.popleft()
        if len(taken) < 2:
            return taken[0] if taken else NO_POINTS
        return Points(*map(np.concatenate, zip(*taken, strict=True)))


class LossLevel(NamedTuple):
    """The loss's latest `points` values, at a check. `lower` and `upper` are quartiles."""

    step: int
    points: int
    least: float
    lower: float
    median: float
    upper: float
    most: float
    mean: float


class LossCurve:
    """The finite training losses so far.

    `recent` has the values of the last check's level.
    `noisy` says that single points mean little, as with tiny batches.
    """

    def __init__(self) -> None:
        self.levels: list[LossLevel] = []
        self.best: LossLevel | None = None
        self.opening: list[float] = []
        self.first_step = self.count = 0
        self.lowest = math.inf
        self.noisy = False
        self.recent: Floats = NO_POINTS.values

    def extend(self, points: Points) -> None:
        """Add the points since the last check."""
        finite = np.isfinite(points.values)
        if not finite.all():
            points = Points(points.steps[finite], points.values[finite])
        steps, values = points
        if not len(steps):
            return
        if not self.count:
            self.first_step = int(steps[0])
        if self.count < _OPENING_POINTS:
            self.opening += values[: _OPENING_POINTS - self.count].tolist()
        self.count += len(values)
        if len(values) < LEVEL_POINTS:
            values = np.concatenate([self.recent, values])[-LEVEL_POINTS:]
        self.recent = values
        level = _level_of(int(steps[-1]), values)
        self.lowest = min(self.lowest, level.least)
        self.noisy = 0 <= level.lower < 0.4 * level.upper
        if len(self.levels) == _MAX_LEVELS:
            del self.levels[1::2]
        self.levels.append(level)
        if level.points >= LEVEL_POINTS and (self.best is None or level.median < self.best.median):
            self.best = level

    @property
    def ready(self) -> bool:
        """Whether the latest level has none of the opening's points."""
        return self.count >= _OPENING_POINTS + LEVEL_POINTS and len(self.levels) > 1

    @property
    def start(self) -> float:
        """The loss before any learning. After a ruinous first update, only one point has it."""
        first, typical = self.opening[0], sum(self.opening) / len(self.opening)
        level = self.levels[-1]
        if first > 0 and level.lower > 0 and not self.noisy:
            # How far below its neighbours chance alone can put a point.
            by_chance = min(max((level.upper / level.lower) ** 3, 1.5), 5.0)
            if typical > by_chance * first:
                return first
        return max(typical, min(self.opening[:3]))

    @property
    def now(self) -> float:
        """The latest level."""
        return self._centre(self.levels[-1])

    def fell_less_than(self, share: float) -> bool:
        """Whether the loss is known to be within `share` of its start, or above it."""
        if not self.ready:
            return False
        return self.start - min(map(self._centre, self.levels[-2:])) < share * abs(self.start)

    def highest_near(self, step: int) -> float:
        """The highest loss in the levels of `step` and just after."""
        later = [level.most for level in self.levels if level.step >= step]
        return max(later[:2], default=-math.inf)

    def phrase(self) -> str:
        """Such as "the loss went from 2.3 to 2.29"."""
        return f"the loss went from {self.start:.3g} to {self.now:.3g}"

    def _centre(self, level: LossLevel) -> float:
        """The median of noisy losses is far below their mean, which one spike can own."""
        return min(level.mean, level.upper) if self.noisy else level.median


def _level_of(step: int, values: Floats) -> LossLevel:
    ordered, count = np.sort(values), len(values)
    marks = ordered[[0, count // 4, count // 2, 3 * count // 4, -1]].tolist()
    least, lower, median, upper, most = marks
    with np.errstate(over="ignore", invalid="ignore"):
        mean = float(ordered.sum()) / count
    return LossLevel(step, count, least, lower, median, upper, most, mean)


class LearningRates:
    """The learning rates at the last check."""

    def __init__(self) -> None:
        self.by_group: dict[str, float] = {}
        self.current = self.peak = math.nan
        self.last_rise = 0

    def update(self, step: int, latest: dict[str, float]) -> None:
        """Take each group's latest rate."""
        if not latest:
            return
        self.by_group.update(latest)
        before, self.current = self.current, max(self.by_group.values())
        if self.current > before:
            self.last_rise = step
        if not self.current <= self.peak:
            self.peak = self.current

    @property
    def decayed(self) -> bool:
        """Whether a schedule has taken the rate well below its peak."""
        return self.current < 0.3 * self.peak or self.current == 0

    def phrase(self) -> str:
        """Such as " at a learning rate of 0.1", or nothing."""
        return "" if math.isnan(self.current) else f" at a learning rate of {self.current:.3g}"
