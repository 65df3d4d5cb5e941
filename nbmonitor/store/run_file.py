"""A run file held by its one writer: locking it, making it, moving it and committing to it."""

import contextlib
import dataclasses
import errno
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from nbmonitor.errors import RunLockedError
from nbmonitor.store import checksums, disk, journal, layout, locks, snapshot
from nbmonitor.store.checksums import Seal
from nbmonitor.store.disk import Handle
from nbmonitor.store.journal import Change, Overlay, Patch
from nbmonitor.store.names import free_path, temporary_beside
from nbmonitor.store.tables import File, Written, use

T = TypeVar("T")

# Outside Linux, a reader learns whether a run is live by taking the lock for an instant.
_LOCK_PATIENCE_SECONDS = 0.25
# The longest that a reader, even a stopped one, can delay a commit.
_READER_PATIENCE_SECONDS = 0.5
_POLL_SECONDS = 0.002


class LockedFile:
    """An open file and its writer's lock. `is_locked` is false where there are no locks."""

    def __init__(self, path: Path, flags: int | None = None) -> None:
        self._take(path, flags)

    def _take(self, path: Path, flags: int | None = None) -> None:
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while True:
            self.handle = Handle(path, flags) if flags else disk.open_file(path, os.O_RDWR)
            locked = locks.lock_for_writing(self.handle)
            # The last holder may have moved the file between our opening and locking it.
            if locked is None or (locked and self.handle.is_at(path)):
                self.is_locked = bool(locked)
                return
            self.handle.close()
            if time.monotonic() > deadline:
                raise locked_error(path)
            time.sleep(_POLL_SECONDS)

    def move(self, target: Path, how: Callable[[Path, Path], None]) -> None:
        """Rename the file, and keep it locked throughout where that can be done."""
        if disk.CAN_MOVE_OPEN_FILES:
            how(self.handle.path, target)
            self.handle.path = target
        else:
            self.reopen_at(target, how)

    def reopen_at(self, target: Path, how: Callable[[Path, Path], None]) -> None:
        """Rename the file while it is closed. Another writer may get it in between."""
        self.release()
        _retry_move(lambda: how(self.handle.path, target))
        self._take(target)

    def release(self) -> None:
        locks.release(self.handle)


def locked_error(path: Path) -> RunLockedError:
    return RunLockedError(
        f"Another process is writing {path}. Close its monitor or shut down its kernel, or record "
        "to another path. open_run can read the file meanwhile."
    )


def _retry_move(move: Callable[[], None]) -> None:
    """On Windows, a move fails during the instant that a reader has the file open."""
    deadline = time.monotonic() + _READER_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return move()
        time.sleep(_POLL_SECONDS)
    return move()


def empty_run(run_id: str) -> list[bytes]:
    """The contents of a whole run file without records."""

    def zeros(offset: int, length: int) -> bytes:
        return bytes(length)

    overlay = Overlay(zeros, Change(0, 0))
    use(overlay, "w", lambda file: layout.create(file, run_id))
    seal = checksums.reseal(overlay, None, zeros)
    return [bytes(overlay.change().tail), seal.packed]


