"""A table's cells as JSON values. What JSON lacks is an object with one key, its type."""

import datetime
import decimal
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from nbmonitor.media import limits
from nbmonitor.media.copies import copy_array, shape_of

_MAX_DEPTH = 20


class CellWriter:
    """Converts the cells of one table, and counts them and their text against the limits."""

    def __init__(self, cells: int) -> None:
        self.cells = self.characters = 0
        self.count_cells(cells)

    def count_cells(self, more: int) -> None:
        """Cells in lists count too."""
        self.cells += more
        limits.check("The table", self.cells, limits.MAX_CELLS, "cells", "Log fewer rows.")

    def count_text(self, more: int) -> None:
        """Add to the table's characters."""
        self.characters += more
        limit = limits.MAX_CHARACTERS
        limits.check("The table", self.characters, limit, "characters or more", "Log fewer rows.")

    def write(self, value: Any, depth: int = 0) -> Any:
        """One cell. A value of an unknown type becomes its text."""
        if isinstance(value, str):
            self.count_text(len(value))
            return value
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return value if abs(value) <= 2**53 else {"int": self.write(str(value))}
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": str(float(value))}
        if value is pd.NA or value is pd.NaT:
            return {"missing": "NA" if value is pd.NA else "NaT"}
        if isinstance(value, datetime.datetime | np.datetime64):
            return {"datetime": pd.Timestamp(value).isoformat()}
        if isinstance(value, datetime.timedelta | np.timedelta64):
            return {"timedelta": str(pd.Timedelta(value))}
        for name, kind in _AS_TEXT.items():
            if isinstance(value, kind):
                return {name: self.write(str(value))}
        if isinstance(value, bytes):
            return {"bytes": self.write(value.decode("latin-1"))}
        if isinstance(value, pd.Interval):
            return {"interval": self.write([value.left, value.right, value.closed])}
        if depth < _MAX_DEPTH and isinstance(value, list | tuple | dict):
            self.count_cells(len(value))
            if isinstance(value, dict):
                return {"dict": [self.write(list(item), depth + 1) for item in value.items()]}
            items = [self.write(item, depth + 1) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if depth < _MAX_DEPTH and hasattr(value, "dtype") and hasattr(value, "shape"):
            CellWriter(self.cells + math.prod(shape_of(value)))
            return self.write(copy_array(value).tolist(), depth + 1)
        return self.write(str(value))


def read_cell(cell: Any) -> Any:
    """The value that `CellWriter.write` was given."""
    if isinstance(cell, list):
        return [read_cell(item) for item in cell]
    if not isinstance(cell, dict):
        return cell
    ((kind, content),) = cell.items()
    return _READERS[kind](read_cell(content))


_AS_TEXT = {
    "date": datetime.date,
    "time": datetime.time,
    "complex": complex,
    "decimal": decimal.Decimal,
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "int": int,
    "float": float,
    "missing": {"NA": pd.NA, "NaT": pd.NaT}.__getitem__,
    "datetime": pd.Timestamp,
    "timedelta": pd.Timedelta,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "complex": complex,
    "decimal": decimal.Decimal,
    "bytes": lambda text: text.encode("latin-1"),
    "interval": lambda parts: pd.Interval(*parts),
    "tuple": tuple,
    "dict": dict,
}
