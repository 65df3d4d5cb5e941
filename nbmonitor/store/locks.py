"""The two locks of a run file, which the operating system drops when their holder dies.

The writer holds `WRITER` for its whole life. A reader that a commit overtook holds `READER`, to
ask the writer to delay its commit. That is only a courtesy: readers check what they read.

POSIX's `lockf` is of no use, since closing any descriptor of the file drops the process's locks.
"""

import contextlib
import errno
import os
import struct
import sys
from collections.abc import Iterator
from typing import Protocol

from nbmonitor.store.disk import Handle

# Byte offsets, far beyond any data because Windows refuses reads of locked bytes.
WRITER = 1 << 62
READER = WRITER + 1

_BUSY = (errno.EACCES, errno.EAGAIN, errno.EDEADLK)


class _LockMechanism(Protocol):
    """Each method raises `OSError`: with an errno in `_BUSY`, or because locks are unsupported."""

    def lock(self, handle: Handle, byte: int, *, shared: bool) -> None: ...
    def unlock(self, handle: Handle, byte: int) -> None: ...
    def test(self, handle: Handle, byte: int) -> None: ...


if sys.platform == "win32":
    import msvcrt

    class WindowsLocks:
        """Exclusive locks on single bytes."""

        def lock(self, handle: Handle, byte: int, *, shared: bool) -> None:
            os.lseek(handle.descriptor, byte, os.SEEK_SET)
            msvcrt.locking(handle.descriptor, msvcrt.LK_NBLCK, 1)

        def unlock(self, handle: Handle, byte: int) -> None:
            os.lseek(handle.descriptor, byte, os.SEEK_SET)
            msvcrt.locking(handle.descriptor, msvcrt.LK_UNLCK, 1)

        def test(self, handle: Handle, byte: int) -> None:
            self.lock(handle, byte, shared=True)
            self.unlock(handle, byte)

    mechanism: _LockMechanism = WindowsLocks()
else:
    import fcntl

    class LinuxLocks:
        """Open file description locks on single bytes, which plain h5py does not notice."""

        _GET, _SET = 36, 37  # F_OFD_GETLK and F_OFD_SETLK, which some builds of Python lack.
        _REQUEST = struct.Struct("hhqqi4x")

        def lock(self, handle: Handle, byte: int, *, shared: bool) -> None:
            self._call(handle, self._SET, fcntl.F_RDLCK if shared else fcntl.F_WRLCK, byte)

        def unlock(self, handle: Handle, byte: int) -> None:
            self._call(handle, self._SET, fcntl.F_UNLCK, byte)

        def test(self, handle: Handle, byte: int) -> None:
            if self._call(handle, self._GET, fcntl.F_WRLCK, byte) != fcntl.F_UNLCK:
                raise BlockingIOError(errno.EAGAIN, "Locked")

        def _call(self, handle: Handle, command: int, kind: int, byte: int) -> int:
            request = self._REQUEST.pack(kind, os.SEEK_SET, byte, 1, 0)
            return int(self._REQUEST.unpack(fcntl.fcntl(handle.descriptor, command, request))[0])

    class WholeFileLocks:
        """`flock`, for macOS and BSD. A file has only one, so `READER` is its folder's."""

        def __init__(self) -> None:
            self._folders: dict[Handle, Handle] = {}

        def lock(self, handle: Handle, byte: int, *, shared: bool) -> None:
            operation = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
            if byte == WRITER:
                fcntl.flock(handle.descriptor, operation)
                return
            with contextlib.ExitStack() as on_failure:
                folder = on_failure.enter_context(Handle(handle.path.resolve().parent))
                fcntl.flock(folder.descriptor, operation)
                on_failure.pop_all()
            self._folders[handle] = folder

        def unlock(self, handle: Handle, byte: int) -> None:
            if byte == WRITER:
                fcntl.flock(handle.descriptor, fcntl.LOCK_UN)
            else:
                self._folders.pop(handle).close()

        def test(self, handle: Handle, byte: int) -> None:
            self.lock(handle, byte, shared=byte == WRITER)
            self.unlock(handle, byte)

    mechanism: _LockMechanism = LinuxLocks() if sys.platform == "linux" else WholeFileLocks()


def lock_for_writing(handle: Handle) -> bool | None:
    """Whether `WRITER` was taken. None where the file system has no locks."""
    try:
        mechanism.lock(handle, WRITER, shared=False)
    except OSError as error:
        return False if error.errno in _BUSY else None
    return True


def release(handle: Handle) -> None:
    """Give up `WRITER` and close. Closing alone would leave it with a child about to `exec`."""
    with contextlib.suppress(OSError, ValueError):
        mechanism.unlock(handle, WRITER)
    with contextlib.suppress(OSError):
        handle.close()


def is_held(handle: Handle, byte: int) -> bool | None:
    """Whether another handle holds the lock. None where the file system has no locks."""
    try:
        mechanism.test(handle, byte)
    except OSError as error:
        return True if error.errno in _BUSY else None
    return False


@contextlib.contextmanager
def pausing_commits(handle: Handle) -> Iterator[None]:
    """Hold `READER`, if it can be had."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            mechanism.lock(handle, READER, shared=True)
            stack.callback(mechanism.unlock, handle, READER)
        yield
