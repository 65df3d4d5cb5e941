"""At which steps tensors fall due, and when an update can be expected."""

import math

from nbmonitor.monitor.context import Context
from nbmonitor.monitor.sample import NOTHING, Wants
from nbmonitor.schedule import AUTO_INTERVAL, Budget, is_due

# Steps without an update after which an optimizer counts as not stepping.
_PATIENCE = 64
# Until the first update shows the rhythm, activations are sampled in this many steps in case.
_FIRST_GUESSES = 8


class Timetable:
    """What the settings, the budget and the listeners ask for."""

    def __init__(self, context: Context) -> None:
        self._context, self._every = context, context.options.every
        self.budget = Budget(self._every.budget)
        self.first_step = context.position.step + 1
        # In a distributed job, the automatic sample that the ranks have agreed on.
        self.agreed_step: int | None = None
        self.set_intervals(context.audience.intervals)

    def set_intervals(self, intervals: frozenset[int]) -> None:
        """Take the listeners' `tensor_stats_every` values."""
        self._intervals, every = intervals, self._every
        tensors = AUTO_INTERVAL if every.tensors == "auto" else every.tensors
        tensors *= bool(self._context.options.kinds)
        self._stride = math.gcd(tensors, every.update_ratios or 0, *intervals)

    def next_chance(self, step: int) -> float:
        """The first step after `step` at which anything may fall due."""
        return (step // self._stride + 1) * self._stride if self._stride else math.inf

    def due(self, step: int) -> Wants:
        """What falls due at `step`."""
        tensors = bool(self._context.options.kinds) and self._tensors_are_due(step)
        ratios = is_due(self._every.update_ratios or 0, step)
        if not (tensors or ratios or self._intervals):
            return NOTHING
        intervals = frozenset(each for each in self._intervals if is_due(each, step))
        return Wants(tensors, ratios, intervals) or NOTHING

    def _tensors_are_due(self, step: int) -> bool:
        if self._every.tensors != "auto":
            return is_due(self._every.tensors, step)
        if self._context.ranks.together:
            return step in (self.first_step, self.agreed_step)
        seconds = self._context.pace.training_seconds
        return step == self.first_step or self.budget.allows(step, seconds)


class Rhythm:
    """The steps between updates so far, which show how long gradients are accumulated."""

    def __init__(self, step: int) -> None:
        self._last_update = step
        self._shortest_gap, self._longest_gap = math.inf, 0
        # Whether any step has ended with an update.
        self.begun = False

    def note_update(self, step: int) -> None:
        """`step` has ended with an update."""
        gap, self._last_update = step - self._last_update, step
        if gap > self._longest_gap:
            self._longest_gap, self.begun = gap, True
        if gap < self._shortest_gap:
            self._shortest_gap = gap

    def update_is_likely(self, step: int, *, newly_due: bool) -> bool:
        """Under steady accumulation, only the micro-batch before an update is worth sampling."""
        idle = step - self._last_update
        return idle >= self._shortest_gap if self.begun else idle <= _FIRST_GUESSES or newly_due

    def is_late(self, step: int) -> bool:
        """Whether the wait for an update is the longest yet."""
        return step - self._last_update > self._longest_gap

    def has_stalled(self, step: int, last_update: int | None = None) -> bool:
        """Whether the updates, or those of one optimizer since its `last_update`, have ended."""
        idle = step - (self._last_update if last_update is None else last_update)
        return idle > max(_PATIENCE, 2 * self._longest_gap)
