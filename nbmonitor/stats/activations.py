"""Statistics of modules' outputs and of their gradients, over one sampled batch."""

import math
import threading
import weakref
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
from nbmonitor.stats.detached import DetachedPart, DetachedParts
from nbmonitor.stats.flatten import flatten
from nbmonitor.stats.reduction import Reducer
from nbmonitor.stats.summary import summary_of
from nbmonitor.torch_utils import devices, internals
from nbmonitor.torch_utils.compiled_calls import uncompiled
from nbmonitor.torch_utils.examples import SeenBatch
from nbmonitor.torch_utils.forward_hooks import named_outputs
from nbmonitor.torch_utils.internals import is_recomputation, outside_dispatch_modes

# A recurrent cell may be called thousands of times in a step.
MAX_CALLS = 16
# Unless a sample is exact, a tensor of more values than the first is described by about the second.
MOST_VALUES, PART_VALUES = 2**22, 2**20


@dataclass
class ModuleTrace:
    """What forward passes have shown of the modules. Its order is that of execution."""

    shapes: dict[str, list[list[int]]] = field(default_factory=dict)
    functions: dict[str, units.Function] = field(default_factory=dict)
    complex_names: set[str] = field(default_factory=set)
    # Whether some ran unseen, in compiled code.
    is_partial: bool = False

    def size(self) -> int:
        """Grows with each thing that is learned."""
        return len(self.shapes) + len(self.functions) + self.is_partial


@dataclass
class _OuterCall:
    """A call from the user's own code, with those of the modules inside it."""

    module: str
    # None where its outputs have no graph, so that nothing can tell.
    is_trained: bool | None = None
    # Each module's name, its call's name, and the names of that call's tensors.
    calls: list[tuple[str, str, list[str]]] = field(default_factory=list)

    def note_gradient(self, _: object) -> None:
        self.is_trained = self.is_trained or internals.is_accumulating()


