"""Growable HDF5 datasets over an `Overlay`. Nothing outside the file is ever opened.

This uses h5py's low-level interface, which costs a flush a fraction of the usual one's time.
"""

import bisect
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import unquote

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5s, h5t, h5z
from numpy.typing import DTypeLike, NDArray

from nbmonitor.store import appends, hdf5_access
from nbmonitor.store.appends import TableEnd, TableEnds
from nbmonitor.store.journal import BLOCK, Overlay

Rows = NDArray[Any]
T = TypeVar("T")

# Any other filter would make HDF5 search for a plug-in and load it.
_BUILT_IN_FILTERS = (h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32)
_BEST_COMPRESSION = 1_100  # Deflate cannot do better than 1,032 to 1.
# Without a chunk cache, an append writes the new rows rather than their whole chunk. Aligned, a
# chunk shares no block, so damage to one series' data fails the checksums of no other.
_WRITING = {
    "libver": "earliest",
    "rdcc_nbytes": 0,
    "alignment_threshold": BLOCK,
    "alignment_interval": BLOCK,
}


class DamageError(Exception):
    """The file's contents break the format."""


class TableType:
    """What a table holds, and how a new one is stored."""

    def __init__(self, dtype: DTypeLike, chunks: tuple[int, ...], **options: Any) -> None:
        self.dtype = np.dtype(dtype)
        self.hdf5_type = h5t.py_create(self.dtype)
        self.chunks = chunks
        self.options = options


@dataclass
class Written:
    """By path, what a file's writer knows of the tables from its own earlier commits."""

    # These need no checking, and nor do the links that lead to them.
    sound: set[str] = field(default_factory=set)
    # These need no reading.
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # These need no searching. For a table that has an end, the step is brought up to date when it
    # is opened.
    last_steps: dict[str, int] = field(default_factory=dict)
    # These need not even be opened.
    ends: TableEnds = field(default_factory=TableEnds)

    def copy(self) -> "Written":
        return Written(set(self.sound), dict(self.labels), dict(self.last_steps), self.ends.copy())


class File:
    """An open HDF5 file, whose objects are reached through hard links only."""

    def __init__(self, root: h5py.File, overlay: Overlay, written: Written) -> None:
        self.root = root
        self.size = overlay.size
        self.sound, self.labels, self.last_steps = written.sound, written.labels, written.last_steps
        self._overlay, self._ends = overlay, written.ends
        self._new_ends: dict[str, TableEnd] = {}
        # The path of what is being read, for an error to name.
        self.part = ""
        self._groups = {"": h5g.open(root.id, b"/")}

    def names(self, path: str) -> list[str]:
        """The members of a group, or none if it is missing."""
        found: list[bytes] = []
        self.part = path
        if (group := self._group(path)) is not None:
            group.links.iterate(found.append)
        return [name.decode() for name in found]

    def dataset(self, path: str) -> h5d.DatasetID | None:
        self.part = path
        # From here on HDF5 may change the table, or have its header in a cache.
        if end := self._ends.pop(path):
            self.last_steps[path] = end.last_step
        self._new_ends.pop(path, None)
        if path in self.sound:
            return h5d.open(self._groups[""], path.encode())
        parent, _, name = path.rpartition("/")
        if (group := self._group(parent)) is None or not _has(group, name):
            return None
        return h5d.open(group, name.encode())

    def append(self, paths: Sequence[str], rows: Sequence[bytearray]) -> list[bool]:
        """Add rows to series by the short way. Returns, for each, whether that could be done."""
        return self._ends.append(self._overlay, paths, rows) if paths else []

    def note_end(self, path: str, dataset: h5d.DatasetID) -> None:
        """This series' last row has just been read, and later commits may `append` to it."""
        if end := appends.find_end(dataset, self._overlay, self.last_steps[path]):
            self._new_ends[path] = end

    def confirm_ends(self) -> None:
        """Once HDF5 has closed the file."""
        ends, overlay = self._new_ends.items(), self._overlay
        self._ends.update({path: end for path, end in ends if appends.is_confirmed(overlay, end)})

    def _group(self, path: str) -> h5g.GroupID | None:
        if path not in self._groups:
            parent, _, name = path.rpartition("/")
            above = self._group(parent)
            if above is None or not _has(above, name):
                return None
            self._groups[path] = h5g.open(above, name.encode())
        return self._groups[path]


