"""Appends to a series without HDF5, where the rows fit in its last chunk.

HDF5 would write the rows and the table's new length, and nothing else. Writing those same bytes
directly takes a fraction of the time that it needs to open the table.
"""

import functools
import operator
import struct
from collections.abc import Mapping

from h5py import h5d, h5o

from nbmonitor.store.journal import Overlay

# A version 1 object header, whose first message is a version 1 dataspace with one unlimited axis.
# Such a header has no checksum. A table with any other is left to HDF5.
_HEADER = struct.Struct("<B15xHH4x3B5xQq")
_FORM, _UNLIMITED = (1, 1, 24, 1, 1, 1), -1
_LENGTH, _LENGTH_OFFSET = struct.Struct("<Q"), 32
_USUAL_HEADER_SIZE = 272
_ROW_SIZE = 16  # A step and a value.

# A series' length and last step, the offset of its next row, how many more rows its chunk takes,
# and the offset of its header. The garbage collector soon ignores a plain tuple of numbers.
TableEnd = tuple[int, int, int, int, int]


def find_end(dataset: h5d.DatasetID, overlay: Overlay, last_step: int) -> TableEnd | None:
    """The end of a series whose last row HDF5 has just read. It holds only if `is_confirmed`.

    That read shows where the row is. Asked for a chunk's place, HDF5 goes through all the chunks.
    """
    offset, size = overlay.last_read
    storage, (length,) = dataset.get_create_plist(), dataset.shape
    room = -length % storage.get_chunk()[0]
    if not room or size != _ROW_SIZE or storage.get_nfilters():
        return None
    if _steps_of(1).unpack(overlay.read_at(offset, size)) != (last_step,):
        return None
    return length, last_step, offset + size, room, h5o.get_info(dataset).addr


def is_confirmed(overlay: Overlay, end: TableEnd) -> bool:
    """Whether HDF5, having closed the file, left the header in the form that we know."""
    length, *_, header = end
    return _HEADER.unpack(overlay.read_at(header, _HEADER.size)) == (*_FORM, length, _UNLIMITED)


def append(
    overlay: Overlay, ends: Mapping[str, TableEnd], rows: Mapping[str, bytearray]
) -> dict[str, TableEnd]:
    """By path, add the rows that fit and whose steps ascend. Returns the new ends of those."""
    moved, lengths = {}, {}
    for path, data in rows.items():
        if path not in ends:
            continue
        length, last_step, offset, room, header = ends[path]
        count = len(data) // _ROW_SIZE
        if count > room:
            continue
        steps = _steps_of(count).unpack(data)
        if all(map(operator.lt, (last_step, *steps), steps)):
            overlay.write_at(offset, data)
            moved[path] = length + count, steps[-1], offset + len(data), room - count, header
            lengths[header + _LENGTH_OFFSET] = length + count
    _write_lengths(overlay, lengths)
    return moved


def _write_lengths(overlay: Overlay, lengths: Mapping[int, int]) -> None:
    """By offset. Headers that follow each other take one write between them."""
    groups: list[list[int]] = []
    for offset in sorted(lengths):
        if not groups or offset - groups[-1][-1] > _USUAL_HEADER_SIZE:
            groups.append([])
        groups[-1].append(offset)
    for group in groups:
        start = group[0]
        data = bytearray(overlay.read_at(start, group[-1] - start + _LENGTH.size))
        for offset in group:
            _LENGTH.pack_into(data, offset - start, lengths[offset])
        overlay.write_at(start, data)


@functools.lru_cache(maxsize=64)
def _steps_of(count: int) -> struct.Struct:
    return struct.Struct("<" + "q8x" * count)
