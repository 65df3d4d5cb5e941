"""A run that is recorded on the local disk, and copied whole to a path that cannot take commits.

Mounts of object stores refuse random writes, or upload the whole file at each sync, or upload
nothing until it is closed. Beside the working copy, a note says which file at the path it
descends from, so that no copy ever replaces anyone else's work.
"""

import contextlib
import errno
import hashlib
import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import platformdirs
import psutil

from nbmonitor.store import locks
from nbmonitor.store.disk import Handle, open_file
from nbmonitor.store.names import free_path, temporary_beside

# Copies come at least this far apart, and take at most a twentieth of the time.
SHORTEST_SECONDS, LONGEST_SECONDS, _REST_PER_SECOND = 30.0, 600.0, 20
# Any other FUSE mount may be an object store's. Many of those do not give their name.
_POSIX_FUSE = (
    *("beegfs", "bindfs", "ceph-fuse", "daos", "encfs", "fuse-overlayfs", "glusterfs", "gocryptfs"),
    *("grpcfuse", "juicefs", "mergerfs", "mfs", "osxfs", "quobyte", "sshfs", "vmhgfs-fuse"),
)
_UNSUPPORTED = (
    *(errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS),
    *(errno.EINVAL, errno.ESPIPE, errno.EPERM),
)
# In the note while a copy overwrites the path, which then holds any part of it.
_ANYTHING = "*"

# How a mount lets a file be replaced, if at all.
Way = Literal["rename", "overwrite", "delete", "never"]


def is_object_store(path: Path) -> bool:
    """Whether `path` is on a mount that should get whole files only."""
    family, _, name = _mount_type(path).partition(".")
    return family in ("fuse", "macfuse", "osxfuse") and name.lower() not in _POSIX_FUSE


def is_unsupported(error: OSError) -> bool:
    """Whether the file system will never do what was asked, unlike one that is full or failing."""
    return error.errno in _UNSUPPORTED


def working_copy(path: Path) -> Path:
    """Where this user records the run of `path` on this machine, if not at `path` itself."""
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    return platformdirs.user_cache_path("nbmonitor", appauthor=False) / digest / path.name


def for_path(path: Path) -> "Mirror":
    """A mirror in the user's cache folder, or in a temporary one if that cannot be written."""
    working = working_copy(path)
    try:
        working.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        working = Path(tempfile.mkdtemp(prefix="nbmonitor-"), path.name)
    return Mirror(path, working)


def newest_copy(path: Path) -> Path:
    """The working copy, while it is being recorded or has more than `path`; otherwise `path`."""
    working = working_copy(path)
    with contextlib.suppress(OSError), Handle(working) as handle:
        if locks.is_held(handle, locks.WRITER) or Mirror(path, working).may_replace():
            return working
    return path


def stamp(path: Path) -> str:
    """`stamp_of` the file at `path`; empty if there is none."""
    try:
        with open_file(path) as handle:
            return stamp_of(handle)
    except (FileNotFoundError, NotADirectoryError):
        return ""


def stamp_of(handle: Handle) -> str:
    """Differs after any commit, since a run ends in a checksum. Empty for an empty file."""
    size = handle.size()
    return f"{size}:{handle.read(max(size - 16, 0), 16).hex()}" if size else ""


class Mirror:
    """`path` becomes the next free name if another file takes its place."""

    def __init__(self, path: Path, working: Path) -> None:
        self.path, self.working = path, working
        self.due = 0.0
        self._note = working.with_name(f".{working.name}.base")
        self._way: Way | None = None

    def probe(self) -> Way:
        """How the mount lets a file be replaced. Raises if it takes no file at all."""
        self._way = self._way or _way_to_replace(self.path)
        return self._way

    def note_base(self, base: str | None = None) -> None:
        """The working copy has all that is at the path now."""
        self.working.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._note.write_text(stamp(self.path) if base is None else base)

    def may_replace(self) -> bool:
        """Whether the path holds nothing that the working copy lacks."""
        found = stamp(self.path)
        return not found or (self._note.exists() and self._note.read_text() in (found, _ANYTHING))

    def send(self, contents: Iterable[bytes]) -> None:
        """Copy the run to the path."""
        began = time.monotonic()
        try:
            if (self.probe() == "never" and self.path.exists()) or not self.may_replace():
                self.path = free_path(self.path)
            self._replace(contents)
            self.note_base()
        finally:
            now = time.monotonic()
            rest = max(SHORTEST_SECONDS, _REST_PER_SECOND * (now - began))
            self.due = now + min(rest, LONGEST_SECONDS)

    def set_aside(self, contents: Iterable[bytes]) -> Path:
        """Give the run at the path the next free name. `contents` are its bytes."""
        target = free_path(self.path)
        if self.probe() == "rename":
            self.path.rename(target)
        else:
            _write(target, contents)
        return target

    def discard(self) -> None:
        """Remove the working copy, once the path has all of it."""
        with contextlib.suppress(OSError):
            self.working.unlink(missing_ok=True)
            self._note.unlink(missing_ok=True)
            self.working.parent.rmdir()

    def _replace(self, contents: Iterable[bytes]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self._way != "rename":
            self.note_base(_ANYTHING)
            if self._way == "delete":
                self.path.unlink(missing_ok=True)
            _write(self.path, contents)
            return
        temporary = temporary_beside(self.path)
        try:
            _write(temporary, contents)
            temporary.replace(self.path)
        finally:
            temporary.unlink(missing_ok=True)


def _write(path: Path, contents: Iterable[bytes]) -> None:
    with Handle(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as handle:
        for part in contents:
            handle.append(part)
        handle.sync()


def _way_to_replace(path: Path) -> Way:
    """Found by trying, since it depends on how the store was mounted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if _mount_type(path) == "fuse.drive":
        # Google Drive would keep each replaced file in its trash, at the user's cost.
        return "overwrite"
    first, second = temporary_beside(path), temporary_beside(path)
    _write(first, [b"\0"])
    try:
        with contextlib.suppress(OSError):
            first.replace(second)
            return "rename"
        with contextlib.suppress(OSError):
            _write(first, [b"\0"])
            return "overwrite"
        with contextlib.suppress(OSError):
            first.unlink()
            return "delete"
        return "never"
    finally:
        for trial in (first, second):
            with contextlib.suppress(OSError):
                trial.unlink()


def _mount_type(path: Path) -> str:
    with contextlib.suppress(OSError):
        # Of several mounts at one place, the last hides the others.
        types = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
        return next((types[folder] for folder in path.parents if folder in types), "")
    return ""
