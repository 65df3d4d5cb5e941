"""The ways in which a batch's outputs may line up with its labels, and the evidence for each.

All but `Guess.targets` waits for the device.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100
_BLOCK = 2**22
# There are many ways to mask, so one of them must explain the loss more closely.
_TOLERANCE, _MASKED_TOLERANCE = 5e-6, 1e-6
# The share of labels that may lack a gradient through underflow.
_SILENT = 0.01


class Guess(NamedTuple):
    """The outputs of one call of the model, against the batch's tensor named `label`.

    With `shifts`, a position is about the next label. The loss leaves out the labels that equal
    `ignored`, or those where the batch's tensor named `mask` is 0.
    """

    call: int
    label: str
    shifts: bool = False
    mask: str | None = None
    ignored: int | None = None

    @property
    def is_masked(self) -> bool:
        """Whether it leaves out labels other than -100."""
        return self.mask is not None or self.ignored is not None

    def fits(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether a batch has the tensors that this names."""
        return self.label in tensors and (self.mask is None or self.mask in tensors)

    def targets(
        self, outputs: Tensor, tensors: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """The targets for these outputs, and any mask."""
        labels, mask = tensors[self.label], None
        if self.mask is not None:
            mask = tensors[self.mask] != 0
        elif self.ignored is not None:
            mask = labels != self.ignored
        if self.shifts:
            # Moving the labels spares a copy of the logits.
            mask = labels != IGNORED if mask is None else mask
            labels, mask = F.pad(labels[..., 1:], (0, 1)), F.pad(mask[..., 1:], (0, 1))
        if outputs.ndim == 2 and labels.ndim > 1 and labels.numel() == len(outputs):
            return labels.flatten(), None if mask is None else mask.flatten()
        return labels, mask


class Evidence(NamedTuple):
    """A batch's `outputs` by call of the model, and its `tensors`; `names` may be labels.

    `divisors` may have divided the loss's sum, and `smoothing` may have softened the labels.
    """

    outputs: Mapping[int, Tensor]
    tensors: Mapping[str, Tensor]
    names: Sequence[str]
    loss: Any
    divisors: Sequence[float] = ()
    smoothing: float = 0.0


class Comparison(NamedTuple):
    """A guess's labels, on the host, and which of them count. Flat, like its outputs' rows."""

    axis: int | None
    labels: Tensor
    kept: Tensor
    is_per_example: bool


def class_axis(outputs: Tensor, labels: Tensor) -> int | None:
    """The axis of `outputs` that holds classes, if `labels` has one value for each of its rows."""
    if outputs.ndim > 2 and labels.shape == outputs.shape[:1] + outputs.shape[2:]:
        # Sizes may coincide: it is (batch, token, class), but (batch, class, height, width).
        return -1 if outputs.ndim == 3 and labels.shape == outputs.shape[:2] else 1
    is_flat = outputs.ndim == 2 and labels.numel() == len(outputs)
    return -1 if is_flat or (outputs.ndim > 2 and labels.shape == outputs.shape[:-1]) else None


def comparisons(batch: Evidence, ignored: int | None) -> dict[Guess, Comparison]:
    """Each guess under which the labels are classes of the outputs, the likeliest first.

    `ignored` is a label that the loss is known to leave out, even if this batch has none.
    """
    tensors, found = batch.tensors, {}
    names = [name for name in batch.names if not tensors[name].is_floating_point()]
    for (call, scores), name in itertools.product(batch.outputs.items(), names):
        given = tensors[name]
        is_per_example = given.numel() == len(given)
        axis = class_axis(scores, given)
        if is_per_example and scores.numel() == given.numel():
            axis, classes = None, 2
        elif axis is None or (classes := scores.shape[axis]) < 2:
            continue
        masks = {
            key: each.cpu()
            for key, each in tensors.items()
            if key != name and each.shape == given.shape and _is_mask(each, is_per_example)
        }
        host = {name: given.cpu().long(), **masks}
        for guess in _variants(
            Guess(call, name, ignored=ignored), host, shifts=axis == -1 and not is_per_example
        ):
            labels, mask = guess.targets(scores, host)
            labels = labels.flatten()
            kept = labels != IGNORED if mask is None else (labels != IGNORED) & mask.flatten()
            labels = labels.masked_fill(~kept, 0)
            if kept.any() and labels.min() >= 0 and labels.max() < classes:
                found[guess] = Comparison(axis, labels, kept, is_per_example)
    return found


def explaining_loss(candidates: Mapping[Guess, Comparison], batch: Evidence) -> Guess | None:
    """The first guess whose cross-entropy is the loss."""
    value, readings = float(batch.loss.detach().float().mean()), {}

    def explains(guess: Guess, reading: _LogProbabilities, labels: Tensor, kept: Tensor) -> bool:
        true, mean = -reading.of(labels)[kept].sum(), -reading.mean[kept].sum()
        shares = {0.0, batch.smoothing} if guess.is_masked else {0.0, batch.smoothing, 0.1}
        totals = [float((1 - share) * true + share * mean if share else true) for share in shares]
        counts = [1, int(kept.sum()), len(kept), *filter(None, batch.divisors)]
        tolerance = _MASKED_TOLERANCE if guess.is_masked else _TOLERANCE
        return any(
            math.isclose(total / count, value, rel_tol=tolerance, abs_tol=_TOLERANCE / 10)
            for total, count in itertools.product(totals, counts)
        )

    for guess, (axis, labels, kept, _) in candidates.items():
        if (key := (guess.call, axis)) not in readings:
            readings[key] = list(_readings(batch.outputs[guess.call].detach(), axis))
        for reading in readings[key]:
            # Where all classes score alike, any labels explain the loss.
            others = (labels + 1) % reading.classes
            if explains(guess, reading, labels, kept) and not explains(
                guess, reading, others, kept
            ):
                return guess
    return None


def raised_classes(gradient: Tensor, axis: int | None) -> Tensor:
    """In each row, the class that the outputs' gradient raises most; -1 if it raises none."""
    if axis is None:
        return torch.where(gradient.abs() > 0, (gradient < 0).long(), -1).flatten().cpu()
    lowest, classes = gradient.detach().min(axis)
    return torch.where(lowest < 0, classes, -1).flatten().cpu()


def agreement(guess: Guess, comparison: Comparison, raised: Tensor) -> tuple[float, int]:
    """How many labels the gradient bears out, of how many. Any loss raises the true class most."""
    _, labels, kept, is_per_example = comparison
    active = raised >= 0
    agreed, count = int((raised == labels)[kept].sum()), int(kept.sum())
    if is_per_example and not guess.is_masked:
        # An example that is already right may have no gradient, but a mask explains several better.
        silent = int((kept & ~active).sum())
        return agreed - _SILENT * (silent > 2), count - silent
    # A position without one was left out. A mask must explain all of them, and no others.
    unexplained = kept != active if guess.is_masked else kept & ~active
    return (agreed if unexplained.sum() <= _SILENT * count else 0), count


def _is_mask(tensor: Tensor, is_per_example: bool) -> bool:
    if is_per_example or tensor.dtype == torch.bool:
        return tensor.dtype == torch.bool
    return bool(((tensor == 0) | (tensor == 1)).all())


def _variants(first: Guess, host: dict[str, Tensor], *, shifts: bool) -> Iterator[Guess]:
    name, known = first.label, [first, *[first._replace(shifts=True)] * shifts]
    plain = [guess._replace(ignored=None) for guess in known]
    yield from (*known, *plain)
    values, counts = host[name][host[name] != IGNORED].unique(return_counts=True)
    # Padding is as a rule the lowest label, the highest or the commonest.
    padding = values[[0, -1, int(counts.argmax())]].tolist() if len(values) else []
    for guess in plain:
        yield from (guess._replace(mask=key) for key in host if key != name)
        yield from (guess._replace(ignored=value) for value in padding)


class _LogProbabilities:
    """Those of a tensor of logits, without a copy of it."""

    def __init__(self, logits: Tensor, axis: int) -> None:
        self._logits, self._axis, self.classes = logits, axis, logits.shape[axis]
        rows = logits.flatten(0, -2) if axis == -1 else logits
        blocks = map(Tensor.float, rows.split(max(_BLOCK // rows[0].numel(), 1)))
        sums = [torch.stack([each.logsumexp(1), each.mean(1)]).flatten(1) for each in blocks]
        both = torch.cat(sums, 1).cpu().double()
        self._norm, self.mean = both[0], both[1] - both[0]

    def of(self, labels: Tensor) -> Tensor:
        """Each row's, for its label."""
        shape = list(self._logits.shape)
        shape[self._axis] = 1
        chosen = self._logits.gather(self._axis, labels.view(shape).to(self._logits.device))
        return chosen.flatten().cpu().double() - self._norm


def _readings(outputs: Tensor, axis: int | None) -> Iterator[_LogProbabilities]:
    """The outputs as logits, and as probabilities if they may be."""
    lowest, highest = outputs.aminmax()
    are_probabilities = lowest >= 0 and highest <= 1
    if axis is None:
        scores = outputs.reshape(-1, 1).float()
        for logits in [scores, scores.logit(1e-7)] if are_probabilities else [scores]:
            yield _LogProbabilities(F.pad(logits, (1, 0)), -1)
    else:
        for logits in [outputs, outputs.log()] if are_probabilities else [outputs]:
            yield _LogProbabilities(logits, axis)
