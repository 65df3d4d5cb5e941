"""Runs one call of a module again, on the side, to see where a NaN or an infinity begins.

The parameters' stand-ins share their memory, so a large model needs no copy. Buffers and inputs are
copied, the user's hooks are silent, and everything is put back afterwards.
"""

import bisect
import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nbmonitor.checks.sandbox import uncompiled
from nbmonitor.checks.state import SavedState
from nbmonitor.checks.tracing import (
    MADE,
    MASK,
    OUTSIDE,
    Source,
    Tracer,
    UnsafeError,
    bad_examples,
    first_source,
    is_finite,
    is_mask,
)
from nbmonitor.incidents import Origin
from nbmonitor.stats.flatten import PLAIN_TYPES
from nbmonitor.torch_utils import devices, internals
from nbmonitor.torch_utils.forward_hooks import named_outputs, unobserved
from nbmonitor.torch_utils.models import ROOT, WatchedModels, dotted
from nbmonitor.torch_utils.nested import map_leaves
from nbmonitor.torch_utils.outer_calls import OuterCall

_LOSS_OPERATORS = ("loss", "cross_entropy", "kl_div")


def of_parameter(name: str) -> Origin:
    """The origin in a parameter that is not finite."""
    return {"where": "parameter", "name": name, "kind": "parameters", "tensor": name}


