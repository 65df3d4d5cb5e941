"""What the writer stores of sounds, text, embeddings, meshes and graphs."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nbmonitor.errors import wrong_type
from nbmonitor.json_values import to_json
from nbmonitor.media import Captured, Encoded, limits
from nbmonitor.media.arrays import capture_arrays
from nbmonitor.media.audio import FULL_SCALE, checked_rate, copy_samples, encode_samples
from nbmonitor.media.copies import Array, copy_array, shape_of


def audio(data: Any, sample_rate: Any) -> Captured:
    """A sound with the very samples of torch's writer, which clips at -1 and 1."""
    samples = copy_samples(data)
    return Captured(samples.nbytes, partial(_encode_audio, samples, checked_rate(sample_rate)))


def text(value: Any) -> str:
    """`value`, if it is a string."""
    if not isinstance(value, str):
        raise wrong_type("text_string", value, "a string, such as str(value)")
    return value


def embedding(mat: Any, metadata: Any, images: Any, header: Any) -> Captured:
    """Vectors, with any labels and pictures of them."""
    shape = shape_of(mat)
    if len(shape) != 2:
        raise ValueError(f"mat has shape {shape}. Reshape it to a row for each point.")
    for name, given in (("metadata", metadata), ("label_img", images)):
        if given is not None and len(given) != shape[0]:
            raise ValueError(
                f"mat has {shape[0]} points, and {name} has {len(given)}. Give one for each point."
            )
    arrays = {"mat": mat, "label_img": images}
    if metadata is not None:
        labels = metadata.tolist() if hasattr(metadata, "tolist") else metadata
        if header is not None and len(header):
            if any(len(row) != len(header) for row in labels):
                raise ValueError("Give each row of metadata a value for each of metadata_header.")
            arrays["metadata"] = _strings([cell for row in labels for cell in row], len(header))
            arrays["metadata_header"] = _strings(header)
        else:
            arrays["metadata"] = _strings(labels)
    return capture_arrays({name: array for name, array in arrays.items() if array is not None})


def mesh(vertices: Any, colors: Any, faces: Any, config: Any) -> Captured:
    """A batch of point clouds or meshes, with the viewer's settings as JSON."""
    given = {"vertices": vertices, "colors": colors, "faces": faces}
    arrays = {name: array for name, array in given.items() if array is not None}
    for name, array in arrays.items():
        if len(shape := shape_of(array)) != 3:
            raise ValueError(f"{name} has shape {shape}. Reshape it to (batch, count, 3).")
    if config is not None:
        arrays["config_dict"] = np.array(as_json(config))
    return capture_arrays(arrays)


def file_bytes(path: Any) -> Captured:
    """A file as an array of bytes."""
    limits.check_bytes(str(path), Path(path).stat().st_size)
    return capture_arrays({"file": np.fromfile(path, np.uint8)})


def as_json(value: Any) -> str:
    """Settings as text."""
    return json.dumps(to_json(value, limits.MAX_CHARACTERS), indent=2, ensure_ascii=False)


def _strings(values: Any, columns: int | None = None) -> Array:
    plain = (copy_array(each).tolist() if hasattr(each, "dtype") else each for each in values)
    texts = list(map(str, plain))
    # numpy pads each to the longest, at four bytes a character.
    limits.check_bytes("The metadata", 4 * len(texts) * max(map(len, texts), default=0))
    return np.array(texts, np.str_).reshape((-1, columns) if columns else -1)


def _encode_audio(samples: Array, sample_rate: int) -> Encoded:
    if samples.dtype != np.int16:
        floats = samples.astype(np.result_type(samples, np.float32))
        samples = np.nan_to_num(floats.clip(-1, 1)) * FULL_SCALE
    return encode_samples(samples, sample_rate)
