"""What is due at a step."""

import math
import numbers
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Literal

# After the first few, automatic samples are at multiples of this.
AUTO_INTERVAL = 10
_FIRST_STEPS = (2, 5, AUTO_INTERVAL)
# Whatever they cost, samples are no further apart than this share of the steps so far, or than that
# of a run whose length is known. However cheap, they are no closer than the last.
_LONGEST, _LONGEST_OF_RUN, _SHORTEST = 1 / 3, 1 / 6, 1 / 200
# Samples that take less than this come at every 20th of the first 1,500 steps, ahead of the budget.
_CHEAP_SECONDS, _CHEAP_INTERVAL, _CHEAP_STEPS = 0.025, 20, 1500
# About what it takes to store, judge and draw samples, which is done once a second at most.
_HANDLING_SECONDS = 0.015


@dataclass(frozen=True)
class Every:
    """How often each thing is recorded: `n` means step 1 and every n-th step, and 0 never.

    `system="auto"` is about once a second. `tensors="auto"` samples the first steps, then as
    often as keeps sampling within `budget` of the training time, and at last the trained weights.
    `update_ratios=None` follows `tensors`.
    """

    loss: int = 1
    learning_rate: int = 1
    metrics: int = 10
    system: int | Literal["auto"] = "auto"
    tensors: int | Literal["auto"] = "auto"
    update_ratios: int | None = None
    profile: int = 0
    budget: float = 0.01

    def __post_init__(self) -> None:
        for name in ("loss", "learning_rate", "metrics", "profile"):
            check_interval(f"Every({name}=...)", getattr(self, name))
        for name in ("system", "tensors"):
            if getattr(self, name) != "auto":
                check_interval(f"Every({name}=...)", getattr(self, name), ', or "auto"')
        if self.update_ratios is not None:
            check_interval("Every(update_ratios=...)", self.update_ratios, ", or None")
        budget: object = self.budget
        if not isinstance(budget, numbers.Real) or not 0 <= float(budget) <= 1:
            raise ValueError(
                f"Every(budget=...) got {budget!r}. "
                "Pass a share of the training time from 0 to 1, such as 0.01."
            )


def check_interval(argument: str, value: object, other_choice: str = "") -> None:
    """Raise unless `value` is a whole number of steps, 0 or more."""
    advice = f"Pass a positive number of steps, 0 to turn it off{other_choice}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{argument} got {value!r}. {advice}")
    if int(value) < 0:
        raise ValueError(f"{argument} got {value!r}, which is negative. {advice}")


def is_due(interval: int, step: int) -> bool:
    """Whether something recorded every `interval` steps is recorded at `step`."""
    return interval > 0 and (step % interval == 0 or step == 1)


def next_multiple(interval: int, step: int) -> int:
    """The first step after `step` that is a multiple of `interval`."""
    return (step // interval + 1) * interval


class Pace:
    """Spaces automatic samples evenly, so that they stay within a share of the training time.

    Steps count from the session's first, and `seconds` is the time of those before.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._spent = self._open_cost = self._sampled_seconds = self._handling = 0.0
        self._recent_costs: deque[float] = deque(maxlen=3)
        # The steps and seconds of training, without samples, at the last two of them.
        self._marks = deque([(0, 0.0)], maxlen=2)

    def charge(self, seconds: float) -> None:
        """Count a step's sampling time. A sample that waits for an update takes several steps."""
        self._open_cost += seconds

    def end_sample(self, step: int, seconds: float) -> None:
        """The sample is complete."""
        cost, self._open_cost = self._open_cost, 0.0
        now = max(seconds - self._sampled_seconds, 0)
        self._handling = _HANDLING_SECONDS * min(max(now - self._marks[-1][1], 0), 1)
        if step - 1 > self._marks[-1][0]:
            self._marks.append((step - 1, now))
        self._recent_costs.append(cost)
        self._sampled_seconds += cost
        self._spent += cost + self._handling

    def interval(self, step: int, length: int | None) -> int:
        """The steps from a sample at `step` to the next. The run may end after `length`."""
        if step < AUTO_INTERVAL:
            wanted: float = min(each for each in _FIRST_STEPS if each > step) - step
        else:
            # The median, since the first sample also pays for warming up.
            cost = statistics.median_low(self._recent_costs or [0.0])
            wanted = max(self._affordable(cost + self._handling), step * _SHORTEST)
            # Without the handling, which grows with the interval and so would never let it shrink.
            if self._share > 0 and step < _CHEAP_STEPS and cost < _CHEAP_SECONDS:
                wanted = min(wanted, _CHEAP_INTERVAL)
            wanted = max(min(wanted, step * _LONGEST), AUTO_INTERVAL)
        if length is not None and step < length:
            wanted = min(wanted, max(length * _LONGEST_OF_RUN, 1))
        return round(wanted)

    def _affordable(self, cost: float) -> float:
        (steps_before, before), (steps, now) = self._marks[0], self._marks[-1]
        if now <= before or not self._share:
            return math.inf
        # Back on budget when the run is twice as long. A debt takes half of the share at most, so
        # that it leaves no long hole.
        share = max(2 * self._share - self._spent / now, self._share / 2)
        return cost / share * (steps - steps_before) / (now - before)
