"""A CRC-32 for each 4 KiB of a run file, checked before HDF5 sees the bytes.

That covers HDF5's own structures as well as the data, and a CRC-32 of so few bytes also tells
which bit it was, if only one has flipped. The checksums lie in the dataset `checksums`. The `Seal`
follows HDF5's last byte, says where that table is, and holds the checksums of the table's own
blocks. Any other program that edits the file cuts the seal off, so its edit is not taken for
damage.
"""

import functools
import itertools
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nbmonitor.store.journal import BLOCK, Change, Overlay, blocks_of, near_each_other
from nbmonitor.store.tables import DamageError, File, use

Read = Callable[[int, int], bytes | bytearray]

_TABLE = "checksums"
_CRC = np.dtype("<u4")
_ENTRY = struct.Struct("<I")
_PER_BLOCK = BLOCK // _CRC.itemsize
_MAGIC = b"NBMSEAL1"
_HEAD = struct.Struct("<8sQI")  # Magic, the table's offset, its number of blocks.
_FOOT = struct.Struct("<QI")  # The seal's own offset, CRC-32 of the seal up to here.
_POLYNOMIAL = 0xEDB88320
_MOST_CACHED_BLOCKS = 1024
_LONGEST_GAP = 8


@dataclass(frozen=True)
class Seal:
    """Stands after `size` bytes of HDF5. `roots` has a checksum for each block of the table."""

    size: int
    table: int
    roots: tuple[int, ...]

    @functools.cached_property
    def packed(self) -> bytes:
        data = _HEAD.pack(_MAGIC, self.table, len(self.roots))
        data += np.array(self.roots, _CRC).tobytes() + self.size.to_bytes(8, "little")
        return data + zlib.crc32(data).to_bytes(4, "little")

    @property
    def end(self) -> int:
        """The size of the whole file."""
        return self.size + len(self.packed)

    @property
    def table_blocks(self) -> range:
        return range(self.table // BLOCK, self.table // BLOCK + len(self.roots))


def seal_at(read: Read, offset: int, file_size: int) -> Seal | None:
    """The seal at `offset`, if a whole one is there."""
    length = _seal_length(read, offset, file_size)
    if length is None or offset + length > file_size:
        return None
    data = bytes(read(offset, length))
    if len(data) < length:
        return None
    roots = np.frombuffer(data[_HEAD.size : -_FOOT.size], _CRC)
    seal = Seal(offset, _HEAD.unpack_from(data)[1], tuple(roots.tolist()))
    return seal if seal.packed == data else None


def last_seal(read: Read, file_size: int) -> Seal | None:
    """The seal that the file ends with, if it does."""
    seal = seal_at(read, _offset_in_foot(read, file_size), file_size)
    return seal if seal and seal.end == file_size else None


def whole_size(read: Read, offset: int, file_size: int) -> int:
    """How long the file should be: beyond `offset` if it breaks off inside a seal there."""
    length = _seal_length(read, offset, file_size)
    return (
        offset if length is None or _offset_in_foot(read, file_size) == offset else offset + length
    )


def _seal_length(read: Read, offset: int, file_size: int) -> int | None:
    head = read(offset, _HEAD.size) if offset + _HEAD.size <= file_size else b""
    if len(head) < _HEAD.size or not head.startswith(_MAGIC):
        return None
    return int(_HEAD.size + _HEAD.unpack(head)[2] * _CRC.itemsize + _FOOT.size)


def _offset_in_foot(read: Read, file_size: int) -> int:
    return int.from_bytes(read(max(file_size - _FOOT.size, 0), min(file_size, 8)), "little")


def checked(read: Read, seal: Seal | None, size: int) -> Overlay:
    """The HDF5 part of a file of `size` bytes. Under a seal, reads are checked and mended."""
    if seal is None:
        return Overlay(read, Change(size, size))
    return Overlay(_CheckedBlocks(read, seal).read, Change(seal.size, seal.size))


class _CheckedBlocks:
    def __init__(self, read: Read, seal: Seal) -> None:
        self._read, self._seal, self._table_blocks = read, seal, seal.table_blocks
        # HDF5 reads its structures in many small pieces.
        self._cache: dict[int, bytes] = {}

    def read(self, offset: int, length: int) -> bytes | bytearray:
        blocks, start = blocks_of(offset, offset + length), offset % BLOCK
        data = b"".join(map(self._cached, blocks)) if length < BLOCK else self._load(blocks)
        return data[start : start + length]

    def _cached(self, block: int) -> bytes:
        if block not in self._cache:
            if len(self._cache) >= _MOST_CACHED_BLOCKS:
                self._cache.clear()
            self._cache[block] = self._load(range(block, block + 1))
        return self._cache[block]

    def _load(self, blocks: range) -> bytes:
        data = _padded(self._read, blocks, self._seal.size)
        view = memoryview(data)
        for start, block in zip(range(0, len(data), BLOCK), blocks, strict=True):
            if difference := zlib.crc32(view[start : start + BLOCK]) ^ self._checksum(block):
                if (bit := _bit_by_difference().get(difference)) is None:
                    raise DamageError(f"the bytes from {block * BLOCK:,} on fail their checksum")
                mended = bytearray(data)
                mended[start + bit // 8] ^= 1 << bit % 8
                data = bytes(mended)
        return data

    def _checksum(self, block: int) -> int:
        if block in self._table_blocks:
            return self._seal.roots[block - self._table_blocks.start]
        page, place = divmod(block, _PER_BLOCK)
        entries = self._cached(self._table_blocks[page])
        checksum: int = _ENTRY.unpack_from(entries, place * _ENTRY.size)[0]
        return checksum


@functools.cache
def _bit_by_difference() -> dict[int, int]:
    """For each bit of a block, what flipping it changes in the block's CRC-32."""
    bits, difference = {}, 1
    for bit in reversed(range(8 * BLOCK)):
        difference = (difference >> 1) ^ (_POLYNOMIAL if difference & 1 else 0)
        bits[difference] = bit
    return bits


def _padded(read: Read, blocks: range, size: int) -> bytes:
    start, length = blocks.start * BLOCK, len(blocks) * BLOCK
    return bytes(read(start, min(length, size - start))).ljust(length, b"\0")


def reseal(overlay: Overlay, old: Seal | None, read: Read) -> Seal:
    """Bring the table up to date with what was written to `overlay`, and return the new seal.

    `read` gives the bytes below the overlay, unchecked.
    """
    table, roots = (old.table, list(old.roots)) if old else (0, [])
    if overlay.size > len(roots) * _PER_BLOCK * BLOCK:
        table, roots = _larger_table(overlay, old)
    own = range(table // BLOCK, table // BLOCK + len(roots))
    every = blocks_of(0, overlay.size)
    written = overlay.written_blocks() if old else every
    changed = [block for block in written if block in every and block not in own]
    whole_blocks = min(old.size, overlay.size) // BLOCK if old else 0
    for page, blocks in itertools.groupby(changed, lambda block: block // _PER_BLOCK):
        _update_page(overlay, own[page], list(blocks), read, whole_blocks)
    for block in overlay.written_blocks():
        if block in own:
            roots[block - own.start] = zlib.crc32(_block(overlay, block))
    return Seal(overlay.size, table, tuple(roots))


def _update_page(
    overlay: Overlay, page: int, blocks: list[int], read: Read, whole_blocks: int
) -> None:
    """Renew the entries of `blocks`, which all lie in the block `page` of the table."""
    entries = np.frombuffer(_block(overlay, page), _CRC).copy()
    places = [block % _PER_BLOCK for block in blocks]
    checksums = []
    for block, before in zip(blocks, entries[places].tolist(), strict=True):
        # A commit may change thousands. Those that prove sound skip the layers that mend.
        if block < whole_blocks and zlib.crc32(below := read(block * BLOCK, BLOCK)) == before:
            checksums.append(zlib.crc32(overlay.patched_block(block, below)))
        else:
            checksums.append(zlib.crc32(_block(overlay, block)))
    entries[places] = checksums
    # One write for neighbours is cheaper than one for each.
    for group in near_each_other(places, _LONGEST_GAP):
        start = page * BLOCK + group[0] * _CRC.itemsize
        overlay.write_at(start, entries[group[0] : group[-1] + 1].tobytes())


def _block(overlay: Overlay, number: int) -> bytes:
    return _padded(overlay.read_at, range(number, number + 1), overlay.size)


def _larger_table(overlay: Overlay, old: Seal | None) -> tuple[int, list[int]]:
    """Room for twice the file, so that copying the table costs each byte of the run little."""
    length = 2 * overlay.size // (_PER_BLOCK * BLOCK) + 1
    entries = np.zeros(length * _PER_BLOCK, _CRC)
    if old is not None:
        earlier = np.frombuffer(overlay.read_at(old.table, len(old.roots) * BLOCK), _CRC)
        entries[: len(earlier)] = earlier
        entries[old.table_blocks] = old.roots

    def create(file: File) -> int:
        if file.dataset(_TABLE) is not None:
            del file.root[_TABLE]
        return int(file.root.create_dataset(_TABLE, data=entries).id.get_offset())

    offset = use(overlay, "r+", create)
    if offset % BLOCK:
        raise DamageError("its table of checksums does not start at a block")
    return offset, [0] * length
