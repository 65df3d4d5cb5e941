"""Tells when a backward pass has ended, for loops in which no optimizer's step does."""

import weakref
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from nbmonitor.torch_utils import devices, internals


class BackwardHooks:
    """Calls `action` after each backward pass that has added to these parameters' gradients."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], action: Callable[[], None]) -> None:
        self._action, self._is_queued = action, False
        self._before = {name: _state(each.grad) for name, each in parameters.items()}
        self._handles = [
            each.register_post_accumulate_grad_hook(self._on_gradient)
            for each in parameters.values()
            if each.requires_grad and each.is_leaf
        ]

    def remove(self) -> None:
        """Leave the parameters as they were."""
        for handle in self._handles:
            handle.remove()

    def is_new(self, name: str, parameter: nn.Parameter) -> bool:
        """Whether the gradient has changed since the hooks were set, and so is no leftover."""
        was, version = self._before.get(name, (lambda: None, 0))
        return was() is not parameter.grad or version != _state(parameter.grad)[1]

    def _on_gradient(self, _: Tensor) -> None:
        if not (self._is_queued or torch.compiler.is_compiling() or devices.is_capturing()):
            self._is_queued = True
            # Twice, to come after DDP's own callback, which averages the gradients.
            internals.after_backward(lambda: internals.after_backward(self._on_end))

    def _on_end(self) -> None:
        self._is_queued = False
        self._action()


def _state(gradient: Tensor | None) -> tuple[Callable[[], object], int]:
    """Without keeping the gradient alive."""
    if gradient is None or gradient.is_inference():
        return lambda: None, 0
    return weakref.ref(gradient), internals.version(gradient)
