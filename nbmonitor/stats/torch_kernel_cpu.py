"""The torch kernel's way with a large, finite tensor on the CPU, several times as fast as blocks.

There it is free to look at values, so nothing is packed or masked, and only the values next to an
edge are compared with it. numpy works on the tensor's own memory, as its calls cost less.
"""

import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbmonitor.records import Floats, histogram_edges
from nbmonitor.stats.flatten import FlatValues
from nbmonitor.torch_utils import devices

_FEWEST, _BLOCK, _WIDTH = 2**13, 2**18, 2**9
# A place is a bin's number with binary digits after the point, in 16 bits.
_MOST_BINS, _BITS = 64, 9
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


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
    low, high, sums = math.inf, -math.inf, np.zeros(4)
    for x, spare, *_, flags in _blocks(source):
        low, high = min(low, float(x.min())), max(high, float(x.max()))
        non_zero = int(np.count_nonzero(np.not_equal(x, 0, out=flags)))
        sums += (
            non_zero,
            _sum("ij->i", x),
            _sum("ij->i", np.abs(x, out=spare)),
            _sum("ij,ij->i", x, x),
        )
    mean, mean_abs, mean_square = sums[1:] / count
    # Beyond these, float32's squares overflow or vanish, or the mean cancels their digits.
    if not (1e-14 < high - low < 1e14 and mean**2 < 0.8 * mean_square):
        return None
    found = [low, high, count, 0, sums[0], mean, mean_abs, math.sqrt(mean_square - mean**2)]
    edges = histogram_edges(np.array(low), np.array(high), bins)
    return np.concatenate([found, _histogram(source, edges)[:bins] if bins else []]).tobytes()


def _blocks(source: FlatValues) -> Iterator[list[Any]]:
    """Each block's values in float32, and the spare buffers."""
    for start in range(0, source.values.numel(), _BLOCK):
        x = devices.as_array(source.values[start : start + _BLOCK].float())
        first, *spare = (each[: len(x)] for each in _scratch.buffers)
        if source.minus is not None:
            x = np.subtract(
                x, devices.as_array(source.minus[start : start + _BLOCK].float()), out=first
            )
        yield [x, *spare]


def _sum(formula: str, *factors: Any) -> float:
    """Short stretches in float32, and those in float64."""
    whole = len(factors[0]) // _WIDTH * _WIDTH
    total = np.einsum(formula, *(each[:whole].reshape(-1, _WIDTH) for each in factors)).sum(
        dtype=float
    )
    if whole < len(factors[0]):
        total += np.einsum(formula, *(each[None, whole:] for each in factors))[0]
    return float(total)


def _histogram(source: FlatValues, edges: Floats) -> Floats:
    bins, slots = len(edges) - 1, _MOST_BINS + 1
    # Stretched by more than float32's rounding, so no value falls short of an edge it has reached.
    scale = np.float32((bins << _BITS) / (edges[-1] - edges[0]) * (1 + 2.0**-20))
    limits, counts = np.append(edges[:-1], np.inf), np.zeros(slots)
    for x, places, fixed, lowest, flags in _blocks(source):
        np.multiply(np.subtract(x, np.float32(edges[0]), out=places), scale, out=places)
        np.copyto(fixed, places, casting="unsafe")
        # Just above an edge other than the first: no digit is set after the point, but one before.
        np.equal(np.multiply(fixed, 1 << 16 - _BITS, out=lowest), 0, out=flags)
        near = np.logical_and(flags, fixed != 0, out=flags).nonzero()[0]
        fixed >>= _BITS
        fixed[near] -= x[near] < limits[fixed[near]]
        # Counting is the slowest part, so one count stands for two values.
        half = len(x) // 2
        pairs = np.multiply(fixed[:half], slots, out=lowest[:half])
        pairs += fixed[half : 2 * half]
        square = torch.from_numpy(pairs.view("i2")).bincount(minlength=slots**2).numpy()
        counts += square.reshape(slots, slots).sum(0) + square.reshape(slots, slots).sum(1)
        counts[fixed[-1]] += len(x) % 2
    return counts
