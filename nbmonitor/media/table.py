"""DataFrames, kept as JSON with their dtypes."""

import contextlib
import json
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from nbmonitor.media import limits
from nbmonitor.media.cells import CellWriter, read_cell
from nbmonitor.media.encoded import Captured, Encoded
from nbmonitor.records import Media


def capture_table(frame: Any) -> Captured:
    """A copy of a DataFrame or a Series, if it is within the limits."""
    if isinstance(frame, pd.Series):
        frame = frame.to_frame()
    rows, columns = frame.shape
    limits.check("The table", columns, limits.MAX_COLUMNS, "columns", "Log fewer columns.")
    cells = CellWriter(rows * max(columns, 1))
    table = {
        "columns": _copy_index(frame.columns, cells),
        "index": _copy_index(frame.index, cells),
        "data": [_copy_vector(column, cells) for _, column in frame.items()],
    }
    size = 16 * (cells.cells + rows) + cells.characters
    return Captured(size, partial(_encode, table, {"rows": rows, "columns": columns}))


def decode_table(record: Media) -> pd.DataFrame:
    """The DataFrame, with its index and dtypes."""
    most = 2 * limits.MAX_CELLS + limits.MAX_CHARACTERS
    limits.check("The table", record.data.count(b","), most, "commas", "It is not read.")
    table = json.loads(record.data)
    CellWriter(sum(len(vector["values"]) for vector in table["data"]))
    limits.check("The table", len(table["data"]), limits.MAX_COLUMNS, "columns", "It is not read.")
    index = _read_index(table["index"])
    columns = {place: _read_vector(vector) for place, vector in enumerate(table["data"])}
    frame = pd.DataFrame(columns) if columns else pd.DataFrame(index=range(len(index)))
    frame.index, frame.columns = index, _read_index(table["columns"])
    return frame


def _copy_index(index: Any, cells: CellWriter) -> list[dict[str, Any]]:
    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    return [
        {"name": cells.write(level.name), **_copy_vector(level, cells)}
        | ({"freq": level.freqstr} if level.dtype.kind in "mM" and level.freq else {})
        for level in levels
    ]


def _copy_vector(vector: Any, cells: CellWriter) -> dict[str, Any]:
    dtype = vector.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return {
            "dtype": "category",
            "categories": _copy_vector(dtype.categories, cells),
            "ordered": bool(dtype.ordered),
            "values": vector.array.codes.copy(),
        }
    if dtype.kind in "biufcmM":
        return {"dtype": str(dtype), "values": vector.array.copy()}
    # A copy of the array would share its objects, which may change.
    return {"dtype": str(dtype), "values": [cells.write(value) for value in vector.tolist()]}


def _encode(table: dict[str, Any], details: dict[str, Any]) -> Encoded:
    def plain(array: Any) -> list[Any]:
        # Numbers and times were counted as cells already.
        return [CellWriter(0).write(value) if slow(value) else value for value in array.tolist()]

    def slow(value: Any) -> bool:
        return not (type(value) in (int, float) and abs(value) <= 2**53)

    text = json.dumps(table, default=plain, ensure_ascii=False, separators=(",", ":"))
    # A lone surrogate becomes JSON's own escape for it.
    data = text.encode(errors="backslashreplace")
    limits.check_bytes("The table", len(data))
    return Encoded("table", data, details)


def _read_index(levels: list[dict[str, Any]]) -> Any:
    names = [read_cell(level["name"]) for level in levels]
    vectors = [_read_vector(level) for level in levels]
    if len(levels) > 1:
        return pd.MultiIndex.from_arrays(vectors, names=names)
    index: Any = pd.Index(vectors[0], dtype=vectors[0].dtype, tupleize_cols=False)
    index.name = names[0]
    if "freq" in levels[0]:
        # Versions of pandas spell these differently.
        with contextlib.suppress(ValueError):
            index.freq = levels[0]["freq"]
    return index


def _read_vector(vector: dict[str, Any]) -> Any:
    if vector["dtype"] == "category":
        categories = _read_index([{"name": None, **vector["categories"]}])
        return pd.Series(pd.Categorical.from_codes(vector["values"], categories, vector["ordered"]))
    values = pd.Series(read_cell(vector["values"]), dtype=object)
    # The dtype may be of a library that is not installed here.
    with contextlib.suppress(TypeError, ValueError, ImportError):
        dtype = pd.api.types.pandas_dtype(vector["dtype"])
        if not isinstance(dtype, np.dtype) or dtype.kind in "biufcmM":
            return pd.Series(values.tolist(), dtype=dtype)
    return values
