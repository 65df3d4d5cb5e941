"""Reads of a run file as of one commit, while a writer may be making the next.

A commit overwrites the file's revision number before anything else. A reader looks at that number
after each read from the disk, so HDF5 never sees bytes of two commits, and starts again if it has
changed. This needs no lock and no write permission. NFS may hide the new number behind its cache:
there the checksums show the mix, and opening the file again renews the cache.
"""

import contextlib
import errno
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from nbmonitor.errors import NbmonitorError, RunFileError
from nbmonitor.store import checksums, journal, layout, locks
from nbmonitor.store.disk import Handle, open_file
from nbmonitor.store.journal import Change, Overlay
from nbmonitor.store.tables import DamageError, File, use

T = TypeVar("T")

REVISION_SIZE = 8
SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUPERBLOCK_SIZE = 56
# Where each version of the superblock keeps the size of the file. Tools such as h5repack may
# rewrite a run with a later version than the 0 that we write.
_END_ADDRESS = {0: 40, 1: 44, 2: 28, 3: 28}
_GIVE_UP_SECONDS = 120.0
# Before each further look at a live file that seems damaged.
_PAUSES = (0.05, 0.2, 0.5, 1.0)


class Identity(NamedTuple):
    """Which run a file holds, and where in it the revision number is."""

    run_id: str
    revision_offset: int


class NotARunError(RunFileError):
    """The file is something else altogether, rather than a run that cannot be read."""


class DamagedRunError(RunFileError):
    """The file is truncated, or its bytes are not those that were written."""


class _UnsealedError(RunFileError):
    """The file has no checksums, or was seen at the instant that its seal moved."""


class _ConcurrentCommitError(Exception):
    """A commit changed the file during the read."""


def identify(handle: Handle) -> Identity:
    """Raises `RunFileError` unless the file is a run in a format that we know."""
    return read(handle, None, lambda file: identity_of(file, handle.path))


def identify_file(path: Path) -> Identity:
    """`identify`, of a file that any process may be writing."""
    return read_file(path, None, lambda file: identity_of(file, path))


def holds_run(path: Path, run_id: str) -> bool:
    try:
        return identify_file(path).run_id == run_id
    except (OSError, RunFileError):
        return False


def read_file(path: Path, identity: Identity | None, action: Callable[[File], T]) -> T:
    """`read`, which calls the file damaged only once it has looked again."""
    pauses, seen = list(_PAUSES), None
    while True:
        with open_file(path) as handle:
            try:
                return read(handle, identity, action, sealed_only=seen is None)
            except (DamagedRunError, _UnsealedError):
                before, seen = seen, _outline(handle)
                if before is None:
                    continue
                if not pauses or (seen == before and not locks.is_held(handle, locks.WRITER)):
                    raise
        time.sleep(pauses.pop(0))


def read(
    handle: Handle,
    identity: Identity | None,
    action: Callable[[File], T],
    *,
    sealed_only: bool = False,
) -> T:
    """The result of `action` on the latest commit. It may be started more than once."""
    with contextlib.suppress(_ConcurrentCommitError):
        return _attempt(handle, identity, action, sealed_only)
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    with locks.pausing_commits(handle):
        while time.monotonic() < deadline:
            with contextlib.suppress(_ConcurrentCommitError):
                return _attempt(handle, identity, action, sealed_only)
    raise RunFileError(f"{handle.path} changes faster than it can be read. Read a smaller part.")


def pending_change(handle: Handle) -> Change:
    """The journal, or else the change that drops whatever an unfinished commit left behind."""
    if change := journal.find(handle):
        return change
    size = handle.size()
    if checksums.last_seal(handle.read, size):
        return Change(size, size)
    end = _end_of_hdf5(handle)
    if seal := checksums.seal_at(handle.read, end, size):
        return Change(seal.end, seal.end)
    if size < (expected := checksums.whole_size(handle.read, end, size)):
        raise DamagedRunError(
            f"{handle.path} is truncated: it has {size:,} bytes and should have at least "
            f"{expected:,}. If it is a copy, copy it again."
        )
    return Change(end, end)


def _end_of_hdf5(handle: Handle) -> int:
    path, superblock = handle.path, handle.read(0, _SUPERBLOCK_SIZE)
    if not superblock:
        raise NotARunError(f"{path} is empty: no run has been recorded in it.")
    if not SIGNATURE.startswith(superblock[: len(SIGNATURE)]):
        raise NotARunError(f"{path} is not an nbmonitor run: it is not an HDF5 file.")
    if len(superblock) < _SUPERBLOCK_SIZE:
        return _SUPERBLOCK_SIZE
    field = _END_ADDRESS.get(superblock[len(SIGNATURE)])
    if field is None:
        raise DamagedRunError(f"{path} is damaged: its HDF5 superblock has an unknown version.")
    return int.from_bytes(superblock[field : field + 8], "little")


def _outline(handle: Handle) -> tuple[int, bytes, bytes]:
    """Changes with each commit, since the file ends in the checksum of a seal or a journal."""
    size = handle.size()
    return size, handle.read(0, _SUPERBLOCK_SIZE), handle.read(max(size - 16, 0), 16)


def _attempt(
    handle: Handle, identity: Identity | None, action: Callable[[File], T], sealed_only: bool
) -> T:
    def revision() -> bytes:
        # Until the identity is known, only the checksums tell of a commit.
        return handle.read(identity.revision_offset, REVISION_SIZE) if identity else b""

    def read_this_revision(offset: int, length: int) -> bytes:
        data = handle.read(offset, length)
        if revision() not in revisions:
            raise _ConcurrentCommitError
        if len(data) < length:
            raise DamageError("it ends too soon")
        return data

    before = _outline(handle), revision()
    revisions: list[bytes | bytearray] = [before[1]]
    try:
        change = pending_change(handle)
        if identity:
            revisions += [data for at, data in change.patches if at == identity.revision_offset]
        whole = Overlay(read_this_revision, change)
        seal = checksums.last_seal(whole.read_at, whole.size)
        if seal is None and sealed_only:
            raise _UnsealedError
        return use(checksums.checked(whole.read_at, seal, whole.size), "r", action)
    except _ConcurrentCommitError:
        raise
    except Exception as error:
        if (_outline(handle), revision()) != before:
            raise _ConcurrentCommitError from None
        from_the_disk = isinstance(error, OSError) and error.errno in errno.errorcode
        if from_the_disk or isinstance(error, NbmonitorError | MemoryError):
            raise
        raise DamagedRunError(f"{handle.path} is damaged: {error}.") from error


def identity_of(file: File, path: Path) -> Identity:
    if _text_attribute(file, "format") != layout.FORMAT:
        raise NotARunError(f"{path} is an HDF5 file, but not an nbmonitor run.")
    version = int(file.root.attrs["format_version"])
    if version > layout.FORMAT_VERSION:
        raise RunFileError(
            f"{path} has the newer format {version}, and this nbmonitor reads up to format "
            f"{layout.FORMAT_VERSION}. Upgrade nbmonitor."
        )
    revision = file.dataset(layout.REVISION)
    offset = None if revision is None else revision.get_offset()
    if revision is None or offset is None or revision.get_storage_size() != REVISION_SIZE:
        raise DamageError("it has no revision number")
    if version < 1 or not (run_id := _text_attribute(file, "run_id")):
        raise DamageError("it has no format version or run id")
    return Identity(run_id, offset)


def _text_attribute(file: File, name: str) -> str:
    value = file.root.attrs.get(name)
    if isinstance(value, np.bytes_):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""
