"""Reads what the user passes for a batch: losses, numbers, outputs and targets."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbmonitor.capture import devices
from nbmonitor.capture.devices import Transfers
from nbmonitor.capture.evaluation import Evaluation
from nbmonitor.capture.scorers import Scorer, scorer_for
from nbmonitor.errors import unknown_name, warn

# A number, or a one-element tensor on its way to the host.
Value = float | Tensor
# By head; "" is the only head.
Counts = dict[str, Tensor]

_ARRAYS = (Tensor, np.ndarray)
# Logits start near 0 but on both sides of it; this many in [0, 1] are worth a word.
_SCORES_TO_SUSPECT = 8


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
    if type(loss) is Tensor and not loss.ndim and loss.dtype.is_floating_point:
        return {"total": transfers.number(loss)}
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
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return int(value.batch_sizes[0])
    if depth and isinstance(value, Mapping):
        value = list(value.values())
    if depth and isinstance(value, list | tuple) and value:
        # A list of tensors longer than a few fields is itself the batch, of unknown make.
        sizes = {leading_size(item, depth - 1) for item in value[:8]} - {None}
        return sizes.pop() if len(sizes) == 1 and len(value) <= 8 else None
    return None


class Heads:
    """A scorer for each output head, settled by its first good batch."""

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

    def add(self, total: Counts, counts: Counts) -> None:
        """Merge `counts` into `total`, whose earlier tensors stay as they were."""
        for head, more in counts.items():
            total[head] = self.scorers[head].merge(total[head], more) if head in total else more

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
        known = self.scorers.get(head)
        scorer = known or scorer_for(options, outputs, targets)
        counts = scorer.count(outputs, targets, mask)
        if (check or devices.on_host(counts)) and (invalid := int(counts.cpu().numpy()[-1])):
            raise ValueError(scorer.invalid_targets(invalid))
        if known is None:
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
