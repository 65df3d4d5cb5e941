"""Named arrays, for what is stored but not drawn."""

import io
import math
import zipfile
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from nbmonitor.media import limits
from nbmonitor.media.copies import Array, copy_array, shape_of
from nbmonitor.media.encoded import Captured, Encoded
from nbmonitor.records import Media

# Room for an array's headers in the archive.
_HEADER_BYTES = 1_000


class Arrays(dict[str, Array]):
    """Arrays that are one logged value, where a plain dict would be several."""


def capture_arrays(arrays: Mapping[str, Any], **details: Any) -> Captured:
    """Copies of arrays or tensors, if they are within the limits."""
    limits.check_bytes("The value", sum(map(_least_bytes, arrays.values())))
    copies = {str(name): copy_array(array) for name, array in arrays.items()}
    for name, array in copies.items():
        if array.dtype.hasobject:
            raise TypeError(f"{name!r} holds Python objects. Give numbers or strings.")
    size = sum(array.nbytes + _HEADER_BYTES for array in copies.values())
    limits.check_bytes("The value", size)
    return Captured(size, partial(_encode, copies, details))


def encode_arrays(arrays: Mapping[str, Any], **details: Any) -> Encoded:
    """Arrays as a record's `.npz` archive."""
    return capture_arrays(arrays, **details).encode()


def decode_arrays(record: Media) -> Arrays:
    """A dict of the arrays."""
    arrays = Arrays()
    with zipfile.ZipFile(io.BytesIO(record.data)) as archive:
        limits.check_bytes("The value", sum(entry.file_size for entry in archive.infolist()))
        for entry in archive.infolist():
            with archive.open(entry) as file:
                # numpy makes room for the shape that a header claims.
                first = np.lib.format.read_magic(file) == (1, 0)
                read_header = getattr(np.lib.format, f"read_array_header_{2 - first}_0")
                shape, _, dtype = read_header(file)
                if math.prod(shape) * dtype.itemsize > entry.file_size:
                    raise ValueError(f"{entry.filename} is cut short.")
                file.seek(0)
                array = np.lib.format.read_array(file, allow_pickle=False)
            arrays[entry.filename.removesuffix(".npy")] = array
    return arrays


def _least_bytes(array: Any) -> int:
    itemsize: int = getattr(getattr(array, "dtype", None), "itemsize", 1)
    return math.prod(shape_of(array)) * itemsize


def _encode(arrays: Mapping[str, Array], details: Mapping[str, Any]) -> Encoded:
    buffer = io.BytesIO()
    # `numpy.savez` would take an array named "file" for its own argument.
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    return Encoded("arrays", buffer.getvalue(), {"shapes": shapes, **details})
