"""What rows of scores say of their true classes: how likely each is, and how many are ahead."""

import numpy as np
import torch
from torch import Tensor

from nbmonitor.metrics.alignment import by_rows
from nbmonitor.records import Floats

# Room for rounding, and for the epsilon that some add.
_LOWEST, _HIGHEST = -1e-6, 1.001
# How far from 1 the sum of probabilities in bfloat16 may be.
_SUM_TOLERANCE = 0.01

SUM_PARTS = 3
# Such a loss makes the perplexity of any pass overflow.
_INFINITE, _FRACTIONS = 2.0**40, 2.0**30


def wide(scores: Tensor) -> Tensor:
    """In float32 at least."""
    return scores if scores.dtype == torch.float64 else scores.float()


def no_probabilities(scores: Tensor, axis: int | None) -> Tensor:
    """Which scores can be none, or which rows of them along `axis`."""
    if axis is None:
        return (scores < _LOWEST) | (scores > _HIGHEST)
    totals = by_rows(lambda rows: wide(rows).sum(axis, keepdim=True), axis, scores).squeeze(axis)
    # Without a negative score, one that is too high shows in the sum.
    return (scores.amin(axis) < _LOWEST) | ((totals - 1).abs() > _SUM_TOLERANCE)


def of_classes(
    scores: Tensor, true: Tensor, axis: int, *, from_logits: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's predicted class, its probability, and the cross-entropy of the true class."""
    top, predicted = scores.max(axis)
    own = wide(scores.gather(axis, true.unsqueeze(axis)).squeeze(axis))
    if not from_logits:
        return predicted, wide(top), torch.where(top.isnan(), top, -own.clamp(min=0).log())

    def log_top(rows: Tensor) -> Tensor:
        return rows.log_softmax(axis, dtype=own.dtype).amax(axis, keepdim=True)

    logs = by_rows(log_top, axis, scores).squeeze(axis)
    return predicted, logs.exp(), top - own - logs


def classes_ahead(scores: Tensor, true: Tensor, axis: int) -> Tensor:
    """Of equal scores the later class is ahead, as in scikit-learn's top-k accuracy."""
    shape = [1] * scores.ndim
    shape[axis] = -1
    classes = torch.arange(scores.shape[axis], device=scores.device).reshape(shape)

    def count(rows: Tensor, wanted: Tensor) -> Tensor:
        own = rows.gather(axis, wanted)
        ahead = torch.where(classes > wanted, rows >= own, rows > own)
        return ahead.sum(axis, keepdim=True, dtype=torch.int32)

    return by_rows(count, axis, scores, true.unsqueeze(axis)).squeeze(axis)


def whole_sum(losses: Tensor) -> Tensor:
    """A sum that adds up like the other counts: infinite losses, whole nats, and fractions."""
    is_infinite = ~(losses < _INFINITE)
    finite = losses.masked_fill(is_infinite, 0)
    whole = finite.floor()
    parts = is_infinite, whole, ((finite - whole) * _FRACTIONS).round()
    return torch.stack([part.long().sum() for part in parts])


@np.errstate(over="ignore")
def perplexity(sums: Floats, targets: float) -> float:
    """From the `whole_sum` of so many losses."""
    infinite, whole, fractions = sums
    return float(np.exp(np.inf if infinite else (whole + fractions / _FRACTIONS) / targets))
