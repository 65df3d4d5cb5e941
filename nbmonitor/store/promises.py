"""Flushes that have been put off. A reader in this process must not see that they were."""

import os
from collections.abc import Callable
from pathlib import Path

_promised: dict[Path, Callable[[], None]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_promised.clear)


def promise(path: Path, flush: Callable[[], None]) -> None:
    """`flush` is called before this process next reads the file."""
    _promised[path] = flush


def withdraw(path: Path) -> None:
    """The flush has been done, or the file closed."""
    _promised.pop(path, None)


def keep(path: Path) -> None:
    """Do the flush that this file was promised, if any."""
    if flush := _promised.pop(path, None):
        flush()
