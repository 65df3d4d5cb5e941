"""What is due at a step."""

import numbers
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Literal

AUTO_INTERVAL = 10
# Spent on tensor samples beyond the budget, once, so that short runs are well covered.
_ALLOWANCE_SECONDS = 0.5
# The rest of it comes bit by bit, or a short run's samples would all lie at its start.
_RELEASED_AT_ONCE, _RELEASE_SECONDS = 0.4, 10.0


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


class Budget:
    """Places automatic tensor samples so that they stay within a share of the training time."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._spent = 0.0
        self._recent_costs: deque[float] = deque([0.0], maxlen=3)

    def charge(self, seconds: float) -> None:
        """Count the time that a sample took."""
        self._spent += seconds
        self._recent_costs.append(seconds)

    def allows(self, step: int, training_seconds: float) -> bool:
        """Whether one more sample fits at `step`."""
        if step % AUTO_INTERVAL:
            return False
        trained = max(training_seconds - self._spent, 0)
        released = _RELEASED_AT_ONCE + (1 - _RELEASED_AT_ONCE) * min(trained / _RELEASE_SECONDS, 1)
        # The median, since the first sample also pays for warming up.
        expected = statistics.median_low(self._recent_costs)
        return self._spent + expected <= _ALLOWANCE_SECONDS * released + self._share * trained
