"""Finds where a loss takes scores of classes, in torch's functions and in their parts."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import Tensor

from nbmonitor.probes.excerpts import thinned
from nbmonitor.probes.graph.axes import axis_of
from nbmonitor.probes.graph.loss_sums import Summand, constant_of
from nbmonitor.probes.graph.loss_terms import FUNCTIONS
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.loss_graph import Source
from nbmonitor.torch_utils.readable import holds_floats

_VALUES = 4096
_MAX_STEPS = 6


class ClassLoss(NamedTuple):
    """It has an `axis` along which it picks a class, or else may have `targets` for each score."""

    name: str
    source: Source
    expects: Literal["logits", "log-probabilities", "any"]
    axis: int | None = None
    targets: Tensor | None = None

    @property
    def trail(self) -> list[Source]:
        """From the loss back to what made the scores, also past a logarithm and its guards."""
        trail = self.source.trail()
        for _ in range(_MAX_STEPS):
            if not _keeps_scores(trail[-1]):
                break
            trail += trail[-1].operands[0].trail()
        return trail


def class_losses(nodes: list[Any], summands: list[Summand]) -> Iterator[ClassLoss]:
    """Of a loss with these last nodes and summands."""
    summed = [each.source for each in summands if each.form == "linear"]
    for loss in (Source(node, 0) for node in nodes):
        if (name := FUNCTIONS.get(loss.kind)) == "nll_loss":
            # Unreduced, it also serves to pick a value for each example.
            is_loss = internals.saved_value(loss.node, "reduction") or loss in summed
            scores = loss.operands[0]
            expects: Any = "log-probabilities" if is_loss else "any"
            yield ClassLoss(name, scores, expects, min(1, len(scores.shape) - 1))
        elif name is not None:
            expects = "logits" if name.endswith("logits") else "any"
            targets = internals.saved_tensor(loss.node, "target")
            yield ClassLoss(name, loss.operands[0], expects, None, targets)
        elif loss.kind == "CtcLoss":
            yield ClassLoss("ctc_loss", loss.operands[0], "log-probabilities", 2)
        elif loss.kind == "Gather" and loss.shape and loss.shape[axis_of(loss)] == 1:
            yield ClassLoss("gather", loss.operands[0], "any", axis_of(loss))
    yield from _with_soft_targets(summed)


def share_adding_up(targets: Tensor, axis: int) -> float:
    """How many of the rows along this axis are probabilities of classes. It waits for a device."""
    rows = thinned(targets, _VALUES, axis).float()
    adds_up = ((rows.sum(axis) - 1).abs() < 0.02) & (rows.amin(axis) >= 0)
    return float(adds_up.float().mean())


def _with_soft_targets(summed: list[Source]) -> Iterator[ClassLoss]:
    """These have no operator of their own."""
    divergences = []
    for each in summed:
        if each.kind == "Sub" and len(each.operands) == 2:
            # kl_div is xlogy(targets, targets) - targets * inputs.
            entropy, product = each.operands
            if entropy.kind in ("", "Xlogy") and product.kind == "Mul":
                divergences.append(product)
                yield from _divergence(product, product.operands[-1], is_sure=bool(entropy.kind))
        elif each.kind == "Mul" and each not in divergences:
            first, last = each.operands[0], each.operands[-1]
            if first.node is None and last.kind == "Sub" and last.operands[0].node is None:
                # With log_target, it is exp(targets) * (targets - inputs).
                yield from _divergence(each, last.operands[-1], is_sure=False)
            elif (targets := constant_of(each)) is not None and targets.ndim:
                scores = last if first.node is None else first
                loss = ClassLoss("cross_entropy", scores, "any", None, targets)
                if any(step.kind in ("Log", "LogSoftmax") for step in loss.trail):
                    yield loss


def _divergence(product: Source, scores: Source, *, is_sure: bool) -> Iterator[ClassLoss]:
    """Other arithmetic has the same operators, but not probabilities for its constant."""
    targets = internals.saved_tensor(product.node, "self")
    if scores.node is None or targets is None or not holds_floats(targets) or not targets.numel():
        return
    axes = (axis for axis, size in enumerate(targets.shape) if size > 1)
    if targets.shape == scores.shape and (
        is_sure or any(share_adding_up(targets, axis) > 0.9 for axis in axes)
    ):
        yield ClassLoss("kl_div", scores, "log-probabilities", None, targets)


def _keeps_scores(source: Source) -> bool:
    kind = source.kind
    if kind not in ("Log", "Clamp", "ClampMin", "Add", "Div"):
        return False
    first, *others = source.operands
    if first.node is None or math.prod(first.shape) != math.prod(source.shape):
        return False
    if kind == "Div":
        # `Categorical` divides probabilities by their sum.
        return bool(others) and others[0].kind == "Sum" and others[0].operands[0] == first
    return all(each.node is None for each in others)
