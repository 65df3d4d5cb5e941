"""Leaves out of a pass the examples that a sampler repeats to give each rank as many."""

import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbmonitor.metrics.heads import Heads
from nbmonitor.metrics.scorer import widened
from nbmonitor.torch_utils.nested import leaves
from nbmonitor.torch_utils.scalars import leading_size
from nbmonitor.torch_utils.shards import Shard, shard_of
from nbmonitor.torch_utils.usual_losses import losses_by_target


class Observed(NamedTuple):
    """The arguments of `observe`."""

    loss: Any
    outputs: Any
    targets: Any
    mask: Any
    batch_size: Any


@dataclass
class _Reading:
    """One time through a shard's loader."""

    shard: Shard
    # One more than its batches once it has ended.
    fetched: int = 0
    # False if the loader is read ahead, or the batches are observed after the loop.
    in_step: bool = True
    # The examples so far, by what a call gives: a batch's loss and heads may come separately.
    observed: Counter[object] = field(default_factory=Counter)
    # How many rows an example of the last batch may have been flattened into.
    lengths: frozenset[int] = frozenset()


class _Cut(NamedTuple):
    """Keeps the first `real` of so many `examples`."""

    examples: int
    real: int


class Padding:
    """Follows the loaders that a pass reads."""

    def __init__(self, heads: Heads) -> None:
        self._heads = heads
        self._readings: dict[int, _Reading] = {}
        self._latest: _Reading | None = None
        # Whether the user observes all ranks' outputs, gathered.
        self._gathered = False

    @property
    def is_sharded(self) -> bool:
        """Whether the pass has read a shard."""
        return bool(self._readings)

    @property
    def shards(self) -> tuple[int, ...]:
        """Which shards were observed, each by itself."""
        return () if self._gathered else tuple(each.shard.rank for each in self._readings.values())

    def fetched(self, index_sampler: Any, count: int, batch: Any) -> None:
        """A loader with this batch sampler has given so many batches, of which this is the last."""
        if count == 1 and (shard := shard_of(index_sampler)):
            self._readings[id(index_sampler)] = _Reading(shard)
        if (reading := self._readings.get(id(index_sampler))) is not None:
            reading.fetched = count
            if count == reading.shard.batches and reading.shard.padding:
                reading.lengths = _lengths(batch, reading.shard.last_size)
        self._latest = reading

    def without(self, given: Observed, batch: Any) -> Observed:
        """What was observed of the real examples. `batch` is the loader's, if that is known."""
        if (reading := self._latest) is None:
            return given
        shard, shape = reading.shard, _shape(given.targets)
        kind, is_read = (_keys(given.loss), _keys(given.targets)), reading.fetched >= shard.batches
        if not reading.observed:
            reading.in_step = reading.fetched == 1
        seen, rows = reading.observed[kind], self._rows(shape, given.batch_size)
        if reading.fetched > shard.batches and not seen and rows == shard.examples:
            # The whole shard, joined after the loop.
            reading.observed[kind] = rows
            return self._cut(given, _Cut(rows, rows - shard.padding), reading)
        latest = min(reading.fetched, shard.batches) - 1
        index = latest if reading.in_step else seen // shard.batch_size
        size, start = shard.size_of(index), index * shard.batch_size
        offset = max(seen - start, 0) % size
        # Fewer rows are a part of the batch, unless they are time steps.
        examples = rows if rows is not None and rows < size and size not in shape[1:2] else size
        reading.observed[kind] = start + offset + examples
        self._gathered |= rows != size and rows in shard.gathered_sizes(index)
        if self._gathered:
            return given
        if given.batch_size is None and given.targets is None:
            given = given._replace(batch_size=leading_size(batch) or size)
        if not (is_read and shard.padding and index == shard.batches - 1):
            return given
        real = min(max(size - shard.padding - offset, 0), examples)
        return self._cut(given, _Cut(examples, real), reading)

    def _rows(self, shape: tuple[int, ...], batch_size: Any) -> int | None:
        if shape:
            return shape[min(self._heads.examples.batch_dim or 0, len(shape) - 1)]
        return int(batch_size) if isinstance(batch_size, numbers.Integral) else None

    def _cut(self, given: Observed, cut: _Cut, reading: _Reading) -> Observed:
        if cut.real == cut.examples:
            return given
        if not cut.real:
            return Observed(given.loss, None, None, None, 0)

        axis, shape = self._heads.examples.batch_dim or 0, _shape(given.targets)
        if shape[axis : axis + 1] != (cut.examples,):
            is_flat = bool(shape) and shape[0] / cut.examples in reading.lengths
            axis = int(not is_flat and shape[1:2] == (cut.examples,))

        def real_part(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: real_part(each) for key, each in value.items()}
            shape = _shape(value)
            if axis and shape[axis : axis + 1] == (cut.examples,):
                return value[(*[slice(None)] * axis, slice(cut.real))]
            if shape and shape[0] / cut.examples in {1, *reading.lengths}:
                return value[: shape[0] // cut.examples * cut.real]
            return value

        loss, outputs, targets, mask, batch_size = given
        if batch_size is not None:
            batch_size = batch_size * cut.real / cut.examples
        loss = self._real_loss(given, real_part)
        return Observed(loss, real_part(outputs), real_part(targets), real_part(mask), batch_size)

    def _real_loss(self, given: Observed, real_part: Callable[[Tensor], Tensor]) -> Any:
        """The loss of the real examples, for each term that is a usual loss of some head."""

        def of_real(term: Any) -> float:
            mean = _number(term)
            for outputs, targets, counted in self._heads_of(given):
                if (losses := losses_by_target(mean, outputs, targets, counted)) is not None:
                    real = real_part(losses)[real_part(counted)]
                    return float(real.mean()) if len(real) else mean
            return mean

        if not isinstance(given.loss, Mapping):
            return given.loss if given.loss is None else of_real(given.loss)
        before = {name: _number(term) for name, term in given.loss.items()}
        after = {name: of_real(term) for name, term in before.items()}
        for name, term in before.items():
            if len(before) > 2 and math.isclose(2 * term, sum(before.values()), rel_tol=1e-6):
                # The total of the others.
                return after | {name: sum(after.values()) - after[name]}
        return after

    def _heads_of(self, given: Observed) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each head's outputs, its targets, and which of those count."""
        for head in given.targets if isinstance(given.targets, Mapping) else [""]:
            outputs, targets, mask = (
                each.get(head) if isinstance(each, Mapping) else each for each in given[1:4]
            )
            if type(outputs) is Tensor and type(targets) is Tensor:
                targets, scorer = targets.to(outputs.device), self._heads.scorers.get(head)
                counted = ~targets.isnan()
                if (ignored := scorer.options.ignored_target if scorer else -100) is not None:
                    counted &= widened(targets) != ignored
                if isinstance(mask, Tensor) and mask.shape == targets.shape:
                    counted &= mask.to(outputs.device, torch.bool)
                yield outputs, targets, counted


def _number(loss: Any) -> float:
    return float(loss.detach() if isinstance(loss, Tensor) else loss)


def _shape(value: Any) -> tuple[int, ...]:
    """Of the first head, if there are several."""
    if isinstance(value, Mapping):
        return next(map(_shape, value.values()), ())
    if isinstance(value, Tensor | np.ndarray):
        return () if getattr(value, "is_nested", False) else tuple(value.shape)
    return (len(value),) if isinstance(value, list | tuple) else ()


def _keys(value: Any) -> object:
    return tuple(value) if isinstance(value, Mapping) else value is None


def _lengths(batch: Any, examples: int) -> frozenset[int]:
    """The tokens or pixels in each example of the batch, also less one for a shift."""
    shapes = [part.shape for _, part in leaves(batch, 3, Tensor) if isinstance(part, Tensor)]
    lengths = {shape[1:].numel() for shape in shapes if len(shape) > 1 and shape[0] == examples}
    return frozenset(each - shift for each in lengths for shift in (0, 1)) - {0}
