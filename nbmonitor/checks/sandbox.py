"""Evaluating a user's loss on copies of every tensor, from the same state each time."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nbmonitor.checks.inventory import Inventory, name_models, take_inventory
from nbmonitor.checks.promotion import double_precision, widened
from nbmonitor.checks.state import SavedState
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.forward_hooks import unobserved
from nbmonitor.torch_utils.models import unwrap_model
from nbmonitor.torch_utils.nested import map_leaves, named_leaves

LossFunction = Callable[..., Any]
Models = nn.Module | Mapping[str, nn.Module]


class Evaluation(NamedTuple):
    """A loss, and the copies of the parameters and inputs that it was computed from."""

    loss: Tensor
    leaves: dict[str, Tensor]


class Sandbox:
    """A model, its loss function and its inputs. Nothing done here outlasts an evaluation."""

    def __init__(
        self, model: Models, loss_fn: LossFunction, inputs: Sequence[Any], *, double: bool
    ) -> None:
        if not callable(loss_fn):
            raise TypeError(
                f"loss_fn must be a function, called as loss_fn(model, *inputs), "
                f"not {type(loss_fn).__name__}."
            )
        models = {key: unwrap_model(part) for key, part in name_models(model).items()}
        self.inventory = take_inventory(models)
        self._model = models[""] if isinstance(model, nn.Module) else models
        self._loss_fn = loss_fn
        self._inputs = tuple(inputs)
        self._double = double

        given = named_leaves(self._inputs, "input")
        self.inputs = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        others = [value for value in (loss_fn, *given.values()) if isinstance(value, nn.Module)]
        self._state = SavedState([*models.values(), *others])
        for tensor in self.inputs.values():
            self._state.include_device(tensor.device)

    @contextlib.contextmanager
    def evaluate(
        self, tracked: Mapping[str, bool], shifts: Mapping[str, Tensor] | None = None
    ) -> Iterator[Evaluation]:
        """The loss, with `shifts` added to the named tensors. Run backward inside the context.

        `tracked` overrides `requires_grad` by name. A shift has the shape of `as_real(tensor)`.
        """
        copies: dict[int, Tensor] = {}
        leaves: dict[str, Tensor] = {}

        def make_leaf(name: str, tensor: Tensor) -> Tensor:
            shift = shifts.get(name) if shifts else None
            leaves[name] = self._copy(tensor, tracked.get(name, tensor.requires_grad), shift)
            return leaves[name]

        def stand_in(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                copies[id(tensor)] = self._copy(tensor, tensor.requires_grad, None)
            return copies[id(tensor)]

        def argument(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            leaf = make_leaf(name, value)
            # The model may write to its input, which autograd forbids for a leaf.
            return leaf if value.requires_grad else leaf.clone()

        with torch.inference_mode(False), torch.enable_grad(), uncompiled(), unobserved():
            for name, parameter in self.inventory.parameters.items():
                copies[id(parameter)] = make_leaf(name, parameter)
            arguments = map_leaves(self._inputs, "input", argument)
            try:
                self._state.substitute(stand_in)
                with double_precision() if self._double else contextlib.nullcontext():
                    yield Evaluation(_total(self._loss_fn(self._model, *arguments)), leaves)
            finally:
                self._state.restore()

    def _copy(self, tensor: Tensor, requires_grad: bool, shift: Tensor | None) -> Tensor:
        dtype = widened(tensor.dtype) if self._double else tensor.dtype
        copy = tensor.detach().to(dtype, copy=True)
        if shift is not None:
            as_real(copy).add_(shift)
        if isinstance(tensor, nn.Parameter):
            copy = nn.Parameter(copy, requires_grad)
        vars(copy).update(vars(tensor))
        return copy.requires_grad_(requires_grad)


def as_real(tensor: Tensor) -> Tensor:
    """A view of `tensor`, with a last axis for the real and imaginary parts if it is complex."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def obstacle(inventory: Inventory, more: Collection[Tensor] = ()) -> str | None:
    """Why the model cannot be run on copies and what to do about it, or None if it can."""
    tensors = [*inventory.parameters.values(), *inventory.buffers.values(), *more]
    if any(is_lazy(tensor) for tensor in tensors):
        return "The model has lazy layers with no parameters yet. Run one forward pass first."
    if any(tensor.is_meta for tensor in tensors):
        return "Some tensors are on the meta device, with no values. Load or initialise them first."
    if any(internals.local_tensor(tensor) is not tensor for tensor in tensors):
        return "The model is sharded. Check it before sharding, in a small size if need be."
    return None


def _total(result: object) -> Tensor:
    tensors = [leaf for leaf in named_leaves(result, "").values() if isinstance(leaf, Tensor)]
    if any(tensor.is_complex() for tensor in tensors):
        raise TypeError("loss_fn returned a complex tensor. Return a real loss, such as its abs().")
    sums = [tensor.sum() for tensor in tensors if tensor.is_floating_point()]
    if not sums:
        what = f"a {tensors[0].dtype} tensor" if tensors else type(result).__name__
        raise TypeError(
            f"loss_fn must return the loss as a floating-point tensor, or several in a list or "
            f"dict, but it returned {what}. Do not call item() or backward() in it."
        )
    return sum(sums[1:], start=sums[0])


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """Keep compiled parts from compiling again for the copies."""
    if not internals.compiler_is_loaded():
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance
