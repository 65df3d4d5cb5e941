"""At which steps tensors are sampled: by the settings, the time budget and the listeners."""

import math
import operator
from typing import NamedTuple

from nbmonitor.monitor.clock import TrainingClock
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.progress import Progress
from nbmonitor.schedule import AUTO_INTERVAL, Pace, is_due, next_multiple
from nbmonitor.schema import KINDS
from nbmonitor.session.session import Session
from nbmonitor.torch_utils.ranks import Ranks

# The tasks that an automatic sample pays for. What listeners ask for has other names.
_CHARGED = (*KINDS, "findings")


class SampleRequest(NamedTuple):
    """The monitor's own sample, update ratios, and listeners' `tensor_stats_every` that are due."""

    tensors: bool = False
    ratios: bool = False
    intervals: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return self.tensors or self.ratios or bool(self.intervals)

    def plus(self, other: "SampleRequest") -> "SampleRequest":
        """What either wants."""
        return SampleRequest._make(map(operator.or_, self, other))


NOTHING = SampleRequest()


class SampleSchedule:
    """`intervals` are the listeners' `tensor_stats_every`."""

    def __init__(
        self,
        session: Session,
        options: Options,
        ranks: Ranks,
        clock: TrainingClock,
        progress: Progress,
        intervals: frozenset[int],
    ) -> None:
        self._guard, self._ranks, self._clock = session.guard, ranks, clock
        self._every, self._intervals = options.every, intervals
        self._tensors = options.every.tensors if options.kinds else 0
        self._pace, self._progress = Pace(self._every.budget), progress
        self.first_step = session.position.step + 1
        self._agreed_step: int | None = None
        # That of the next automatic sample, by this process's own clock.
        self.planned_step = self.first_step if self._tensors == "auto" else math.inf
        self._charged_seconds = 0.0

    def next_step(self, step: int) -> float:
        """The first step after `step` at which anything may fall due."""
        rates = self._every.learning_rate if self._every.learning_rate > 1 else 0
        intervals = (self._tensors, self._every.update_ratios, rates, *self._intervals)
        steps = [next_multiple(each, step) for each in intervals if isinstance(each, int) and each]
        # Ranks may agree on a sample at any step.
        automatic = step + 1 if self._ranks.connected else self.planned_step
        return min([*steps, automatic if self._tensors == "auto" else math.inf])

    def request(self, step: int) -> SampleRequest:
        """What falls due at `step`."""
        ratios = is_due(self._every.update_ratios or 0, step)
        intervals = frozenset(each for each in self._intervals if is_due(each, step))
        return SampleRequest(self._tensors_are_due(step), ratios, intervals) or NOTHING

    def agree(self, step: int | None) -> None:
        """In a distributed job, the next automatic sample is at the step that rank 0 has chosen."""
        self._agreed_step = step

    def begin_step(self) -> None:
        """Work from here on is the step's, and is charged if the step has an automatic sample."""
        self._charged_seconds = self._sampling_seconds()

    def charge(self, step: int, *, is_complete: bool) -> None:
        """The step had an automatic sample, or waited for an update in order to take one."""
        self._pace.charge(self._sampling_seconds() - self._charged_seconds)
        if is_complete:
            self._pace.end_sample(step - self.first_step + 1, self._clock.training_seconds)
            self._plan_after(step)

    def _plan_after(self, step: int) -> None:
        if self._tensors == "auto":
            before, last = self.first_step - 1, self._progress.expected_last_step(step)
            interval = self._pace.interval(step - before, last and last - before)
            # Steps that are scheduled for other things too cost less.
            unit = AUTO_INTERVAL if interval >= AUTO_INTERVAL else 1
            self.planned_step = round((step + interval) / unit) * unit

    def _sampling_seconds(self) -> float:
        return sum(map(self._guard.seconds_by_task.__getitem__, _CHARGED))

    def _tensors_are_due(self, step: int) -> bool:
        if self._tensors != "auto":
            return is_due(self._tensors, step)
        if self._ranks.connected and step != self.first_step:
            is_sampled = step == self._agreed_step
        else:
            is_sampled = step >= self.planned_step
        if is_sampled:
            # In case no update comes to complete it.
            self._plan_after(step)
        return is_sampled
