"""What the families of metrics share: a batch becomes counts, and counts are merged.

Counts are one flat tensor, so that they cost one operator to merge and one transfer to read. Each
scorer names its parts in `state_shapes`.
"""

import functools
import math
from abc import ABC, abstractmethod
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from nbmonitor.metrics.alignment import Aligned, align, pieces
from nbmonitor.metrics.evaluation import Evaluation
from nbmonitor.metrics.layout import Layout
from nbmonitor.records import Floats, Ints
from nbmonitor.torch_utils import devices

# Every scorer's counts end with these two.
NAN_SCORES, INVALID_TARGETS = -2, -1

_Array = TypeVar("_Array", Tensor, Floats)


class Judged(NamedTuple):
    """A value for each target. `loss` is its cross-entropy, or a regression's absolute error."""

    target: Tensor
    prediction: Tensor
    confidence: Tensor
    loss: Tensor


class Baseline(NamedTuple):
    """The commonest class or the mean, if there is one, and the metrics of always guessing it."""

    guess: float | None
    results: dict[str, float]


class Scorer(ABC):
    """Scores one output head, on the outputs' device and without waiting for it."""

    def __init__(self, options: Evaluation, layout: Layout) -> None:
        self.options, self.layout = options, layout

    @abstractmethod
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each part of the counts, in order."""

    @abstractmethod
    def count_piece(self, piece: Aligned) -> Tensor:
        """The counts of a batch, or of a part of a large one."""

    @abstractmethod
    def counted(self, piece: Aligned) -> Tensor:
        """Which targets count: those that are neither masked, ignored, missing nor invalid."""

    @abstractmethod
    def compute(self, state: dict[str, Floats]) -> dict[str, float]:
        """Every metric of the family; none if nothing was counted."""

    @abstractmethod
    def judge(self, piece: Aligned) -> Judged:
        """In the shape of `counted`. What does not count may have any value."""

    @abstractmethod
    def baseline(self, state: dict[str, Floats]) -> Baseline:
        """That of a state in which something was counted."""

    def resolved(self, counts: Tensor) -> tuple["Scorer", Tensor]:
        """The scorer that reads these counts on the host, and its part of them."""
        return self, counts

    def count(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        """One batch's counts."""
        parts = pieces(align(self.layout, outputs, targets, mask), self.layout.axis)
        return functools.reduce(self.merge, map(self.count_piece, parts))

    def weigh(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        """How many of a batch's targets count, which is what its loss is the mean over."""
        parts = pieces(align(self.layout, outputs, targets, mask), self.layout.axis)
        return functools.reduce(Tensor.add, (self.counted(part).sum() for part in parts))

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        """The counts of both together, in a new tensor."""
        return first + (second if second.device == first.device else second.to(first.device))

    def state(self, counts: _Array) -> dict[str, _Array]:
        """Views of the parts of `counts`, by name."""
        parts, end = {}, 0
        for name, shape in self.state_shapes().items():
            start, end = end, end + math.prod(shape)
            parts[name] = counts[start:end].reshape(shape)
        return parts

    def metrics(self, counts: Tensor) -> dict[str, float]:
        """The chosen metrics, from counts on the host."""
        names = self.options.metric_names
        # A NaN score is no prediction, though argmax would make it one.
        if (values := counts.numpy().astype(np.float64))[NAN_SCORES]:
            return dict.fromkeys(names, math.nan)
        found = self.compute(self.state(values))
        return {name: found[name] for name in names if name in found}

    def confusion(self, counts: Tensor) -> Ints | None:
        """The confusion matrix with a row for each true class, where one is kept."""
        matrix = self.state(counts).get("confusion")
        return None if matrix is None or counts.numpy()[NAN_SCORES] else matrix.numpy()

    def check_targets(self, counts: Tensor) -> None:
        """Raise if any target was invalid. This waits for the device."""
        if number := int(counts.cpu().numpy()[INVALID_TARGETS]):
            raise self._invalid(number)

    def take_invalid(self, counts: Tensor) -> ValueError | None:
        """The error for invalid targets, once, if it can be had without a wait."""
        if not devices.on_host(counts) or not (number := int(counts.numpy()[INVALID_TARGETS])):
            return None
        counts.numpy()[INVALID_TARGETS] = 0
        return self._invalid(number)

    def _invalid(self, number: int) -> ValueError:
        last = self.layout.width - 1 if self.layout.task == "multiclass" else 1
        what = "infinite values" if self.layout.task == "regression" else None
        return ValueError(
            f"targets has {number} {what or f'values outside 0..{last}'}, which cannot be scored. "
            "Leave them out with mask= or Evaluation(ignore_index=...), or check the task and the "
            "number of outputs."
        )

    def _wanted(self, targets: Tensor, mask: Tensor | None) -> Tensor:
        """Which targets are neither masked, ignored nor NaN."""
        if targets.is_floating_point():
            wanted = ~targets.isnan()
            if (ignored := self.options.ignored_target) is not None:
                wanted &= targets != ignored
        elif (ignored := self.options.ignored_target) is not None:
            wanted = widened(targets) != ignored
        else:
            wanted = torch.ones_like(targets, dtype=torch.bool)
        return wanted if mask is None else wanted & mask

    def _columns(self, *parts: Tensor) -> list[Tensor]:
        """Tensors of the outputs' shape, each as (examples, columns)."""
        axis, width = self.layout.axis, self.layout.width
        return [
            part.reshape(-1, 1) if axis is None else part.movedim(axis, -1).reshape(-1, width)
            for part in parts
        ]


def widened(targets: Tensor) -> Tensor:
    """Integers as int64: in uint8, the default ignore_index would wrap around to class 156."""
    return targets if targets.is_floating_point() else targets.long()