def _has(group: h5g.GroupID, name: str) -> bool:
    if not group.links.exists(name.encode()):
        return False
    if group.links.get_info(name.encode()).type != h5l.TYPE_HARD:
        raise DamageError(f"{name!r} is a link to somewhere else, which is not followed")
    return True


def use(
    overlay: Overlay,
    mode: str,
    action: Callable[[File], T],
    written: Written | None = None,
) -> T:
    """Run `action` on the HDF5 file in `overlay`. If reading the disk fails, that is the error."""
    results: list[T] = []

    def work() -> None:
        callers_error, file = sys.exc_info()[1], None
        try:
            if overlay.failure is None:
                with h5py.File(overlay, mode, **({} if mode == "r" else _WRITING)) as root:
                    file = File(root, overlay, written or Written())
                    results.append(action(file))
                    overlay.expect_metadata()
                file.confirm_ends()
        except BaseException as error:
            if isinstance(overlay.failure, DamageError):
                part = unquote(file.part) if file and file.part else "its header"
                overlay.failure.args = (f"{overlay.failure}, in {part}",)
            overlay.failure = overlay.failure or error
            _drop_locals(error, up_to=callers_error)
        del file

    def cancel() -> None:
        overlay.failure = InterruptedError()

    hdf5_access.run(work, cancel)
    if overlay.failure is not None:
        raise overlay.failure
    return results[0]


