"""Statistics of modules' outputs and of their gradients, over one sampled batch."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbmonitor.records import TensorStats
from nbmonitor.schema import Kind
from nbmonitor.stats import units
from nbmonitor.stats.flatten import flatten
from nbmonitor.stats.reduction import Reducer
from nbmonitor.stats.summary import summary_of
from nbmonitor.torch_utils import devices, internals
from nbmonitor.torch_utils.forward_hooks import named_outputs
from nbmonitor.torch_utils.internals import is_recomputation, outside_dispatch_modes

# A recurrent cell may be called thousands of times in a step.
MAX_CALLS = 16


@dataclass
class ModuleTrace:
    """What forward passes have shown of the modules. Its order is that of execution."""

    shapes: dict[str, list[list[int]]] = field(default_factory=dict)
    functions: dict[str, units.Function] = field(default_factory=dict)
    complex_names: set[str] = field(default_factory=set)


class ActivationSample:
    """Reduces each output at once, since the next layer may overwrite it in place."""

    def __init__(
        self,
        kinds: frozenset[Kind],
        bins: int,
        selects: Callable[[str], bool],
        trace: ModuleTrace,
        guard: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._kinds, self._bins, self._selects = kinds, bins, selects
        self._trace, self._guard = trace, guard
        self._reducer = Reducer()
        # Backward runs in a thread for each device.
        self._lock = threading.Lock()
        self._calls: Counter[str] = Counter()
        self._axis: tuple[torch.Size, int] | None = None
        self._without_graph: dict[str, list[str]] = defaultdict(list)
        self._rows: dict[str, Tensor] = {}
        self._gradient_rows: dict[str, Tensor | None] = {}
        self._handles: list[Any] = []
        self.sealed = False

    @property
    def seen(self) -> bool:
        """Whether any module has run."""
        return bool(self._calls)

    def seal(self) -> None:
        """Take no further forward calls: the sample is of the step's first batch."""
        self.sealed = self.seen

    def module_started(self, name: str) -> None:
        """Note the order of execution."""
        if not self.sealed and not is_recomputation():
            self._trace.shapes.setdefault(name, [])

    def module_ended(self, name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        """Take one call's outputs."""
        if is_recomputation():
            self._follow_recomputation(name, outputs)
            return
        if self.sealed or self._calls[name] >= MAX_CALLS:
            return
        self._calls[name] += 1
        call = name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
        tensors = named_outputs(call, outputs)
        if call == name:
            self._trace.shapes[name] = [_shape(tensor) for _, tensor in tensors]
        if tensors and self._kinds:
            self._find_functions(name, module, inputs, tensors[0][1])
        for tensor_name, tensor in tensors:
            if not self._selects(tensor_name) and not self._selects(name):
                continue
            if tensor.is_complex():
                self._trace.complex_names.add(tensor_name)
            if "activations" in self._kinds:
                self._take(tensor_name, tensor, module, name if tensor_name == call else None)
            if "activation_gradients" in self._kinds:
                self._follow(tensor_name, tensor)
        if not torch.is_grad_enabled():
            self._without_graph[name].append(call)

    def finish(self, step: int, gradient_scale: float) -> list[TensorStats]:
        """The records, with one transfer for each kind and device."""
        self.discard()
        records = []
        if self._rows:
            rows = devices.rows_to_host(list(self._rows.values()))
            summary = summary_of(rows[:, :-2])
            values = np.hstack([summary.values, rows[:, -2:]])
            records.append(TensorStats(step, "activations", (*self._rows,), values, summary.counts))
        fired = {name: row for name, row in self._gradient_rows.items() if row is not None}
        if fired:
            summary = summary_of(devices.rows_to_host(list(fired.values())))
            summary = summary.divided(gradient_scale)
            records.append(TensorStats(step, "activation_gradients", (*fired,), *summary))
        return records

    def discard(self) -> None:
        """Remove the tensor hooks; a leaf's would outlive the step."""
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def _reduce(self, tensor: Tensor) -> Tensor:
        with self._lock, outside_dispatch_modes():
            return self._reducer.rows([flatten(tensor)], self._bins)[1][0]

    def _take(self, name: str, tensor: Tensor, module: nn.Module, layer: str | None) -> None:
        row = self._reduce(tensor)
        function = self._trace.functions.get(layer) if layer else None
        with outside_dispatch_modes():
            if function and tensor.numel() and _is_plain(tensor):
                fractions = units.unit_fractions(
                    devices.float64_capable(devices.local_part(tensor)),
                    function,
                    self._unit_axis(tensor),
                    applied=units.function_of(module) is not None,
                )
            else:
                fractions = row.new_full((1, 2), math.nan)
            self._rows[name] = torch.cat([row, fractions], dim=1)

    def _unit_axis(self, tensor: Tensor) -> int:
        """As the layer before has it: (N, C, L) and (N, T, C) look alike."""
        if self._axis and len(self._axis[0]) == tensor.ndim > 2:
            shape, axis = self._axis
            if shape[axis] == tensor.shape[axis]:
                return axis
        return 1 if tensor.ndim > 3 else -1

    def _find_functions(self, name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
        if (axis := units.unit_axis(module)) is not None and _is_plain(output):
            self._axis = output.shape, axis
        if function := units.function_of(module):
            self._trace.functions[name] = function
        elif (
            inputs and isinstance(inputs[0], Tensor) and (found := units.function_behind(inputs[0]))
        ):
            self._trace.functions.setdefault(*found)
        node: Any = output.grad_fn
        if node is not None and (axis is not None or function):
            node.metadata.setdefault(units.LAYER_KEY, None if function else name)

    def _follow_recomputation(self, name: str, outputs: Any) -> None:
        """A reentrant checkpoint builds its graph only now."""
        calls = self._without_graph.get(name, [])
        # Segments repeat in reverse, so several calls of one module cannot be told apart.
        if "activation_gradients" in self._kinds and len(calls) == 1:
            for tensor_name, tensor in named_outputs(calls.pop(), outputs):
                if self._selects(tensor_name) or self._selects(name):
                    self._follow(tensor_name, tensor)

    def _follow(self, name: str, tensor: Tensor) -> None:
        self._gradient_rows.setdefault(name, None)
        if not tensor.requires_grad:
            return

        def take(gradient: Tensor | None) -> None:
            with self._guard():
                if gradient is not None:
                    self._gradient_rows[name] = self._reduce(gradient)

        self._handles.append(tensor.register_hook(take))
        base = internals.view_base(tensor)
        if base is None or not base.requires_grad or base.numel() != tensor.numel():
            return
        # A view that is changed in place loses its hook, and its gradient goes to its base.
        # The alias shares the base's version counter, and none of its memory.
        with outside_dispatch_modes():
            version, alias = internals.version(base), base.detach()
            alias.data = alias.new_empty(0)
        self._handles.append(
            base.register_hook(
                lambda gradient: take(gradient) if internals.version(alias) != version else None
            )
        )


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_complex()


def _shape(tensor: Tensor) -> list[int]:
    return [tensor.size(0)] if tensor.is_nested else list(tensor.shape)
