"""The journal, which makes a set of writes to a file atomic.

HDF5 writes to an `Overlay` in memory, so it never meets a full disk or a kill. The resulting
`Change` is appended to the file as a journal, which is the commit, and then applied in place.
"""

import os
import struct
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from nbmonitor.store.disk import Handle

Patch = tuple[int, bytes | bytearray]

BLOCK = 4096

_MAGIC = b"NBMJRNL1"
_PATCH_HEADER = struct.Struct("<QQ")  # Offset, length.
_EXTENT = struct.Struct("<QQQ")  # Start of the new bytes, start of the patches, final file size.
_SEAL = struct.Struct("<I8s")  # CRC-32 from the start of the new bytes up to here, magic.
_TRAILER_SIZE = _EXTENT.size + _SEAL.size


@dataclass(frozen=True)
class Change:
    """Turns a file of `start` bytes into one of `size`: add `tail`, and overwrite `patches`."""

    start: int
    size: int
    tail: bytes | bytearray = b""
    patches: tuple[Patch, ...] = ()


def commit(handle: Handle, change: Change) -> None:
    """Append `change`. Once this returns, it survives a crash."""
    data = bytearray(change.tail)
    for offset, patch in change.patches:
        data += _PATCH_HEADER.pack(offset, len(patch)) + patch
    data += _EXTENT.pack(change.start, change.start + len(change.tail), change.size)
    data += _SEAL.pack(zlib.crc32(data), _MAGIC)
    handle.write(change.start, data)
    handle.sync()


def apply(handle: Handle, change: Change) -> None:
    """Carry out a committed change and remove its journal. Safe to repeat."""
    for offset, patch in change.patches:
        handle.write(offset, patch)
    if change.patches:
        handle.sync()
    handle.truncate(change.size)


def find(handle: Handle) -> Change | None:
    """The change that is committed and perhaps not yet applied, if there is one."""
    trailer_start = handle.size() - _TRAILER_SIZE
    trailer = handle.read(max(trailer_start, 0), _TRAILER_SIZE)
    if len(trailer) < _TRAILER_SIZE or not trailer.endswith(_MAGIC):
        return None
    start, patches_start, size = _EXTENT.unpack_from(trailer)
    if not start <= patches_start <= trailer_start or size > patches_start:
        return None
    body = handle.read(start, trailer_start - start)
    checksum, _ = _SEAL.unpack_from(trailer, _EXTENT.size)
    if zlib.crc32(trailer[: _EXTENT.size], zlib.crc32(body)) != checksum:
        return None
    patches = []
    position = patches_start - start
    while position + _PATCH_HEADER.size <= len(body):
        offset, length = _PATCH_HEADER.unpack_from(body, position)
        position += _PATCH_HEADER.size + length
        if offset + length > start or position > len(body):
            return None
        patches.append((offset, body[position - length : position]))
    return Change(start, size, body[: patches_start - start], tuple(patches))


