"""What the families of metrics share: a batch becomes counts, and counts are merged.

Counts are one flat tensor, so that they cost one operator to merge and one transfer to read. Each
scorer names its parts in `state_shapes`.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from nbmonitor.metrics.evaluation import Evaluation
from nbmonitor.metrics.layout import Layout, holds_indices, same_but_for_ones, shape_error
from nbmonitor.records import Floats, Ints

# Every scorer's counts end with these two.
NAN_SCORES, INVALID_TARGETS = -2, -1


class Scorer(ABC):
    """Scores one output head, on the outputs' device and without waiting for it."""

    def __init__(self, options: Evaluation, layout: Layout) -> None:
        self.options, self.layout = options, layout

    @abstractmethod
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each part of the counts, in order."""

    @abstractmethod
    def count(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        """One batch's counts."""

    @abstractmethod
    def compute(self, state: dict[str, Floats]) -> dict[str, float]:
        """Every metric of the family; none if nothing was counted."""

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        """The counts of both together, in a new tensor."""
        return first + (second if second.device == first.device else second.to(first.device))

    def state(self, counts: Tensor) -> dict[str, Tensor]:
        """Views of the parts of `counts`, by name."""
        shapes = self.state_shapes()
        parts = counts[:NAN_SCORES].split([math.prod(shape) for shape in shapes.values()])
        return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def metrics(self, counts: Tensor) -> dict[str, float]:
        """The chosen metrics, from counts on the host."""
        names = self.options.metric_names
        # A NaN score is no prediction, though argmax would make it one.
        if counts.numpy()[NAN_SCORES]:
            return dict.fromkeys(names, math.nan)
        state = self.state(counts).items()
        found = self.compute({name: part.numpy().astype(np.float64) for name, part in state})
        return {name: found[name] for name in names if name in found}

    def confusion(self, counts: Tensor) -> Ints | None:
        """The confusion matrix with a row for each true class, where one is kept."""
        matrix = self.state(counts).get("confusion")
        return None if matrix is None or counts.numpy()[NAN_SCORES] else matrix.numpy()

    def check_targets(self, counts: Tensor) -> None:
        """Raise if any target was out of range. This waits for the device."""
        if number := int(counts.cpu().numpy()[INVALID_TARGETS]):
            last = self.layout.width - 1 if self.layout.task == "multiclass" else 1
            raise ValueError(
                f"targets has {number} values outside 0..{last}. Leave them out with mask= or "
                "Evaluation(ignore_index=...), or check the task and the number of outputs."
            )

    def _check_width(self, outputs: Tensor, targets: Tensor, axis: int) -> None:
        if outputs.ndim <= max(axis, 0) or outputs.shape[axis] != self.layout.width:
            fix = f"As in the first batch, axis {axis} of outputs must have {self.layout.width}."
            raise shape_error(outputs, targets, fix)

    def _columns(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> list[Tensor]:
        """Outputs, targets and the mask, of one shape, each as (examples, columns)."""
        if not same_but_for_ones(outputs, targets):
            raise shape_error(outputs, targets, f"For {self.layout.task} they need the same shape.")
        targets, axis = targets.reshape(outputs.shape), self.layout.axis
        if axis is not None:
            self._check_width(outputs, targets, axis)
        if mask is None:
            keep = torch.ones_like(targets, dtype=torch.bool)
        elif axis is not None and holds_indices(outputs, mask, axis):
            keep = mask.reshape(outputs.narrow(axis, 0, 1).shape).expand(outputs.shape)
        else:
            keep = spread_mask(mask, targets)
        width = self.layout.width
        return [
            part.reshape(-1, 1) if axis is None else part.movedim(axis, -1).reshape(-1, width)
            for part in (outputs, targets, keep)
        ]


def spread_mask(mask: Tensor, like: Tensor) -> Tensor:
    """`mask` in the shape of `like`. It may cover only the leading axes."""
    if same_but_for_ones(mask, like):
        return mask.reshape(like.shape)
    if mask.ndim and mask.shape == like.shape[: mask.ndim]:
        return mask.reshape(*mask.shape, *[1] * (like.ndim - mask.ndim)).expand(like.shape)
    raise ValueError(
        f"mask of shape {tuple(mask.shape)} does not fit targets of shape {tuple(like.shape)}. "
        "Pass one value for each target, or for each example."
    )