class Observer(Protocol):
    """Hears of each module that runs again."""

    def module_started(self, name: str, module: nn.Module, inputs: Any) -> None:
        """It is about to."""

    def module_ended(self, name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        """It has."""


class Replay:
    """Each instance runs once. `UnsafeError`, or the model's own error, means that it cannot."""

    def __init__(self, models: WatchedModels, call: OuterCall, observer: Observer) -> None:
        self._call, self._observer = call, observer
        self._modules = {id(module): (name, module) for name, module, _ in models.modules()}
        self._parameters = models.readable_parameters()
        self._tracer = Tracer(self._place, _SPOILT)
        self._stack = [(call.name, call.module)]
        # From each of these numbers on, autograd's nodes were made by that module.
        self._numbers: list[int] = [-1]
        self._makers = self._stack[:]
        self._stand_ins: dict[int, Tensor] = {}
        self._leaves: list[Tensor] = []
        self._found: list[Source] = []

    def forward(self) -> Origin | None:
        """The origin of what is not finite in the call's outputs. A mask is not."""
        with self._outputs() as outputs:
            sources = {name: self._tracer.source_of(each) for name, each in outputs.items()}
        bad = {name: each for name, each in sources.items() if each and each.weight > MASK}
        if (found := first_source([*bad.values()])) is None:
            return None
        # A model that returns its own loss beside finite predictions.
        is_loss = len(bad) < len(outputs) and not any(outputs[name].ndim for name in bad)
        if (
            is_loss
            and found.origin["where"] == "forward"
            and found.origin["name"] == self._call.name
        ):
            return {**found.origin, "where": "loss"}
        return found.origin

    def backward(self, gradients: Mapping[str, Tensor]) -> Origin | None:
        """The origin of what is not finite in the gradients, when the outputs get these."""
        with self._outputs() as outputs:
            names = [name for name in gradients if outputs[name].requires_grad]
            self._prepare_graph([outputs[name] for name in names])
            for leaf in self._leaves:
                leaf.register_post_accumulate_grad_hook(self._judge_gradient)
            # The engine may add to a gradient in place.
            given = [gradients[name].clone() for name in names]
            with self._tracer:
                for each in given:
                    self._tracer.adopt(each)
                torch.autograd.backward([outputs[name] for name in names], given)
        if (found := first_source(self._found)) is None:
            return None
        # A NaN that the forward pass has made and masked comes back in the gradient.
        if found.origin["where"] == "forward":
            return {**found.origin, "where": "backward"}
        return (
            {**found.origin, "in_backward": True}
            if found.origin["where"] == "loss"
            else found.origin
        )

    @contextlib.contextmanager
    def _outputs(self) -> Iterator[dict[str, Tensor]]:
        call = self._call
        if any(version not in (-1, _version(tensor)) for tensor, version in call.inputs):
            raise UnsafeError("its inputs were changed in place, so it cannot run again")
        state = SavedState([call.module])
        state.include_device(call.device)
        with contextlib.ExitStack() as stack:
            stack.callback(state.restore)
            stack.callback(self._tracer.rewind_generators)
            for context in (unobserved(), uncompiled(), self._only_our_hooks()):
                stack.enter_context(context)
            stack.enter_context(internals.outside_dispatch_modes())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            args, kwargs = self._stand_in_for_all(state)
            devices.set_random_states(call.random_states)
            is_cast = call.autocast is not None
            with (
                torch.set_grad_enabled(call.has_grad),
                torch.autocast(call.device.type, call.autocast, is_cast, cache_enabled=False),
                self._tracer,
            ):
                outputs = call.module(*args, **kwargs)
            yield dict(named_outputs(call.name, outputs))

    def _stand_in_for_all(self, state: SavedState) -> tuple[list[Any], dict[str, Any]]:
        """Returns the call's arguments."""
        call = self._call
        for name, module in self._modules.values():
            for key, buffer in internals.own_buffers(module).items():
                if buffer is not None and not module.training and not is_finite(buffer):
                    self._copy_buffer(dotted("" if name == ROOT else name, key), buffer)
        for name, parameter in self._parameters.items():
            if not is_finite(parameter):
                weight = MASK if is_mask(parameter) else MADE
                self._tracer.explain(parameter, weight, of_parameter(name))
        state.substitute(self._stand_in)
        for names, key, value in zip(*call.attributes, call.settings, strict=True):
            names[key] = self._stand_in(value) if isinstance(value, Tensor) else value
        args = [map_leaves(each, str(at), self._argument) for at, each in enumerate(call.args)]
        return args, {
            key: map_leaves(each, key, self._argument) for key, each in call.kwargs.items()
        }

    def _copy_buffer(self, name: str, buffer: Tensor) -> None:
        """In eval mode, the call that is repeated has not changed it."""
        if buffer.isnan().any():
            self._tracer.adopt(self._stand_in(buffer), MADE, {"where": "buffer", "name": name})

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins:
            if type(tensor) not in PLAIN_TYPES:
                if tensor.requires_grad:
                    raise UnsafeError(f"a {type(tensor).__name__} cannot be trained on the side")
                return tensor
            if isinstance(tensor, nn.Parameter):
                other: Tensor = nn.Parameter(tensor.detach(), tensor.requires_grad)
                self._leaves += [other] * tensor.requires_grad
            else:
                self._tracer.adopt(other := tensor.detach().clone())
                if not is_finite(other):
                    self._tracer.adopt(other, OUTSIDE if other.isnan().any() else MASK, _SPOILT)
            vars(other).update(vars(tensor))
            self._stand_ins[id(tensor)] = other
        return self._stand_ins[id(tensor)]

    def _argument(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            # Such as a cache, which the model adds to.
            is_shared = isinstance(value, nn.Module | torch.Generator) or callable(value)
            return value if is_shared else copy.deepcopy(value)
        other = value.detach()
        if is_computed := id(value) in self._call.tracked:
            self._leaves.append(other.requires_grad_())
        self._tracer.adopt(other := other.clone())
        if not is_finite(other):
            origin: Origin = {"where": "input", "name": self._call.name, "argument": name}
            if is_computed and self._call.follows_others:
                reason = f"it arises between modules, in the code that leads to {self._call.name}"
                origin = {"where": "unknown", "reason": reason}
            self._tracer.adopt(
                other, MASK if is_mask(other) else MADE, origin | bad_examples(other)
            )
        return other

    @contextlib.contextmanager
    def _only_our_hooks(self) -> Iterator[None]:
        """torch's own, such as that of `weight_norm`, are part of the model."""
        shared = internals.global_hooks()
        tables = shared + [
            t for each in self._call.module.modules() for t in internals.own_hooks(each)
        ]
        saved = [dict(table) for table in tables]
        try:
            for table in tables:
                for key in [key for key, hook in table.items() if not _is_torchs(hook)]:
                    del table[key]
            shared[0][-id(self)], shared[1][-id(self)] = self._enter, self._leave
            yield
        finally:
            for table, hooks in zip(tables, saved, strict=True):
                table.clear()
                table.update(hooks)

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if entry := self._modules.get(id(module)):
            self._stack.append(entry)
            self._note_maker()
            with internals.outside_dispatch_modes():
                self._observer.module_started(*entry, inputs)

    def _leave(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        if entry := self._modules.get(id(module)):
            # A checkpoint ends its repeat with an exception, once it has what it needs.
            while self._stack.pop() is not entry:
                pass
            self._note_maker()
            with internals.outside_dispatch_modes():
                self._observer.module_ended(*entry, inputs, outputs)

    def _note_maker(self) -> None:
        self._numbers.append(internals.next_node_number())
        self._makers.append(self._stack[-1])

    def _maker_of(self, node: Any) -> tuple[str, nn.Module]:
        return self._makers[bisect.bisect_right(self._numbers, internals.node_number(node)) - 1]

    def _before_node(self, maker: tuple[str, nn.Module], _: object) -> None:
        """What a checkpoint now repeats is the work of the module that made it."""
        self._stack = [maker]
        self._note_maker()

    def _place(self, operator: str) -> Origin:
        name, module = self._stack[-1]
        # A checkpoint's repeat runs inside a node too, but with gradients.
        if (node := internals.running_node()) is not None and not torch.is_grad_enabled():
            (name, module), operator = self._maker_of(node), node.name()
        is_loss = type(module).__name__.endswith("Loss") or any(
            word in operator.lower() for word in _LOSS_OPERATORS
        )
        return {"where": "loss" if is_loss else "forward", "name": name, "operator": operator}

    def _judge_gradient(self, leaf: Tensor) -> None:
        with internals.outside_dispatch_modes():
            if leaf.grad is not None and (source := self._tracer.source_of(leaf.grad)):
                self._found.append(source)
        # So that there is never a second set of gradients.
        leaf.grad = None

    def _prepare_graph(self, outputs: list[Tensor]) -> None:
        own = set(map(id, self._leaves))
        nodes: list[Any] = [each.grad_fn for each in outputs]
        seen = set(nodes)
        for node in filter(None, nodes):
            if hasattr(node, "variable") and id(node.variable) not in own:
                raise UnsafeError("the model trains tensors that none of its modules holds")
            node.register_prehook(functools.partial(self._before_node, self._maker_of(node)))
            nodes += (earlier := {each for each, _ in node.next_functions} - seen)
            seen |= earlier


_SPOILT: Origin = {
    "where": "unknown",
    "reason": "the model keeps state that is no longer finite, so it cannot run again as it did",
}


def _version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else internals.version(tensor)


def _is_torchs(hook: object) -> bool:
    return type(hook).__module__.startswith("torch.nn.utils")
