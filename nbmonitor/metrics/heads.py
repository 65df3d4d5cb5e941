"""A scorer for each output head of the model, chosen from its first batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbmonitor.errors import unknown_name, warn
from nbmonitor.metrics.classification import ClassScorer, LabelScorer
from nbmonitor.metrics.evaluation import Evaluation, Task
from nbmonitor.metrics.layout import infer_layout
from nbmonitor.metrics.regression import RegressionScorer
from nbmonitor.metrics.scorer import Scorer
from nbmonitor.torch_utils import devices

# By head; "" is the only head.
Counts = dict[str, Tensor]

_SCORERS: Mapping[Task, type[Scorer]] = {
    "multiclass": ClassScorer,
    "binary": ClassScorer,
    "multilabel": LabelScorer,
    "regression": RegressionScorer,
}
# Logits start near 0 but on both sides of it; this many in [0, 1] are worth a word.
_SCORES_TO_SUSPECT = 8


class Heads:
    """`scorers` has those of the heads that have had a good batch."""

    def __init__(self, evaluation: Evaluation | Mapping[str, Evaluation]) -> None:
        self._evaluation = evaluation
        self.scorers: dict[str, Scorer] = {}

    def count(self, outputs: Any, targets: Any, mask: Any, *, check: bool) -> Counts:
        """A batch's counts. `check` looks for invalid targets even where that means a wait."""
        if outputs is None or targets is None:
            raise ValueError("outputs and targets go together. Pass both, or neither.")
        if not isinstance(targets, Mapping):
            if isinstance(self._evaluation, Mapping):
                raise TypeError(
                    "evaluation is a dict, so pass outputs and targets as dicts with its keys: "
                    f"{', '.join(map(repr, self._evaluation))}."
                )
            return {"": self._count("", self._evaluation, outputs, targets, mask, check)}
        if not isinstance(outputs, Mapping):
            raise TypeError("targets is a dict, so pass outputs as a dict with the same keys.")
        counts = {}
        for head, head_targets in targets.items():
            if head not in outputs:
                raise ValueError(f"outputs: {unknown_name('head', head, map(str, outputs))}")
            head_mask = mask.get(head) if isinstance(mask, Mapping) else mask
            counts[str(head)] = self._count(
                str(head), self._options(head), outputs[head], head_targets, head_mask, check
            )
        return counts

    def infer(
        self, outputs: Any, targets: Any, mask: Any, complete: Callable[[Evaluation], Evaluation]
    ) -> None:
        """Choose the scorers from a first batch, with what the user left open filled in."""
        if not self.scorers:
            given = self._evaluation
            trial = Heads(complete(given) if isinstance(given, Evaluation) else given)
            trial.count(outputs, targets, mask, check=True)
            self.scorers.update(trial.scorers)

    def merged(self, parts: Iterable[Counts]) -> Counts:
        """The counts of several batches or ranks together. Their tensors stay as they were."""
        total: Counts = {}
        for head, counts in (item for part in parts for item in part.items()):
            # Another rank may have a head that this one has not seen.
            if scorer := self.scorers.get(head):
                total[head] = scorer.merge(total[head], counts) if head in total else counts
        return total

    def confusions(self, counts: Counts) -> Iterator[dict[str, Any]]:
        """The data of a "confusion" entry, for each head that keeps a matrix."""
        for head, head_counts in counts.items():
            scorer = self.scorers[head]
            if (matrix := scorer.confusion(head_counts)) is not None:
                names = scorer.options.class_names or map(str, range(len(matrix)))
                yield {"head": head or None, "class_names": [*names], "counts": matrix.tolist()}

    def _options(self, head: str) -> Evaluation:
        if not isinstance(self._evaluation, Mapping):
            return self._evaluation
        if head not in self._evaluation:
            raise ValueError(f"targets: {unknown_name('head', head, self._evaluation)}")
        return self._evaluation[head]

    def _count(
        self, head: str, options: Evaluation, outputs: Any, targets: Any, mask: Any, check: bool
    ) -> Tensor:
        outputs = _tensor("outputs", outputs, None)
        targets = _tensor("targets", targets, outputs.device)
        if mask is not None:
            mask = _tensor("mask", mask, outputs.device).bool()
        if (scorer := self.scorers.get(head)) is None:
            layout = infer_layout(options, outputs, targets)
            scorer = _SCORERS[layout.task](options, layout)
        counts = scorer.count(outputs, targets, mask)
        if check or devices.on_host(counts):
            scorer.check_targets(counts)
        if head not in self.scorers:
            self.scorers[head] = scorer
            _warn_of_probabilities(scorer, outputs)
        return counts


def _tensor(argument: str, value: Any, device: torch.device | None) -> Tensor:
    if isinstance(value, Tensor):
        tensor = devices.local_part(value)
    else:
        try:
            tensor = torch.from_numpy(np.array(value))
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"{argument} must be a tensor, not {type(value).__name__}. From a model that "
                "returns several things pass one, such as its logits; for several heads pass "
                "outputs and targets as dicts."
            ) from None
    if device is None or tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type == "cuda")


def _warn_of_probabilities(scorer: Scorer, outputs: Tensor) -> None:
    thresholded = scorer.layout.task in ("binary", "multilabel")
    if thresholded and scorer.options.from_logits and outputs.numel() >= _SCORES_TO_SUSPECT:
        low, high = torch.stack(outputs.aminmax()).tolist()
        if low >= 0 and 0 < high <= 1:
            warn(
                "outputs are read as logits, but the first batch's all lie in [0, 1]. If they are "
                "probabilities, pass evaluation=Evaluation(from_logits=False) to watch."
            )
