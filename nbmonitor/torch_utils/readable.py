"""Which of the user's values can be computed with."""

from typing import Any

import torch
from torch import Tensor

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_NUMBERS = _FLOATS | {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_VALUES = _NUMBERS | {torch.bool}


def is_readable(value: Any) -> bool:
    """Whether it is an ordinary tensor that holds real numbers along some axis."""
    return _is_ordinary(value) and value.dtype in _NUMBERS and value.ndim > 0 and value.numel() > 0


def holds_values(value: Any) -> bool:
    """Whether it is an ordinary tensor with at least one real number or truth value."""
    return _is_ordinary(value) and value.dtype in _VALUES and value.numel() > 0


def holds_floats(value: Any) -> bool:
    """Whether it is an ordinary floating-point tensor, of any shape."""
    return _is_ordinary(value) and value.dtype in _FLOATS


def _is_ordinary(value: Any) -> bool:
    is_dense = type(value) is Tensor and value.layout is torch.strided
    return is_dense and not (value.is_nested or value.is_meta)
