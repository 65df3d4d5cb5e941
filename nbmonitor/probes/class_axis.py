"""Whether a loss's softmax runs over the classes."""

import math
from typing import Any

from torch import Tensor

from nbmonitor.probes.excerpts import thinned
from nbmonitor.probes.graph.axes import axes_before, axis_of, feature_axis
from nbmonitor.probes.graph.class_losses import ClassLoss, share_adding_up
from nbmonitor.probes.loss import LossProbe
from nbmonitor.probes.probe import TrainingBatch
from nbmonitor.torch_utils.loss_graph import REARRANGING, RESHAPING, Source
from nbmonitor.torch_utils.readable import holds_floats

_SOFTMAXES = {"Softmax": "softmax", "LogSoftmax": "log_softmax"}
_VALUES = 4096
# Soft targets are read at this many looks.
_MOST_READS = 4

Facts = dict[str, Any] | None


class ClassAxisProbe(LossProbe):
    """Three things may tell the classes' axis: the loss, the last layer, and the targets."""

    def cell_ended(self) -> None:
        """The targets may be others."""
        super().cell_ended()
        self._reads = 0

    def look(self, batch: TrainingBatch) -> None:
        """Check each softmax that feeds a loss."""
        uses = [(use, use.trail) for use in batch.class_losses]
        uses = [(use, trail) for use, trail in uses if trail[-1].kind in _SOFTMAXES]
        for use, trail in uses:
            softmax = trail[-1]
            if not softmax.shape or not math.prod(softmax.shape):
                continue
            axis, facts = axis_of(softmax), None
            if softmax.shape[axis] == 1:
                facts = _one_class(softmax)
            elif use.axis is not None:
                facts = _against_picks(use, trail) or _against_layer(softmax, uses)
            elif use.targets is not None and self._reads < _MOST_READS:
                self._reads += 1
                facts = _against_targets(use.name, use.targets, trail)
            if facts:
                facts |= {"function": _SOFTMAXES[softmax.kind], "shape": list(softmax.shape)}
                self.found("loss_mismatch", loss=use.name, axis=axis, **facts)


def _layer_behind(softmax: Source) -> tuple[Source, int | None, set[int]]:
    """The logits' origin, its axis of units if it is a layer, and its axes under the softmax."""
    trail = softmax.operands[0].trail()
    return trail[-1], feature_axis(trail[-1]), axes_before(trail, axis_of(softmax))


def _one_class(softmax: Source) -> Facts:
    """Where candidates are ranked, a batch may happen to have only one."""
    layer, units, _ = _layer_behind(softmax)
    if math.prod(softmax.shape) == 1 and (units is None or len(softmax.shape) < 2):
        return None
    if units is not None and layer.shape[units] > 1:
        # Of a table's categorical columns, one may have a single value.
        is_whole = softmax.shape[-1] == layer.shape[units]
        return {"fault": "softmax_axis", "classes": len(softmax.shape) - 1} if is_whole else None
    # A scorer's one unit is squeezed away before its candidates are compared.
    steps = {each.kind for each in softmax.operands[0].trail()}
    is_ranking = "Squeeze" in steps and len(softmax.shape) > 1
    return None if is_ranking else {"fault": "one_class"}


def _against_picks(use: ClassLoss, trail: list[Source]) -> Facts:
    softmax, axis = trail[-1], axis_of(trail[-1])
    picked = axes_before(trail, use.axis or 0)
    if not picked or picked == {axis}:
        return None
    layer, units, normalised = _layer_behind(softmax)
    count, is_of_layer = use.source.shape[use.axis or 0], units is not None
    if len(picked) > 1 or axis in picked:
        return {"fault": "scrambled", "count": count} if softmax.shape[axis] == count else None
    if use.name == "gather":
        # It may as well pick a time step, or a branch.
        is_wrong = is_of_layer and units not in normalised and layer.shape[units or 0] == count
    else:
        # A contrastive loss normalises its square matrix both ways.
        is_wrong = is_of_layer or softmax.shape[axis] != count
    if is_wrong and normalised == {units} and layer.shape[units or 0] == count:
        return {"fault": "scrambled", "count": count}
    return {"fault": "softmax_axis", "classes": min(picked)} if is_wrong else None


def _against_layer(softmax: Source, uses: list[tuple[ClassLoss, list[Source]]]) -> Facts:
    """The layer has a unit for each class, and the softmax runs over other values."""
    layer, units, normalised = _layer_behind(softmax)
    count = softmax.shape[axis_of(softmax)]
    if units is None or layer.shape[units] != count or normalised in (set(), {units}):
        return None
    # An assignment is scored by rows and by columns.
    if any(_layer_behind(trail[-1]) == (layer, units, {units}) for _, trail in uses):
        return None
    return {"fault": "scrambled", "count": count}


def _against_targets(name: str, targets: Tensor, trail: list[Source]) -> Facts:
    softmax, axis = trail[-1], axis_of(trail[-1])
    is_moved = any(each.kind in REARRANGING - RESHAPING for each in trail)
    is_dense = holds_floats(targets) and all(targets.stride())
    if is_moved or not is_dense or targets.shape != trail[0].shape:
        return None
    if targets.shape != softmax.shape and not targets.is_contiguous():
        return None
    targets = targets.view(softmax.shape)
    if share_adding_up(targets, axis) >= 0.5:
        return None
    for other, size in enumerate(softmax.shape):
        if other != axis and size > 1 and share_adding_up(targets, other) > 0.9:
            return {"fault": "softmax_axis", "classes": other}
    rows = thinned(targets, _VALUES, axis).float()
    are_labels = ((rows >= 0) & (rows == rows.round())).all()
    if not are_labels & ((rows.sum(axis) > 1).float().mean() > 0.2):
        return None
    # Cross-entropy with several right answers is a ranking loss, which can be meant.
    is_certain = name not in ("cross_entropy", "kl_div")
    _, units, normalised = _layer_behind(softmax)
    if axis == 0 and units is not None and units not in normalised:
        return {"fault": "over_batch", "is_certain": is_certain}
    return {"fault": "multi_label"} if is_certain else None
