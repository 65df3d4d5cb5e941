"""Follows one batch's calls of torch, to tell whether a number that comes of them is a loss.

A score such as an F1 has come through predicted classes, ranks or comparisons. A prediction has
never met the targets. A loss has met them, would have a gradient, and rises with the error.
"""

import contextlib
import enum
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nbmonitor.frameworks.result_direction import Directions
from nbmonitor.torch_utils.compiled_calls import compiled_calls
from nbmonitor.torch_utils.internals import CompiledCall
from nbmonitor.torch_utils.nested import tensors_in

_COMPARING = re.compile("loss|entropy|kl_div|dist|similarity|^r?sub")
# These take only a shape or a type from their first operand, or from the others.
_FILLING, _SHAPING = re.compile("^new_|_like$"), re.compile("_as$|^to$")


class _Kind(enum.IntEnum):
    """What values have come from. By default a result has the highest kind of its operands."""

    CONSTANT = 0
    DATA = 1
    WEIGHT = 2
    COUNT = 3
    OUTPUT = 4
    LOSS = 5


class ResultOrigin(TorchFunctionMode):
    """Not a dispatch mode, under which some operators round differently and others fail."""

    def __init__(self) -> None:
        self._kinds = WeakIdKeyDictionary()
        # Those of the numbers that have left torch.
        self._numbers: dict[float, _Kind] = {}
        self._directions = Directions(lambda tensor: self._kind(tensor) <= _Kind.DATA)
        self._scores: set[float] = set()
        self._thread = threading.get_ident()
        self._is_entered = self._has_counts = False

    @staticmethod
    def can_follow(model: nn.Module) -> bool:
        """Attention leaves its fast path under any mode, and then gives other values."""
        attention = (each for each in model.modules() if isinstance(each, nn.MultiheadAttention))
        return not (compiled_calls.any_running or any(each.batch_first for each in attention))

    @contextlib.contextmanager
    def following(self, batch: Any) -> Iterator[None]:
        """Around the work on this batch."""
        for each in _tensors(batch):
            self._kinds[each] = _Kind.DATA
        try:
            compiled_calls.follow(self)
            self._switch(on=True)
            yield
        finally:
            self._switch(on=False)
            compiled_calls.unfollow(self)

    def compiled_started(self, call: CompiledCall) -> None:
        """Step aside, or dynamo would compile the mode."""
        self._switch(on=False)

    def compiled_ended(self, call: CompiledCall) -> None:
        """Come back."""
        self._switch(on=True)

    def doubt(self, value: Tensor | float, examples: int) -> str | None:
        """What `value` is, if it is no loss."""
        kind = self._kind(value) if isinstance(value, Tensor) else _Kind.CONSTANT
        is_score = self._directions.falls_with_error(value)
        if kind is _Kind.CONSTANT:
            kind, is_score = self._numbers.get(float(value), kind), float(value) in self._scores
        if kind is _Kind.COUNT:
            return "a score of its predictions, such as an F1"
        if is_score:
            return "a score that rises as the error falls, such as a PSNR"
        if kind is _Kind.OUTPUT and examples == 1:
            return "what may be the prediction for a batch of one"
        may_be_sum = max(self._numbers.values(), default=kind) > _Kind.COUNT
        if kind is _Kind.CONSTANT and (self._has_counts or not may_be_sum):
            return "a number that was computed outside torch, and may be a score"
        return None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # The user's step must not fail here. A result that is not noted counts as a loss.
        with contextlib.suppress(Exception):
            self._note(str(getattr(func, "__name__", "")).strip("_"), args, kwargs, result)
        return result

    def _note(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        operands = [] if _FILLING.search(name) else _tensors((args, kwargs))
        kinds = {*map(self._kind, operands[:1] if _SHAPING.search(name) else operands)}
        is_array = isinstance(result, np.ndarray) and result.size == 1 and result.dtype.kind == "f"
        if kinds and (is_array or type(result) is float):
            self._numbers[number := result.item() if is_array else result] = max(kinds)
            if self._directions.falls_with_error(operands[0]):
                self._scores.add(number)
        self._directions.note(name, args, kwargs or (), result)
        for tensor in operands[:1] if name == "setitem" else _tensors(result):
            # A kernel outside torch may fill an empty one.
            kind = _Kind.LOSS if "empty" in name else _result_kind(name, kinds, tensor)
            self._kinds[tensor] = kind
            self._has_counts |= kind is _Kind.COUNT

    def _kind(self, tensor: Tensor) -> _Kind:
        if isinstance(tensor, nn.Parameter):
            return _Kind.WEIGHT
        # What comes from compiled code or an extension may be anything.
        unseen = _Kind.LOSS if tensor.is_floating_point() else _Kind.CONSTANT
        return _Kind(self._kinds.get(tensor, unseen))

    def _switch(self, *, on: bool) -> None:
        if on != self._is_entered and threading.get_ident() == self._thread:
            self._is_entered = on
            if on:
                self.__enter__()  # type: ignore[no-untyped-call]
            else:
                self.__exit__(None, None, None)  # type: ignore[no-untyped-call]


def _result_kind(name: str, kinds: set[_Kind], result: Tensor) -> _Kind:
    highest = max(kinds, default=_Kind.CONSTANT)
    is_whole = not (result.is_floating_point() or result.is_complex() or result.is_quantized)
    if is_whole or name == "round":
        return _Kind.COUNT if highest >= _Kind.COUNT else highest
    if _Kind.WEIGHT in kinds and kinds - {_Kind.WEIGHT, _Kind.CONSTANT}:
        # A layer, unless it is a penalty or a learned weight of a loss.
        return _Kind.LOSS if highest is _Kind.LOSS and result.ndim < 2 else _Kind.OUTPUT
    if highest is _Kind.OUTPUT and (_Kind.DATA in kinds or _COMPARING.search(name)):
        return _Kind.LOSS
    return highest


def _tensors(value: Any) -> list[Tensor]:
    return [*tensors_in(value, 3)]
