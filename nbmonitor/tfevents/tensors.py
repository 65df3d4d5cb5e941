"""A `TensorProto` as an array."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbmonitor.media import limits

STRING, _BFLOAT16 = 7, 14
# By TensorFlow's number: the type in `tensor_content`, and the field that is used instead of that.
_DTYPES = {
    1: ("<f4", "float_val"),
    2: ("<f8", "double_val"),
    3: ("<i4", "int_val"),
    4: ("u1", "int_val"),
    5: ("<i2", "int_val"),
    6: ("i1", "int_val"),
    8: ("<c8", "scomplex_val"),
    9: ("<i8", "int64_val"),
    10: ("?", "bool_val"),
    11: ("i1", "int_val"),
    12: ("u1", "int_val"),
    13: ("<i4", "int_val"),
    _BFLOAT16: ("<u2", "half_val"),
    15: ("<i2", "int_val"),
    16: ("<u2", "int_val"),
    17: ("<u2", "int_val"),
    18: ("<c16", "dcomplex_val"),
    19: ("<f2", "half_val"),
    22: ("<u4", "uint32_val"),
    23: ("<u8", "uint64_val"),
}
_MAX_AXES = 32


def to_array(tensor: Any) -> NDArray[Any]:
    """Strings are `bytes` objects. Raises `ValueError` for one that is unsound or too large."""
    shape = [axis.size for axis in tensor.tensor_shape.dim[: _MAX_AXES + 1]]
    if len(shape) > _MAX_AXES or min(shape, default=0) < 0:
        raise ValueError("The tensor's shape is not valid.")
    size = math.prod(shape)
    if tensor.dtype == STRING:
        count = max(size, len(tensor.string_val))
        limits.check("The tensor", count, limits.MAX_CELLS, "strings", "It is not read.")
        return np.array(tensor.string_val[:], object).reshape(shape)
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"nbmonitor does not know TensorFlow's type number {tensor.dtype}.")
    name, field = _DTYPES[tensor.dtype]
    dtype = np.dtype(name)
    limits.check_bytes("The tensor", max(size, len(getattr(tensor, field))) * dtype.itemsize)
    if content := tensor.tensor_content:
        values = np.frombuffer(content, dtype)
    else:
        values = _listed(getattr(tensor, field), dtype, is_bits=field == "half_val")
        if len(values) < size:
            # TensorFlow leaves out the repeats of the last value, and zeros.
            values = np.pad(values, (0, size - len(values)), "edge" if len(values) else "constant")
    if tensor.dtype == _BFLOAT16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.reshape(shape)


def _listed(field: Any, dtype: np.dtype[Any], *, is_bits: bool) -> NDArray[Any]:
    if dtype.kind == "c":
        return np.fromiter(field, f"<f{dtype.itemsize // 2}").view(dtype)
    if is_bits:
        return np.fromiter(field, np.int64).astype("<u2").view(dtype)
    return np.fromiter(field, np.int64 if dtype.itemsize < 4 else dtype).astype(dtype)
