"""An open file on any platform, which a forked child does not keep."""

import contextlib
import errno
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from nbmonitor.errors import RunFileError

# Windows cannot rename or remove a file that is open.
CAN_MOVE_OPEN_FILES = sys.platform != "win32"

# Without O_NONBLOCK, opening a named pipe would wait for ever.
_ALWAYS = getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_LARGEST_TRANSFER = 1 << 30
PART_BYTES = 1 << 22
# JupyterLab deletes by moving to the trash. NFS and FUSE rename a deleted file that is open.
_TRASH = re.compile(r"\.?Trash(es|-\d+)?|\.nfs[0-9a-f.]+|\.fuse_hidden[0-9a-f]+")

_open_handles: set["Handle"] = set()
_opening = threading.RLock()


class Handle:
    """A descriptor, for one thread at a time."""

    def __init__(self, path: Path, flags: int = os.O_RDONLY) -> None:
        self.path = path
        with _opening:
            self.descriptor = os.open(path, flags | _ALWAYS, 0o666)
            _open_handles.add(self)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with _opening:
            if self in _open_handles:
                _open_handles.remove(self)
                descriptor, self.descriptor = self.descriptor, -1
                os.close(descriptor)

    def stat(self) -> os.stat_result:
        return os.fstat(self.descriptor)

    def size(self) -> int:
        return self.stat().st_size

    def is_at(self, path: Path) -> bool:
        """Whether `path` still leads to this file."""
        try:
            return os.path.samestat(self.stat(), path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def moved_to(self) -> Path | None:
        """Where the file has been moved to. None if it was deleted, or put in a trash folder."""
        for file in psutil.Process().open_files():
            path = Path(file.path)
            if file.fd == self.descriptor and self.is_at(path):
                return None if any(map(_TRASH.fullmatch, path.parts)) else path
        return None

    def read(self, offset: int, length: int) -> bytes:
        """`length` bytes, or fewer at the end of the file."""
        data = self._read_once(offset, length) if length <= _LARGEST_TRANSFER else b""
        while len(data) < length:
            more = self._read_once(offset + len(data), min(length - len(data), _LARGEST_TRANSFER))
            if not more:
                break
            data += more
        return data

    def write(self, offset: int, data: bytes | bytearray) -> None:
        done = self._write_once(offset, data) if len(data) <= _LARGEST_TRANSFER else 0
        while done < len(data):
            rest = memoryview(data)[done : done + _LARGEST_TRANSFER]
            if not (written := self._write_once(offset + done, rest)):
                raise OSError(errno.EIO, "The disk accepted no bytes")
            done += written

    def append(self, data: bytes) -> None:
        """Write at the current position, without the seek that some mounts refuse."""
        view = memoryview(data)
        while view:
            view = view[os.write(self.descriptor, view) :]

    def parts(self) -> Iterator[bytes]:
        """The whole file, a few megabytes at a time."""
        for offset in range(0, self.size(), PART_BYTES):
            yield self.read(offset, PART_BYTES)

    def truncate(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)

    def sync(self) -> None:
        if sys.platform != "win32":
            import fcntl

            # On macOS, fsync leaves the data in the drive's cache. Not all its volumes can do more.
            if (command := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
                with contextlib.suppress(OSError):
                    fcntl.fcntl(self.descriptor, command)
                    return
        try:
            getattr(os, "fdatasync", os.fsync)(self.descriptor)
        except OSError as error:
            # Some network and FUSE file systems cannot sync at all.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                raise

    def _read_once(self, offset: int, length: int) -> bytes:
        if sys.platform != "win32" and hasattr(os, "pread"):
            return os.pread(self.descriptor, length, offset)
        os.lseek(self.descriptor, offset, os.SEEK_SET)
        return os.read(self.descriptor, length)

    def _write_once(self, offset: int, data: bytes | bytearray | memoryview) -> int:
        if sys.platform != "win32" and hasattr(os, "pwrite"):
            return os.pwrite(self.descriptor, data, offset)
        os.lseek(self.descriptor, offset, os.SEEK_SET)
        return os.write(self.descriptor, data)


def open_file(path: Path, flags: int = os.O_RDONLY) -> Handle:
    """Open what should be a run file, and refuse a folder, pipe or device."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise RunFileError(
            f"{path} is a folder, not a run file. Give the path of a file, "
            f"such as {path / 'run.h5'}."
        )
    if not stat.S_ISREG(mode):
        raise RunFileError(f"{path} is a device, pipe or socket, not a run file.")
    return Handle(path, flags)


def move_without_replacing(source: Path, target: Path) -> None:
    """Rename a file, or raise `FileExistsError`."""
    linked = True
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:
        # No hard links here (FAT, many cloud drives): reserve the name, then take it.
        linked = False
        Handle(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL).close()
    try:
        if linked:
            source.unlink()
        else:
            source.replace(target)
    except OSError:
        target.unlink()
        raise


def _close_in_child() -> None:
    # A DataLoader worker that kept a descriptor would keep its lock after the parent died.
    # Closing leaves the parent's lock alone, which unlocking would not.
    _opening.release()
    for handle in list(_open_handles):
        handle.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_close_in_child
    )
