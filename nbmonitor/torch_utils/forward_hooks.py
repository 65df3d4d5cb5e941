"""Global forward hooks, present only while armed and filtered to the watched modules.

Hooks on the modules themselves would break pickling, live on in copies, and turn off the
Transformer's fast path.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils.rnn import PackedSequence

from nbmonitor.torch_utils import devices, internals
from nbmonitor.torch_utils.internals import is_compile_wrapper
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.nested import leaves

_COMPILED = "torch.compile is in use, and hooks would change the compiled graph"
_SCRIPTED = "the model is TorchScript, which runs no hooks"


_unobserved: list[None] = []


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Forward passes in here are our own, such as a gradient check's, and no monitor's business."""
    _unobserved.append(None)
    try:
        yield
    finally:
        _unobserved.pop()


class ModuleObserver(Protocol):
    """Hears of each call of a watched module."""

    def module_started(self, name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        """The module is about to run."""

    def module_ended(
        self, name: str, module: nn.Module, inputs: tuple[Any, ...], outputs: Any, training: bool
    ) -> None:
        """It has run. `training` is the flag of its model's root."""


class _Watched(NamedTuple):
    """No plain tuple, which would pass for one in which the user keeps a model."""

    name: str
    module: nn.Module
    root: nn.Module


class ForwardHooks:
    """`blocked` says why the modules cannot be observed, once that is known."""

    def __init__(self, models: WatchedModels, observer: ModuleObserver) -> None:
        self._models, self._observer = models, observer
        self._modules: dict[int, _Watched] = {}
        self._handles: list[Any] = []
        self._quiet = False
        self._fired = self.saw_transform = False
        self.blocked: str | None = None

    def arm(self) -> None:
        """Observe the modules as they are now, unless that would change how they run."""
        self.disarm()
        self.blocked = self.blocked or self._obstacle()
        if self.blocked:
            return
        if not self._quiet:
            # A model compiled after `watch` warns of our hooks, just before they are removed.
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are")
            self._quiet = True
        self._modules = {id(entry[1]): _Watched(*entry) for entry in self._models.modules()}
        self._fired = False
        self._insert()
        # A graph traced with the hooks in place would be compiled again once they are gone.
        if compiler := internals.compile_callbacks():
            compiler.register_start_callback(self._remove)
            compiler.register_end_callback(self._insert)

    def disarm(self) -> None:
        """Remove the hooks."""
        self._remove()
        if self._modules and (compiler := internals.compile_callbacks()):
            with contextlib.suppress(ValueError):
                compiler.remove_start_callback(self._remove)
                compiler.remove_end_callback(self._insert)
        self._modules = {}

    def check_after_update(self) -> None:
        """An update with no module call seen means that a compiled function runs the model."""
        if self._handles and not self._fired and internals.anything_compiled():
            self._block_for_compiler()

    def _insert(self, *_: object) -> None:
        if self._modules and not self._handles:
            self._handles = [
                register_module_forward_pre_hook(self._before),
                register_module_forward_hook(self._after),
            ]

    def _remove(self, *_: object) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def _obstacle(self) -> str | None:
        for model in self._models.wrapped.values():
            if any(
                is_compile_wrapper(m) or internals.is_compiled_in_place(m) for m in model.modules()
            ):
                return _COMPILED
        roots = self._models.roots.values()
        return _SCRIPTED if all(isinstance(r, torch.jit.ScriptModule) for r in roots) else None

    def _block_for_compiler(self) -> None:
        self.blocked = _COMPILED
        self.disarm()

    def _before(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        if is_compile_wrapper(module):
            self._block_for_compiler()
        elif (entry := self._modules.get(id(module))) and _may_observe():
            self._observer.module_started(entry.name, module, inputs)

    def _after(self, module: nn.Module, inputs: tuple[Any, ...], outputs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if (entry := self._modules.get(id(module))) and _may_observe():
            self._fired = True
            self._observer.module_ended(entry.name, module, inputs, outputs, entry.root.training)
        elif entry:
            self.saw_transform |= internals.is_tracing()


def _may_observe() -> bool:
    """Under tracing, vmap or CUDA graph capture, our operators would become the model's."""
    return not (_unobserved or internals.is_tracing() or devices.is_capturing())


def named_outputs(name: str, outputs: Any) -> list[tuple[str, Tensor]]:
    """A call's floating-point tensors. The first has `name`, and the others their path too."""
    found: list[tuple[str, Tensor]] = []
    for path, leaf in leaves(outputs, 4, PackedSequence):
        value = leaf.data if isinstance(leaf, PackedSequence) else leaf
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
            found.append((name + path if found else name, value))
    return found
