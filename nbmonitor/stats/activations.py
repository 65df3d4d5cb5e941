"""Statistics of modules' outputs and of their gradients, over one sampled batch."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbmonitor.records import TensorStats
from nbmonitor.schema import Kind
from nbmonitor.stats.flatten import flatten
from nbmonitor.stats.module_trace import ModuleTrace
from nbmonitor.stats.reduction import Reducer
from nbmonitor.stats.sampled_calls import LoopCall, SampledCalls
from nbmonitor.stats.summary import summary_of
from nbmonitor.stats.unit_sample import UnitSample
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.compiled_calls import uncompiled
from nbmonitor.torch_utils.encodings import Encodings
from nbmonitor.torch_utils.examples import SeenBatch
from nbmonitor.torch_utils.forward_hooks import named_outputs
from nbmonitor.torch_utils.internals import is_recomputation, outside_dispatch_modes

# Unless a sample is exact, a tensor of more values than the first is described by about the second.
MOST_VALUES, PART_VALUES = 2**22, 2**20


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
        encodings: Encodings | None = None,
    ) -> None:
        self._kinds, self._selects = kinds, selects
        self._trace, self._guard, self._is_exact = trace, guard, is_exact
        self._encodings, self.took_a_part = encodings, False
        self._reducer = Reducer(bins)
        # The tensor that was reduced last, its version then, and its row.
        self._latest: tuple[weakref.ref[Tensor], int, int] | None = None
        self._may_hook = False
        # Backward runs in a thread for each device.
        self._lock = threading.Lock()
        self._calls, self._units = SampledCalls(), UnitSample(trace)
        self._without_graph: dict[str, list[str]] = defaultdict(list)
        # By name: the number of a tensor's row in the reducer.
        self._rows: dict[str, int] = {}
        self._gradient_rows: dict[str, int | None] = {}
        self._from_backward: set[str] = set()
        self._handles: list[Any] = []
        self.batch: SeenBatch | None = SeenBatch()
        self.batch_has_ended = self.saw_other_call = self.saw_part_gradient = False

    @property
    def seen(self) -> bool:
        """Whether any module has run."""
        return bool(self._calls.counts)

    @property
    def has_trained_call(self) -> bool:
        """Whether any call that was read is to be kept."""
        return bool(self._calls.final_names(self._from_backward))

    def end_batch(self) -> None:
        """Take no further forward calls: the sample is of the step's first batch."""
        self.batch_has_ended = self.seen

    def module_started(self, name: str, module: nn.Module, inputs: Any) -> None:
        """Note the order of execution."""
        if self.batch_has_ended or is_recomputation():
            return
        if is_outer := self._calls.outer is None:
            self.saw_other_call, self._may_hook = True, not internals.autograd_is_compiled()
        if self._calls.start(name, inputs):
            self._trace.shapes.setdefault(name, [])
            if self.batch is not None:
                self.batch.module_started(module, inputs, is_outer=is_outer)
            if self._encodings is not None:
                self._encodings.read(inputs, is_outer=is_outer)

    def module_skipped(self, name: str) -> None:
        """A call has ended that is not to be read."""
        self._calls.skip(name)

    def module_ended(self, name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        """Take one call's outputs."""
        if is_recomputation():
            self._follow_recomputation(name, outputs)
            return
        outer = self._calls.outer
        if self.batch_has_ended or outer is None or not outer.is_read:
            self._calls.skip(name)
            return
        if outer.module == name:
            self._await_gradient(outer, outputs)
        if (ended := self._calls.end(outer, name, module, inputs, outputs)) is None:
            return
        call, tensors = ended
        if call == name:
            self._trace.shapes[name] = [_shape(tensor) for _, tensor in tensors]
        if tensors and self._kinds:
            self._units.find_functions(name, module, inputs, tensors[0][1])
        for tensor_name, tensor in tensors:
            if not self._selects(tensor_name) and not self._selects(name):
                continue
            if tensor.is_complex():
                self._trace.complex_names.add(tensor_name)
            if "activations" in self._kinds:
                self._rows[tensor_name] = self._reduce(tensor, _hands_on(module))
                if tensor_name == call:
                    self._units.take(call, name, module, tensor)
            if "activation_gradients" in self._kinds:
                self._follow(tensor_name, tensor, may_repeat=_hands_on(module))
        if not torch.is_grad_enabled():
            self._without_graph[name].append(call)

    def finish(self, step: int, gradient_scale: float | None) -> list[TensorStats]:
        """The records; without a scale, none of gradients. This waits for the devices."""
        self.discard()
        records, names = [], self._calls.final_names(self._from_backward)
        every = summary_of(self._reducer.rows())
        if kept := [name for name in self._rows if name in names]:
            summary = every.take([self._rows[name] for name in kept])
            values = np.hstack([summary.values, self._units.fractions(kept)])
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
        for module in self._calls.teachers():
            self._trace.shapes.pop(module, None)

    def _await_gradient(self, outer: LoopCall, outputs: Any) -> None:
        for _, tensor in named_outputs("", outputs):
            if tensor.grad_fn is not None:
                outer.expect_gradient()
                # A view that is changed in place loses its hook.
                for each in (tensor, internals.view_base(tensor)):
                    if each is not None and each.grad_fn is not None:
                        self._hook(each, outer.note_gradient)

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


def _shape(tensor: Tensor) -> list[int]:
    return [tensor.size(0)] if tensor.is_nested else list(tensor.shape)
