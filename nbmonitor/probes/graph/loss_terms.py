"""What a loss's terms were given, read from the graph before backward frees it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from nbmonitor.probes.graph.axes import rearranged
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.internals import node_number
from nbmonitor.torch_utils.loss_graph import REARRANGING, Source, kind_of
from nbmonitor.torch_utils.outer_calls import OuterCall
from nbmonitor.torch_utils.readable import holds_floats

# The targets of a hand-written error take a copy.
_MAX_RECOVERED = 2**24
# `cross_entropy` is a `log_softmax` and an `nll_loss`.
FUNCTIONS = {
    "NllLoss": "nll_loss",
    "NllLoss2D": "nll_loss",
    "MseLoss": "mse_loss",
    "SmoothL1Loss": "smooth_l1_loss",
    "HuberLoss": "huber_loss",
    "BinaryCrossEntropy": "binary_cross_entropy",
    "BinaryCrossEntropyWithLogits": "binary_cross_entropy_with_logits",
}
SYMMETRIC = frozenset({"MseLoss", "SmoothL1Loss", "HuberLoss"})
_SAVE_THEIR_RESULT = frozenset({"Sigmoid", "Tanh", "Relu", "Softmax", "LogSoftmax", "Exp"})


class LossTerm(NamedTuple):
    """One call of a loss function. Its tensors are the user's, after broadcasting and detached.

    A hand-written error counts as "mse_loss" or "l1_loss". The graph does not keep its targets, nor
    those of `l1_loss`, so they are worked out from the difference, and right only to rounding.
    `source` is where the inputs come from.
    """

    function: str
    node: Any
    inputs: Tensor
    targets: Tensor
    ignore_index: int | None
    source: Source


def loss_terms(nodes: Iterable[Any], calls: Sequence[OuterCall]) -> list[LossTerm]:
    """Those among these nodes that can be read. `calls` are those of the model."""
    terms = (
        _called_term(node) if kind_of(node) in FUNCTIONS else _written_term(node, calls)
        for node in nodes
    )
    return [term for term in terms if term is not None]


def error_of(node: Any) -> str | None:
    """The loss function that this node is by hand, if its operand is a difference."""
    match kind_of(node):
        case "Abs":
            return "l1_loss"
        case "Pow" if node.name() == "PowBackward0":
            return "mse_loss" if internals.saved_value(node, "exponent") == 2 else None
        case "Mul" if len(edges := node.next_functions) == 2:
            return "mse_loss" if edges[0] == edges[1] else None
        case "LinalgVectorNorm":
            return {1: "l1_loss", 2: "mse_loss"}.get(internals.saved_value(node, "ord"))
    return None


def output_of(source: Source, calls: Sequence[OuterCall]) -> Tensor | None:
    """Of the call that made this node, the only output that has its shape."""
    made = (each for each in calls if node_number(source.node) in each.nodes)
    outputs = (each for call in made for each in (call.outputs or {}).values())
    alike = [each for each in outputs if holds_floats(each) and each.shape == source.shape]
    return alike[0] if len(alike) == 1 else None


def _values_of(source: Source, user: Any, calls: Sequence[OuterCall]) -> Tensor | None:
    """What the node `user` got, if it is a view of an activation's result or of a call's output."""
    trail = source.trail(REARRANGING - {"Index"})
    for index, each in enumerate(trail):
        if (values := _held_values(each, user, calls)) is not None:
            return rearranged(values, trail[:index][::-1])
        user = each.node
    return None


def _held_values(source: Source, user: Any, calls: Sequence[OuterCall]) -> Tensor | None:
    if source.node is None:
        return None
    if source.kind in _SAVE_THEIR_RESULT:
        return internals.saved_tensor(source.node, "result")
    # What is made in a call and used outside it is one of its outputs.
    return output_of(source, [each for each in calls if node_number(user) not in each.nodes])


def _called_term(node: Any) -> LossTerm | None:
    inputs, targets = (internals.saved_tensor(node, name) for name in ("self", "target"))
    if inputs is None or targets is None:
        return None
    source, *others = Source(node, 0).operands
    if source.node is None and kind_of(node) in SYMMETRIC:
        inputs, targets, source = targets, inputs, others[0]
    ignored = internals.saved_value(node, "ignore_index")
    return LossTerm(FUNCTIONS[kind_of(node)], node, inputs, targets, ignored, source)


def _written_term(node: Any, calls: Sequence[OuterCall]) -> LossTerm | None:
    if (function := error_of(node)) is None:
        return None
    difference = Source(node, 0).operands[0]
    if difference.kind != "Sub" or internals.saved_value(difference.node, "alpha") != 1:
        return None
    sides = difference.operands
    if len(sides) != 2 or (sides[0].node is None) == (sides[1].node is None):
        return None
    source, sign = (sides[1], 1) if sides[0].node is None else (sides[0], -1)
    errors = internals.saved_tensor(node, "self")
    if errors is None or not holds_floats(errors) or errors.numel() > _MAX_RECOVERED:
        return None
    inputs = _values_of(source, difference.node, calls)
    # After `outputs -= targets`, the outputs are gone.
    if inputs is None or inputs.device != errors.device or _share_memory(inputs, errors):
        return None
    inputs = inputs.expand_as(errors)
    return LossTerm(function, node, inputs, inputs.add(errors, alpha=sign), None, source)


def _share_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
