"""Whether the targets lie where the outputs, or the loss, cannot go."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nbmonitor.probes.excerpts import thinned
from nbmonitor.probes.graph.loss_terms import LossTerm
from nbmonitor.probes.graph.value_ranges import Range, range_of
from nbmonitor.probes.loss import LossProbe
from nbmonitor.probes.probe import TrainingBatch
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.readable import holds_floats

_VALUES_IN_A_LOOK, _VALUES_TO_JUDGE, _MOST_TERMS = 4096, 32, 8
# The squared distance of the targets from the range is an error that no training removes. Over
# their variance, this much is worth a note, and this much is no mere noise on the targets.
_NOTABLE, _CERTAIN = 0.01, 0.25
# So is one that has come to be most of the error.
_MOST_OF_THE_ERROR = 0.6
_LEAST_SHARE = 0.01
# A GAN's noisy labels stray a little beyond 0 and 1. Wrong ones are -1, 2 or 255.
_LABELS = Range("", -0.75, 1.75)
_STEPS_BETWEEN_LOOKS = 32


@dataclass
class _Tally:
    """For each look, on its device: what `_measure` gives."""

    looks: list[Tensor] = field(default_factory=list)
    values: int = 0


class OutputRangeProbe(LossProbe):
    """A few targets out of reach may be noise, so it follows those until the model has learned."""

    def cell_ended(self) -> None:
        """The data may be others."""
        super().cell_ended()
        self._tallies: dict[tuple[str, Range], _Tally] = {}
        self._is_following = False
        self._next_look = self._verdicts = 0

    def look(self, batch: TrainingBatch) -> None:
        """Nothing is read from the device here."""
        if batch.step < self._next_look:
            return
        bounded = [(term, bounds) for term in batch.terms if (bounds := _bounds_for(term))]
        # A mask may hide the targets that stand for padding.
        counted = batch.summands if bounded else []
        unmasked = {each.source.node for each in counted if not each.is_weighted}
        for term, bounds in bounded[:_MOST_TERMS]:
            if term.node in unmasked and holds_floats(term.inputs) and term.targets.numel():
                tally = self._tallies.setdefault((term.function, bounds), _Tally())
                tally.looks.append(_measure(term, bounds))
                tally.values += min(term.targets.numel(), _VALUES_IN_A_LOOK)

    def step_ended(self, step: int, *, updated: bool) -> None:
        """Judge once there are enough targets."""
        super().step_ended(step, updated=updated)
        full = [key for key, tally in self._tallies.items() if tally.values >= _VALUES_TO_JUDGE]
        for key in full:
            self._judge(*key, self._tallies.pop(key))
        if full:
            self._verdicts += 1
            self._tallies.clear()
            self._next_look = step + _STEPS_BETWEEN_LOOKS * (self._verdicts >= 3)
        self.undecided = self._is_following or bool(self._tallies)

    def _judge(self, loss: str, bounds: Range, tally: _Tally) -> None:
        *columns, lows, highs = zip(*(each.tolist() for each in tally.looks), strict=True)
        count, outside, total, squares, floor, error = map(math.fsum, columns)
        if outside < max(2, _LEAST_SHARE * count) or not math.isfinite(squares + floor):
            return
        spread = max(squares - total**2 / count, 0)
        is_certain = not bounds.function or floor > _CERTAIN * spread
        if not is_certain and floor < _NOTABLE * spread:
            return
        is_certain |= floor > _MOST_OF_THE_ERROR * error
        self._is_following, self.is_settled = True, self.is_settled or is_certain
        self.found(
            "output_range",
            is_certain=is_certain,
            loss=loss,
            function=bounds.function,
            range=[each if math.isfinite(each) else None for each in bounds[1:]],
            targets=[_roughly(min(lows)), _roughly(max(highs))],
            share=round(outside / count, 2),
        )


def _roughly(target: float) -> float:
    """It is one example's own value, so only a class's number is given in full."""
    return target if target in range(256) else float(f"{target:.1g}")


def _bounds_for(term: LossTerm) -> Range | None:
    if term.function.startswith("binary_cross_entropy"):
        return _LABELS
    # Targets with a gradient, as a second view's, can come to the outputs.
    is_learned = len({earlier for earlier, _ in term.node.next_functions} - {None}) > 1
    return None if is_learned or term.function == "nll_loss" else range_of(term.source)


def _measure(term: LossTerm, bounds: Range) -> Tensor:
    """The targets' count, those outside, their sum and squares, two squared errors, their ends."""
    inputs, targets = (
        thinned(each, _VALUES_IN_A_LOOK).float()
        for each in torch.broadcast_tensors(term.inputs, term.targets)
    )
    counts = targets.isfinite()
    if (weights := internals.saved_tensor(term.node, "weight")) is not None:
        counts &= thinned(weights.expand_as(term.targets), _VALUES_IN_A_LOOK) != 0
    beyond = (targets - targets.clamp(bounds.low, bounds.high)).abs()
    # Targets that were worked out from a difference are rounded.
    rounding = 4 * torch.finfo(term.inputs.dtype).eps * (inputs.abs() + targets.abs())
    columns = [counts, beyond > rounding, targets, targets**2, beyond**2, (inputs - targets) ** 2]
    sums = torch.stack([each.float() for each in columns]).where(counts, 0).reshape(6, -1).sum(1)
    ends = targets.where(counts, math.inf).min(), targets.where(counts, -math.inf).max()
    return torch.cat([sums, torch.stack(ends)])
