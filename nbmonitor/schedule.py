"""What is due at a step."""

import math
import numbers
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Literal

AUTO_INTERVAL = 10
# How far tensor samples may run ahead of their budget, so that short runs are well covered.
_ADVANCE_SECONDS = 0.5
# This many samples may use all of the advance: the findings compare one with the next.
_FIRST_SAMPLES = 3
# Later ones may have taken 0.2 + 0.06 * sqrt(t) seconds after t of training. That spreads them over
# a short run, and falls behind the default budget after 70 s, which pays the advance back.
_AT_ONCE_SECONDS, _PER_ROOT_SECOND = 0.2, 0.06
# About what it takes to store, judge and draw samples, which is done once a second at most.
_HANDLING_SECONDS = 0.01


@dataclass(frozen=True)
class Every:
    """How often each thing is recorded: `n` means step 1 and every n-th step, and 0 never.

    `system="auto"` is about once a second. `tensors="auto"` samples the first step, then at most
    every 10th, and no more often than keeps sampling within `budget` of the training time.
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


class Budget:
    """Places automatic tensor samples so that they stay within a share of the training time."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._spent = self._open_cost = self._last_sample_at = 0.0
        self._samples = 0
        self._recent_costs: deque[float] = deque([0.0], maxlen=3)

    def charge(self, seconds: float) -> None:
        """Count a step's sampling time. A sample that waits for an update takes several steps."""
        self._spent += seconds
        self._open_cost += seconds

    def end_sample(self, training_seconds: float) -> None:
        """The sample is complete."""
        self.charge(_HANDLING_SECONDS * min(training_seconds - self._last_sample_at, 1))
        self._recent_costs.append(self._open_cost)
        self._samples += 1
        self._open_cost, self._last_sample_at = 0.0, training_seconds

    def allows(self, step: int, training_seconds: float) -> bool:
        """Whether one more sample fits at `step`."""
        if step % AUTO_INTERVAL:
            return False
        trained = max(training_seconds - self._spent, 0)
        earned = self._share * trained
        allowed = earned + _ADVANCE_SECONDS
        if self._samples >= _FIRST_SAMPLES:
            early = _AT_ONCE_SECONDS + _PER_ROOT_SECOND * math.sqrt(trained)
            allowed = min(allowed, max(earned, early))
        # The median, since the first sample also pays for warming up.
        return self._spent + statistics.median_low(self._recent_costs) <= allowed
