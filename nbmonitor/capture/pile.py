"""Keeps small batches of one make, to be scored together: scoring one is all call overhead."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAX_OUTPUTS = 2**15
_MAX_BATCHES = 32


class Scored(NamedTuple):
    """What a batch is scored from."""

    outputs: Any
    targets: Any
    mask: Any


class Pile:
    """Takes only batches like one that has been scored, so their shapes cannot be at fault."""

    def __init__(self) -> None:
        self._make: object = None
        self._batches: list[tuple[int, Scored]] = []

    def __len__(self) -> int:
        return len(self._batches)

    def expect(self, batch: Scored, class_axis: int | None) -> None:
        """Once empty: take more like this scored batch, if they can be joined along axis 0."""
        make = _make_of(batch)
        if make is None:
            return
        lengths = {part.shape[:1] for part in batch if part is not None}
        outputs = batch.outputs
        joinable = len(lengths) == 1 and outputs.ndim and len(outputs) > 1
        if joinable and outputs.numel() <= _MAX_OUTPUTS and class_axis not in (0, -outputs.ndim):
            self._make = make

    def add(self, step: int, batch: Scored) -> bool:
        """Keep a copy of the batch, if it is as expected and there is room."""
        make = self._make
        if make is None or len(self._batches) >= _MAX_BATCHES or _make_of(batch) != make:
            return False
        self._batches.append((step, Scored(*map(_copy, batch))))
        return True

    def joined(self) -> Scored:
        """All the batches as one."""
        parts = zip(*(batch for _, batch in self._batches), strict=True)
        return Scored(*(None if part[0] is None else torch.cat(part) for part in parts))

    def take(self) -> list[tuple[int, Scored]]:
        """Empty the pile, and give each batch with its step."""
        batches, self._batches = self._batches, []
        return batches


def _copy(part: Tensor | None) -> Tensor | None:
    return None if part is None else (part.detach() if part.requires_grad else part).clone()


def _make_of(batch: Scored) -> object:
    make = []
    for part in batch if batch.mask is not None else batch[:2]:
        if type(part) is not Tensor or part.is_nested or part.layout != torch.strided:
            return None
        make.append((part.shape, part.dtype, part.device))
    return make
