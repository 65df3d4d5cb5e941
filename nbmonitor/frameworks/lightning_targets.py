"""Finds the targets for the outputs that a LightningModule's step returns."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from nbmonitor.frameworks.evidence import (
    Evidence,
    Output,
    Pair,
    UnscorableError,
    next_labels,
    same_values,
)
from nbmonitor.frameworks.lightning_values import Returned, targets_of
from nbmonitor.frameworks.loss_calls import LossCall
from nbmonitor.frameworks.pairing import Pairing, Reader
from nbmonitor.torch_utils.nested import leaves
from nbmonitor.torch_utils.scalars import leading_size

# Among a batch's tensors, the name of those that are by custom its labels.
_USUAL = "usual"


class Targets:
    """`give_up` is told the reason whenever there are none."""

    def __init__(self, give_up: Callable[[str], None]) -> None:
        self._give_up = give_up
        # By the name of the pass, which is None in training.
        self._pairings: dict[str | None, Pairing] = {}
        self._shifts: dict[str | None, bool] = {}
        self._trains_on_others: bool | None = None

    def find(
        self,
        pass_name: str | None,
        read: Returned,
        returned: Any,
        calls: list[LossCall],
        batch: Any,
    ) -> Pair | None:
        """`returned` is what `read` was made from, with its autograd graph."""
        if pass_name is None and self._trains_on_others is None:
            usual = targets_of(batch)
            used = isinstance(usual, Tensor) and any(same_values(c.targets, usual) for c in calls)
            self._trains_on_others = bool(calls) and not used
        if read.outputs is None:
            return None
        if read.targets is not None:
            if pass_name not in self._shifts:
                self._shifts[pass_name] = _loss_shifts(read.outputs, read.targets, calls)
            if not self._shifts[pass_name]:
                return Pair(read.outputs, read.targets, read.mask)
            mask = read.mask.roll(-1, 1) if getattr(read.mask, "ndim", 0) > 1 else read.mask
            return Pair(read.outputs, next_labels(read.targets), mask)
        try:
            return self._from_loss(pass_name, read, returned, calls, batch)
        except UnscorableError as error:
            self._give_up(f'{error}. Return the labels too, as "targets"')
            return None

    def _from_loss(
        self,
        pass_name: str | None,
        read: Returned,
        returned: Any,
        calls: list[LossCall],
        batch: Any,
    ) -> Pair:
        if not isinstance(read.outputs, Tensor) or not isinstance(returned, Mapping):
            raise UnscorableError("the outputs are not one tensor")
        labels = {path: leaf for path, leaf in leaves(batch, 2, Tensor) if isinstance(leaf, Tensor)}
        if isinstance(usual := targets_of(batch), Tensor):
            labels[_USUAL] = usual
        name = "logits" if "logits" in returned else "outputs"
        size = leading_size(batch) or leading_size(read.outputs)
        seen = Evidence(labels, size, [Output(name, read.outputs)], calls)
        if isinstance(loss := returned.get("loss"), Tensor):
            seen.loss = loss
        if pass_name not in self._pairings:
            self._pairings[pass_name] = Pairing(
                _no_assumption if pass_name is None else self._assume
            )
        pair = self._pairings[pass_name].pairs(seen)[name]
        return pair if read.mask is None else _masked(pair, read.mask)

    def _assume(self, seen: Evidence) -> Reader:
        """A pass without any loss has only the batch's labels, if there is one for each example."""
        output, labels = seen.outputs[0], seen.labels.get(_USUAL)
        if seen.loss is not None or seen.calls or self._trains_on_others or labels is None:
            return _no_assumption(seen)
        # A reconstruction would pass for the scores of as many classes as it has values.
        fits = output.name == "logits" or labels.numel() == output.values.numel()
        if not fits or output.values.ndim > 2:
            return _no_assumption(seen)
        name = output.name
        return lambda batch: {name: Pair(batch.outputs[0].values, batch.labels[_USUAL])}


def _no_assumption(_: Evidence) -> Reader:
    raise UnscorableError("no loss could be traced to the outputs and their labels")


def _loss_shifts(outputs: Any, targets: Any, calls: list[LossCall]) -> bool:
    """Whether these are a language model's labels as they were before its loss moved them."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)) or targets.ndim != 2:
        return False
    if outputs.ndim != 3 or targets.numel() not in (outputs[..., 0].numel(), outputs[:, 0].numel()):
        return False
    used = [call.targets for call in calls if call.has_classes]
    if any(same_values(each, targets) for each in used):
        return False
    shifted = targets[:, 1:], next_labels(targets)
    return any(same_values(each, moved) for each in used for moved in shifted)


def _masked(pair: Pair, mask: Any) -> Pair:
    sizes = pair.targets.numel(), len(pair.targets)
    if not isinstance(mask, Tensor) or mask.numel() not in sizes:
        raise UnscorableError("the mask does not fit the labels that the loss used")
    if mask.numel() == pair.targets.numel():
        mask = mask.reshape(pair.targets.shape)
    if pair.mask is not None:
        mask = pair.mask & mask.bool().reshape(*mask.shape, *[1] * (pair.mask.ndim - mask.ndim))
    return pair._replace(mask=mask)
