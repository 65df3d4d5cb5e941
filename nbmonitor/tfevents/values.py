"""What a summary's value means: a number, media or hyperparameters."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbmonitor import media, signals
from nbmonitor.json_values import to_json
from nbmonitor.media import Encoded, limits
from nbmonitor.records import MAX_CONFIG_BYTES
from nbmonitor.redaction import Redactor
from nbmonitor.schema import PR_CURVE_COLUMNS
from nbmonitor.tfevents.messages import HParamsData, text
from nbmonitor.tfevents.tensors import STRING, to_array

SCALARS, HPARAMS, MESH = "scalars", "hparams", "mesh"
# Layouts of TensorBoard's own page, and graphs.
_IGNORED = ("custom_scalars", "graph_keras_model", "graph_run_metadata", "graph_run_metadata_graph")
_TOTALS = ("min", "max", "num", "sum", "sum_squares")
_MESH_PARTS = {"VERTEX": "vertices", "COLOR": "colors", "FACE": "faces"}
_MESH_PARTS |= {"1": "vertices", "2": "faces", "3": "colors"}


def tag_of(value: Any) -> str:
    return text(value.tag or value.node_name)


def plugin_of(value: Any) -> str:
    """Empty unless this value names it."""
    return text(value.metadata.plugin_data.plugin_name[:100])


def contents(value: Any, tag: str, plugin: str) -> Iterator[tuple[str, float | Encoded]]:
    """What was logged, by name. Raises `ValueError` for what is unsound or beyond a limit."""
    if value.HasField("simple_value"):
        yield tag, value.simple_value
    elif value.HasField("image"):
        yield tag, _picture(value.image.encoded_image_string)
    elif value.HasField("audio"):
        yield tag, media.describe("audio", value.audio.encoded_audio_string)
    elif value.HasField("histo"):
        yield tag, _old_histogram(value.histo)
    elif value.HasField("tensor") and plugin not in _IGNORED:
        array = to_array(value.tensor)
        if value.tensor.dtype == STRING:
            yield from _strings(array, tag, plugin)
        else:
            yield tag, _numbers(array, plugin)


def meshes(parts: dict[str, Any]) -> Iterator[tuple[str, Encoded]]:
    """One event's values of the mesh plugin, by tag, each of which has one part of a mesh."""
    found: dict[str, dict[str, NDArray[Any]]] = {}
    for tag, value in parts.items():
        name, _, part = tag.rpartition("_")
        name, part = (name, _MESH_PARTS[part]) if part in _MESH_PARTS else (tag, "values")
        if (array := to_array(value.tensor)).size and not array.dtype.hasobject:
            found.setdefault(name, {})[part] = array
    return ((name, media.encode_arrays(arrays)) for name, arrays in found.items())


def hyperparameters(value: Any) -> dict[str, Any]:
    """Those in a value of the hparams plugin, without credentials."""
    content = value.metadata.plugin_data.content
    limits.check("The config", len(content), MAX_CONFIG_BYTES, "bytes", "It is not read.")
    pairs = HParamsData.FromString(content).session_start_info.hparams
    config = to_json(dict(sorted({text(each.key): _setting(each.value) for each in pairs}.items())))
    return dict(Redactor(config).value(config))


def _setting(value: Any) -> object:
    if value.HasField("number_value"):
        # The file has doubles only, and a batch size should not read as 32.0.
        number = value.number_value
        return int(number) if number.is_integer() and abs(number) <= 2**53 else number
    if value.HasField("string_value"):
        return text(value.string_value)
    return value.bool_value if value.HasField("bool_value") else None


def _numbers(array: NDArray[Any], plugin: str) -> float | Encoded:
    is_real = array.dtype.kind != "c"
    if is_real and (array.size == 1 if plugin == SCALARS else not (plugin or array.ndim)):
        return float(array.item())
    if is_real and plugin == "histograms" and array.shape[1:] == (3,):
        _check_bins(len(array))
        return _histogram(np.append(array[:1, 0], array[:, 1]), array[:, 2])
    if is_real and plugin == "pr_curves" and array.shape[:-1] == (len(PR_CURVE_COLUMNS),):
        limits.check("The curve", array.size, limits.MAX_CELLS, "cells", "It is not read.")
        thresholds = np.linspace(0, 1, array.shape[1])
        return _table(
            {
                "threshold": thresholds,
                **dict(zip(PR_CURVE_COLUMNS, array.astype(float), strict=True)),
            }
        )
    return media.encode_arrays({"tensor": array})


def _strings(array: NDArray[Any], tag: str, plugin: str) -> Iterator[tuple[str, Encoded]]:
    if plugin in ("images", "audio"):
        # Images follow their width and height. Each sound has a label beside it.
        files = array.ravel()[2:] if plugin == "images" else array.ravel()[::2]
        limits.check("The batch", len(files), limits.MAX_IMAGES, "files", "It is not read.")
        for number, data in enumerate(files):
            name = tag if len(files) == 1 else f"{tag}/{number}"
            yield name, _picture(data) if plugin == "images" else media.describe("audio", data)
        return
    name, size = tag.removesuffix("/text_summary"), sum(map(len, array.flat))
    limits.check("The text", size, 4 * limits.MAX_CHARACTERS, "bytes", "It is not read.")
    if array.size == 1 and (captured := media.capture(text(array.item()))):
        yield name, captured.encode()
    elif array.size:
        rows = array.reshape(math.prod(array.shape[:-1]), -1) if array.ndim > 1 else array[:, None]
        limits.check("The table", rows.shape[1], limits.MAX_COLUMNS, "columns", "It is not read.")
        yield name, _table({at: list(map(text, column)) for at, column in enumerate(rows.T)})


def _table(columns: dict[Any, Any]) -> Encoded:
    with signals.deferred():
        import pandas as pd

    return media.encode_table(pd.DataFrame(columns))


def _picture(data: bytes) -> Encoded:
    return media.describe("video" if data.startswith(b"GIF8") else "image", data)


def _old_histogram(histogram: Any) -> Encoded:
    """It has right edges only. An open end reaches as far as the values."""
    _check_bins(max(len(histogram.bucket), len(histogram.bucket_limit)))
    counts, edges = np.array(histogram.bucket[:]), np.array([-np.inf, *histogram.bucket_limit])
    totals = {name: getattr(histogram, name) for name in _TOTALS}
    if not len(filled := np.flatnonzero(counts)):
        return _histogram(counts[:0], counts[:0], **totals)
    edges, counts = edges[filled[0] : filled[-1] + 2], counts[filled[0] : filled[-1] + 1]
    inner = edges[is_closed := np.abs(edges) < np.finfo(float).max]
    low, high = np.fmin.reduce([histogram.min, *inner]), np.fmax.reduce([histogram.max, *inner])
    ends = np.where(edges < 0, low, high)
    return _histogram(np.where(is_closed, edges, ends), counts, **totals)


def _histogram(edges: NDArray[Any], counts: NDArray[Any], **totals: Any) -> Encoded:
    if not len(counts):
        edges, counts = np.zeros(2), np.zeros(1)
    return media.encode_histogram(edges, counts, **totals)


def _check_bins(count: int) -> None:
    limits.check("The histogram", count, limits.MAX_HISTOGRAM_BINS, "bins", "It is not read.")
