"""Metrics of classification, as scikit-learn defines them with `zero_division=0`."""

import math

import numpy as np
import torch
from torch import Tensor

from nbmonitor.metrics.alignment import Aligned
from nbmonitor.metrics.scorer import Scorer, widened
from nbmonitor.records import Floats
from nbmonitor.torch_utils import devices

# Above this a confusion matrix is unreadable, and its memory no longer linear in the classes.
MAX_CONFUSION_CLASSES = 100


class _Classifier(Scorer):
    def _positive(self, scores: Tensor) -> Tensor:
        threshold = self.options.threshold
        limit = math.log(threshold / (1 - threshold)) if self.options.from_logits else threshold
        return (scores if scores.dtype == torch.float64 else scores.float()) > limit

    def counted(self, piece: Aligned) -> Tensor:
        return self._wanted(piece.targets, piece.mask) & _zero_to_one(piece.targets)


class ClassScorer(_Classifier):
    """Multiclass and binary tasks."""

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        classes = max(self.layout.width, 2)
        if classes <= MAX_CONFUSION_CLASSES:
            return {"confusion": (classes, classes)}
        return dict.fromkeys(("hits", "true", "predicted"), (classes,))

    def counted(self, piece: Aligned) -> Tensor:
        if self.layout.axis is None:
            return super().counted(piece)
        true, wanted = self._true_classes(piece, self.layout.axis)
        return wanted & (true.clamp(0, self.layout.width - 1) == true)

    def count_piece(self, piece: Aligned) -> Tensor:
        outputs, targets, mask = piece
        if (axis := self.layout.axis) is None:
            true, predicted = (targets > 0.5).long(), self._positive(outputs).long()
            faults = outputs.isnan(), ~_zero_to_one(targets), self._wanted(targets, mask)
            return self._counts(true, predicted, faults)
        scores, predicted = self._predicted(outputs, axis)
        if mask is None and targets.shape[axis] == 1 and self._all_count(scores, targets):
            return self._counts(targets.squeeze(axis), predicted, None)
        true, wanted = self._true_classes(piece, axis)
        invalid = true.clamp(0, self.layout.width - 1) != true
        return self._counts(true, predicted, (scores.isnan(), invalid, wanted))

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
        if np.isnan(devices.as_array(scores.float())).any():
            return False
        values, ignored = devices.as_array(targets), self.options.ignored_target
        low, high = int(values.min()), int(values.max())
        return (
            low >= 0
            and high < self.layout.width
            and (ignored is None or not low <= ignored <= high)
        )

    def _true_classes(self, piece: Aligned, axis: int) -> tuple[Tensor, Tensor]:
        """Each target's class, and whether it is one to score. Neither has the class axis."""
        mask = None if piece.mask is None else piece.mask.squeeze(axis)
        if piece.targets.shape[axis] > 1:
            top, true = widened(piece.targets).max(axis)
            # A row of zeros is padding.
            return true, top > 0 if mask is None else (top > 0) & mask
        given = widened(piece.targets).squeeze(axis)
        true, wanted = given.long(), self._wanted(given, mask)
        return torch.where(true == given, true, -1) if given.is_floating_point() else true, wanted

    def _counts(
        self, true: Tensor, predicted: Tensor, faults: tuple[Tensor, Tensor, Tensor] | None
    ) -> Tensor:
        """`faults` says which scores are NaN, which targets are invalid, and which are wanted."""
        classes = max(self.layout.width, 2)
        size = classes * classes if classes <= MAX_CONFUSION_CLASSES else 3 * classes
        # After the two slots that end all counts comes one for whatever is not counted.
        nan_slot, invalid_slot, spare = size, size + 1, size + 2
        if classes <= MAX_CONFUSION_CLASSES:
            places = predicted.add(true, alpha=classes)
        else:
            places = true + classes
        if faults is not None:
            is_nan, invalid, wanted = faults
            places = places.masked_fill_(is_nan, nan_slot).masked_fill_(invalid, invalid_slot)
            places = places.masked_fill_(~wanted, spare)
        if classes > MAX_CONFUSION_CLASSES:
            keep = places < size
            hits = torch.where(keep & (true == predicted), true, spare)
            places = torch.stack([hits, places, torch.where(keep, predicted + 2 * classes, spare)])
        return devices.count_indices(places, spare + 1)[:spare]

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

    def count_piece(self, piece: Aligned) -> Tensor:
        wanted = self._wanted(piece.targets, piece.mask)
        scores, true, wanted, valid = self._columns(
            piece.outputs, piece.targets > 0.5, wanted, _zero_to_one(piece.targets)
        )
        keep, invalid = wanted & valid, wanted & ~valid
        true, predicted = true & keep, self._positive(scores) & keep
        rows = keep.any(1)
        exact_rows = rows & (true == predicted).all(1)
        by_label = [part.sum(0) for part in (true & predicted, true, predicted, keep)]
        totals = [rows.sum(), exact_rows.sum(), (scores.isnan() & keep).sum(), invalid.sum()]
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
    occurring = max(int(np.count_nonzero(both := true + predicted)), 1)
    # They are whole numbers, and where one is 0, so are the hits.
    ratios = hits / np.maximum([predicted, true, both], 1)
    precision, recall, half_f1 = (each / occurring for each in ratios.sum(1).tolist())
    return {
        "f1": 2 * half_f1,
        "precision": precision,
        "recall": recall,
        "g_measure": (precision * recall) ** 0.5,
    }


def _zero_to_one(targets: Tensor) -> Tensor:
    return (targets >= 0) & (targets <= 1)
