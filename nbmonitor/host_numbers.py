"""Reads the numbers that the user passes, of any array library, without importing one."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from nbmonitor.records import MAX_STEP

T = TypeVar("T")

# The names under which a dict of losses may hold its own total, the likeliest first.
_TOTALS = ("total", "total_loss", "loss")


def host_number(argument: str, value: Any) -> float:
    """A real number, or an array of one. This waits for an array's device."""
    if isinstance(value, numbers.Real | np.bool_):
        return float(value)
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise TypeError(
            f"{argument} must be a number or a one-element tensor, not {type(value).__name__}."
        )
    if math.prod(value.shape) == 1:
        number = (value if hasattr(value, "item") else np.asarray(value)).item()
        if isinstance(number, numbers.Real):
            return float(number)
    raise ValueError(
        f"{argument} must be one real number (a scalar), but has shape {tuple(value.shape)} "
        f"and dtype {value.dtype}. Reduce it first, for example with .mean()."
    )


def read_step(step: Any) -> int:
    """A step of the user's own."""
    number: Any = step if isinstance(step, numbers.Integral) else host_number("step", step)
    if not abs(number) <= MAX_STEP or number % 1:
        raise ValueError(
            f"step must be a whole number between -2**53 and 2**53, not {step!r}. To draw "
            "against fractions, such as epochs, log them as a series and choose it as the x axis."
        )
    return int(number)


def read_losses(loss: object, read: Callable[[str, Any], T]) -> dict[str, T]:
    """Losses by name; a lone one, or a dict's own total, is "total"."""
    if not isinstance(loss, Mapping):
        return {"total": read("loss", loss)}
    total = next(filter(loss.__contains__, _TOTALS), "total")
    return {
        "total" if name == total else name: read(f"loss[{name!r}]", value)
        for name, value in loss.items()
    }


def read_batch_size(batch_size: Any, read: Callable[[str, Any], T]) -> T:
    """The size that the user gave, such as a count of tokens."""
    size = read("batch_size", batch_size)
    if isinstance(size, float) and not 0 <= size < math.inf:
        raise ValueError(f"batch_size is {batch_size!r}. Pass the number of examples, 0 or more.")
    return size
