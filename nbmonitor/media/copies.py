"""Numpy copies of any library's arrays, made without importing the library."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a library that may not be loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(value: object) -> bool:
    """Whether `value` is torch's."""
    return is_instance(value, "torch", "Tensor")


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of an array, or of nested lists of them, without a copy."""
    if isinstance(value, list | tuple):
        return (len(value), *(shape_of(value[0]) if value else ()))
    return tuple(map(int, np.shape(value)))


def copy_array(value: Any) -> Array:
    """A copy that the caller's later changes do not reach. Floats that numpy lacks are float32."""
    if is_tensor(value):
        return _copy_tensor(value)
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        return np.stack([copy_array(item) for item in value])
    array = np.asarray(value).copy(order="K")
    # JAX's bfloat16 and float8.
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


def copy_numbers(value: Any, what: str) -> Array:
    """`copy_array`, for real numbers only."""
    array = copy_array(value)
    if array.dtype.kind not in "biuf":
        found = f"{type(value).__name__} of dtype {array.dtype}"
        raise TypeError(f"{what} must be an array or tensor of real numbers, not a {found}.")
    return array


def _copy_tensor(tensor: Any) -> Array:
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif "sparse" in str(tensor.layout):
        tensor = tensor.to_dense()
    host = tensor.cpu()
    if host.is_floating_point() and str(host.dtype)[6:] not in ("float16", "float32", "float64"):
        host = host.float()
    array: Array = host.numpy(force=True)
    return array.copy(order="K") if host is tensor else array
