"""Where caches are kept, and for how long."""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import time
from pathlib import Path

import platformdirs

from nbmonitor import exits
from nbmonitor._version import __version__
from nbmonitor.store import locks
from nbmonitor.store.disk import Handle

MAX_BYTES = 4_000_000_000
MAX_DAYS = 30
# What was used this lately stays, whatever its size: a comparison may have all of it open.
_IN_USE_SECONDS = 3_600
# Raise this whenever the same logs would give another cache.
_LAYOUT = 1


def shared_path(logs: Path) -> Path:
    """The cache that all of this user's processes keep of a folder, or of one event file."""
    folder = platformdirs.user_cache_path("nbmonitor", appauthor=False) / "tfevents"
    return folder / _name(logs)


def private_path(logs: Path) -> Path:
    """A cache that goes when this process ends."""
    return _temporary_folder(os.getpid()) / _name(logs)


def note_use(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def prune(folder: Path) -> None:
    """Remove the caches that are too old, and the oldest of those that take too much room."""
    found, total, now = [], 0, time.time()
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            stat = path.stat()
            found.append((now - stat.st_mtime, stat.st_size, path))
    for age, size, path in sorted(found):
        total += size
        if age > MAX_DAYS * 86_400 or (total > MAX_BYTES and age > _IN_USE_SECONDS):
            with contextlib.suppress(OSError):
                with Handle(path) as handle:
                    is_held = locks.is_held(handle, locks.WRITER)
                if not is_held:
                    path.unlink()
                    total -= size


def _name(logs: Path) -> str:
    key = f"{__version__} {_LAYOUT} ".encode() + os.fsencode(logs)
    return f"{hashlib.sha256(key).hexdigest()[:32]}.h5"


@functools.cache
def _temporary_folder(process_id: int) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="nbmonitor-"))

    def remove() -> None:
        if os.getpid() == process_id:
            shutil.rmtree(folder, ignore_errors=True)

    exits.at_exit(remove)
    return folder
