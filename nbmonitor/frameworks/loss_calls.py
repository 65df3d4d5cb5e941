"""Hears what torch's loss functions are given, while a trainer runs a step of the user's.

Their operators are wrapped for that time. A `TorchFunctionMode` would slow every other operator,
turn off the Transformer's fast path, and make torch.compile trace again.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbmonitor.torch_utils import internals

IGNORED = -100


class LossCall(NamedTuple):
    """One call of a loss function. `node` is its place in the autograd graph, if there is one."""

    operator: str
    outputs: Tensor
    targets: Tensor
    result: Tensor
    node: object
    ignore_index: int

    @property
    def has_classes(self) -> bool:
        """Whether axis 1 of the outputs holds the scores of classes."""
        return self.operator in ("cross_entropy_loss", "nll_loss_nd")

    @property
    def is_regression(self) -> bool:
        """Whether the loss is a distance."""
        return not self.has_classes and not self.operator.startswith("binary")


_lock = threading.RLock()
_originals: dict[str, Callable[..., Any]] = {}
# The lists being filled, each with its thread.
_open: dict[int, tuple[int, list[LossCall]]] = {}


@contextlib.contextmanager
def recording(calls: list[LossCall]) -> Iterator[None]:
    """Append this thread's calls to `calls`. Those inside compiled code are not heard."""
    # This loads the compiler, which must not happen while anything is wrapped.
    _uncompiled_call()
    # torch.compile lists torch's functions on its first use, and must find the real ones.
    compiler = internals.compile_callbacks()
    try:
        _open[id(calls)] = threading.get_ident(), calls
        compiler.register_start_callback(_unwrap)
        compiler.register_end_callback(_wrap)
        _wrap()
        yield
    finally:
        with _lock:
            _open.pop(id(calls), None)
            if not _open:
                _unwrap()
        with contextlib.suppress(ValueError):
            compiler.remove_start_callback(_unwrap)
            compiler.remove_end_callback(_wrap)


def used_by(loss: Tensor, calls: list[LossCall]) -> list[int]:
    """The indices of the calls that are in the autograd graph of `loss`."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return [index for index, call in enumerate(calls) if call.node in seen]


def _wrap(*_: object) -> None:
    with _lock:
        for name, owner in internals.LOSS_OPERATORS.items():
            if _open and name not in _originals:
                original = _originals[name] = getattr(owner, name)
                setattr(owner, name, _wrapper(name, original))


def _unwrap(*_: object) -> None:
    with _lock:
        for name in [*_originals]:
            setattr(internals.LOSS_OPERATORS[name], name, _originals[name])
            del _originals[name]


@functools.cache
def _wrapper(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    wrapper = functools.partial(_uncompiled_call(), name, original)
    internals.script_as_operator(wrapper, name)
    return functools.update_wrapper(wrapper, original)


@functools.cache
def _uncompiled_call() -> Any:
    """In a compiled function that falls back to Python, `_call` would be compiled by itself."""
    return torch.compiler.disable(_call)


def _call(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if type(result) is not Tensor or internals.is_tracing():
        return result
    if len(args) > 2 and not internals.is_recomputation():
        has_ignored = name in ("cross_entropy_loss", "nll_loss_nd") and len(args) > 4
        ignored = args[4] if has_ignored else IGNORED
        call = LossCall(name, args[0].detach(), args[1].detach(), result, result.grad_fn, ignored)
        for thread, calls in [*_open.values()]:
            if thread == threading.get_ident():
                calls.append(call)
    return result
