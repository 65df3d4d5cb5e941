"""The thread on which HDF5 is called, so that no signal, fork or lock of h5py's breaks a call."""

import _thread
import os
import threading
from collections.abc import Callable

# The lock that h5py holds during each of its calls. It has no public name.
from h5py._objects import phil

_in_use = threading.RLock()


def in_callback() -> bool:
    """Whether h5py has called this thread's code, as `visititems` does.

    No other thread can then enter h5py, so this one must not wait for any that tries.
    """
    return bool(phil._is_owned())


def run(work: Callable[[], None], cancel: Callable[[], None]) -> None:
    """Do `work`, which must not raise. If the wait is interrupted, `cancel` must make it end."""
    if in_callback():
        work()
        return

    def exclusive() -> None:
        with _in_use:
            work()

    try:
        _away_from_signals(exclusive)
    except BaseException:
        cancel()
        with _in_use:
            raise


def _away_from_signals(work: Callable[[], None]) -> None:
    """Signal handlers run on the main thread, also in the midst of HDF5's calls to the overlay.

    A `KeyboardInterrupt` there leaves HDF5 with a file half open, and it crashes at exit. The bare
    thread and lock are because an interrupt can also leave a `Thread` or an `Event` stuck.
    """
    if threading.get_ident() != threading.main_thread().ident:
        work()
        return
    busy = threading.Lock()
    busy.acquire()

    def run_and_release() -> None:
        work()
        busy.release()

    try:
        _thread.start_new_thread(run_and_release, ())
    except RuntimeError:  # Python is shutting down.
        run_and_release()
    busy.acquire()


def _before_fork() -> None:
    # A child forked in the middle of an HDF5 call would inherit the library half way through it.
    if not in_callback():
        _in_use.acquire()


def _after_fork_in_parent() -> None:
    if not in_callback():
        _in_use.release()


def _after_fork_in_child() -> None:
    global _in_use
    _in_use = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
