"""Turns batches into counts on their own device, and summed counts into metrics."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from nbmonitor.capture import devices, metrics
from nbmonitor.capture.evaluation import Evaluation
from nbmonitor.capture.shapes import Layout, holds_indices, misfit, same_but_for_ones, settle
from nbmonitor.records import Floats, Ints

# Above this a confusion matrix is unreadable, and its memory no longer linear in the classes.
MAX_CONFUSION_CLASSES = 100


class Scorer(ABC):
    """Scores one head.

    Counts are a flat tensor that ends with the numbers of NaN scores and of invalid targets.
    """

    def __init__(self, options: Evaluation, layout: Layout) -> None:
        self.options, self.layout = options, layout

    @abstractmethod
    def count(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        """One batch's counts."""

    @abstractmethod
    def _metrics(self, counts: Floats) -> dict[str, float]: ...

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        """The counts of both together, in a new tensor."""
        return first + (second if second.device == first.device else second.to(first.device))

    def metrics(self, counts: Tensor) -> dict[str, float]:
        """The chosen metrics; none if nothing was counted, and NaN if a score was."""
        values = counts.cpu().numpy().astype(np.float64)
        # A NaN score is no prediction, though argmax would make it one.
        found = (
            dict.fromkeys(self.options.metric_names, math.nan)
            if values[-2]
            else self._metrics(values[:-2])
        )
        return {name: found[name] for name in self.options.metric_names if name in found}

    def confusion(self, counts: Tensor) -> Ints | None:
        """The confusion matrix with a row for each true class, where one is kept."""
        return None

    def invalid_targets(self, number: int) -> str:
        """The message for targets out of range."""
        last = self.layout.width - 1 if self.layout.task == "multiclass" else 1
        return (
            f"targets has {number} values outside 0..{last}. Leave them out with mask= or "
            "Evaluation(ignore_index=...), or check the task and the number of outputs."
        )

    def _check_width(self, outputs: Tensor, targets: Tensor, axis: int) -> None:
        if outputs.ndim <= max(axis, 0) or outputs.shape[axis] != self.layout.width:
            fix = f"As in the first batch, axis {axis} of outputs must have {self.layout.width}."
            raise misfit(outputs, targets, fix)

    def _columns(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> list[Tensor]:
        """Outputs, targets and the mask, of one shape, as (examples, columns)."""
        if not same_but_for_ones(outputs, targets):
            raise misfit(outputs, targets, f"For {self.layout.task} they need the same shape.")
        targets, axis = targets.reshape(outputs.shape), self.layout.axis
        if axis is not None:
            self._check_width(outputs, targets, axis)
        if mask is None:
            keep = torch.ones_like(targets, dtype=torch.bool)
        elif axis is not None and holds_indices(outputs, mask, axis):
            keep = mask.reshape(outputs.narrow(axis, 0, 1).shape).expand(outputs.shape)
        else:
            keep = _spread(mask, targets)
        return [
            part.reshape(-1, 1) if axis is None else part.movedim(axis, -1).flatten(0, -2)
            for part in torch.atleast_2d(outputs, targets, keep)
        ]

    def _positive(self, scores: Tensor) -> Tensor:
        threshold = self.options.threshold
        limit = math.log(threshold / (1 - threshold)) if self.options.from_logits else threshold
        return (scores if scores.dtype == torch.float64 else scores.float()) > limit

    def _zero_or_one(self, targets: Tensor, keep: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which targets are positive, which count, and how many are invalid."""
        if self.options.ignore_index is not None:
            keep = keep & (_widened(targets) != self.options.ignore_index)
        valid = (targets >= 0) & (targets <= 1)
        return targets > 0.5, keep & valid, (keep & ~valid).sum()


class ClassScorer(Scorer):
    """Multiclass and binary tasks."""

    def count(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        axis = self.layout.axis
        if axis is None:
            scores, targets, keep = self._columns(outputs, targets, mask)
            true, keep, invalid = self._zero_or_one(targets, keep)
            return self._tally(true.long(), self._positive(scores).long(), keep, scores, invalid)
        self._check_width(outputs, targets, axis)
        scores, predicted = self._predicted(outputs, axis)
        if mask is None and targets.shape == predicted.shape and self._all_count(scores, targets):
            return self._tally(targets, predicted, None, scores, None)
        true, wanted = self._true_classes(outputs, targets, axis, predicted.shape)
        if mask is not None:
            wanted = wanted & _spread(mask, true)
        keep = wanted & (true.clamp(0, self.layout.width - 1) == true)
        return self._tally(true, predicted, keep, scores, (wanted ^ keep).sum())

    def _predicted(self, outputs: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The deciding scores, and the classes."""
        if self.layout.task != "binary":
            return outputs.max(axis)
        negative, positive = outputs.float().unbind(axis)
        scores = positive - negative if self.options.from_logits else positive
        return scores, self._positive(scores).long()

    def _all_count(self, scores: Tensor, targets: Tensor) -> bool:
        """Whether nothing needs masking, which on the host is cheaper to ask than to do."""
        if not devices.on_host(targets) or targets.dtype != torch.int64 or not targets.numel():
            return False
        if np.isnan(scores.float().numpy()).any():
            return False
        values, ignored = targets.numpy(), self.options.ignore_index
        low, high = int(values.min()), int(values.max())
        return (
            low >= 0
            and high < self.layout.width
            and (ignored is None or not low <= ignored <= high)
        )

    def _true_classes(
        self, outputs: Tensor, targets: Tensor, axis: int, shape: torch.Size
    ) -> tuple[Tensor, Tensor]:
        """Each target's class, and whether it is one to score."""
        if targets.shape == outputs.shape:
            top, true = _widened(targets).max(axis)
            # A row of zeros is padding.
            return true, top > 0
        if not holds_indices(outputs, targets, axis):
            raise misfit(outputs, targets, "Pass one class index for each row of scores.")
        given, ignored = _widened(targets).reshape(shape), self.options.ignore_index
        wanted = torch.ones_like(given, dtype=torch.bool) if ignored is None else given != ignored
        true = given.long()
        return torch.where(true == given, true, -1) if given.is_floating_point() else true, wanted

    def _tally(
        self,
        true: Tensor,
        predicted: Tensor,
        keep: Tensor | None,
        scores: Tensor,
        invalid: Tensor | None,
    ) -> Tensor:
        classes = max(self.layout.width, 2)
        if classes <= MAX_CONFUSION_CLASSES:
            places, size = predicted.add(true, alpha=classes), classes * classes
        else:
            size = 3 * classes
            hits = torch.where(true == predicted, true, size + 1)
            places = torch.stack([hits, true + classes, predicted + 2 * classes])
        # What does not count goes to the last slot, which then takes the invalid targets.
        kept = places if keep is None else torch.where(keep, places, size + 1)
        counts = devices.count_indices(kept, size + 2)
        if keep is not None:
            counts[-2] = (scores.isnan() & keep).sum()
        if invalid is not None or classes > MAX_CONFUSION_CLASSES:
            counts[-1] = 0 if invalid is None else invalid
        return counts

    def confusion(self, counts: Tensor) -> Ints | None:
        classes = max(self.layout.width, 2)
        values = counts.cpu().numpy()
        if classes > MAX_CONFUSION_CLASSES or values[-2]:
            return None
        return np.asarray(values[:-2].reshape(classes, classes))

    def _metrics(self, counts: Floats) -> dict[str, float]:
        classes = max(self.layout.width, 2)
        if classes > MAX_CONFUSION_CLASSES:
            return metrics.class_metrics(*counts.reshape(3, classes))
        matrix = counts.reshape(classes, classes)
        return metrics.class_metrics(matrix.diagonal(), matrix.sum(1), matrix.sum(0))


class LabelScorer(Scorer):
    """Multilabel tasks."""

    def count(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        scores, targets, keep = self._columns(outputs, targets, mask)
        true, keep, invalid = self._zero_or_one(targets, keep)
        true, predicted = true & keep, self._positive(scores) & keep
        rows = keep.any(1)
        exact_rows = rows & (true == predicted).all(1)
        by_label = [part.sum(0) for part in (true & predicted, true, predicted, keep)]
        totals = [rows.sum(), exact_rows.sum(), (scores.isnan() & keep).sum(), invalid]
        return torch.cat([*by_label, torch.stack(totals)])

    def _metrics(self, counts: Floats) -> dict[str, float]:
        hits, true, predicted, seen = counts[:-2].reshape(4, -1)
        return metrics.label_metrics(hits, true, predicted, seen, counts[-2], counts[-1])


class RegressionScorer(Scorer):
    """Keeps, by column: the count, the targets' mean and squared deviations, and error sums."""

    def count(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        outputs, targets, keep = map(devices.float64_capable, self._columns(outputs, targets, mask))
        targets = torch.where(keep, targets.double(), 0)
        errors = torch.where(keep, outputs.double() - targets, 0)
        count = keep.sum(0, dtype=torch.float64)
        mean = targets.sum(0) / count.clamp(min=1)
        spread = torch.where(keep, targets - mean, 0).square().sum(0)
        sums = [count, mean, spread, errors.abs().sum(0), errors.square().sum(0)]
        return torch.cat([*sums, count.new_zeros(2)])

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        total = super().merge(first, second)
        (n_a, mean_a, *_), (n_b, mean_b, *_) = (
            part[:-2].view(5, -1).to(total.device) for part in (first, second)
        )
        count, mean, spread, _, _ = total[:-2].view(5, -1)
        shift, share = mean_b - mean_a, n_b / count.clamp(min=1)
        mean.copy_(mean_a + shift * share)
        spread.add_(shift.square() * n_a * share)
        return total

    def _metrics(self, counts: Floats) -> dict[str, float]:
        count, _, spread, absolute, squared = counts.reshape(5, -1)
        return metrics.regression_metrics(count, spread, absolute, squared)


def scorer_for(options: Evaluation, outputs: Tensor, targets: Tensor) -> Scorer:
    """The scorer for batches like this one."""
    layout = settle(options, outputs, targets)
    if layout.task == "regression":
        return RegressionScorer(options, layout)
    return (LabelScorer if layout.task == "multilabel" else ClassScorer)(options, layout)


def _widened(targets: Tensor) -> Tensor:
    """Integers as int64: in uint8, the default ignore_index would wrap around to class 156."""
    return targets if targets.is_floating_point() else targets.long()


def _spread(mask: Tensor, like: Tensor) -> Tensor:
    """`mask` in the shape of `like`. It may cover only the leading axes."""
    if same_but_for_ones(mask, like):
        return mask.reshape(like.shape)
    if mask.ndim and mask.shape == like.shape[: mask.ndim]:
        return mask.reshape(*mask.shape, *[1] * (like.ndim - mask.ndim)).expand(like.shape)
    raise ValueError(
        f"mask of shape {tuple(mask.shape)} does not fit targets of shape {tuple(like.shape)}. "
        "Pass one value for each target, or for each example."
    )
