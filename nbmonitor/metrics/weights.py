"""Counts the targets of the usual small batch with numpy, since every step needs its weight.

`Scorer.weigh` gives the same number for any batch, at several times the overhead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbmonitor.metrics.scorer import Scorer
from nbmonitor.torch_utils import devices

# On a device, one copy of so few targets costs less than counting there and copying the count.
_HOST_TARGETS, _DEVICE_TARGETS = 2**14, 256
_DTYPES = (torch.int64, torch.float32, torch.float64)

Counter = Callable[[Any], Any]


class ListedTargets(NamedTuple):
    """A few class indices, counted with those of other steps: a step's first numpy call is slow."""

    targets: list[int]
    counter: Counter

    def __float__(self) -> float:
        return float(self.counter(np.array(self.targets, np.int64)))


class SentTargets(NamedTuple):
    """Targets on their way to the host, which are counted only if `float` asks."""

    targets: Tensor
    counter: Counter

    def __float__(self) -> float:
        return float(self.counter(self.targets.cpu().numpy()))


def quick_counter(scorer: Scorer, outputs: Tensor, targets: Tensor) -> Counter | None:
    """What counts the unmasked targets of batches like this one in an array, if anything does."""
    most = _HOST_TARGETS if devices.on_host(targets) else _DEVICE_TARGETS
    if targets.numel() > most or targets.dtype not in _DTYPES:
        return None
    layout, ignored = scorer.layout, scorer.options.ignored_target
    if layout.task == "regression":
        return None if ignored is not None else lambda each: np.count_nonzero(np.isfinite(each))
    is_elementwise = layout.axis is None or layout.task == "multilabel"
    last = 1 if is_elementwise else layout.width - 1
    if ignored is not None and 0 <= ignored <= last:
        return None
    if targets.dtype == torch.int64 and (is_elementwise or targets.numel() < outputs.numel()):
        # Without a sign, a negative number is a large one.
        return lambda each: np.count_nonzero(each.view(np.uint64) <= last)
    return (lambda each: np.count_nonzero((each >= 0) & (each <= 1))) if is_elementwise else None