class ActivationSample:
    """Reduces each output at once, since the next layer may overwrite it in place.

    Only the calls that were trained on are kept: not rollouts, teachers or `autograd.grad`.
    """

    def __init__(
        self,
        kinds: frozenset[Kind],
        bins: int,
        selects: Callable[[str], bool],
        trace: ModuleTrace,
        guard: Callable[[], AbstractContextManager[None]],
        *,
        is_exact: bool,
    ) -> None:
        self._kinds, self._selects = kinds, selects
        self._trace, self._guard, self._is_exact = trace, guard, is_exact
        self.took_a_part = False
        self._reducer = Reducer(bins)
        # The tensor that was reduced last, its version then, and its row.
        self._latest: tuple[weakref.ref[Tensor], int, int] | None = None
        self._may_hook = False
        # Backward runs in a thread for each device.
        self._lock = threading.Lock()
        self._calls: Counter[str] = Counter()
        self._axis: tuple[torch.Size, int] | None = None
        self._without_graph: dict[str, list[str]] = defaultdict(list)
        # By name: the number of a tensor's row in the reducer.
        self._rows: dict[str, int] = {}
        self._units: dict[str, units.UnitStates] = {}
        self._gradient_rows: dict[str, int | None] = {}
        self._handles: list[Any] = []
        self._outer_calls: list[_OuterCall] = []
        self._outer: _OuterCall | None = None
        self._from_backward: set[str] = set()
        self._detached = DetachedParts()
        self.batch: SeenBatch | None = SeenBatch()
        self._parts: dict[str, DetachedPart] = {}
        self.batch_has_ended = self.saw_other_call = self._skipping = False
        self.saw_part_gradient = False

    @property
    def seen(self) -> bool:
        """Whether any module has run."""
        return bool(self._calls)

    @property
    def has_trained_call(self) -> bool:
        """Whether any call that was read is to be kept."""
        return bool(self._final_names())

    def end_batch(self) -> None:
        """Take no further forward calls: the sample is of the step's first batch."""
        self.batch_has_ended = self.seen

    def module_started(self, name: str, module: nn.Module, inputs: Any) -> None:
        """Note the order of execution."""
        if self.batch_has_ended or is_recomputation():
            return
        if is_outer := self._outer is None:
            self._outer, self._skipping = _OuterCall(name), internals.is_without_grad()
            self.saw_other_call, self._may_hook = True, not internals.autograd_is_compiled()
        if not self._skipping:
            self._trace.shapes.setdefault(name, [])
            self._detached.module_started(name, inputs, is_outer=is_outer)
            if self.batch is not None:
                self.batch.module_started(module, inputs, is_outer=is_outer)

    def module_skipped(self, name: str) -> None:
        """A call has ended that is not to be read."""
        if self._outer is not None and self._outer.module == name:
            self._outer = None

    def module_ended(self, name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        """Take one call's outputs."""
        if is_recomputation():
            self._follow_recomputation(name, outputs)
            return
        outer = self._outer
        self.module_skipped(name)
        if self.batch_has_ended or self._skipping or outer is None:
            return
        if self._outer is None:
            self._outer_calls.append(outer)
            self._await_gradient(outer, outputs)
        part = self._detached.module_ended(name, module, inputs, outputs)
        if self._calls[name] >= MAX_CALLS:
            return
        self._calls[name] += 1
        call = name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
        if part is not None:
            self._parts[call] = part
        tensors = named_outputs(call, outputs)
        outer.calls.append((name, call, [tensor_name for tensor_name, _ in tensors]))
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
                self._follow(tensor_name, tensor, may_repeat=_hands_on(module))
        if not torch.is_grad_enabled():
            self._without_graph[name].append(call)

    def finish(self, step: int, gradient_scale: float | None) -> list[TensorStats]:
        """The records; without a scale, none of gradients. This waits for the devices."""
        self.discard()
        records, names = [], self._final_names()
        every = summary_of(self._reducer.rows())
        if kept := [name for name in self._rows if name in names]:
            summary = every.take([self._rows[name] for name in kept])
            values = np.hstack(
                [summary.values, units.unit_fractions([*map(self._units.get, kept)])]
            )
            final = tuple(names[name] for name in kept)
            records.append(TensorStats(step, "activations", final, values, summary.counts))
        fired = {
            names[name]: row
            for name, row in self._gradient_rows.items()
            if row is not None and name in names
        }
        if fired and gradient_scale is not None:
            summary = every.take([*fired.values()]).divided(gradient_scale)
            records.append(TensorStats(step, "activation_gradients", (*fired,), *summary))
        return records

    def discard(self) -> None:
        """Remove the tensor hooks; a leaf's would outlive the step."""
        for handle in self._handles:
            handle.remove()
        self._handles = []
        # A teacher is none of the trained model's layers, least of all its last.
        calls = [call for outer in self._outer_calls for call in outer.calls]
        kept = {module for module, call, _ in calls if not self._is_teachers(call)}
        for module in {module for module, _, _ in calls} - kept:
            self._trace.shapes.pop(module, None)

    def _is_teachers(self, call: str) -> bool:
        return call in self._parts and not self._parts[call].feeds_training

    def _await_gradient(self, outer: _OuterCall, outputs: Any) -> None:
        for _, tensor in named_outputs("", outputs):
            if tensor.grad_fn is not None:
                outer.is_trained = False
                # A view that is changed in place loses its hook.
                for each in (tensor, internals.view_base(tensor)):
                    if each is not None and each.grad_fn is not None:
                        self._hook(each, outer.note_gradient)

    def _final_names(self) -> dict[str, str]:
        """The tensors to keep, and their names once only the calls that are kept are counted."""
        # A loop may have no `backward`, and apply the results of `autograd.grad` itself.
        for outer in self._outer_calls:
            # The loss may come from a layer inside, and leave the call's own outputs unused.
            if any(not self._from_backward.isdisjoint(tensors) for _, _, tensors in outer.calls):
                outer.is_trained = True
        can_tell = any(outer.is_trained for outer in self._outer_calls)
        names, counts = {}, Counter[str]()
        for outer in self._outer_calls:
            for module, call, tensors in (
                () if can_tell and outer.is_trained is False else outer.calls
            ):
                if self._is_teachers(call):
                    continue
                counts[module] += 1
                final = module if counts[module] == 1 else f"{module}#{counts[module]}"
                names.update({name: final + name.removeprefix(call) for name in tensors})
        return names

    def _reduce(self, tensor: Tensor, may_repeat: bool) -> int:
        """Its row's number, which is that of the latest if it `may_repeat` and does."""
        version = -1 if tensor.is_inference() else internals.version(tensor)
        with self._lock:
            latest = self._latest
            if not (may_repeat and latest and latest[0]() is tensor and latest[1] == version >= 0):
                self._latest = latest = weakref.ref(tensor), version, self._add(tensor)
            return latest[2]

    def _add(self, tensor: Tensor) -> int:
        most = math.inf if self._is_exact else MOST_VALUES
        is_whole = type(tensor) is Tensor and tensor.numel() <= most
        if is_whole and (row := self._reducer.add_as_it_is(tensor)) is not None:
            return row
        with outside_dispatch_modes():
            source = flatten(tensor)
            if not source.zeros and source.values.numel() > most:
                self.took_a_part, source = True, source.thinned(PART_VALUES)
            return self._reducer.add(source, may_change=True)

    def _take(self, name: str, tensor: Tensor, module: nn.Module, layer: str | None) -> None:
        self._rows[name] = self._reduce(tensor, _hands_on(module))
        function = self._trace.functions.get(layer) if layer else None
        # The layer that tells the units' axis may be an unseen one.
        has_axis = tensor.ndim <= 2 or not self._trace.is_partial
        if function and has_axis and tensor.numel() and _is_plain(tensor):
            applied = units.function_of(module) is not None
            with outside_dispatch_modes():
                values, axis = devices.local_part(tensor), self._unit_axis(tensor)
                self._units[name] = units.unit_states(values, function, axis, applied=applied)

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
        self._may_hook = not internals.autograd_is_compiled()
        # Segments repeat in reverse, so several calls of one module cannot be told apart.
        if "activation_gradients" in self._kinds and len(calls) == 1:
            for tensor_name, tensor in named_outputs(calls.pop(), outputs):
                if self._selects(tensor_name) or self._selects(name):
                    self._follow(tensor_name, tensor)

    def _follow(self, name: str, tensor: Tensor, *, may_repeat: bool = False) -> None:
        self._gradient_rows.setdefault(name, None)
        if not tensor.requires_grad:
            return
        if internals.may_be_used_in_its_graph(tensor):
            self.saw_part_gradient = True
            return

        def take(gradient: Tensor | None) -> None:
            with self._guard():
                if internals.is_accumulating():
                    self._from_backward.add(name)
                elif name in self._from_backward:
                    return
                if gradient is not None:
                    self._gradient_rows[name] = self._reduce(gradient, may_repeat)

        self._hook(tensor, take)
        base = internals.view_base(tensor)
        if base is None or not base.requires_grad or base.numel() != tensor.numel():
            return
        # A view that is changed in place loses its hook, and its gradient goes to its base.
        # The alias shares the base's version counter, and none of its memory.
        with outside_dispatch_modes():
            version, alias = internals.version(base), base.detach()
            alias.data = alias.new_empty(0)
        self._hook(
            base, lambda gradient: take(gradient) if internals.version(alias) != version else None
        )

    def _hook(self, tensor: Tensor, hook: Callable[[Any], None]) -> None:
        if self._may_hook:
            self._handles.append(tensor.register_hook(uncompiled(hook)))


def _hands_on(module: nn.Module) -> bool:
    """Whether it returns its last layer's output as it is. Others may change it through `.data`."""
    return type(module) is nn.Sequential


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_complex()


def _shape(tensor: Tensor) -> list[int]:
    return [tensor.size(0)] if tensor.is_nested else list(tensor.shape)
