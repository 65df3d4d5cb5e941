"""The torch kernel's way with a large, finite tensor on the CPU, several times as fast as blocks.

There it is free to look at values, so nothing is packed or masked, and only the values next to an
edge are compared with it. numpy works on the tensor's own memory, as its calls cost less.
"""

import functools
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbmonitor.records import Floats
from nbmonitor.stats.flatten import FlatValues
from nbmonitor.torch_utils import devices

_FEWEST, _BLOCK, _WIDTH = 2**13, 2**18, 2**9
# A place is a bin's number with binary digits after the point, in 16 bits.
_MOST_BINS, _BITS = 64, 9
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ONES = np.ones((_WIDTH, 1), np.float32)


class _Scratch(threading.local):
    """Memory for one block. New memory costs as much as a pass over it."""

    @functools.cached_property
    def buffers(self) -> list[Any]:
        return [np.empty(_BLOCK, dtype) for dtype in ("f4", "f4", "u2", "u2", bool)]


_scratch = _Scratch()


@np.errstate(all="ignore")
def row(source: FlatValues, bins: int) -> bytes | None:
    """Its row in float64, or None if it is no such tensor."""
    values, count = source.values, source.values.numel()
    if type(values) is not Tensor or values.dtype not in _DTYPES or not devices.on_host(values):
        return None
    if count < _FEWEST or bins > _MOST_BINS or source.range:
        return None
    low, high, non_zero, total, total_abs, squares = math.inf, -math.inf, 0, 0.0, 0.0, 0.0
    # A lone block is made once.
    blocks = [*_blocks(source)] if count <= _BLOCK else None
    for x, spare, _, _, flags in blocks or _blocks(source):
        low, high = min(low, float(x.min())), max(high, float(x.max()))
        non_zero += int(np.count_nonzero(np.not_equal(x, 0, out=flags)))
        total, squares = total + _dot(x, None), squares + _dot(x, x)
        total_abs += _dot(np.abs(x, out=spare), None)
    mean, mean_abs, mean_square = total / count, total_abs / count, squares / count
    # Beyond these, float32's squares overflow or vanish, or the mean cancels their digits.
    if not (1e-14 < high - low < 1e14 and mean * mean < 0.8 * mean_square):
        return None
    found = low, high, count, 0, non_zero, mean, mean_abs, math.sqrt(mean_square - mean * mean)
    counts = _histogram(blocks or _blocks(source), low, high, bins).tobytes() if bins else b""
    return np.array(found).tobytes() + counts


def _blocks(source: FlatValues) -> Iterator[list[Any]]:
    """Each block's values in float32, and the spare buffers."""
    for start in range(0, source.values.numel(), _BLOCK):
        x = _block(source.values, start)
        first, *spare = [each[: len(x)] for each in _scratch.buffers]
        if source.minus is not None:
            x = np.subtract(x, _block(source.minus, start), out=first)
        yield [x, *spare]


def _block(values: Tensor, start: int) -> Any:
    values = values[start : start + _BLOCK] if values.numel() > _BLOCK else values
    return devices.as_array(values.float())


def _dot(x: Any, y: Any | None) -> float:
    """With ones if there is no `y`. Short stretches in float32, and those in float64."""
    whole = len(x) // _WIDTH * _WIDTH
    columns = _ONES if y is None else y[:whole].reshape(-1, _WIDTH, 1)
    total = float(np.matmul(x[:whole].reshape(-1, 1, _WIDTH), columns).sum(dtype=float))
    if whole < len(x):
        total += float(x[whole:] @ (_ONES[: len(x) - whole, 0] if y is None else y[whole:]))
    return total


def _histogram(blocks: Iterable[list[Any]], low: float, high: float, bins: int) -> Floats:
    slots = _MOST_BINS + 1
    # Stretched by more than float32's rounding, so no value falls short of an edge it has reached.
    scale = np.float32((bins << _BITS) / (high - low) * (1 + 2.0**-20))
    # Those of `histogram_edges`, but the last bin takes in the highest value.
    edges, counts = np.arange(bins + 1) * ((high - low) / bins) + low, np.zeros(slots)
    edges[-1] = np.inf
    for x, places, fixed, lowest, flags in blocks:
        np.multiply(np.subtract(x, np.float32(low), out=places) if low else x, scale, out=places)
        np.copyto(fixed, places, casting="unsafe")
        # Just above an edge, no digit is set after the point.
        np.equal(np.bitwise_and(fixed, (1 << _BITS) - 1, out=lowest), 0, out=flags)
        if not low:
            # Nothing lies under the first edge, and after a ReLU half of the values are on it.
            flags &= fixed != 0
        near = flags.nonzero()[0]
        fixed >>= _BITS
        found = fixed[near]
        fixed[near] = found - (x[near] < edges.take(found))
        # Counting is the slowest part, so one count stands for two values.
        half = len(x) // 2
        pairs = np.multiply(fixed[:half], slots, out=lowest[:half])
        pairs += fixed[half : 2 * half]
        square = torch.from_numpy(pairs.view("i2")).bincount(minlength=slots**2).numpy()
        square = square.reshape(slots, slots)
        counts += (square + square.T).sum(0)
        counts[fixed[-1]] += len(x) % 2
    return counts[:bins]
