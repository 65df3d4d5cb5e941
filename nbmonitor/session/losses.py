"""Means of losses over batches."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

# One batch's losses by name, and its size if that is known.
Batch = tuple[Mapping[str, SupportsFloat], SupportsFloat | None]


class LossSum(NamedTuple):
    """One loss over some batches. `weight` is NaN if any batch's size is unknown."""

    weighted: float = 0.0
    weight: float = 0.0
    plain: float = 0.0
    batches: int = 0


def add_batches(earlier: Mapping[str, LossSum], batches: Iterable[Batch]) -> dict[str, LossSum]:
    """New sums by name, with more batches."""
    sums: dict[str, Any] = dict(earlier)
    for losses, given_size in batches:
        size = math.nan if given_size is None else float(given_size)
        # An empty batch's mean loss is NaN, and says nothing.
        for name, given in losses.items() if size else ():
            value, (weighted, weight, plain, count) = float(given), sums.get(name, (0, 0, 0, 0))
            sums[name] = weighted + value * size, weight + size, plain + value, count + 1
    return {name: LossSum(*each) for name, each in sums.items()}


def means_of(sums: Mapping[str, LossSum]) -> dict[str, float]:
    """Each loss's mean by batch size, or by batch where a size is unknown; and "total"."""
    means = {
        name: weighted / weight if count > 1 and weight > 0 else plain / count
        for name, (weighted, weight, plain, count) in sums.items()
    }
    return means if "total" in means or not means else {"total": sum(means.values()), **means}


def mean_losses(batches: Sequence[Batch]) -> dict[str, float]:
    """`means_of` these batches. A lone batch's losses count whatever its size."""
    return means_of(add_batches({}, [(batches[0][0], None)] if len(batches) == 1 else batches))


def count_examples(batches: Iterable[Batch]) -> float:
    """How many examples the batches of known size held."""
    return sum([float(size) for _, size in batches if size is not None])


def as_floats(batches: Iterable[Batch]) -> list[Batch]:
    """The same in plain numbers, fit to send to another process."""
    return [
        ({name: float(value) for name, value in losses.items()}, size and float(size))
        for losses, size in batches
    ]
