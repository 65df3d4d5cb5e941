"""Keeps Ctrl-C and other signals out of the monitor's bookkeeping, and delivers each one once.

Python runs a signal's handler between any two instructions of the main thread. In the middle of
our work it would find state half changed, and an exception that it raises could be taken for ours,
ruin an import, or be dropped by a finalizer.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import ctypes
import functools
import inspect
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], object]

# A signal that is repeated after waiting this long gets through: a disk may hang for ever.
_PATIENCE_SECONDS = 10.0
# Ctrl-C first, so that it is the first to be held and the last to be let through.
_SIGNALS = sorted(map(int, signal.valid_signals()), key=lambda number: number != signal.SIGINT)
# Room for a `struct sigaction` on any platform.
_ACTION_BYTES = 256
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: 0

_holding = False
_held: list[tuple[Handler, int, float]] = []


class Deferral:
    """From `begin` until `end`, signals wait. Deferrals nest, and only the main thread's count."""

    def __init__(self) -> None:
        self._is_outermost = False
        self._replaced: list[tuple[int, functools.partial[None], Any]] = []

    def begin(self) -> None:
        """Call this inside the `try` whose `finally` calls `end`."""
        global _holding
        if _holding or not _on_main_thread():
            return
        self._is_outermost = _holding = True
        # The `signal` module's own functions take 30 times as long, to convert to enums.
        handlers = list(map(_signal.getsignal, _SIGNALS))
        for number in itertools.compress(_SIGNALS, map(callable, handlers)):
            # A C library may have put its own handler in front of Python's.
            action = ctypes.create_string_buffer(_ACTION_BYTES)
            _sigaction(number, None, action)
            holder = functools.partial(_hold, _signal.getsignal(number))
            self._replaced.append((number, holder, action))
            _signal.signal(number, holder)

    def end(self) -> None:
        """Put the handlers back, and run those whose signal came meanwhile."""
        global _holding
        if not self._is_outermost:
            return
        try:
            self._restore()
        except BaseException:
            # From a handler that is back in place already.
            self._restore()
            raise
        finally:
            self._is_outermost = _holding = False
            _deliver()

    def _restore(self) -> None:
        for number, holder, action in reversed(self._replaced):
            if _signal.getsignal(number) is holder:
                try:
                    _signal.signal(number, holder.args[0])
                finally:
                    _sigaction(number, action, None)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A block, or a function, whose signals are delivered when it has ended."""
    deferral = Deferral()
    try:
        deferral.begin()
        yield
    finally:
        deferral.end()


def call_interruptibly(function: Callable[[Any], Any], argument: object) -> Any:
    """Call the user's code, which may take long, from a deferred block."""
    global _holding
    if not (_holding and _on_main_thread()):
        return function(argument)
    try:
        _holding = False
        _deliver()
        return function(argument)
    finally:
        _holding = True


def is_interrupt(error: BaseException) -> bool:
    """Whether this is Ctrl-C, an exit, or anything that a signal's handler has raised."""
    if not isinstance(error, Exception):
        return True
    # A handler is given a number and the frame that it interrupts.
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for caller, callee in itertools.pairwise(frames):
        names, more, _, values = inspect.getargvalues(callee)
        rest = values.get(more or "")
        arguments = [*map(values.get, names), *(rest if type(rest) is tuple else ())]
        if any(type(a) is int and b is caller for a, b in itertools.pairwise(arguments)):
            return True
    return False


def protect_finalizers() -> None:
    """Python drops an exception in a finalizer. If a signal raised it in ours, raise it again."""
    if getattr(sys.unraisablehook, "func", None) is not _raise_again:
        sys.unraisablehook = functools.partial(_raise_again, sys.unraisablehook)


def _hold(handler: Handler, number: int, frame: FrameType | None) -> None:
    now = time.monotonic()
    overdue = any(held == number and now - since > _PATIENCE_SECONDS for _, held, since in _held)
    if _holding and not overdue:
        _held.append((handler, number, now))
    else:
        _held[:] = [each for each in _held if each[1] != number]
        handler(number, frame)


def _deliver() -> None:
    if _held:
        handler, number, _ = _held[0]
        # As with the system's own signals, repeats that wait together count as one.
        _held[:] = [each for each in _held if each[1] != number]
        try:
            handler(number, sys._getframe())
        finally:
            _deliver()


def _raise_again(usual_hook: Callable[[Any], object], unraisable: Any) -> None:
    error = unraisable.exc_value
    frames = [*(f for f, _ in traceback.walk_tb(unraisable.exc_traceback)), sys._getframe().f_back]
    in_ours = any(f and f.f_globals.get("__name__", "").startswith("nbmonitor.") for f in frames)
    if not (in_ours and is_interrupt(error)):
        usual_hook(unraisable)
        return
    # The C function takes a class. From this thread, it would raise in this hook.
    again = type(type(error).__name__, (type(error),), {"__new__": lambda _: error})
    arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(again)
    _thread.start_new_thread(ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments)


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _forget_after_fork() -> None:
    global _holding
    _holding = False
    _held.clear()


if os.name == "posix":
    os.register_at_fork(after_in_child=_forget_after_fork)
