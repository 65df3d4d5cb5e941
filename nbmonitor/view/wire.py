"""The frames that carry data to the browser. js/src/wire.ts reads them.

A frame is the length of a JSON header (4 bytes), the header, and little-endian arrays. The header
holds the frame's `data`, and each array's type, offset from the header's end, and length.
"""

import json
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_FLOAT32 = np.finfo(np.float32)
_WHOLE_TYPES = [(kind, np.iinfo(kind).max) for kind in (np.uint8, np.uint16, np.uint32)]
_TYPE_NAMES = {
    kind: np.dtype(kind).name for kind in (np.uint8, np.uint16, np.uint32, np.float32, np.float64)
}


def pack(data: object, arrays: Mapping[str, Array] | None = None) -> bytes:
    """One frame of JSON values and named arrays, which are flattened."""
    layout = {}
    chunks = []
    offset = 0
    for name, array in (arrays or {}).items():
        layout[name] = (_TYPE_NAMES[array.dtype.type], offset, array.size)
        chunks.append(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
        offset += array.nbytes
    header = _to_json({"data": data, "arrays": layout})
    return b"".join([struct.pack("<I", len(header)), header.encode("ascii"), *chunks])


def nest(data: object, frames: Mapping[str, bytes]) -> bytes:
    """A frame that holds other frames."""
    return pack(data, {name: np.frombuffer(frame, np.uint8) for name, frame in frames.items()})


def whole(numbers: Array) -> Array:
    """Whole numbers, in the smallest type that holds them."""
    largest = float(numbers.max(initial=0)) if numbers.min(initial=0) >= 0 else np.inf
    for dtype, most in _WHOLE_TYPES:
        if largest <= most:
            return numbers.astype(dtype)
    return numbers.astype(np.float64)


def exact(numbers: Array) -> Array:
    """Floats as float32 if that changes none of them."""
    with np.errstate(all="ignore"):
        narrow = numbers.astype(np.float32)
    return narrow if ((narrow == numbers) | np.isnan(numbers)).all() else numbers


def rounded(numbers: Array) -> Array:
    """Floats to seven digits, as float32 unless one of them is too large or too small for it."""
    sizes = np.abs(numbers)
    too_large = (sizes > _FLOAT32.max) & (sizes < np.inf)
    too_small = (sizes < _FLOAT32.tiny) & (sizes > 0)
    if not (too_large | too_small).any():
        return numbers.astype(np.float32)
    # Cleared low bits compress away in a saved copy.
    return (numbers.astype(np.float64).view(np.int64) & -(1 << 28)).view(np.float64)
