"""Tells a spike from a series' usual ups and downs, one value at a time."""

import math
from collections import deque

_WINDOW, _WARM_UP = 50, 20
# How far above the median a spike is, in units of the distance to the highest recent value.
_FACTOR = 4.0


class SpikeDetector:
    """A spike is also `ratio` times the median. The monitor and the diagnosis each run one."""

    def __init__(self, ratio: float) -> None:
        self._ratio = ratio
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._unseen, self._limit, self.usual = _WARM_UP, math.inf, math.nan

    def is_spike(self, value: float) -> bool:
        """Take the next finite value."""
        if value > self._limit:
            return True
        self._recent.append(value)
        self._unseen -= 1
        if not self._unseen:
            ordered, self._unseen = sorted(self._recent), 10
            self.usual = usual = ordered[len(ordered) // 2]
            self._limit = usual + max(
                _FACTOR * (ordered[-1] - usual), (self._ratio - 1) * abs(usual)
            )
        return False


def loss_spikes() -> SpikeDetector:
    """For `loss/total`."""
    return SpikeDetector(2.0)


def gradient_spikes() -> SpikeDetector:
    """For `gradient_norm/before_clipping`."""
    return SpikeDetector(8.0)
