"""The records of an event file: a u64 length, its checksum, the data, and the data's checksum."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from nbmonitor.records import MAX_MEDIA_BYTES, Ints
from nbmonitor.store.disk import Handle

MAX_RECORD_BYTES = MAX_MEDIA_BYTES
_HEADER, _FRAME = 12, 16
_LENGTH = struct.Struct("<Q")
_BLOCK_BYTES = 1 << 19
# How far beyond damage the next record is looked for, and in what steps.
_SEARCH_BYTES, _WINDOW_BYTES = 1 << 26, 1 << 16


class Block(NamedTuple):
    """Sound records, each with its offset in the file. Reading goes on at `end`."""

    records: list[bytes]
    offsets: Ints
    end: int


class Damage(NamedTuple):
    """What is wrong at an offset. `end` is that offset too if nothing sound follows."""

    offset: int
    reason: str
    end: int


def read_records(
    handle: Handle, start: int, size: int, block_bytes: int = _BLOCK_BYTES
) -> Iterator[Block | Damage]:
    """What lies between two offsets. A last record that is cut off is left for later."""
    while size - start >= _HEADER:
        length = _length_at(handle, start)
        if length is not None and length <= MAX_RECORD_BYTES:
            wanted = min(max(block_bytes, length + _FRAME), size - start)
            if len(data := handle.read(start, wanted)) < length + _FRAME:
                return
            if (block := _sound_records(data, start)).records:
                yield block
                start = block.end
                continue
        damage = _damage_at(handle, start, length, size)
        yield damage
        if damage.end == start:
            return
        start = damage.end


def _sound_records(data: bytes, offset: int) -> Block:
    """Those at the start of `data`, up to the first that is damaged or cut off."""
    unpack, last, at, bounds = _LENGTH.unpack_from, len(data) - _FRAME, 0, [0]
    while at <= last:
        at += unpack(data, at)[0] + _FRAME
        bounds.append(at)
    if at > len(data):
        bounds.pop()
    edges = np.array(bounds)
    starts, ends = edges[:-1], edges[1:] - 4
    records = [data[a:b] for a, b in zip((starts + _HEADER).tolist(), ends.tolist(), strict=True)]
    is_sound = _are_headers(data, starts) & (
        _checksums(records) == _at_each_byte(data, "<u4")[ends]
    )
    count = len(records) if is_sound.all() else int(is_sound.argmin())
    return Block(records[:count], offset + starts[:count], offset + bounds[count])


def _damage_at(handle: Handle, start: int, length: int | None, size: int) -> Damage:
    reason = "A record is damaged"
    if length is not None:
        if length > MAX_RECORD_BYTES:
            reason = f"A record of {length:,} bytes is beyond the limit of {MAX_RECORD_BYTES:,}"
        end = start + length + _FRAME
        # If no header follows, the record was cut short, and the next one lies inside it.
        if end == size or (end < size and _length_at(handle, end) is not None):
            return Damage(start, reason, end)
    for at in range(start + 1, min(size - _HEADER + 1, start + _SEARCH_BYTES), _WINDOW_BYTES):
        data = handle.read(at, min(_WINDOW_BYTES + _HEADER, size - at))
        lengths = _at_each_byte(data[:-4], "<u8")
        places = np.flatnonzero((lengths > 0) & (lengths <= MAX_RECORD_BYTES))
        if len(found := places[_are_headers(data, places)]):
            return Damage(start, reason, at + int(found[0]))
    return Damage(start, f"{reason}, and no sound one was found after it", start)


def _length_at(handle: Handle, offset: int) -> int | None:
    """None unless a sound header is there."""
    header = handle.read(offset, _HEADER)
    is_sound = len(header) == _HEADER and _checksums([header[:8]]).tobytes() == header[8:]
    return _LENGTH.unpack_from(header)[0] if is_sound else None


def _are_headers(data: bytes, places: Ints) -> NDArray[np.bool_]:
    lengths, which = np.unique(_at_each_byte(data, "<u8")[places], return_inverse=True)
    expected = _checksums(list(map(_LENGTH.pack, lengths.tolist())))[which]
    return np.asarray(expected == _at_each_byte(data, "<u4")[places + 8])


def _checksums(parts: Sequence[bytes]) -> NDArray[np.uint32]:
    """CRC-32C, masked as TensorFlow does."""
    plain = np.fromiter(map(google_crc32c.value, parts), np.uint32, len(parts))
    return (((plain >> 15) | (plain << 17)) + np.uint32(0xA282EAD8)).astype("<u4")


def _at_each_byte(data: bytes, dtype: str) -> NDArray[Any]:
    """The number that begins at each byte."""
    count = max(len(data) - np.dtype(dtype).itemsize + 1, 0)
    return np.ndarray((count,), dtype, data, strides=(1,))
