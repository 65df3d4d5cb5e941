"""Adds up the counts of batches. Small ones are scored together, as one is all call overhead."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nbmonitor.metrics import usual
from nbmonitor.metrics.heads import Counts, Heads
from nbmonitor.signals import is_interrupt

_MAX_OUTPUTS = 2**15
_MAX_BATCHES = 16

# A step, and its counts or the copies of a batch's outputs, targets and any mask.
_Item = tuple[int, Counts | list[Tensor] | usual.Copy]


class MetricAccumulator:
    """Each batch is kept under its step, so that a step that never ends can be left out.

    The list of them is only appended to or replaced, and so is whole at any moment.
    """

    def __init__(
        self, heads: Heads, phase: str, on_error: Callable[[Exception, int], None]
    ) -> None:
        self._heads, self._phase, self._on_error = heads, phase, on_error
        self._items: list[_Item] = []
        # That of a batch which has been scored, so the shapes of others like it are not at fault.
        self._small_signature: object = None
        self.usual: usual.UsualBatches | None = None

    def defer(self, step: int, outputs: Any, targets: Any, mask: Any) -> bool:
        """Keep a copy of the batch to score later, if it is small and like one scored before."""
        if self.usual and mask is None and (copy := self.usual.copy(outputs, targets)):
            self._append(step, copy)
            return True
        parts = (outputs, targets) if mask is None else (outputs, targets, mask)
        if self._small_signature is None or _signature(parts) != self._small_signature:
            return False
        self._append(
            step, [(part.detach() if part.requires_grad else part).clone() for part in parts]
        )
        return True

    def add(self, step: int, counts: Counts, outputs: Any, targets: Any, mask: Any) -> None:
        """Add a batch that has been scored."""
        self._append(step, counts)
        parts = (outputs, targets) if mask is None else (outputs, targets, mask)
        if "" in counts and (signature := _signature(parts)) and _MAX_BATCHES:
            layout, lengths = self._heads.scorers[""].layout, {part.shape[:1] for part in parts}
            # A squeezed batch of one has no axis of examples to be joined on.
            is_whole = outputs.ndim >= (layout.ndim or 1) and outputs.shape[:1] > (1,)
            if (
                len(lengths) == 1
                and is_whole
                and outputs.numel() <= _MAX_OUTPUTS
                and layout.axis not in (0, -outputs.ndim)
            ):
                self._small_signature = signature
                self.usual = usual.UsualBatches.like(self._heads.scorers[""], outputs, targets)

    def total(self, last_step: int) -> Counts:
        """The counts of the steps up to this one."""
        items = self._items
        counts = self._merged([item for item in items if item[0] <= last_step])
        self._items = [(last_step, counts), *(item for item in items if item[0] > last_step)]
        return counts

    def keep_only(self, wanted: Callable[[int], bool]) -> None:
        """Forget the batches of the other steps."""
        self._items = [item for item in self._items if wanted(item[0])]

    def _append(self, step: int, batch: Counts | list[Tensor] | usual.Copy) -> None:
        if len(self._items) > _MAX_BATCHES and len(self._items) > 2:
            earlier = self.total(step - 1)
            self._items = [(step - 1, earlier), (step, self._merged(self._items[1:]))]
        self._items.append((step, batch))

    def _merged(self, items: Sequence[_Item]) -> Counts:
        parts = [batch for _, batch in items if isinstance(batch, dict)]
        if plain := [batch for _, batch in items if isinstance(batch, usual.Copy)]:
            parts.append({"": usual.count(plain, self._heads.scorers[""].layout.width)})
        copies = [(step, batch) for step, batch in items if isinstance(batch, list)]
        try:
            if copies:
                columns = zip(*(batch for _, batch in copies), strict=True)
                joined = self._count(list(map(torch.cat, columns)))
                if not self._heads.take_invalid(joined):
                    return self._heads.merged([*parts, joined])
        except Exception as error:
            if is_interrupt(error):
                raise
        # One by one, so that each fault is reported at its own step.
        for step, batch in copies:
            try:
                parts.append(self._count(batch))
                for invalid in self._heads.take_invalid(parts[-1]):
                    self._on_error(invalid, step)
            except Exception as error:
                self._on_error(error, step)
        return self._heads.merged(parts)

    def _count(self, parts: list[Tensor]) -> Counts:
        outputs, targets, *mask = parts
        return self._heads.count(
            outputs, targets, mask[0] if mask else None, check=False, phase=self._phase
        )


def _signature(parts: tuple[Any, ...]) -> object:
    signature = []
    for part in parts:
        if type(part) is not Tensor or part.is_nested or part.layout != torch.strided:
            return None
        signature.append((part.shape, part.dtype, part.device))
    return signature
