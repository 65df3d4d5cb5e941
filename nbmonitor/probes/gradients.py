"""Probes of the first updates: are there any, do gradients arrive, and are they cleared?"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbmonitor.torch_utils import devices, internals
from nbmonitor.torch_utils.deepspeed import DeepSpeedOptimizer

_PROBES = 4
# Updates in a row that must have applied old gradients.
_CONFIRMATIONS = 2
# More than a GradScaler skips while it finds its scale.
_IDLE_STEPS = 30
_UPDATES_WITHOUT_GRADIENT = 50
_MAX_COPY = 2**20


class StaleGradientProbe:
    """Follows a few small parameters over some updates, and is then `done`.

    The usual `zero_grad` replaces the gradient tensors, which shows without any hook. Only where
    the same tensors outlive an update does a hook look at them as backward begins. What happens
    between two updates counts as a whole, so accumulation and a GAN's passes are no leftovers.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._probes: list[_WatchedGradient] = []
        self.stale_updates = 0
        self.done = False

    @property
    def confirmed(self) -> bool:
        """Whether the gradients are never cleared."""
        return self.stale_updates >= _CONFIRMATIONS

    def step_ended(self, *, alone: bool) -> None:
        """Some optimizer has updated: this one, if it is `alone`."""
        if not self._probes:
            self._probes = [
                _WatchedGradient(parameter) for parameter in _with_gradients([self._optimizer])
            ]
            self.done = not self._probes
        elif any(probe.replaced() for probe in self._probes):
            self.stop()
        elif sum(probe.moved() for probe in self._probes) or alone:
            self._updated()

    def stop(self) -> None:
        """Remove the hooks, and let go of the gradients."""
        for probe in self._probes:
            probe.unhook()
        self._probes, self.done = [], True

    def _updated(self) -> None:
        if not self._probes[0].hooked:
            for probe in self._probes:
                probe.hook()
            return
        verdicts = [probe.take_stale() for probe in self._probes]
        self.stale_updates += (stale := any(verdicts))
        if self.confirmed or not stale:
            self.stop()


class NoUpdateProbe:
    """Tells a loop that never updates from one that accumulates: it throws its gradients away."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers = list(optimizers)
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._copies = [(each, each.detach().clone()) for each in _smallest(self._optimizers)]
        self.steps = 0
        self.done = not self._copies

    def step_ended(self) -> bool:
        """A step has ended without an update. Return whether that is now known to be a fault."""
        self.steps += 1
        kept = any(parameter.grad is gradient for parameter, gradient in self._gradients)
        self._gradients = [(each, each.grad) for each in _with_gradients(self._optimizers)]
        self.done = kept or self.steps >= _IDLE_STEPS
        # The user may update by hand, or with another optimizer.
        return (
            self.done
            and not kept
            and all(
                torch.equal(parameter.detach(), copy.to(parameter))
                for parameter, copy in self._copies
            )
        )


class MissingGradientProbe:
    """Finds trainable parameters that get no gradient while others do. It reads no values."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self._all = [parameter for parameter in parameters.values() if parameter.requires_grad]
        self._suspects = dict(parameters)
        self.updates = 0

    def updated(self) -> list[str] | None:
        """The names, or None while it is too early to say."""
        if all(parameter.grad is None for parameter in self._all):
            # Cleared right after the update, so only samples can tell.
            return []
        self._suspects = {
            name: parameter
            for name, parameter in self._suspects.items()
            if parameter.requires_grad and parameter.grad is None
        }
        self.updates += 1
        return (
            None
            if self._suspects and self.updates < _UPDATES_WITHOUT_GRADIENT
            else [*self._suspects]
        )


def _plain_parameters(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Not the lazy ones, nor the sharded, whose reading may take every rank.

    DeepSpeed moves gradients out of `.grad`, so their absence there says nothing.
    """
    return [
        parameter
        for optimizer in optimizers
        if not isinstance(optimizer, DeepSpeedOptimizer)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if type(parameter) in (Tensor, nn.Parameter)
        and parameter.requires_grad
        and parameter.is_leaf
    ]


def _smallest(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    chosen = _with_gradients(optimizers) or _plain_parameters(optimizers)
    return [
        each for each in sorted(chosen, key=Tensor.numel)[:_PROBES] if each.numel() <= _MAX_COPY
    ]


def _with_gradients(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    candidates = [
        parameter
        for parameter in _plain_parameters(optimizers)
        if type(parameter.grad) is Tensor and parameter.grad.layout == torch.strided
    ]
    return sorted(candidates, key=Tensor.numel)[:_PROBES]


def _is_being_recorded() -> bool:
    return torch.compiler.is_compiling() or devices.is_capturing()


class _WatchedGradient:
    def __init__(self, parameter: Tensor) -> None:
        self._parameter, self._gradient = parameter, parameter.grad
        self._version = internals.version(parameter)
        self._handles: list[Any] = []
        self._filled: Tensor | None = None
        self._always_filled: Tensor | None = None

    @property
    def hooked(self) -> bool:
        return bool(self._handles)

    def replaced(self) -> bool:
        return self._parameter.grad is not self._gradient or not self._parameter.requires_grad

    def moved(self) -> bool:
        before, self._version = self._version, internals.version(self._parameter)
        return before != self._version

    def hook(self) -> None:
        self._handles = [
            self._parameter.register_hook(self._look),
            self._parameter.register_post_accumulate_grad_hook(self._count),
        ]

    def unhook(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def take_stale(self) -> bool:
        filled, self._filled, self._always_filled = self._always_filled, None, None
        return filled is not None and bool(filled)

    def _look(self, _: Tensor) -> None:
        if self._gradient is not None and not _is_being_recorded():
            self._filled = None
            # This runs inside the user's backward pass, where memory is scarcest.
            with contextlib.suppress(RuntimeError):
                self._filled = self._gradient.detach().any()

    def _count(self, _: Tensor) -> None:
        """`autograd.grad` fires the first hook too, but adds nothing to `.grad`."""
        if self._filled is not None and not _is_being_recorded():
            so_far = self._always_filled
            self._always_filled = (
                self._filled if so_far is None else so_far.logical_and_(self._filled)
            )
