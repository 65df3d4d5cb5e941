"""Flushes that have been put off. A reader in this process must not see that they were."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

_promised: dict[Path, Callable[[], None]] = {}
_this_thread = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_promised.clear)


def promise(path: Path, flush: Callable[[], None]) -> None:
    """`flush` is called before this process next reads the file."""
    _promised[path] = flush


def withdraw(path: Path) -> None:
    """The flush has been done, or the file closed."""
    _promised.pop(path, None)


def exempt_this_thread() -> None:
    """For the thread that does the flushing, which must not wait for itself when it reads."""
    _this_thread.is_exempt = True


def keep(path: Path) -> None:
    """Do the flush that this file was promised, if any."""
    if not hasattr(_this_thread, "is_exempt") and (flush := _promised.pop(path, None)):
        flush()
