"""Counts the examples of a batch, where its shapes allow several answers."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.scalars import ListLength, examples_among, leading_size, possible_sizes

Shape = Sequence[int]
_SEQUENCE_LAYERS = nn.RNNBase, nn.MultiheadAttention
_FIRST = frozenset({0})


@dataclass
class SeenBatch:
    """What the forward hooks have seen of one batch."""

    # The first two axes of the first tensors in each call of the model.
    inputs: list[list[Shape]] = field(default_factory=list)
    # The numbers of sequences that recurrent and attention layers were given.
    sequences: set[int] = field(default_factory=set)

    def module_started(self, module: nn.Module, inputs: Any, *, is_outer: bool) -> None:
        """A call begins. An outer one is from the user's own code."""
        if is_outer:
            self.inputs.append([])
        if self.inputs and not self.inputs[-1]:
            self.inputs[-1] = [each.shape[:2] for each in inputs if _has_axes(each)]
        given = inputs[0] if inputs else None
        if isinstance(module, _SEQUENCE_LAYERS) and isinstance(given, PackedSequence):
            self.sequences.add(int(given.batch_sizes[0]))
        elif isinstance(module, _SEQUENCE_LAYERS) and _has_axes(given, 3):
            self.sequences.add(inputs[0].shape[not module.batch_first])
        elif isinstance(module, nn.RNNCellBase) and _has_axes(given, 2):
            self.sequences.add(inputs[0].shape[0])

    def axes(self, counts: dict[int, int | None], *, is_loaded: bool) -> set[int]:
        """Which of these counts by axis can be right. A loader's batch needs no second witness."""
        shapes = [shape for call in self.inputs for shape in call]
        lengths = {length for shape in shapes for length in shape}
        # A layer's sequences may also be windows or patches.
        sequences = self.sequences & lengths
        if found := {axis for axis, count in counts.items() if count in sequences}:
            return found
        if sequences and sequences.isdisjoint(shape[0] for shape in shapes):
            # With a target for each row of the loader's batch, the layer lacks `batch_first`.
            return {0} if is_loaded and counts.get(1) == counts[0] and sequences != {1} else set()
        rows = sum(max(shape[0] for shape in call) for call in self.inputs if call)
        count = counts[0] or 0
        return set() if not is_loaded and 0 < rows < count and count not in lengths else {0}


class ExampleCounter:
    """Learns from sampled batches whether time comes first, and whether tokens are flattened."""

    def __init__(self, batch_dim: int | None) -> None:
        self.batch_dim = batch_dim
        # Those on which the examples may lie. Flattened tokens have none.
        self._axes = {batch_dim or 0}
        self._take_seen: Callable[[], SeenBatch | None] = lambda: None
        self._has_seen = self._has_lists = False
        # Where the examples lay in the latest batch whose two axes could be told apart.
        self._last_axis: int | None = None

    def follow(self, modules: Iterable[nn.Module], take: Callable[[], SeenBatch | None]) -> None:
        """`take` gives what has been seen of the open step's first batch, once."""
        self._take_seen = take
        layers = (each for each in modules if isinstance(each, (*_SEQUENCE_LAYERS, nn.RNNCellBase)))
        if self.batch_dim is None and not all(
            getattr(each, "batch_first", False) for each in layers
        ):
            self._axes = {0, 1}

    def count(
        self, shapes: Sequence[Shape], outputs: Any, targets: Any, batch: Any, *, trains: bool
    ) -> float | None:
        """NaN if there are several answers. `shapes` are the heads' without their class axes."""
        given = shapes, outputs, targets, batch
        if trains and (seen := self._take_seen()) and any(seen.inputs):
            counts = {axis: self._along(axis, *given) for axis in {0, 1, *self._axes}}
            if self.batch_dim is None:
                axes = seen.axes(counts, is_loaded=leading_size(batch) is not None)
            else:
                # Only flattened tokens remain to be found.
                count, is_loaded = counts[self.batch_dim], batch is not None
                axes = {self.batch_dim} if seen.axes({0: count}, is_loaded=is_loaded) else set()
            self._axes = axes & self._axes or axes
            self._has_seen = True
            inputs = (shape for call in seen.inputs for shape in call)
            for shape, sequences in itertools.product([*inputs, *shapes], seen.sequences):
                self._learn(shape, sequences)
        if not self._has_seen and batch is None and _is_flattened(outputs):
            return math.nan
        if len(shapes) == 1 and self.batch_dim is None and self._axes == _FIRST:
            return examples_among(shapes[0], batch)
        if len(self._axes) == 1:
            return self._along(min(self._axes), *given)
        if not self._axes:
            return math.nan if trains or batch is None else self._along(0, *given)
        found = {self._along(axis, *given) for axis in self._axes} - {None}
        return math.nan if len(found) > 1 else next(iter(found), None)

    def axis(self, shape: Shape, batch: Any) -> int:
        """The axis of examples, in outputs of this shape without their class axis."""
        if len(shape) < 2:
            return 0
        if self.batch_dim is not None:
            return min(self.batch_dim, len(shape) - 1)
        if batch is not None:
            self._learn(shape, examples_among(shape, batch))
        return int(self._axes == {1}) if self._last_axis is None else self._last_axis

    def _learn(self, shape: Shape, examples: int) -> None:
        if len(shape) > 1 and shape[0] != shape[1] and examples in shape[:2]:
            self._last_axis = int(examples == shape[1])

    def _along(
        self, axis: int, shapes: Sequence[Shape], outputs: Any, targets: Any, batch: Any
    ) -> int | None:
        if targets is outputs is None:
            return self._loaded(axis, batch)
        if len(shapes) == 1:
            return self._among(axis, shapes[0], batch)
        if shapes:
            # A head with a target for each token has more rows than there are examples.
            return min(self._among(axis, shape, batch) for shape in shapes)
        for given in (targets, outputs):
            if isinstance(given, Tensor) and not given.is_nested:
                return self._among(axis, given.shape, batch)
            if isinstance(given, list) and given and leading_size(batch) == len(given):
                return len(given)
            if given is not None and (size := leading_size(given, axis=axis)) is not None:
                return size
        return self._loaded(axis, batch)

    def _among(self, axis: int, shape: Shape, batch: Any) -> int:
        if not axis and self.batch_dim is None:
            return examples_among(shape, batch)
        if axis < len(shape):
            return shape[axis]
        rows = shape[0] if shape else 1
        return min(rows, leading_size(batch, axis=axis) or rows)

    def _loaded(self, axis: int, batch: Any) -> int | None:
        """A last list of one example, or of some of one length, looks like a list of fields."""
        sizes = possible_sizes(batch, axis=axis)
        if len(sizes) == 1:
            self._has_lists = isinstance(sizes[0], ListLength)
        elif self._has_lists:
            sizes = [size for size in sizes if isinstance(size, ListLength)] or sizes
        return int(sizes[0]) if sizes else None


def _has_axes(value: Any, least: int = 1) -> bool:
    return isinstance(value, Tensor) and not value.is_nested and value.ndim >= least


def _is_flattened(outputs: Any) -> bool:
    """Whether rows of scores were made from several axes. This needs no hooks."""
    if not isinstance(outputs, Tensor) or outputs.ndim != 2:
        return False
    shape = internals.shape_before_view(outputs)
    return sum(length > 1 for length in shape[:-1]) > 1 and shape[-1] == outputs.shape[1]
