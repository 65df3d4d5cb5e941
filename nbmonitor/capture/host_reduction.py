"""The rows of `reduction` in half the passes, for the usual large tensor on the CPU.

That is one of finite float32 or narrower values on both sides of zero, or reaching it. Its squares
fit in float64 and need no centring, and its bins can be proved right without comparing each value
with an edge.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nbmonitor.capture import columns, devices
from nbmonitor.capture.sources import Source
from nbmonitor.records import Floats, histogram_edges

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Smaller tensors are cheaper in a block with others of their size.
_MIN_ELEMENTS = 2**13
_BLOCK = 2**18
# A slot's number must fit in a byte.
_MAX_BINS = 255
# In bin widths. Added to every place, and over four times what rounding can move one, so no value
# is placed under an edge that it has reached.
_LIFT = 2.0**-40


class Scratch:
    """Two float64 buffers and one of bytes, which grow to a block."""

    def __init__(self) -> None:
        self._whole: tuple[Tensor, ...] = ()
        self._cut: tuple[Tensor, ...] = ()

    def take(self, length: int) -> tuple[Tensor, ...]:
        """The buffers' first `length` elements."""
        if not self._whole or len(self._whole[0]) < length:
            dtypes = torch.float64, torch.float64, torch.uint8
            self._whole = self._cut = tuple(
                torch.empty(length, dtype=dtype, device="cpu") for dtype in dtypes
            )
        if len(self._cut[0]) != length:
            self._cut = tuple(buffer[:length] for buffer in self._whole)
        return self._cut


def rows(
    sources: Mapping[int, Source], bins: int, scratch: Scratch
) -> tuple[list[int], list[Tensor]]:
    """The keys of the sources that could be reduced this way, and their rows."""
    found = {}
    for key, source in sources.items():
        if bins <= _MAX_BINS and _suits(source):
            low, high = map(float, source.values.aminmax())
            if low <= 0 <= high and 0 < high - low < math.inf:
                found[key] = _row(source.values, low, high, bins, scratch)
    if not found:
        return [], []
    table = np.stack(list(found.values()))
    exact = _nothing_was_lifted_over_an_edge(table[:, columns.LOW], table[:, columns.HIGH], bins)
    return np.array([*found])[exact].tolist(), [torch.from_numpy(table[exact])] * bool(exact.any())


def _suits(source: Source) -> bool:
    values, minus, zeros = source
    plain = minus is None and not zeros and values.dtype in _DTYPES
    return plain and values.numel() >= _MIN_ELEMENTS and devices.on_host(values)


def _row(values: Tensor, low: float, high: float, bins: int, scratch: Scratch) -> Floats:
    per_step = max(bins, 1) / (high - low)
    zero_place = torch.tensor(_LIFT - low * per_step, dtype=torch.float64, device="cpu")
    row = np.zeros(columns.SLOTS + (bins + 1 if bins else 0))
    count = values.numel()
    total = squares = total_abs = 0.0
    zeros = 0
    for block in values.split(_BLOCK) if count > _BLOCK else (values,):
        x, place, slots = scratch.take(block.numel())
        slot_bytes = slots.numpy()
        total += x.copy_(block).sum().item()
        squares += x.dot(x).item()
        if bins:
            torch.add(zero_place, x, alpha=per_step, out=place)
            # numpy is several times quicker than torch at this cast, and at the comparison below.
            np.copyto(slot_bytes, place.numpy(), casting="unsafe")
            row[columns.SLOTS :] += slots.bincount(minlength=bins + 1).numpy()
        total_abs += x.abs_().sum().item()
        zeros += int(np.count_nonzero(np.equal(x.numpy(), 0, out=slot_bytes.view(bool))))
    row[: columns.ZEROS_LEFT_OUT] = low, high, 1, count
    spread = total * per_step, squares * per_step**2
    row[columns.SPREAD : columns.SLOTS] = *spread, total, total_abs, count - zeros
    return row


def _nothing_was_lifted_over_an_edge(low: Floats, high: Floats, bins: int) -> NDArray[np.bool_]:
    """True where no float32 lies within reach under any edge. It is false if one is at zero."""
    edges = histogram_edges(low, high, bins)[:, 1:-1]
    nearest = edges.astype(np.float32)
    under = np.where(nearest < edges, nearest, np.nextafter(nearest, np.float32(-np.inf)))
    reach = 2 * _LIFT * (high - low) / max(bins, 1)
    return np.asarray((edges - under > reach[:, None]).all(1))
