"""Parameters whose stored numbers are codes for the weights, and how to get the weights."""

import functools
import math
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbmonitor.torch_utils import internals

# What layers of GPTQ, AWQ, HQQ and compressed-tensors call their packed weight.
_PACKED = ("qweight", "W_q", "weight_packed")
# Other small numbers are codes if they have such a name, and their layer has scales.
_CODES = re.compile(r"weight|zero|W_q|_proj$")
_SCALES = re.compile(r"scale|^SCB$")
_INT8_RANGE = 127
_FUNCTIONAL = "bitsandbytes.functional"


class Quantized(NamedTuple):
    """The weights' shape and format. Without a way to `dequantize`, their values are unknown."""

    shape: tuple[int, ...]
    format: str
    dequantize: Callable[[], Tensor] | None = None


def quantized_parameters(modules: Iterable[nn.Module]) -> dict[int, Quantized]:
    """By the id of the parameter. Nothing is computed or changed."""
    return {
        id(parameter): found
        for module in modules
        for name, parameter in internals.own_parameters(module).items()
        if parameter is not None and not is_ordinary(parameter)
        if (found := _recognise(module, name, parameter))
    }


def is_ordinary(parameter: Tensor) -> bool:
    """If so, it is not quantized, whichever module holds it."""
    # bitsandbytes can keep its codes in the bytes of any parameter.
    is_plain = type(parameter) is nn.Parameter and _FUNCTIONAL not in sys.modules
    return is_plain and not _holds_codes(parameter)


def wrapped_codes(tensor: Tensor) -> Tensor | None:
    """The codes inside a quantized tensor subclass, such as torchao's."""
    codes = filter(_holds_codes, internals.inner_tensors(tensor))
    return max(codes, key=Tensor.numel, default=None)


def _recognise(module: nn.Module, name: str, parameter: Any) -> Quantized | None:
    shape = () if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
    stored = str(parameter.dtype).removeprefix("torch.")
    if (state := _state_of_4_bits(module, name, parameter)) is not None:
        # Sharding splits the bytes, and inference on a CPU may reorder them.
        is_whole = parameter.numel() * parameter.element_size() == (math.prod(state.shape) + 1) // 2
        is_usual = is_whole and not getattr(state, "packing_format_for_cpu", False)
        dequantize = functools.partial(_from_4_bits, parameter, state) if is_usual else None
        return Quantized(tuple(state.shape), state.quant_type, dequantize)
    if hasattr(parameter, "SCB") and parameter.dtype == torch.int8:
        # bitsandbytes' first forward pass moves the rows' scales to the layer.
        kept = getattr(getattr(module, "state", None), "__dict__", {})
        scales: Any = kept.get("SCB") if parameter.SCB is None else parameter.SCB
        # Before its version 0.45, it rearranged the codes in tiles.
        is_usual = scales is not None and scales.shape == shape[:1] and kept.get("CxB") is None
        dequantize = functools.partial(_from_8_bits, parameter, scales) if is_usual else None
        return Quantized(shape, stored, dequantize)
    local = internals.local_tensor(parameter)
    if wrapped_codes(local) is not None:
        method = _own_dequantize(parameter) if local is parameter else None
        return Quantized(shape, type(local).__name__, method)
    if _holds_codes(parameter) and name in _PACKED:
        return Quantized(_layer_shape(module) or shape, stored)
    if _holds_codes(parameter) and _CODES.search(name) and _has_scales(module):
        return Quantized(shape, stored)
    return None


def _holds_codes(tensor: Tensor) -> bool:
    return tensor.dtype.itemsize == 1 or not (tensor.is_floating_point() or tensor.is_complex())


def _state_of_4_bits(module: nn.Module, name: str, parameter: Tensor) -> Any:
    """bitsandbytes keeps it on the parameter, its layer or its parametrization."""
    is_parametrized = isinstance(module, nn.utils.parametrize.ParametrizationList)
    holders = parameter, module if name == "weight" else None, is_parametrized and module[0]  # type: ignore[index]
    states = (getattr(holder, "quant_state", None) for holder in holders)
    return next((state for state in states if hasattr(state, "quant_type")), None)


def _from_4_bits(parameter: Tensor, state: Any) -> Tensor:
    functional = sys.modules[_FUNCTIONAL]
    values: Tensor = functional.dequantize_4bit(parameter.data, state)
    return values


def _from_8_bits(parameter: Tensor, scales: Tensor) -> Tensor:
    return parameter.data * (scales.float() / _INT8_RANGE)[:, None]


def _own_dequantize(parameter: Tensor) -> Callable[[], Tensor] | None:
    """That of a tensor subclass, such as torchao's. Its NF4 has the first name."""
    for name in ("get_original_weight", "dequantize"):
        if getattr(type(parameter), name, None) not in (None, Tensor.dequantize):
            return torch.no_grad()(getattr(parameter, name))  # type: ignore[no-any-return]
    return None


def _has_scales(module: nn.Module) -> bool:
    tensors = internals.own_parameters(module) | internals.own_buffers(module) | vars(module)
    return any(_SCALES.search(name) and isinstance(each, Tensor) for name, each in tensors.items())


def _layer_shape(module: nn.Module) -> tuple[int, ...] | None:
    for names in (("out_features", "in_features"), ("outfeatures", "infeatures")):
        if all(hasattr(module, name) for name in names):
            return tuple(int(getattr(module, name)) for name in names)
    return None
