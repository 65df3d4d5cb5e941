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
_MOST_CALLS, _TENSORS_PER_CALL = 8, 4
_MOST_VALUES, _LEVELS_KEPT = 2**16, 256
# Fewer levels could fit a vocabulary by chance.
_LEAST_LEVELS = 4


class Encodings:
    """What the first tensors in the first calls of a model look like."""

    def __init__(self) -> None:
        # Of the tensors that the model was given by position.
        self.dtypes: list[torch.dtype] = []
        self.one_hot_sizes: set[int] = set()
        self._levels: list[Floats] = []
        self._calls = self._room = 0

    def read(self, inputs: Iterable[object], *, is_outer: bool) -> None:
        """A module's call begins. On a device, this waits."""
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        if is_outer and self._calls < _MOST_CALLS:
            self._calls, self._room = self._calls + 1, _TENSORS_PER_CALL
            self.dtypes += [each.dtype for each in tensors]
        for tensor in [each for each in tensors if holds_floats(each) and each.ndim][: self._room]:
            self._room -= 1
            self._read_values(_first_rows(tensor))

    def has_ids_divided_by(self, divisor: int) -> bool:
        """Whether some tensor holds ids that were scaled into 0 to 1 in this way."""
        products = (each * divisor for each in self._levels)
        whole = (each.round() for each in products if np.allclose(each, each.round(), 0, 0.01))
        # Quarters are no hundredths.
        return any(np.gcd.reduce(each.astype(np.int64)) == 1 for each in whole)

    def _read_values(self, values: Floats) -> None:
        if not (values.size and values.min() >= 0 and values.max() <= 1):
            return
        levels = np.unique(values)
        if len(levels) >= _LEAST_LEVELS:
            self._levels.append(levels[:: 1 + len(levels) // _LEVELS_KEPT].copy())
        elif levels.tolist() == [0, 1]:
            size, rest = divmod(values.size, int(values.sum()))
            if not rest:
                self.one_hot_sizes.add(size)


def _first_rows(tensor: Tensor) -> Floats:
    """Whole rows, in which a one-hot encoding keeps its share of ones."""
    with outside_dispatch_modes():
        rows = tensor.detach()
        while rows.numel() > _MOST_VALUES and rows.ndim > 1:
            count = _MOST_VALUES * len(rows) // rows.numel()
            rows = rows[:count] if count else rows[0]
        return devices.as_array(rows[:_MOST_VALUES].cpu().double())
