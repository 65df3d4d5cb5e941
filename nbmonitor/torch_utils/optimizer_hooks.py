"""Hooks that tell when an optimizer really updates, and with what."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from nbmonitor.torch_utils import devices, internals
from nbmonitor.torch_utils.deepspeed import DeepSpeedOptimizer
from nbmonitor.torch_utils.models import WatchedModels, held_ids

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# Asking costs two calls in every step.
_HAS_CUDA = torch.backends.cuda.is_built()


class UpdateObserver(Protocol):
    """Called in this order, once for each `optimizer.step()`."""

    def before_update(self, hooked: "OptimizerHooks") -> bool:
        """Parameters still have their old values. Return whether the other two calls matter."""

    def update_captured(self) -> None:
        """In place of the other three: the step goes into a CUDA graph, which runs no hooks."""

    def gradients_ready(self, hooked: "OptimizerHooks") -> None:
        """The gradients are those that the update applies. DeepSpeed's come in several calls."""

    def after_update(self, hooked: "OptimizerHooks") -> None:
        """Parameters have their new values."""


class OptimizerHooks:
    """Passes one optimizer's steps on to an observer.

    In a step that `runs_model`, a closure does. If the `closure_comes_first`, it runs once, and the
    parameters still have their old values after it.
    """

    optimizer: Optimizer

    def __init__(self, key: str, prefix: str) -> None:
        self.key, self._prefix = key, prefix
        self._observer: UpdateObserver | None = None
        self._removers: list[Callable[[], None]] = []
        self._followed = self._may_nest = self.runs_model = self.closure_comes_first = False

    def attach(self, optimizer: Optimizer, observer: UpdateObserver) -> None:
        """Start passing this optimizer's steps on, in place of any other's."""
        self.detach()
        self.optimizer, self._observer = optimizer, observer
        # A subclass that calls super().step() fires the hooks once for each class.
        self._may_nest = sum("step" in vars(base) for base in type(optimizer).__mro__) > 2
        if isinstance(optimizer, DeepSpeedOptimizer):
            before = functools.partial(self._before, optimizer, (), {})
            after = functools.partial(self._after, optimizer, (), {})
            self._removers = [optimizer.follow(before, self._before_further_group, after)]
        else:
            self._removers = [
                optimizer.register_step_pre_hook(self._before).remove,
                optimizer.register_step_post_hook(self._after).remove,
            ]

    def detach(self) -> None:
        """Leave the optimizer as it was."""
        for remove in self._removers:
            remove()
        self._removers, self._observer = [], None

    def group_names(self) -> list[str]:
        """Each group's "name" or index, behind the optimizer's key if there are several."""
        names: list[str] = []
        for index, group in enumerate(self.optimizer.param_groups):
            name = f"{self._prefix}{group.get('name', index)}"
            names.append(f"{name}#{index}" if name in names else name)
        return names

    def overflowed(self) -> bool:
        """Whether a GradScaler has told a fused optimizer to skip the step under way."""
        _, found_inf = internals.fused_step_scaling(self.optimizer)
        return found_inf is not None and bool(found_inf)

    def gradient_scale(self) -> float:
        """What a fused optimizer will divide the gradients by, in the step under way."""
        scale, _ = internals.fused_step_scaling(self.optimizer)
        return 1.0 if scale is None else float(scale)

    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        # By its full name: torch.compile skips a function that does not mention `torch`, and then
        # compiles those that it calls.
        if torch.compiler.is_compiling():
            return _uncompiled(self._before)(optimizer, args, kwargs)
        # A signal's handler may close the monitor at any moment.
        if (observer := self._observer) is None or (
            self._may_nest and internals.stepping_optimizers().count(optimizer) > 1
        ):
            return None
        if _HAS_CUDA and devices.is_capturing():
            self._followed = False
            observer.update_captured()
            return None
        self.runs_model = self.closure_comes_first = False
        if kwargs or len(args) > 1:
            self.runs_model = any(map(callable, (*args[1:2], kwargs.get("closure"))))
            self.closure_comes_first = self.runs_model and _calls_closure_first(optimizer)
        self._followed = observer.before_update(self)
        if not self._followed:
            return None
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._after_first_call(args[1]), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._after_first_call(kwargs["closure"])}
        observer.gradients_ready(self)
        return None

    def _before_further_group(self) -> None:
        if self._followed and (observer := self._observer):
            observer.gradients_ready(self)

    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._followed:
            return
        if torch.compiler.is_compiling():
            _uncompiled(self._after)(optimizer, args, kwargs)
        elif (observer := self._observer) and not (
            self._may_nest and internals.stepping_optimizers().count(optimizer) > 1
        ):
            self._followed = False
            observer.after_update(self)

    def _after_first_call(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """With a closure, backward runs inside the step."""
        waiting = [self._observer]

        def closure_then_read() -> Any:
            loss = closure()
            if waiting and (observer := waiting.pop()):
                observer.gradients_ready(self)
            return loss

        return closure_then_read


ParametersByOptimizer = dict[OptimizerHooks | None, dict[str, nn.Parameter]]


def parameters_by_optimizer(
    models: WatchedModels, hooks: Sequence[OptimizerHooks]
) -> ParametersByOptimizer:
    """The readable parameters that each optimizer holds, and under None those that none does."""
    parameters, held = (
        models.readable_parameters(),
        {each: held_ids(each.optimizer) for each in hooks},
    )
    found: ParametersByOptimizer = {
        hooked: {name: each for name, each in parameters.items() if id(each) in ids}
        for hooked, ids in held.items()
    }
    by_any = set().union(*held.values())
    return found | {None: {name: p for name, p in parameters.items() if id(p) not in by_any}}


def _calls_closure_first(optimizer: Optimizer) -> bool:
    """torch's own do, and only L-BFGS calls it again."""
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    return is_torchs and not isinstance(optimizer, torch.optim.LBFGS)


def _uncompiled(hook: Callable[..., Arguments | None]) -> Callable[..., Arguments | None]:
    disabled: Callable[..., Arguments | None] = torch.compiler.disable(hook)
    return disabled