class Overlay:
    """A file object that reads through to `read(offset, length)`, and keeps writes in memory."""

    def __init__(self, read: Callable[[int, int], bytes | bytearray], change: Change) -> None:
        self.size = change.size
        # Kept because h5py may wrap or swallow what a file object raises. Later reads raise it.
        self.failure: BaseException | None = None
        # The offset and length of what HDF5 has read last.
        self.last_read = (0, 0)
        self._read_below = read
        self._start = change.start
        self._tail = bytearray(change.tail)
        self._position = 0
        self._patches: list[Patch] = []
        # Each block's part of them. Thousands of lists would bring on a full garbage collection
        # every few commits.
        self._patches_by_block: dict[int, tuple[Patch, ...]] = {}
        self._first_metadata: int | None = None
        for offset, patch in change.patches:
            self._overwrite(offset, patch)

    def read_at(self, offset: int, length: int) -> bytes | bytearray:
        end = offset + length
        if end > self._start:
            below = self.read_at(offset, self._start - offset) if offset < self._start else b""
            above = self._tail[max(offset - self._start, 0) : end - self._start]
            return (below + above).ljust(length, b"\0")
        if not self._patches:
            return self._read_below(offset, length)
        data = bytearray(self._read_below(offset, length))
        for block in blocks_of(offset, end):
            for start, patch in self._patches_by_block.get(block, ()):
                low, high = max(start, offset), min(start + len(patch), end)
                if low < high:
                    data[low - offset : high - offset] = patch[low - start : high - start]
        return data

    def patched_block(self, number: int, below: bytes | bytearray) -> bytearray:
        """What a whole block has become, given its bytes `below`."""
        data = bytearray(below)
        for offset, patch in self._patches_by_block.get(number, ()):
            start = offset % BLOCK
            data[start : start + len(patch)] = patch
        return data

    def write_at(self, offset: int, data: bytes | bytearray) -> None:
        below = min(max(self._start - offset, 0), len(data))
        if below:
            self._overwrite(offset, bytes(data[:below]))
        if below < len(data):
            start = offset + below - self._start
            self._tail += bytes(max(start - len(self._tail), 0))
            self._tail[start : start + len(data) - below] = memoryview(data)[below:]
        self.size = max(self.size, offset + len(data))

    def write_all(self, patches: Iterable[Patch]) -> None:
        """`write_at` for thousands, most of which lie in one block that the file already has."""
        by_block, whole_blocks = self._patches_by_block, min(self._start, self.size) // BLOCK
        for patch in patches:
            block, start = divmod(patch[0], BLOCK)
            if block < whole_blocks and start + len(patch[1]) <= BLOCK and block not in by_block:
                self._patches.append(patch)
                by_block[block] = (patch,)
            else:
                self.write_at(*patch)

    def written_blocks(self) -> list[int]:
        """The blocks that differ from those below, in their bytes or in where they end."""
        moved = (
            blocks_of(min(self._start, self.size), self.size) if self.size != self._start else ()
        )
        return sorted({*self._patches_by_block, *moved})

    def expect_metadata(self) -> None:
        """Note that the raw data is all written, and that HDF5 is about to close the file."""
        if self._first_metadata is None:
            self._first_metadata = len(self._patches)

    def change(self) -> Change:
        """What has been written."""
        growth = max(self.size - self._start, 0)
        del self._tail[growth:]
        self._tail += bytes(growth - len(self._tail))
        first = len(self._patches) if self._first_metadata is None else self._first_metadata
        patches = _in_order(self._patches[:first], self._patches[first:])
        return Change(self._start, self.size, self._tail, patches)

    def _overwrite(self, offset: int, data: bytes | bytearray) -> None:
        self._patches.append((offset, data))
        for block in blocks_of(offset, offset + len(data)):
            start = max(offset, block * BLOCK)
            part = start, data[start - offset : (block + 1) * BLOCK - offset]
            self._patches_by_block[block] = (*self._patches_by_block.get(block, ()), part)

    # What h5py calls.

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self.size if whence == os.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, length: int) -> bytes:
        return bytes(self.read_at(self._position, length))

    def readinto(self, buffer: memoryview) -> int:
        if self.failure is not None:
            raise self.failure
        try:
            data = self.read_at(self._position, len(buffer))
        except BaseException as error:
            self.failure = error
            raise
        memoryview(buffer).cast("B")[:] = data
        self.last_read = (self._position, len(data))
        return len(data)

    def write(self, buffer: memoryview) -> int:
        data = bytes(buffer)
        self.write_at(self._position, data)
        return len(data)

    def truncate(self, size: int) -> int:
        self.size = size
        return size

    def flush(self) -> None:
        pass


def blocks_of(start: int, end: int) -> range:
    """The numbers of the blocks that the bytes from `start` up to `end` lie in."""
    return range(start // BLOCK, (end - 1) // BLOCK + 1)


def near_each_other(offsets: Iterable[int], longest_gap: int) -> list[list[int]]:
    """Ascending offsets, in groups of neighbours."""
    groups: list[list[int]] = []
    last = None
    for offset in offsets:
        if last is None or offset - last > longest_gap:
            groups.append([])
        groups[-1].append(last := offset)
    return groups


def _in_order(raw: list[Patch], metadata: list[Patch]) -> tuple[Patch, ...]:
    """The superblock, the raw data, and then each thing before what points to it.

    Plain h5py knows nothing of the journal, and meets the fewest bad moments in that order.
    """
    latest = {(offset, len(data)): (offset, data) for offset, data in metadata}
    if any(a + length > b for (a, length), (b, _) in pairwise(sorted(latest))):
        return (*raw, *metadata)
    if superblock := [patch for patch in latest.values() if not patch[0]]:
        raw = [patch for patch in raw if patch[0]]
    others = sorted((patch for patch in latest.values() if patch[0]), key=lambda p: _rank(p[1]))
    return (*superblock, *raw, *others)


# A chunk B-tree has up to 256 levels, and parents go first.
_CHUNK_TREE_LEAF, _HEAP, _GROUP_TREE, _SYMBOLS, _HEADER = range(255, 260)


def _rank(metadata: bytes | bytearray) -> int:
    if metadata.startswith(b"TREE\x01"):
        return _CHUNK_TREE_LEAF - metadata[5]
    ranks = {b"HEAP": _HEAP, b"TREE": _GROUP_TREE, b"SNOD": _SYMBOLS}
    return ranks.get(bytes(metadata[:4]), _HEADER)
