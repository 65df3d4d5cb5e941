"""What `add_scalars` was given, which tensorboardX keeps for `export_scalars_to_json`."""

import contextlib
import math
from array import array
from typing import Any

import numpy as np


class ScalarGroups:
    """Time, step and value, packed, since most programs never ask for them."""

    def __init__(self) -> None:
        self._rows: dict[str, array[float]] = {}

    def add(self, name: str, time: Any, step: Any, value: Any) -> None:
        """Keep a point. The run reports one that is wrong."""
        with contextlib.suppress(Exception):
            number = value.item() if hasattr(value, "item") else np.asarray(value).item()
            row = array("d", (time, math.nan if step is None else step, number))
            self._rows.setdefault(name, array("d")).extend(row)

    def lists(self) -> dict[str, list[list[Any]]]:
        """`[time, step, value]` for each point of each name."""
        return {
            name: [
                [time, None if math.isnan(step) else int(step), value]
                for time, step, value in zip(rows[::3], rows[1::3], rows[2::3], strict=True)
            ]
            for name, rows in self._rows.items()
        }