@contextlib.contextmanager
def new_file_beside(path: Path, contents: Iterable[bytes]) -> Iterator[LockedFile]:
    """A whole file under a temporary name, for the block to move into place."""
    temporary = temporary_beside(path)
    locked_file = LockedFile(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    try:
        for part in contents:
            locked_file.handle.write(locked_file.handle.size(), part)
        locked_file.handle.sync()
        yield locked_file
        # Makes the name survive a power cut. Windows cannot open a folder, and need not.
        with contextlib.suppress(OSError), Handle(path.parent) as folder:
            folder.sync()
    except BaseException:
        locked_file.release()
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def place(contents: Iterable[bytes], path: Path) -> "RunFile":
    """Put a whole run at `path`, or under the next free name if a file has that one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with new_file_beside(path, contents) as new:
        if path.is_file() and not path.stat().st_size:
            path.unlink()
        target = free_path(path) if os.path.lexists(path) else path
        new.reopen_at(target, disk.move_without_replacing)
        return RunFile(new)


class RunFile:
    """Commits to a claimed run. The file is not touched until the first `edit`."""

    def __init__(self, locked_file: LockedFile) -> None:
        self.locked_file = locked_file
        self._handle = locked_file.handle
        self.identity = snapshot.identify(self._handle)
        # What must be applied before the file is plain HDF5 again.
        self._unapplied: Change | None = snapshot.pending_change(self._handle)
        self._size = self._unapplied.size
        if self._unapplied.patches:
            # Its writer may have died before it synced the journal.
            self._handle.sync()
        whole = Overlay(self._read, self._unapplied)
        self._seal = checksums.last_seal(whole.read_at, self._size)
        hdf5 = checksums.checked(whole.read_at, self._seal, self._size)
        number = hdf5.read_at(self.identity.revision_offset, snapshot.REVISION_SIZE)
        self._revision = int.from_bytes(number, "little")
        self._written = Written()

    @property
    def path(self) -> Path:
        return self._handle.path

    def read(self, action: Callable[[File], T]) -> T:
        return snapshot.read(self._handle, self.identity, action)

    def contents(self) -> Iterator[bytes]:
        """The file as of its last commit, in parts."""
        whole = Overlay(self._read, self._unapplied or Change(self._size, self._size))
        for offset in range(0, self._size, disk.PART_BYTES):
            yield bytes(whole.read_at(offset, min(disk.PART_BYTES, self._size - offset)))

    def edit(self, action: Callable[[File], None]) -> None:
        """Commit all that `action` writes, or raise and commit none of it."""
        self.apply_journal()
        overlay = checksums.checked(self._read, self._seal, self._size)
        written = self._written.copy()
        # A failed commit uses up its number too, since a reader may have seen its journal.
        self._revision += 1
        number = self._revision.to_bytes(snapshot.REVISION_SIZE, "little")
        overlay.write_at(self.identity.revision_offset, number)
        use(overlay, "r+", action, written)
        seal = checksums.reseal(overlay, self._seal, self._handle.read)
        change = self._on_disk(overlay.change(), seal, (self.identity.revision_offset, number))
        self._wait_for_readers()
        try:
            self._unapplied = Change(self._size, self._size)
            journal.commit(self._handle, change)
            self._unapplied, self._size, self._seal = change, change.size, seal
            self._written = written
        finally:
            # If this fails, readers use the journal, and the next edit tries again.
            with contextlib.suppress(OSError):
                self.apply_journal()

    def apply_journal(self) -> None:
        """Apply the last commit, or drop the remains of one that failed."""
        if self._unapplied is not None:
            if self._handle.size() > self._unapplied.size:
                journal.apply(self._handle, self._unapplied)
            self._unapplied = None

    def is_as_left(self) -> bool:
        """Whether nobody else has written to the file, by its seal or its journal."""
        if self._seal is None:
            return True
        try:
            if self._handle.read(self._seal.size, len(self._seal.packed)) == self._seal.packed:
                return True
        except OSError as error:
            # The handle is closed, or another NFS client has deleted the file.
            if error.errno in (errno.EBADF, errno.ESTALE):
                return False
            raise
        return self._unapplied is not None and journal.find(self._handle) is not None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self.is_as_left():
                self.apply_journal()
        self.locked_file.release()

    def _read(self, offset: int, length: int) -> bytes:
        data = self._handle.read(offset, length)
        if len(data) < length:
            raise OSError("another program has cut the file short")
        return data

    def _on_disk(self, hdf5: Change, seal: Seal, revision: Patch) -> Change:
        """The change to the whole file. New bytes begin where the old seal is, and overwrite it."""
        whole = Overlay(self._read, Change(self._size, self._size))
        whole.write_at(hdf5.start, hdf5.tail)
        whole.write_at(seal.size, seal.packed)
        whole.truncate(seal.end)
        change = whole.change()
        patches = (
            revision,
            *(patch for patch in change.patches if patch[0] < seal.size),
            *(patch for patch in hdf5.patches if patch != revision),
            *(patch for patch in change.patches if patch[0] >= seal.size),
        )
        return dataclasses.replace(change, patches=patches)

    def _wait_for_readers(self) -> None:
        deadline = time.monotonic() + _READER_PATIENCE_SECONDS
        while locks.is_held(self._handle, locks.READER) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
