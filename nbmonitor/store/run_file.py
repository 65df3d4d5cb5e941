"""A run file held by its one writer: locking it, making it, moving it and committing to it."""

import contextlib
import dataclasses
import os
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from nbmonitor.errors import RunLockedError
from nbmonitor.store import disk, journal, layout, locks, snapshot
from nbmonitor.store.disk import Handle
from nbmonitor.store.journal import Change, Overlay
from nbmonitor.store.tables import File, use

T = TypeVar("T")

# Outside Linux, a reader learns whether a run is live by taking the lock for an instant.
_LOCK_PATIENCE_SECONDS = 0.25
# The longest that a reader, even a stopped one, can delay a commit.
_READER_PATIENCE_SECONDS = 0.5
_POLL_SECONDS = 0.002


class Claim:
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
                raise RunLockedError(
                    f"Another process is writing {path}. Close its monitor or shut down its "
                    "kernel, or record to another path. open_run can read the file meanwhile."
                )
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
        _despite_readers(lambda: how(self.handle.path, target))
        self._take(target)

    def release(self) -> None:
        locks.release(self.handle)


def _despite_readers(move: Callable[[], None]) -> None:
    """On Windows, a move fails during the instant that a reader has the file open."""
    deadline = time.monotonic() + _READER_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return move()
        time.sleep(_POLL_SECONDS)
    return move()


@contextlib.contextmanager
def new_run_beside(path: Path) -> Iterator[Claim]:
    """A whole, empty run under a temporary name, for the block to move into place."""
    run_id = uuid.uuid4().hex
    overlay = Overlay(lambda offset, length: bytes(length), Change(0, 0))
    use(overlay, "w", lambda file: layout.create(file, run_id))
    temporary = path.with_name(f".nbmonitor-{run_id}.tmp")
    claim = Claim(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    try:
        claim.handle.write(0, overlay.change().tail)
        claim.handle.sync()
        yield claim
        # Makes the name survive a power cut. Windows cannot open a folder, and need not.
        with contextlib.suppress(OSError), Handle(path.parent) as folder:
            folder.sync()
    except BaseException:
        claim.release()
        temporary.unlink(missing_ok=True)
        raise


class RunFile:
    """Commits to a claimed run. The file is not touched until the first `edit`."""

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self._handle = claim.handle
        self.identity = snapshot.identify(self._handle)
        # What must be applied before the file is plain HDF5 again.
        self._unapplied: Change | None = snapshot.pending_change(self._handle)
        self._size = self._unapplied.size
        if self._unapplied.patches:
            # Its writer may have died before it synced the journal.
            self._handle.sync()
        overlay = Overlay(self._read, self._unapplied)
        number = overlay.read_at(self.identity.revision_offset, snapshot.REVISION_SIZE)
        self._revision = int.from_bytes(number, "little")
        self._last_steps: dict[str, int] = {}

    def read(self, action: Callable[[File], T]) -> T:
        return snapshot.read(self._handle, self.identity, action)

    def edit(self, action: Callable[[File], None]) -> None:
        """Commit all that `action` writes, or raise and commit none of it."""
        self.tidy()
        overlay = Overlay(self._read, Change(self._size, self._size))
        last_steps = dict(self._last_steps)
        use(overlay, "r+", action, last_steps)
        change = self._with_new_revision(overlay.change())
        self._wait_for_readers()
        try:
            self._unapplied = Change(self._size, self._size)
            journal.commit(self._handle, change)
            self._unapplied, self._size, self._last_steps = change, change.size, last_steps
        finally:
            # If this fails, readers use the journal, and the next edit tries again.
            with contextlib.suppress(OSError):
                self.tidy()

    def tidy(self) -> None:
        """Apply the last commit, or drop the remains of one that failed."""
        if self._unapplied is not None:
            if self._handle.size() > self._unapplied.size:
                journal.apply(self._handle, self._unapplied)
            self._unapplied = None

    def is_deleted(self) -> bool:
        return self._handle.stat().st_nlink == 0 and not self._handle.is_at(self._handle.path)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.tidy()
        self.claim.release()

    def _read(self, offset: int, length: int) -> bytes:
        data = self._handle.read(offset, length)
        if len(data) < length:
            raise OSError("another program has cut the file short")
        return data

    def _with_new_revision(self, change: Change) -> Change:
        # A failed commit uses up its number too, since a reader may have seen its journal.
        self._revision += 1
        number = self._revision.to_bytes(snapshot.REVISION_SIZE, "little")
        patches = ((self.identity.revision_offset, number), *change.patches)
        return dataclasses.replace(change, patches=patches)

    def _wait_for_readers(self) -> None:
        deadline = time.monotonic() + _READER_PATIENCE_SECONDS
        while locks.is_held(self._handle, locks.READER) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
