"""Keeps small batches of one make, to be scored together: scoring one is all call overhead."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAX_OUTPUTS = 2**15
_MAX_BATCHES = 16


class Scored(NamedTuple):
    """What a batch is scored from."""

    outputs: Any
    targets: Any
    mask: Any = None


class Pile:
    """Takes only batches like one that has been scored, so their shapes cannot be at fault.

    `steps` has the step of each batch.
    """

    def __init__(self) -> None:
        self.steps: list[int] = []
        self._make: object = None
        # Outputs, targets and any mask, each with a first axis for the batches; and its rows.
        self._stacks: list[Tensor] = []
        self._places: list[tuple[Tensor, ...]] = []

    def expect(self, batch: Scored, class_axis: int | None) -> None:
        """Once empty: take more like this scored batch, if they can be joined along axis 0."""
        parts = _parts(batch)
        make = _make_of(parts)
        if make is None or make == self._make:
            return
        outputs = batch.outputs
        joinable = len({part.shape[:1] for part in parts}) == 1 and outputs.shape[:1] > (1,)
        if joinable and outputs.numel() <= _MAX_OUTPUTS and class_axis not in (0, -outputs.ndim):
            self._make, self._stacks, self._places = make, [], []

    def add(self, step: int, batch: Scored) -> bool:
        """Keep a copy of the batch, if it is as expected and there is room."""
        parts, count = _parts(batch), len(self.steps)
        if self._make is None or count >= _MAX_BATCHES or _make_of(parts) != self._make:
            return False
        if not self._places:
            # What is made in inference mode could not be written to outside it.
            with torch.inference_mode(False):
                self._stacks = [part.new_empty(_MAX_BATCHES, *part.shape) for part in parts]
                self._places = list(zip(*(stack.unbind() for stack in self._stacks), strict=True))
        for place, part in zip(self._places[count], parts, strict=True):
            place.copy_(part.detach() if part.requires_grad else part)
        self.steps.append(step)
        return True

    def joined(self) -> Scored:
        """All the batches as one."""
        return Scored(*(stack[: len(self.steps)].flatten(0, 1) for stack in self._stacks))

    def take(self) -> list[tuple[int, Scored]]:
        """Empty the pile. Each step's batch stays as it is until the next `add`."""
        steps, self.steps = self.steps, []
        return [(step, Scored(*parts)) for step, parts in zip(steps, self._places, strict=False)]


def _parts(batch: Scored) -> tuple[Any, ...]:
    return batch[:2] if batch.mask is None else batch


def _make_of(parts: tuple[Any, ...]) -> object:
    make = []
    for part in parts:
        if type(part) is not Tensor or part.is_nested or part.layout != torch.strided:
            return None
        make.append((part.shape, part.dtype, part.device))
    return make