def _drop_locals(error: BaseException | None, up_to: BaseException | None) -> None:
    """h5py's frames hold HDF5 objects that point to the overlay.

    If an exception kept those alive past the end of Python, HDF5 would crash releasing them.
    """
    while error is not None and error is not up_to:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class Hdf5Table:
    """A dataset that can grow along every axis. It is empty until the first write makes it."""

    def __init__(self, file: File, path: str, kind: TableType) -> None:
        self._file = file
        self._path = path
        self._type = kind
        self._id = file.dataset(path)
        self.shape: tuple[int, ...] = (0,) * len(kind.chunks)
        if self._id is not None:
            self.shape = self._id.shape if path in file.sound else self._checked(self._id)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def exists(self) -> bool:
        return self._id is not None

    def create(self, chunks: tuple[int, ...] | None = None) -> h5py.Dataset:
        dataset = self._file.root.create_dataset(
            self._path,
            shape=self.shape,
            maxshape=(None,) * len(self.shape),
            dtype=self._type.dtype,
            chunks=chunks or self._type.chunks,
            **self._type.options,
        )
        self._id = dataset.id
        self._file.sound.add(self._path)
        return dataset

    def text_attribute(self, name: str) -> bytes:
        """An attribute that holds one string of fixed length."""
        self._file.part = self._path
        if self._id is not None and h5a.exists(self._id, name.encode()):
            attribute = h5a.open(self._id, name.encode())
            if attribute.shape == () and attribute.dtype.kind == "S":
                text = np.empty((), attribute.dtype)
                attribute.read(text)
                return bytes(text.item())
        raise DamageError(f"{self._path} lacks its {name}")

    def set_text_attribute(self, name: str, text: bytes) -> None:
        h5py.Dataset(self._id).attrs[name] = np.bytes_(text)

    def read(self, *ranges: range) -> Rows:
        """The block at `ranges`, one for each leading axis, and all of the other axes."""
        ranges += tuple(range(length) for length in self.shape[len(ranges) :])
        rows = np.empty([len(axis) for axis in ranges], self._type.dtype)
        if rows.size:
            if self._id is None or any(a.stop > n for a, n in zip(ranges, self.shape, strict=True)):
                raise DamageError(f"{self._path} is too short")
            self._file.part = self._path
            spaces = _select(self._id, [axis.start for axis in ranges], rows.shape)
            self._id.read(*spaces, rows, self._type.hdf5_type)
        return rows

    def tail(self, start: int) -> Rows:
        return self.read(range(start, len(self)))

    def last(self) -> Rows:
        """The last row, in an array that is empty if the table is."""
        return self.tail(max(len(self) - 1, 0))

    def write(self, corner: Sequence[int], rows: Rows) -> None:
        """Put a block at `corner`, growing to hold it."""
        self.grow([start + length for start, length in zip(corner, rows.shape, strict=True)])
        if self._id is not None and rows.size:
            rows = np.ascontiguousarray(rows, self._type.dtype)
            self._id.write(*_select(self._id, corner, rows.shape), rows, self._type.hdf5_type)

    def replace_tail(self, start: int, rows: Rows) -> None:
        """Make `rows` the end of a table with one axis, from `start` on."""
        self.write((start,), rows)
        self.shorten(start + len(rows))

    def grow(self, shape: Sequence[int]) -> None:
        self._resize(tuple(map(max, self.shape, shape)))

    def shorten(self, length: int) -> None:
        self._file.last_steps.pop(self._path, None)
        self._resize((min(length, len(self)), *self.shape[1:]))

    def find(self, step: int) -> int:
        """The first row at or after `step`, in a table whose steps never descend."""
        length, last = len(self), self._file.last_steps.get(self._path)
        if not length or (self._step_at(length - 1) if last is None else last) < step:
            return length
        return bisect.bisect_left(range(length - 1), step, key=self._step_at)

    def merge(self, rows: Rows) -> Rows:
        """Add rows so that steps ascend strictly. Returns the earlier rows of a repeated step."""
        steps = rows["step"]
        ascend = len(steps) == 1 or bool((steps[1:] > steps[:-1]).all())
        start = self.find(int(steps[0] if ascend else steps.min()))
        replaced = rows[:0]
        if start < len(self) or not ascend:
            rows = np.concatenate([self.tail(start), rows])
            rows = rows[np.argsort(rows["step"], kind="stable")]
            latest = np.append(rows["step"][1:] != rows["step"][:-1], True)
            rows, replaced = rows[latest], rows[~latest]
        self.write((start,), rows)
        self._file.last_steps[self._path] = int(rows["step"][-1])
        return replaced

    def note_end(self) -> None:
        """After `merge`, as the last use of this table."""
        if self._id is not None and len(self.last()):
            self._file.note_end(self._path, self._id)

    def between(self, first: int | None, last: int | None) -> range:
        """The rows from step `first` to step `last`, inclusive."""
        start = 0 if first is None else self.find(first)
        return range(start, len(self) if last is None else max(self.find(last + 1), start))

    def _step_at(self, row: int) -> int:
        rows = self.read(range(row, row + 1))
        return int((rows["step"] if rows.dtype.names else rows)[0])

    def _resize(self, shape: tuple[int, ...]) -> None:
        if shape != self.shape:
            (self._id or self.create().id).set_extent(shape)
            self.shape = shape

    def _checked(self, dataset: h5d.DatasetID) -> tuple[int, ...]:
        storage = dataset.get_create_plist()
        # Only unchunked datasets can keep their data in other files.
        if storage.get_layout() != h5d.CHUNKED:
            raise DamageError(f"{self._path} is not a chunked dataset")
        filters = [storage.get_filter(index)[0] for index in range(storage.get_nfilters())]
        if any(code not in _BUILT_IN_FILTERS for code in filters):
            raise DamageError(f"{self._path} needs a compression plug-in")
        shape: tuple[int, ...] = dataset.shape
        if len(shape) != len(self.shape) or not dataset.get_type().equal(self._type.hdf5_type):
            raise DamageError(f"{self._path} has the wrong type or shape")
        if max(shape) > self._file.size * (_BEST_COMPRESSION if filters else 1):
            raise DamageError(f"{self._path} claims more rows than the file could hold")
        self._file.sound.add(self._path)
        return shape


def _select(
    dataset: h5d.DatasetID, corner: Sequence[int], shape: tuple[int, ...]
) -> tuple[h5s.SpaceID, h5s.SpaceID]:
    in_file = dataset.get_space()
    in_file.select_hyperslab(tuple(corner), shape)
    return h5s.create_simple(shape), in_file
