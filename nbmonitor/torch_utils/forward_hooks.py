"""Global forward hooks, present only while armed and filtered to the watched modules.

Hooks on the modules themselves would break pickling, live on in copies, and turn off the
Transformer's fast path. The global ones are taken out while compiled code runs, where they would be
traced or fail its guards. A compiled module's own call is reported from outside.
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
from nbmonitor.torch_utils.compiled_calls import compiled_calls
from nbmonitor.torch_utils.internals import CompiledCall
from nbmonitor.torch_utils.models import WatchedModels, unwrap_model
from nbmonitor.torch_utils.nested import leaves

_HOOKS_WARNING = r"Using `torch.compile\(module\)` when there are"
_SCRIPTED = "the model is TorchScript, which runs no hooks"


_unobserved: list[None] = []
_hooks_filter: list[object] = [None]


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Forward passes in here are our own, such as a gradient check's, and no monitor's business."""
    _unobserved.append(None)
    try:
        yield
    finally:
        _unobserved.pop()


def silence_hooks_warning() -> None:
    """A compiled module warns of global hooks, just before ours are removed."""
    if warnings.filters[:1] != _hooks_filter:
        warnings.filterwarnings("ignore", _HOOKS_WARNING)
        _hooks_filter[:] = warnings.filters[:1]


class ModuleObserver(Protocol):
    """Hears of each call of a watched module."""

    def module_started(self, name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        """The module is about to run."""

    def module_ended(
        self, name: str, module: nn.Module, inputs: tuple[Any, ...], outputs: Any, training: bool
    ) -> None:
        """It has run. `training` is the flag of its model's root."""

    def modules_hidden(self) -> None:
        """Some are about to run inside compiled code, unheard."""


class _Watched(NamedTuple):
    """No plain tuple, which would pass for one in which the user keeps a model."""

    name: str
    module: nn.Module
    root: nn.Module


class ForwardHooks:
    """`blocked` says why no module can be observed, once that is known."""

    def __init__(self, models: WatchedModels, observer: ModuleObserver) -> None:
        self._models, self._observer = models, observer
        self._modules: dict[int, _Watched] = {}
        self._handles: list[Any] = []
        # A compiled module whose outputs only the hook of its wrapper will show.
        self._awaited: nn.Module | None = None
        self._fired = self.saw_transform = self.saw_compiled = False
        self.blocked: str | None = None

    def arm(self) -> None:
        """Observe the modules as they are now."""
        self.disarm()
        if all(isinstance(root, torch.jit.ScriptModule) for root in self._models.roots.values()):
            self.blocked = _SCRIPTED
            return
        silence_hooks_warning()
        compiled_calls.follow(self)
        self._modules = {id(entry[1]): _Watched(*entry) for entry in self._models.modules()}
        self._fired = self.saw_compiled = False
        self._insert()

    def disarm(self) -> None:
        """Remove the hooks."""
        self._modules, self._awaited = {}, None
        self._remove()
        compiled_calls.unfollow(self)

    def check_after_update(self) -> None:
        """An update with no module call seen means that a compiled function runs the model."""
        if self._modules and not self._fired and (self.saw_compiled or compiled_calls.any_running):
            self._observer.modules_hidden()

    def compiled_started(self, call: CompiledCall) -> None:
        """Step aside."""
        self._remove()
        self.saw_compiled = True
        modules = (own_module(each) for each in call.arguments if isinstance(each, nn.Module))
        if any(id(each) in self._modules and any(each.named_children()) for each in modules):
            self._observer.modules_hidden()
        if call.module is not None:
            self._before(own_module(call.module), call.inputs)

    def compiled_ended(self, call: CompiledCall) -> None:
        """Come back."""
        self._insert()
        self._awaited = None if call.outputs else call.module
        if call.module is not None and call.outputs:
            self._after(own_module(call.module), call.inputs, *call.outputs)

    def _insert(self) -> None:
        if self._modules and not self._handles and not compiled_calls.any_running:
            self._handles = [
                register_module_forward_pre_hook(self._before),
                register_module_forward_hook(self._after),
            ]

    def _remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []

    def _before(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        if (entry := self._modules.get(id(module))) and may_observe():
            self._observer.module_started(entry.name, module, inputs)

    def _after(self, module: nn.Module, inputs: tuple[Any, ...], outputs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._awaited is not None and internals.is_compile_wrapper(module):
            module, self._awaited = own_module(self._awaited), None
        if (entry := self._modules.get(id(module))) and may_observe():
            self._fired = True
            self._observer.module_ended(entry.name, module, inputs, outputs, entry.root.training)
        elif entry:
            self.saw_transform |= internals.is_tracing()


def own_module(module: nn.Module) -> nn.Module:
    """The user's, inside any wrapper."""
    return internals.inside_checkpoint_wrapper(unwrap_model(module))


def may_observe() -> bool:
    """Under tracing, vmap or CUDA graph capture, our operators would become the model's."""
    return not (_unobserved or internals.is_tracing() or devices.is_capturing())


def named_outputs(name: str, outputs: Any) -> list[tuple[str, Tensor]]:
    """A call's floating-point tensors. The first has `name`, and the others their path too."""
    if type(outputs) is Tensor and outputs.is_floating_point():
        return [(name, outputs)]
    found: list[tuple[str, Tensor]] = []
    for path, leaf in leaves(outputs, 4, PackedSequence):
        value = leaf.data if isinstance(leaf, PackedSequence) else leaf
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
            found.append((name + path if found else name, value))
    return found
