"""When and how this process ends, also as a multiprocessing worker.

Python runs no `atexit` handler in a forked worker, tells no handler the exit code, and a pool kills
its workers as soon as it has their results. Each gap is closed here, and nowhere else.
"""

import atexit
import ctypes
import functools
import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

_POOLS = ("multiprocessing.pool", "concurrent.futures.process", "loky.process_executor")

_builtin_exit = sys.exit
_registered: set[tuple[int, Callable[[], None]]] = set()
_exit_request: BaseException | None = None


def at_exit(action: Callable[[], None]) -> None:
    """Call `action` once as this process ends, before the actions that were given earlier."""
    if _is_new(action):
        atexit.register(action)
        if multiprocessing.parent_process() is not None:
            from multiprocessing.util import Finalize

            Finalize(None, action, exitpriority=100)


def after_task(action: Callable[[], None]) -> None:
    """In a pool's worker, call `action` after each task, before its result goes back."""
    if multiprocessing.parent_process() is None or not _is_new(action):
        return
    from multiprocessing.connection import Connection

    send = Connection.send_bytes

    @functools.wraps(send)
    def act_and_send(*arguments: Any, **options: Any) -> None:
        sender: FrameType | None = sys._getframe(1)
        # Past the queue's own methods.
        while sender is not None and sender.f_code.co_name in ("put", "send"):
            sender = sender.f_back
        if sender and sender.f_globals.get("__name__", "").endswith(_POOLS):
            action()
        send(*arguments, **options)

    Connection.send_bytes = act_and_send  # type: ignore[method-assign]


def uncaught_error() -> BaseException | None:
    """The latest exception that Python, or a shell, reported because nothing caught it."""
    return getattr(sys, "last_value", None)


def fatal_error(earlier: BaseException | None) -> BaseException | None:
    """What is ending the process, if it is ending: an exit, or an error other than `earlier`."""
    if _exit_request is not None or threading.main_thread().is_alive():
        return _exit_request
    return None if uncaught_error() is earlier else uncaught_error()


def is_exiting() -> bool:
    """Whether a `SystemExit` has reached the top."""
    return _exit_request is not None


@functools.cache
def follow_exit_code() -> None:
    """Have `fatal_error` know of a `SystemExit`, however it is raised.

    The only trace of one is that Python reads its `code` attribute, so that read is observed.
    """
    (attributes,) = gc.get_referents(vars(SystemExit))
    code = attributes["code"]

    def read_code(request: SystemExit) -> object:
        global _exit_request
        reader = sys._getframe().f_back
        if reader is None or reader.f_globals.get("__name__") == "multiprocessing.process":
            _exit_request = without_frames(request)
        return code.__get__(request)

    attributes["code"] = property(read_code, code.__set__, code.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    script = getattr(sys.modules.get("__main__"), "__dict__", {})
    if script.get("exit") is _builtin_exit:
        script["exit"] = sys.exit


def describe(error: BaseException) -> str:
    """An exception in one text. An exit comes with the error that led to it."""
    text = f"{type(error).__name__}: {error}"
    cause = error.__context__ if isinstance(error, SystemExit) else None
    return text if cause is None else f"{text}, after {describe(cause)}"


def without_frames(error: BaseException) -> BaseException:
    """Stands for `error` in a status, without the traceback that keeps variables alive."""
    if not isinstance(error, SystemExit):
        base = Exception if isinstance(error, Exception) else BaseException
        stand_in: BaseException = type(type(error).__name__, (base,), {})(str(error))
    elif error.code and _began_with_interrupt(error):
        # As click exits after Ctrl-C.
        stand_in = KeyboardInterrupt()
    else:
        stand_in = SystemExit(error.code)
        stand_in.args = (describe(error).partition(": ")[2],)
    return stand_in


def _began_with_interrupt(error: BaseException) -> bool:
    cause = error.__context__
    return isinstance(error, KeyboardInterrupt) or bool(cause and _began_with_interrupt(cause))


def raise_whole_exits() -> None:
    """Before Python 3.12, `sys.exit` makes no `SystemExit` object unless something catches it.

    This has to come before `sys.exit(main())` looks the function up, so on import.
    """
    if sys.version_info < (3, 12) and sys.exit is _builtin_exit:
        # Like the builtin, a partial does not become a method in a class.
        sys.exit = functools.update_wrapper(functools.partial(_exit), _builtin_exit)


def _exit(status: Any = None, /) -> NoReturn:
    try:
        _builtin_exit(status)
    except SystemExit:
        raise


def _is_new(action: Callable[[], None]) -> bool:
    """A forked child has to register again."""
    key = os.getpid(), action
    is_new = key not in _registered
    _registered.add(key)
    return is_new
