"""Whether probabilities go into a loss that expects logits."""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbmonitor.torch_utils.internals import is_recomputation, outside_dispatch_modes

# The loss's own operators are the first that a walk from it meets.
_MAX_NODES = 256
_SQUASHES = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
_LOSSES = {
    "LogSoftmax": "cross_entropy",
    "BinaryCrossEntropyWithLogits": "binary_cross_entropy_with_logits",
    "NllLoss": "nll_loss",
    "NllLoss2D": "nll_loss",
}
_SAME_VALUES = {
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Permute", "Transpose", "T"),
    *("Clone", "ToCopy", "Alias", "Slice", "Select", "Index"),
}
_TOLERANCE = 1e-4


class ProbabilitiesInLoss(NamedTuple):
    """The function that made the probabilities, and the loss that took them."""

    function: str
    loss: str


def probabilities_in_loss(loss: Any, outputs: Any) -> ProbabilitiesInLoss | None:
    """Read from the loss's graph, whose structure outlives `backward`."""
    losses = loss.values() if isinstance(loss, Mapping) else [loss]
    queue = deque(each.grad_fn for each in losses if isinstance(each, Tensor) and each.grad_fn)
    seen = set(queue)
    while queue and len(seen) < _MAX_NODES:
        node: Any = queue.popleft()
        if (name := _LOSSES.get(_kind(node))) and (function := _squash_before(node, outputs)):
            return ProbabilitiesInLoss(function, name)
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                queue.append(earlier)
    return None


class OutputProbe:
    """Recognises the loss by the gradient that it sends back, for a loss given as a number."""

    def __init__(self) -> None:
        self._function = ""
        self._probabilities: Tensor | None = None
        self._gradient: Tensor | None = None
        self._handle: Any = None

    def module_ended(self, output: Any) -> None:
        """Follow the last small batch of probabilities before backward."""
        if type(output) is not Tensor or output.is_nested or output.ndim not in (1, 2):
            return
        if self._gradient is not None or is_recomputation() or not 4 <= output.numel() <= 2**20:
            return
        if function := _SQUASHES.get(_kind(_producer(output.grad_fn))):
            self.stop()
            with outside_dispatch_modes():
                self._function, self._probabilities = function, output.detach().clone()
            self._handle = output.register_hook(self._keep)

    def stop(self) -> None:
        """Remove the hook, and let go of the copies."""
        if self._handle is not None:
            self._handle.remove()
        self._handle = self._probabilities = self._gradient = None

    def result(self) -> ProbabilitiesInLoss | None:
        """A logit loss's gradient is c * (squash(output) - target), with one c for the batch."""
        if self._gradient is None or self._probabilities is None:
            return None
        given, gradient = self._probabilities.cpu().double(), self._gradient.cpu().double()
        if not (given - given[0]).abs().max() > 100 * _TOLERANCE:
            return None
        if self._function == "softmax":
            factors, loss = (gradient / given.softmax(-1)).amax(-1), "LogSoftmax"
        else:
            factors = gradient / (given.sigmoid() - (gradient < 0).double())
            loss = "BinaryCrossEntropyWithLogits"
        factors = factors[factors != 0]
        alike = len(factors) >= 4 and factors.max() < factors.min() * (1 + _TOLERANCE)
        return ProbabilitiesInLoss(self._function, _LOSSES[loss]) if alike else None

    def _keep(self, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.layout == torch.strided:
            self._gradient = gradient.detach().clone()


def _kind(node: Any) -> str:
    return "" if node is None else str(node.name()).partition("Backward")[0]


def _producer(node: Any) -> Any:
    while _kind(node) in _SAME_VALUES:
        node = node.next_functions[0][0]
    return node


def _squash_before(node: Any, outputs: Any) -> str | None:
    producer = _producer(node.next_functions[0][0])
    if _kind(producer) != "CompiledFunction":
        return _SQUASHES.get(_kind(producer))
    # A compiled model is one node, so only its values can tell.
    if type(outputs) is not Tensor or outputs.grad_fn is not producer or outputs.ndim != 2:
        return None
    values = outputs.detach().float()
    adds_up = (values >= 0).all() & ((values.sum(-1) - 1).abs() < 1e-3).all()
    return "softmax" if values.shape[-1] > 1 and adds_up else None
