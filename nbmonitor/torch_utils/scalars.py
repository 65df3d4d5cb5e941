"""Reads the numbers that the user passes for a batch: losses, logged values and its size."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.nested import children

# A number, or a one-element tensor on its way to the host.
Value = float | Tensor

_ARRAYS = (Tensor, np.ndarray)
# A container of more is itself the batch, and its items are examples.
_MAX_FIELDS = 8


def read_number(argument: str, value: object, transfers: Transfers) -> Value:
    """A Python, numpy or torch scalar, detached at once and without waiting for its device."""
    if isinstance(value, Tensor):
        if value.numel() == 1 and not value.is_complex():
            return transfers.number(value)
    elif isinstance(value, numbers.Real | np.bool_):
        return float(value)
    elif isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    if isinstance(value, _ARRAYS):
        raise ValueError(
            f"{argument} must be one real number (a scalar), but has shape {tuple(value.shape)} "
            f"and dtype {value.dtype}. Reduce it first, for example with .mean()."
        )
    raise TypeError(
        f"{argument} must be a number or a one-element tensor, not {type(value).__name__}."
    )


def read_losses(loss: object, transfers: Transfers) -> dict[str, Value]:
    """Losses by name; a lone one is "total"."""
    if isinstance(loss, Tensor) or not isinstance(loss, Mapping):
        return {"total": read_number("loss", loss, transfers)}
    return {name: read_number(f"loss[{name!r}]", value, transfers) for name, value in loss.items()}


def read_batch_size(batch_size: Any, transfers: Transfers) -> Value:
    """The size that the user gave, such as a count of tokens."""
    size = read_number("batch_size", batch_size, transfers)
    if isinstance(size, float) and not 0 <= size < float("inf"):
        raise ValueError(f"batch_size is {batch_size!r}. Pass the number of examples, 0 or more.")
    return size


def leading_size(value: object, depth: int = 3) -> int | None:
    """The length of the first tensor or array in a batch, if it has one."""
    if isinstance(value, _ARRAYS):
        return int(value.shape[0]) if value.ndim else None
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    fields = children(value) if depth else None
    if not fields or len(fields) > _MAX_FIELDS:
        return None
    sizes = {leading_size(field, depth - 1) for field in fields.values()} - {None}
    return sizes.pop() if len(sizes) == 1 else None
