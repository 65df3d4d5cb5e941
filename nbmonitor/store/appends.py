"""Appends to a series without HDF5, where the rows fit in its last chunk.

HDF5 would write the rows and the table's new length, and nothing else. Writing those same bytes
directly takes a fraction of the time that it needs to open the table.
"""

import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from h5py import h5d, h5o
from numpy.typing import NDArray

from nbmonitor.store.journal import Overlay, near_each_other

# A version 1 object header, whose first message is a version 1 dataspace with one unlimited axis.
# Such a header has no checksum. A table with any other is left to HDF5.
_HEADER = struct.Struct("<B15xHH4x3B5xQq")
_FORM, _UNLIMITED = (1, 1, 24, 1, 1, 1), -1
_LENGTH, _LENGTH_OFFSET = struct.Struct("<Q"), 32
# Takes in the nodes of the group, which lie among the headers.
_LONGEST_GAP = 1_280
_ROW = struct.Struct("<q8x")  # A step and a value.


class TableEnd(NamedTuple):
    """`offset` is that of the next row, and `room` is how many more its chunk takes."""

    length: int
    last_step: int
    offset: int
    room: int
    header: int


class TableEnds:
    """By path, where series end. They are columns of one array, as there may be thousands."""

    def __init__(self) -> None:
        self._columns: dict[str, int] = {}
        # A series without room is left to HDF5. Column 0 stands for any that is unknown.
        self._ends = np.zeros((len(TableEnd._fields), 1), np.int64)

    def copy(self) -> "TableEnds":
        other = TableEnds()
        other._columns, other._ends = dict(self._columns), self._ends.copy()
        return other

    def update(self, ends: Mapping[str, TableEnd]) -> None:
        for path in ends:
            self._columns.setdefault(path, len(self._columns) + 1)
        if missing := len(self._columns) + 1 - self._ends.shape[1]:
            self._ends = np.pad(self._ends, ((0, 0), (0, missing)))
        for path, end in ends.items():
            self._ends[:, self._columns[path]] = end

    def pop(self, path: str) -> TableEnd | None:
        """Leave a series to HDF5 until the next `update`. Returns its end, if that was known."""
        column = self._columns.get(path, 0)
        end = TableEnd(*self._ends[:, column].tolist())
        self._ends[:, column] = 0
        return end if end.length else None

    def append(
        self, overlay: Overlay, paths: Sequence[str], rows: Sequence[bytearray]
    ) -> list[bool]:
        """Add each series' rows, if they fit and their steps ascend. Returns which did."""
        columns = np.array([self._columns.get(path, 0) for path in paths])
        length, last_step, offset, room, header = self._ends[:, columns]
        counts = np.array(list(map(len, rows))) // _ROW.size
        stops = np.cumsum(counts)
        steps = np.frombuffer(b"".join(rows), "<i8")[::2]
        earlier = np.roll(steps, 1)
        earlier[stops - counts] = last_step
        fit = (counts <= room) & np.logical_and.reduceat(earlier < steps, stops - counts)
        moved = (
            length + counts,
            steps[stops - 1],
            offset + counts * _ROW.size,
            room - counts,
            header,
        )
        self._ends[:, columns[fit]] = np.array(moved)[:, fit]
        done: list[bool] = fit.tolist()
        overlay.write_all(itertools.compress(zip(offset.tolist(), rows, strict=True), done))
        _write_lengths(overlay, header[fit] + _LENGTH_OFFSET, (length + counts)[fit])
        return done


def find_end(dataset: h5d.DatasetID, overlay: Overlay, last_step: int) -> TableEnd | None:
    """The end of a series whose last row HDF5 has just read. It holds only if `is_confirmed`.

    That read shows where the row is. Asked for a chunk's place, HDF5 goes through all the chunks.
    """
    offset, size = overlay.last_read
    storage, (length,) = dataset.get_create_plist(), dataset.shape
    room = -length % storage.get_chunk()[0]
    if not room or size != _ROW.size or storage.get_nfilters():
        return None
    if _ROW.unpack(overlay.read_at(offset, size)) != (last_step,):
        return None
    return TableEnd(length, last_step, offset + size, room, h5o.get_info(dataset).addr)


def is_confirmed(overlay: Overlay, end: TableEnd) -> bool:
    """Whether HDF5, having closed the file, left the header in the form that we know."""
    header = overlay.read_at(end.header, _HEADER.size)
    return _HEADER.unpack(header) == (*_FORM, end.length, _UNLIMITED)


def _write_lengths(
    overlay: Overlay, offsets: NDArray[np.int64], lengths: NDArray[np.int64]
) -> None:
    """Headers that lie near each other take one write between them."""
    length_at = dict(zip(offsets.tolist(), lengths.tolist(), strict=True))
    for group in near_each_other(sorted(length_at), _LONGEST_GAP):
        start = group[0]
        data = bytearray(overlay.read_at(start, group[-1] - start + _LENGTH.size))
        for offset in group:
            _LENGTH.pack_into(data, offset - start, length_at[offset])
        overlay.write_at(start, data)
