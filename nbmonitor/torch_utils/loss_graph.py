"""What a loss's autograd graph shows of the scores that it was computed from."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

# The terms of a loss are near its end.
_MAX_NODES = 64
_REARRANGING = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "IndexBackward"),
    *("Transpose", "TBackward", "Permute", "Clone", "ToCopy", "Alias"),
)


class Source(NamedTuple):
    """The node that computed some values, if any did, and which of its results they are."""

    node: Any
    number: int

    @property
    def is_probability(self) -> bool:
        """Whether it is a sigmoid or a softmax."""
        return self.node is not None and self.node.name().startswith(("Sigmoid", "Softmax"))


def source_of(tensor: Tensor) -> Source:
    """Past the operations that only rearrange values."""
    return _source(tensor.grad_fn, tensor.output_nr)


def logit_sources(losses: Iterable[Any]) -> list[Source]:
    """Those of what `binary_cross_entropy_with_logits` was given for these losses."""
    nodes: list[Any] = [each.grad_fn for each in losses if isinstance(each, Tensor)]
    found = []
    for node in nodes:
        if node is not None and node.name().startswith("BinaryCrossEntropyWithLogits"):
            found.append(_source(*node.next_functions[0]))
        elif node is not None and len(nodes) < _MAX_NODES:
            nodes.extend(each for each, _ in node.next_functions)
    return [each for each in found if each.node is not None]


def _source(node: Any, number: int) -> Source:
    while node is not None and node.name().startswith(_REARRANGING):
        node, number = node.next_functions[0]
    return Source(node, number)
