"""Metrics of classification, as scikit-learn defines them with `zero_division=0`."""

import math

import numpy as np
import torch
from torch import Tensor

from nbmonitor.metrics.layout import holds_indices, shape_error
from nbmonitor.metrics.scorer import INVALID_TARGETS, NAN_SCORES, Scorer, spread_mask
from nbmonitor.records import Floats
from nbmonitor.torch_utils import devices

# Above this a confusion matrix is unreadable, and its memory no longer linear in the classes.
MAX_CONFUSION_CLASSES = 100


class _Classifier(Scorer):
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


class ClassScorer(_Classifier):
    """Multiclass and binary tasks."""

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        classes = max(self.layout.width, 2)
        if classes <= MAX_CONFUSION_CLASSES:
            return {"confusion": (classes, classes)}
        return dict.fromkeys(("hits", "true", "predicted"), (classes,))

    def count(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        axis = self.layout.axis
        if axis is None:
            scores, targets, keep = self._columns(outputs, targets, mask)
            true, keep, invalid = self._zero_or_one(targets, keep)
            return self._counts(true.long(), self._positive(scores).long(), keep, scores, invalid)
        self._check_width(outputs, targets, axis)
        scores, predicted = self._predicted(outputs, axis)
        if mask is None and targets.shape == predicted.shape and self._all_count(scores, targets):
            return self._counts(targets, predicted, None, scores, None)
        true, wanted = self._true_classes(outputs, targets, axis, predicted.shape)
        if mask is not None:
            wanted = wanted & spread_mask(mask, true)
        keep = wanted & (true.clamp(0, self.layout.width - 1) == true)
        return self._counts(true, predicted, keep, scores, (wanted ^ keep).sum())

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
            raise shape_error(outputs, targets, "Pass one class index for each row of scores.")
        given, ignored = _widened(targets).reshape(shape), self.options.ignore_index
        wanted = torch.ones_like(given, dtype=torch.bool) if ignored is None else given != ignored
        true = given.long()
        return torch.where(true == given, true, -1) if given.is_floating_point() else true, wanted

    def _counts(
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
            counts[NAN_SCORES] = (scores.isnan() & keep).sum()
        if invalid is not None or classes > MAX_CONFUSION_CLASSES:
            counts[INVALID_TARGETS] = 0 if invalid is None else invalid
        return counts

    def compute(self, state: dict[str, Floats]) -> dict[str, float]:
        if (matrix := state.get("confusion")) is None:
            hits, true, predicted = state["hits"], state["true"], state["predicted"]
        else:
            hits, true, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
        if not (total := true.sum()):
            return {}
        spread = (true * (total - true)).sum() * (predicted * (total - predicted)).sum()
        covariance = hits.sum() * total - (true * predicted).sum()
        scored = slice(1, 2) if len(hits) == 2 else slice(None)
        return {
            "accuracy": float(hits.sum() / total),
            **_averaged(hits[scored], true[scored], predicted[scored]),
            "mcc": float(covariance / np.sqrt(spread)) if spread else 0.0,
        }


class LabelScorer(_Classifier):
    """Multilabel tasks. Accuracy is the share of rows, or examples, with every label right."""

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        by_label = dict.fromkeys(("hits", "true", "predicted", "seen"), (self.layout.width,))
        return {**by_label, "rows": (), "exact_rows": ()}

    def count(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        scores, targets, keep = self._columns(outputs, targets, mask)
        true, keep, invalid = self._zero_or_one(targets, keep)
        true, predicted = true & keep, self._positive(scores) & keep
        rows = keep.any(1)
        exact_rows = rows & (true == predicted).all(1)
        by_label = [part.sum(0) for part in (true & predicted, true, predicted, keep)]
        totals = [rows.sum(), exact_rows.sum(), (scores.isnan() & keep).sum(), invalid]
        return torch.cat([*by_label, torch.stack(totals)])

    def compute(self, state: dict[str, Floats]) -> dict[str, float]:
        hits, true, predicted, seen, rows, exact_rows = state.values()
        if not rows:
            return {}
        spread = true * (seen - true) * predicted * (seen - predicted)
        correlations = _ratio(hits * seen - true * predicted, np.sqrt(spread))
        return {
            "accuracy": float(exact_rows / rows),
            **_averaged(hits, true, predicted),
            "mcc": float(correlations.sum() / max(np.count_nonzero(true + predicted), 1)),
        }


def _ratio(top: Floats, bottom: Floats) -> Floats:
    return np.asarray(np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0))


def _averaged(hits: Floats, true: Floats, predicted: Floats) -> dict[str, float]:
    """The macro averages over the classes that occur; 0 where none does."""
    occurring = max(int(np.count_nonzero(true + predicted)), 1)
    precision = float(_ratio(hits, predicted).sum()) / occurring
    recall = float(_ratio(hits, true).sum()) / occurring
    return {
        "f1": float(_ratio(2 * hits, true + predicted).sum()) / occurring,
        "precision": precision,
        "recall": recall,
        "g_measure": (precision * recall) ** 0.5,
    }


def _widened(targets: Tensor) -> Tensor:
    """Integers as int64: in uint8, the default ignore_index would wrap around to class 156."""
    return targets if targets.is_floating_point() else targets.long()
