"""Runs one call of a module again, on the side, to see where a NaN or an infinity begins.

The parameters' stand-ins share their memory, so a large model needs no copy. Buffers and inputs are
copied, the user's hooks are silent, and everything is put back afterwards.
"""

import bisect
import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nbmonitor.checks.reachable import ReachableState
from nbmonitor.checks.sandbox import uncompiled
from nbmonitor.checks.stand_ins import StandIns
from nbmonitor.checks.state import SavedState
from nbmonitor.checks.tracing import MASK, Source, Tracer, UnsafeError, first_source
from nbmonitor.incidents import Origin
from nbmonitor.torch_utils import devices, internals
from nbmonitor.torch_utils.forward_hooks import named_outputs, unobserved
from nbmonitor.torch_utils.loss_graph import nodes_behind
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.nested import leaves
from nbmonitor.torch_utils.outer_calls import OuterCall

_LOSS_OPERATORS = ("loss", "cross_entropy", "kl_div")


def stored_results(root: nn.Module) -> dict[str, Tensor]:
    """What a call has computed and left on its modules, as a router does with its own loss."""
    found = (
        each
        for path, module in root.named_modules()
        for each in leaves(vars(module), 2, Tensor, path)
    )
    return {name: each for name, each in found if isinstance(each, Tensor) and each.grad_fn}


class Observer(Protocol):
    """Hears of each module that runs again."""

    def module_started(self, name: str, module: nn.Module, inputs: Any) -> None:
        """It is about to."""

    def module_ended(self, name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        """It has."""


class Replay:
    """Each instance runs once. `UnsafeError`, or the model's own error, means that it cannot."""

    def __init__(self, models: WatchedModels, call: OuterCall, observer: Observer) -> None:
        self._models, self._call, self._observer = models, call, observer
        self._modules = {id(module): (name, module) for name, module, _ in models.modules()}
        self._tracer = Tracer(self._place)
        self._stack = [(call.name, call.module)]
        # From each of these numbers on, autograd's nodes were made by that module.
        self._numbers: list[int] = [-1]
        self._makers = self._stack[:]
        self._stand_ins = StandIns(call, self._tracer)
        self._time_first: set[tuple[int, ...]] = set()
        self._found: list[Source] = []

    def forward(self) -> Origin | None:
        """The origin of what is not finite in the call's results. A mask is not."""
        with self._outputs() as outputs:
            results = outputs | stored_results(self._call.module)
            sources = {name: self._tracer.source_of(each) for name, each in results.items()}
        bad = {name: each for name, each in sources.items() if each and each.weight > MASK}
        if (found := first_source([*bad.values()])) is None:
            return None
        origin = self._with_examples(found.origin)
        # A model that returns its own loss beside finite predictions.
        is_loss = not (bad.keys() >= outputs.keys() or any(results[name].ndim for name in bad))
        is_own = origin["where"] == "forward" and origin["name"] == self._call.name
        return {**origin, "where": "loss"} if is_loss and is_own else origin

    def backward(self, gradients: Mapping[str, Tensor]) -> Origin | None:
        """The origin of what is not finite in the gradients, when the outputs get these."""
        with self._outputs() as outputs:
            names = [name for name in gradients if outputs[name].requires_grad]
            self._prepare_graph([outputs[name] for name in names])
            for leaf in self._stand_ins.leaves:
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
        if found.origin["where"] == "loss":
            return {**found.origin, "in_backward": True}
        return self._with_examples(found.origin)

    def _with_examples(self, origin: Origin) -> Origin:
        if origin["where"] != "input":
            return origin
        return origin | self._stand_ins.examples(origin["argument"], self._time_first)

    @contextlib.contextmanager
    def _outputs(self) -> Iterator[dict[str, Tensor]]:
        call = self._call
        if not call.is_intact():
            raise UnsafeError("the model's inputs were changed in place, so it cannot run again")
        state = SavedState([call.module])
        state.include_device(call.device)
        with contextlib.ExitStack() as stack:
            stack.callback(ReachableState([call.module]).restore)
            stack.callback(state.restore)
            stack.callback(self._tracer.rewind_generators)
            for context in (unobserved(), uncompiled(), self._only_our_hooks()):
                stack.enter_context(context)
            stack.enter_context(internals.outside_dispatch_modes())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            self._stand_ins.put_in(self._models, state)
            args, kwargs = self._stand_ins.arguments()
            devices.set_random_states(call.random_states)
            is_cast = call.autocast is not None
            with (
                torch.set_grad_enabled(call.has_grad),
                torch.autocast(call.device.type, call.autocast, is_cast, cache_enabled=False),
                self._tracer,
            ):
                outputs = call.module(*args, **kwargs)
            yield dict(named_outputs(call.name, outputs))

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
            if getattr(module, "batch_first", True) is False and inputs:
                self._time_first.add(tuple(getattr(inputs[0], "shape", ())[:2]))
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
        own = set(map(id, self._stand_ins.leaves))
        for node in nodes_behind(each.grad_fn for each in outputs):
            if hasattr(node, "variable") and id(node.variable) not in own:
                raise UnsafeError("the model trains tensors that none of its modules holds")
            node.register_prehook(functools.partial(self._before_node, self._maker_of(node)))


def _is_torchs(hook: object) -> bool:
    return type(hook).__module__.startswith("torch.nn.utils")
