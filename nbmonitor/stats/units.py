"""Dead and saturated units: which layers can have them, and how many they have."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nbmonitor.records import Floats
from nbmonitor.torch_utils import internals

Function = Literal["relu", "tanh", "sigmoid"]

_RELU_LIKE = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.RReLU, nn.ELU, nn.CELU, nn.SELU),
    *(nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish),
)
_BACKWARD_NODES: dict[str, Function] = {
    **dict.fromkeys(("Relu", "LeakyRelu", "Elu", "Gelu", "Silu", "Mish", "Hardswish"), "relu"),
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
}
# What usually stands between an activation function and the next layer.
_PASSED_THROUGH = ("View", "Reshape", "Mul", "NativeDropout", "MaxPool", "AvgPool", "ToCopy")
_CHANNELS_FIRST = (internals.CONVOLUTION, internals.BATCH_NORM, nn.GroupNorm)
_FEATURES_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding)

# Outputs within 0.01 of either end of the function's range, and the inputs that give them.
_OUTPUT_LIMITS = {"tanh": (-0.99, 0.99), "sigmoid": (0.01, 0.99)}
_INPUT_LIMITS = {
    "tanh": (-math.atanh(0.99), math.atanh(0.99)),
    "sigmoid": (-math.log(99), math.log(99)),
}

LAYER_KEY = "nbmonitor.layer"


def function_of(module: nn.Module) -> Function | None:
    """The family of an activation module."""
    if isinstance(module, _RELU_LIKE) or type(module).__name__.endswith(
        ("GELUActivation", "SiLUActivation")
    ):
        return "relu"
    if isinstance(module, nn.Tanh):
        return "tanh"
    return "sigmoid" if isinstance(module, nn.Sigmoid) else None


def unit_axis(module: nn.Module) -> int | None:
    """The axis of the units that this layer makes, if its type tells."""
    if isinstance(module, _CHANNELS_FIRST):
        return 1
    return -1 if isinstance(module, _FEATURES_LAST) else None


def function_behind(tensor: Tensor) -> tuple[str, Function] | None:
    """The layer whose output became `tensor` through a call such as `F.relu`, and that function.

    Hooks do not see such calls, but the autograd graph does. Layers' nodes carry `LAYER_KEY`.
    """
    node: Any = tensor.grad_fn
    for _ in range(4):
        if node is None or LAYER_KEY in node.metadata or not node.next_functions:
            return None
        kind, node = node.name().partition("Backward")[0], node.next_functions[0][0]
        if kind in _BACKWARD_NODES:
            layer = None if node is None else node.metadata.get(LAYER_KEY)
            return (layer, _BACKWARD_NODES[kind]) if layer else None
        if not kind.startswith(_PASSED_THROUGH):
            return None
    return None


class UnitStates(NamedTuple):
    """A number for each unit, on its device: it is dead or saturated unless that is positive."""

    function: Function
    margins: Tensor


def unit_states(values: Tensor, function: Function, axis: int, *, applied: bool) -> UnitStates:
    """A unit is dead if it is never positive in the batch, and saturated if it is at an end of its
    range more often than not. `applied` says whether `values` are the function's outputs.
    """
    values = values if values.ndim > 1 else values.reshape(1, -1)
    others = [other for other in range(values.ndim) if other != axis % values.ndim]
    if function == "relu":
        return UnitStates(function, values.amax(others))
    low, high = (_OUTPUT_LIMITS if applied else _INPUT_LIMITS)[function]
    at_an_end = ((values < low) | (values > high)).sum(others)
    return UnitStates(function, at_an_end <= values.numel() // values.shape[axis] // 2)


def unit_fractions(layers: Sequence[UnitStates | None]) -> Floats:
    """The shares of dead and of saturated units, NaN for those that a layer cannot have."""
    fractions = np.full((len(layers), 2), np.nan)
    known = {index: each for index, each in enumerate(layers) if each is not None}
    for device in {each.margins.device for each in known.values()}:
        here = {index: each for index, each in known.items() if each.margins.device == device}
        affected = (torch.cat([each.margins for each in here.values()]) <= 0).cpu().numpy()
        for index, each in here.items():
            count = each.margins.numel()
            part, affected = affected[:count], affected[count:]
            fractions[index, int(each.function != "relu")] = np.count_nonzero(part) / count
    return fractions
