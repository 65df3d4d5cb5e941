"""The tables of logged pictures, sounds, texts and the like, in the order of their writing."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmonitor.records import MAX_MEDIA_BYTES, Floats, Ints, Media
from nbmonitor.store.name_table import NameTable
from nbmonitor.store.tables import DamageError, File, Hdf5Table, TableType

# An item is its details, as JSON, from `start` to `data`, and then its bytes up to `end`.
_INDEX = TableType(
    [
        ("step", "<i8"),
        ("time", "<f8"),
        ("start", "<i8"),
        ("data", "<i8"),
        ("end", "<i8"),
        ("name", "<i4"),
        ("resume", "<i4"),
        ("own_steps", "u1"),
        ("kind", "S15"),
    ],
    (256,),
)
_BYTES = TableType("u1", (1 << 16,))

# Of steps, times and whether each is at a step of the user's own: which are chosen.
Chooser = Callable[[Ints, Floats, NDArray[np.bool_]], NDArray[np.bool_]]


class MediaIndex(NamedTuple):
    """Where one name's items are. `rows` are what `RunReader.media` takes, and never change."""

    rows: Ints
    steps: Ints
    times: Floats
    kinds: NDArray[np.str_]
    sizes: Ints


class MediaTables:
    """An item never moves: a resume marks it, and a later one at its step hides it."""

    def __init__(self, file: File) -> None:
        self._names = NameTable(file, "media/names")
        self._index = Hdf5Table(file, "media/index", _INDEX)
        self._bytes = Hdf5Table(file, "media/bytes", _BYTES)

    def __len__(self) -> int:
        return len(self._index)

    @property
    def names(self) -> tuple[str, ...]:
        return self._names.names

    def add(self, records: Sequence[tuple[Media, bytes]]) -> None:
        """Append items, each with its details as JSON."""
        self._names.add(record.name for record, _ in records)
        numbers = {name: number for number, name in enumerate(self.names)}
        rows: list[tuple[Any, ...]] = []
        first = end = len(self._bytes)
        for record, details in records:
            place = end, end + len(details), end + len(details) + len(record.data)
            about = numbers[record.name], 0, record.own_steps, record.kind.encode("ascii")
            rows.append((record.step, record.time, *place, *about))
            end = place[-1]
        parts = b"".join(part for record, details in records for part in (details, record.data))
        self._bytes.write((first,), np.frombuffer(parts, "u1"))
        self._index.write((len(self._index),), np.array(rows, _INDEX.dtype))

    def index(self, first_row: int, *, superseded: bool) -> dict[str, MediaIndex]:
        """By name and in step order, the items from `first_row` on that stand, or the others."""
        table, names = self._index.tail(first_row), self.names
        if ((table["name"] < 0) | (table["name"] >= len(names))).any():
            raise DamageError("the index of the media does not fit their names")
        is_kept = table["resume"] == 0
        order = np.lexsort((is_kept, table["step"], table["name"]))
        table, stands = table[order], is_kept[order]
        stands[:-1] &= (np.diff(table["name"]) != 0) | (np.diff(table["step"]) != 0)
        table, rows = table[stands != superseded], first_row + order[stands != superseded]
        numbers, starts = np.unique(table["name"], return_index=True)
        parts = zip(np.split(rows, starts[1:]), np.split(table, starts[1:]), strict=True)
        return {
            names[number]: MediaIndex(
                at, its["step"], its["time"], its["kind"].astype(str), its["end"] - its["data"]
            )
            for number, (at, its) in zip(numbers.tolist(), parts, strict=False)
        }

    def item(self, row: int) -> Media:
        (fields,) = self._index.read(range(row, row + 1)).tolist()
        step, time, start, data, end, name, _, own_steps, kind = fields
        if not 0 <= start <= data <= end <= start + 2 * MAX_MEDIA_BYTES:
            raise DamageError("the index of the media does not fit their bytes")
        details = json.loads(self._bytes.read(range(start, data)).tobytes())
        if not isinstance(details, dict):
            raise DamageError("the details of a media item are not a JSON object")
        content = self._bytes.read(range(data, end)).tobytes()
        return Media(self.names[name], step, time, kind.decode(), content, details, bool(own_steps))

    def set_aside(self, choose: Chooser, resume: int, prefix: str = "") -> bool:
        """Mark items as superseded by the resume of this number. Returns whether any were."""
        table = self._index.read()
        chosen = choose(table["step"], table["time"], table["own_steps"] != 0)
        named = [number for number, name in enumerate(self.names) if name.startswith(prefix)]
        rows = np.flatnonzero(chosen & np.isin(table["name"], named) & (table["resume"] == 0))
        if len(rows):
            table["resume"][rows] = resume
            self._index.write((int(rows[0]),), table[rows[0] :])
        return bool(len(rows))
