"""The rows of `reduction` in half the passes, for the usual large tensor on the CPU.

That is one of finite float32 or narrower values on both sides of zero, or reaching it. Its squares
fit in float64 and need no centring, and its bins can be proved right without comparing each value
with an edge.
"""

import math
import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nbmonitor.records import Floats, Ints, histogram_edges
from nbmonitor.stats import columns
from nbmonitor.stats.flatten import FlatValues

_BLOCK = 2**18
_MAX_VIEWS = 64
# A slot's number must fit in a byte.
_MAX_BINS = 255
# In bin widths. Added to every place, and over four times what rounding can move one, so no value
# is placed under an edge that it has reached.
_LIFT = 2.0**-40


class _Buffers(NamedTuple):
    """Each as a tensor and an array, since numpy compares and casts several times faster."""

    wide: Tensor
    places: Tensor
    slots: Tensor
    places_array: Floats
    slots_array: NDArray[np.uint8]


class _Scratch(threading.local):
    """Memory for one block, 4 MB at most, and its views. New ones cost as much as a pass."""

    def __init__(self) -> None:
        self._memory: list[Tensor] = []
        self._views: dict[int, _Buffers] = {}

    def take(self, length: int) -> _Buffers:
        if length in self._views:
            return self._views[length]
        if not self._memory or len(self._memory[0]) < length:
            dtypes = torch.float64, torch.float64, torch.uint8
            self._memory = [torch.empty(length, dtype=each, device="cpu") for each in dtypes]
            self._views.clear()
        elif len(self._views) >= _MAX_VIEWS:
            self._views.clear()
        wide, places, slots = (buffer[:length] for buffer in self._memory)
        self._views[length] = _Buffers(wide, places, slots, places.numpy(), slots.numpy())
        return self._views[length]


_scratch = _Scratch()


def rows(sources: Mapping[int, FlatValues], bins: int) -> tuple[list[int], list[Tensor]]:
    """The keys of the sources that could be reduced this way, and their rows."""
    found = {}
    for key, source in sources.items():
        if bins <= _MAX_BINS and source.minus is None:
            low, high = map(float, source.values.aminmax())
            if low <= 0 <= high and 0 < high - low < math.inf:
                found[key] = _row(source.values, low, high, bins)
    if not found:
        return [], []
    table = np.stack(list(found.values()))
    exact = _nothing_was_lifted_over_an_edge(table[:, columns.LOW], table[:, columns.HIGH], bins)
    return np.array([*found])[exact].tolist(), [torch.from_numpy(table[exact])] * bool(exact.any())


def _row(values: Tensor, low: float, high: float, bins: int) -> Floats:
    per_step = max(bins, 1) / (high - low)
    zero_place = torch.from_numpy(np.array(_LIFT - low * per_step))
    row = np.zeros(columns.row_length(bins))
    count = values.numel()
    total = squares = total_abs = 0.0
    zeros = 0
    for block in values.split(_BLOCK) if count > _BLOCK else (values,):
        wide, places, slots, places_array, slots_array = _scratch.take(block.numel())
        is_zero = np.equal(block.float().numpy(), 0, out=slots_array.view(bool))
        zeros += int(np.count_nonzero(is_zero))
        total += wide.copy_(block).sum().item()
        squares += wide.dot(wide).item()
        if bins:
            torch.add(zero_place, wide, alpha=per_step, out=places)
            np.copyto(slots_array, places_array, casting="unsafe")
            row[columns.SLOTS :] += _count(slots, bins + 1)
        total_abs += wide.abs_().sum().item()
    row[: columns.ZEROS_LEFT_OUT] = low, high, 1, count
    spread = total * per_step, squares * per_step**2
    row[columns.SPREAD : columns.SLOTS] = *spread, total, total_abs, count - zeros
    return row


def _count(slots: Tensor, size: int) -> Ints:
    """Two bytes at a time, where they far outnumber the table of pairs."""
    if size > 128 or slots.numel() % 2 or slots.numel() < 8 * 256 * size:
        return np.asarray(slots.bincount(minlength=size).numpy())
    pairs = slots.view(torch.int16).bincount(minlength=256 * size).numpy()
    pairs = pairs.reshape(size, 256)[:, :size]
    return np.asarray(pairs.sum(0) + pairs.sum(1))


def _nothing_was_lifted_over_an_edge(low: Floats, high: Floats, bins: int) -> NDArray[np.bool_]:
    """True where no float32 lies within reach under any edge. It is false if one is at zero."""
    edges = histogram_edges(low, high, bins)[:, 1:-1]
    nearest = edges.astype(np.float32)
    under = np.where(nearest < edges, nearest, np.nextafter(nearest, np.float32(-np.inf)))
    reach = 2 * _LIFT * (high - low) / max(bins, 1)
    return np.asarray((edges - under > reach[:, None]).all(1))
