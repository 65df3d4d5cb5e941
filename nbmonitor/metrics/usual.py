"""The commonest small batch, class scores and indices on the host, without torch's operators.

A training step leaves the caches cold, and then each operator takes tens of microseconds.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbmonitor.metrics.scorer import NAN_SCORES, Scorer
from nbmonitor.torch_utils import devices

_MOST_EXAMPLES = 256


class Copy(NamedTuple):
    """A batch's scores in float32, and its class indices."""

    scores: bytes
    labels: list[int]


class UsualBatches:
    """Batches of one shape in which every target counts."""

    def __init__(self, scorer: Scorer, examples: int) -> None:
        self.examples, self._width = examples, scorer.layout.width
        self._kind = (examples, self._width), torch.float32, (examples,), torch.int64
        self._classes = frozenset(range(self._width)) - {scorer.options.ignored_target}
        self._memory = ctypes.c_char * (4 * examples * self._width)

    @classmethod
    def like(cls, scorer: Scorer, outputs: Any, targets: Any) -> "UsualBatches | None":
        """Those like this batch, which has been scored, if it is a usual one."""
        if scorer.layout[:2] != ("multiclass", 1) or [*scorer.state_shapes()] != ["confusion"]:
            return None
        if type(targets) is not Tensor or not 1 < targets.numel() <= _MOST_EXAMPLES:
            return None
        usual = cls(scorer, targets.numel())
        return usual if usual.labels(outputs, targets) else None

    def labels(self, outputs: Any, targets: Any) -> list[int] | None:
        """The class indices, if this is such a batch."""
        try:
            if (
                type(outputs) is type(targets) is Tensor
                and (outputs.shape, outputs.dtype, targets.shape, targets.dtype) == self._kind
                and devices.on_host(outputs)
                and devices.on_host(targets)
                and outputs.is_contiguous()
                and outputs.data_ptr()
                and self._classes.issuperset(labels := targets.tolist())
            ):
                return labels
        except RuntimeError:
            # Nested, sparse and wrapped tensors have no such shape or memory.
            pass
        return None

    def copy(self, outputs: Any, targets: Any) -> Copy | None:
        """What `count` needs, if this is such a batch."""
        if labels := self.labels(outputs, targets):
            return Copy(self._memory.from_address(outputs.data_ptr()).raw, labels)
        return None


def count(copies: Sequence[Copy], classes: int) -> Tensor:
    """What `ClassScorer.count` gives for these batches together."""
    scores = np.frombuffer(b"".join([each.scores for each in copies]), np.float32)
    predicted = scores.reshape(-1, classes).argmax(1)
    rows = np.array([label * classes for each in copies for label in each.labels], np.int64)
    places, size = rows + predicted, classes * classes + 2
    if (is_nan := np.isnan(scores)).any():
        places[is_nan.reshape(-1, classes).any(1)] = size + NAN_SCORES
    return torch.from_numpy(np.bincount(places, minlength=size).astype(np.int64, copy=False))
