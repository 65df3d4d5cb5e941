"""Where no loss function was heard, finds the labels that explain the loss or its gradient.

That is so for a loss that is compiled, fused or written out. The search waits for the device.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nbmonitor.frameworks.evidence import Evidence, Pair, next_labels
from nbmonitor.frameworks.loss_calls import IGNORED

_BLOCK = 2**22
# A compiled loss may skip the rounding of its logits, so only a clear lead decides.
_TOLERANCE, _HALF_TOLERANCE, _LEAD = 1e-4, 1e-2, 4


class Guess(NamedTuple):
    """An output by index, a label by name, and whether a position is about the next label."""

    output: int
    label: str
    shifts: bool = False


def pair_of(seen: Evidence, guess: Guess) -> Pair:
    """The scores of classes, in rows, and their labels. Never waits."""
    logits = seen.outputs[guess.output].values.detach()
    labels = seen.labels[guess.label].to(logits.device, non_blocking=logits.is_cuda)
    if guess.shifts:
        labels = next_labels(labels)
    return Pair(logits.reshape(-1, logits.shape[-1]), labels.flatten(), None, "multiclass")


def fit(seen: Evidence, smoothing: float = 0.0) -> Guess | None:
    """The guess that the gradient bears out, or whose cross-entropy is the loss."""
    guesses = [
        Guess(index, name, shifts)
        for index, output in enumerate(seen.outputs)
        for name, labels in seen.labels.items()
        if _could_be_classes(output.values, labels)
        for shifts in ((False, True) if labels.ndim > 1 < labels.shape[-1] else (False,))
    ]
    if borne_out := [guess for guess in guesses if _gradient_agrees(seen, guess)]:
        return borne_out[0] if len({guess[1:] for guess in borne_out}) == 1 else None
    errors = {
        guess: min(_error(seen, pair_of(seen, guess), each) for each in {0.0, smoothing})
        for guess in guesses
    }
    if not errors:
        return None
    best = min(errors, key=errors.__getitem__)
    pair = pair_of(seen, best)
    rivals = (g for g in guesses if not torch.equal(pair_of(seen, g).targets, pair.targets))
    leads = all(errors[rival] > _LEAD * max(errors[best], 1e-6) for rival in rivals)
    return best if leads and errors[best] <= _tolerance(pair.outputs) else None


def _could_be_classes(logits: Tensor, labels: Tensor) -> bool:
    if logits.ndim < 2 or labels.is_floating_point() or not labels.numel():
        return False
    if labels.numel() * logits.shape[-1] != logits.numel() or len(labels) != len(logits):
        return False
    labels = labels.long()
    return bool(((labels == IGNORED) | ((labels >= 0) & (labels < logits.shape[-1]))).all())


def _gradient_agrees(seen: Evidence, guess: Guess) -> bool:
    """Any loss of classification raises the true class most, and nothing where it has no label."""
    if (raised := seen.outputs[guess.output].raised) is None:
        return False
    raised, labels = raised.flatten(), pair_of(seen, guess).targets
    agrees = raised == labels.clamp(min=-1)
    if labels.numel() == seen.size:
        # An example that is already right may have no gradient. For a position, that may be a mask.
        agrees |= raised < 0
    return bool(agrees.all() & (raised >= 0).any())


def _error(seen: Evidence, pair: Pair, smoothing: float) -> float:
    rows = max(_BLOCK // pair.outputs.shape[1], 1)
    blocks = zip(pair.outputs.split(rows), pair.targets.long().split(rows), strict=True)
    sums = [
        F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing)
        for logits, labels in blocks
    ]
    return seen.error_as_sum(torch.stack(sums).sum(), (pair.targets != IGNORED).sum())


def _tolerance(logits: Tensor) -> float:
    # Mixed precision hands out half-precision logits as float32.
    row = logits[0]
    is_half = any(torch.equal(row.to(half).to(row), row) for half in (torch.half, torch.bfloat16))
    return _HALF_TOLERANCE if is_half else _TOLERANCE
