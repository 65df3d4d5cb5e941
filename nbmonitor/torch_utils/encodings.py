"""Recognises tokens among a model's inputs, in each form that a loop may give them."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from nbmonitor.records import Floats
from nbmonitor.torch_utils import devices
from nbmonitor.torch_utils.internals import outside_dispatch_modes
from nbmonitor.torch_utils.readable import holds_floats

# An encoding may be made inside the model, and a trial call may come ahead of the first batch.
_MOST_CALLS, _TENSORS_PER_CALL, _MOST_VALUES = 8, 4, 2**16
# Fewer distinct values could be evenly spaced by chance. Rounding moves each by part of a gap.
_LEAST_LEVELS, _ROUNDING = 8, 0.2


class Encodings:
    """What the first tensors in the first calls of a model look like."""

    def __init__(self) -> None:
        self.calls = self._room = 0
        self.saw_tensors = False
        # Of the tensors that the model was given by position.
        self.dtypes: set[torch.dtype] = set()
        # The sizes of the vocabularies whose scaled ids the tensors may hold.
        self.id_counts: set[int] = set()
        self._flags: list[np.ndarray] = []

    def read(self, inputs: Iterable[object], *, is_outer: bool) -> None:
        """A module's call begins. On a device, this waits."""
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        self.saw_tensors |= bool(tensors)
        if is_outer and self.calls < _MOST_CALLS:
            self.calls, self._room = self.calls + 1, _TENSORS_PER_CALL
            self.dtypes.update(each.dtype for each in tensors)
        for tensor in [each for each in tensors if holds_floats(each) and each.ndim][: self._room]:
            self._room -= 1
            values = _first_rows(tensor)
            levels = np.unique(values)
            if np.array_equal(levels, (0, 1)):
                self._flags.append(values.astype(bool))
            self.id_counts |= _id_counts(levels)

    def has_one_hot(self, size: int) -> bool:
        """Whether a tensor is made of one-hot vectors of this size, and padding of zeros."""
        for flags in self._flags:
            if flags.shape[1:2] == (size,) and flags.sum(1).max() == 1:
                return True
            # A window's vectors may lie side by side.
            if flags.shape[-1] % size == 0:
                hot = flags.reshape(*flags.shape[:-1], -1, size).sum(-1)
                if hot.max() == 1 and hot.all(-1).any():
                    return True
        return False


def _id_counts(levels: Floats) -> set[int]:
    """How many ids there may be, if these sorted values lie on evenly spaced places."""
    if len(levels) < _LEAST_LEVELS or not np.isfinite(levels).all():
        return set()
    with np.errstate(all="ignore"):
        gaps = np.diff(levels)
        steps = (gaps / gaps.min()).round()
        gap = gaps.sum() / steps.sum()
        if not (abs(gaps / gap - steps) < _ROUNDING).all():
            return set()
    # Ids that were divided by their number show it, even if most of them do not occur.
    are_divided = levels[0] >= 0 and levels[-1] <= 1 and gap > np.finfo(np.float32).eps
    return {int(steps.sum()) + 1, *([round(1 / gap)] if are_divided else [])}


def _first_rows(tensor: Tensor) -> Floats:
    """Whole rows, so that one-hot vectors stay whole."""
    with outside_dispatch_modes():
        rows = tensor.detach()
        while rows.numel() > _MOST_VALUES and rows.ndim > 1:
            count = _MOST_VALUES * len(rows) // rows.numel()
            rows = rows[:count] if count else rows[0]
        return devices.as_array(rows[:_MOST_VALUES].cpu().double())
