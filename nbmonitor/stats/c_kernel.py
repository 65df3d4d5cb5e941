"""Calls the kernel in kernel.c, for plain floating-point tensors on the CPU."""

import importlib
import importlib.util
import math
import operator
from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbmonitor.records import Floats
from nbmonitor.stats.flatten import PLAIN_TYPES, FlatValues
from nbmonitor.torch_utils import devices

# Installing without a compiler leaves it out.
_NAME = "nbmonitor.stats._kernel"
_kernel: Any = importlib.import_module(_NAME) if importlib.util.find_spec(_NAME) else None
IS_BUILT = _kernel is not None
USES_AVX2: bool = IS_BUILT and _kernel.has_avx2()

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}
_dtype = operator.attrgetter("dtype")


def takes(source: FlatValues) -> bool:
    """Whether the values are numbers side by side in memory, as a subclass's need not be."""
    values, minus = source.values, source.minus
    if minus is not None and not (_is_plain(minus) and minus.dtype == values.dtype):
        return False
    return _is_plain(values) and (minus is None or minus.numel() == values.numel())


def row(source: FlatValues, bins: int) -> bytes:
    """Its row, in float64."""
    values, minus = source.values, 0 if source.minus is None else source.minus.data_ptr()
    low, high = source.range or (math.nan, math.nan)
    return _kernel.reduce(  # type: ignore[no-any-return]
        values.data_ptr(), minus, values.numel(), _DTYPES[values.dtype], bins, low, high, USES_AVX2
    )


def norms(tensors: list[Tensor]) -> Floats | None:
    """The L2 norm of each. None unless all are plain and contiguous."""
    # No loop in Python, since this runs at every step.
    if {*map(type, tensors)} != {Tensor} or not all(map(devices.on_host, tensors)):
        return None
    try:
        table = [*map(Tensor.data_ptr, tensors)]
        if not (all(table) and all(map(Tensor.is_contiguous, tensors))):
            return None
        table += (*map(Tensor.numel, tensors), *map(_DTYPES.__getitem__, map(_dtype, tensors)))
    except (RuntimeError, KeyError):  # A sparse one has no address.
        return None
    return np.frombuffer(_kernel.norms(array("q", table).tobytes(), USES_AVX2))


def _is_plain(tensor: Tensor) -> bool:
    if (
        type(tensor) not in PLAIN_TYPES
        or tensor.dtype not in _DTYPES
        or not devices.on_host(tensor)
        or tensor.layout is not torch.strided
        or tensor.is_nested
        or not tensor.is_contiguous()
        or tensor.is_neg()
    ):
        return False
    # A tensor whose memory has been freed, as FSDP does, keeps its shape.
    needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
    return bool(tensor.data_ptr()) and tensor.untyped_storage().nbytes() >= needed
