"""What a repeated call gets in place of the real parameters, buffers and arguments."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from nbmonitor.checks.state import SavedState
from nbmonitor.checks.tracing import (
    MADE,
    MASK,
    OUTSIDE,
    SPOILT,
    Tracer,
    UnsafeError,
    bad_examples,
    is_finite,
    is_mask,
)
from nbmonitor.incidents import Origin
from nbmonitor.stats.flatten import PLAIN_TYPES
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.models import ROOT, WatchedModels, dotted
from nbmonitor.torch_utils.nested import leaves, map_leaves, named_leaves
from nbmonitor.torch_utils.outer_calls import OuterCall


def of_parameter(name: str) -> Origin:
    """The origin in a parameter that is not finite."""
    return {"where": "parameter", "name": name, "kind": "parameters", "tensor": name}


class StandIns:
    """A parameter's shares its memory, and the others are copies. `leaves` get gradients."""

    def __init__(self, call: OuterCall, tracer: Tracer) -> None:
        self._call, self._tracer = call, tracer
        self._made: dict[int, Tensor] = {}
        self.leaves: list[Tensor] = []
        self._bad_inputs: dict[str, Tensor] = {}

    def put_in(self, models: WatchedModels, state: SavedState) -> None:
        """Into the modules, until `state` is restored."""
        for name, module, _ in models.modules():
            # In training mode, the very call that is repeated may have spoilt it.
            for key, buffer in () if module.training else internals.own_buffers(module).items():
                if buffer is not None and not is_finite(buffer) and buffer.isnan().any():
                    origin = Origin(where="buffer", name=dotted("" if name == ROOT else name, key))
                    self._tracer.explain(self._of(buffer), MADE, origin)
        for name, parameter in models.readable_parameters().items():
            if not is_finite(parameter):
                weight = MASK if is_mask(parameter) else MADE
                self._tracer.explain(parameter, weight, of_parameter(name))
        state.substitute(self._of)
        for names, key, value in zip(*self._call.attributes, self._call.settings, strict=True):
            names[key] = self._of(value) if isinstance(value, Tensor) else value

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """The call's, by position and by keyword."""
        args, kwargs = self._call.args, self._call.kwargs
        return (
            [map_leaves(each, str(at), self._argument) for at, each in enumerate(args)],
            {key: map_leaves(each, key, self._argument) for key, each in kwargs.items()},
        )

    def examples(self, argument: str, time_first: set[tuple[int, ...]]) -> Origin:
        """Its bad ones. Sequence layers have taken tensors that begin with `time_first` shapes."""
        tensor, call = self._bad_inputs[argument], self._call
        given = dict(enumerate(call.args)) | call.kwargs
        for path, each in leaves(given, 4, PackedSequence):
            if (
                isinstance(each, PackedSequence)
                and argument == f"{path[1:].replace(':', '.')}.data"
            ):
                return bad_examples(pad_packed_sequence(each, batch_first=True)[0])
        is_time_first = tensor.ndim > 1 and tensor.shape[:2] in time_first
        return bad_examples(tensor.transpose(0, 1) if is_time_first else tensor)

    def _of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._made:
            if type(tensor) not in PLAIN_TYPES:
                if tensor.requires_grad:
                    raise UnsafeError(f"a {type(tensor).__name__} cannot be trained on the side")
                return tensor
            if isinstance(tensor, nn.Parameter):
                other: Tensor = nn.Parameter(tensor.detach(), tensor.requires_grad)
                self.leaves += [other] * tensor.requires_grad
            else:
                self._tracer.adopt(other := tensor.detach().clone())
                if not is_finite(other):
                    self._tracer.explain(other, OUTSIDE if other.isnan().any() else MASK, SPOILT)
            vars(other).update(vars(tensor))
            self._made[id(tensor)] = other
        return self._made[id(tensor)]

    def _argument(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            other = value.detach()
            if is_tracked := id(value) in self._call.tracked:
                self.leaves.append(other.requires_grad_())
            self._note_input(name, other := other.clone(), is_tracked and self._call.follows_others)
            return other
        if isinstance(value, nn.Module | torch.Generator) or callable(value):
            return value
        # Such as a batch of the user's own class, or a cache that the model adds to.
        other = copy.deepcopy(value)
        for path, part in named_leaves(getattr(other, "__dict__", other), name).items():
            if isinstance(part, np.ndarray) and part.dtype.kind == "f":
                part = torch.from_numpy(np.ascontiguousarray(part))
                self._tracer.from_numpy = self._note_input(path, part) or self._tracer.from_numpy
            elif isinstance(part, Tensor):
                self._note_input(path, part)
        return other

    def _note_input(self, name: str, tensor: Tensor, is_computed: bool = False) -> Origin | None:
        self._tracer.adopt(tensor)
        if is_finite(tensor):
            return None
        origin = Origin(where="input", name=self._call.name, argument=name)
        self._bad_inputs[name] = tensor.detach().clone()
        if is_computed:
            origin = between_modules(self._call)
        self._tracer.explain(tensor, MASK if is_mask(tensor) else MADE, origin)
        return origin


def between_modules(call: OuterCall) -> Origin:
    """For a call whose input was computed from another's output."""
    reason = f"it arises between modules, in the code that leads to module {call.name}"
    return {"where": "unknown", "reason": reason}
