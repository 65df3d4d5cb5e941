"""Every use of marimo's private parts. It has no public word for a cell's start, end or rerun."""

# ruff: noqa: SLF001

import contextlib
import gc
import weakref
from collections.abc import Callable
from typing import Any

from nbmonitor.errors import warn
from nbmonitor.hosts import running_marimo

# The console is 610 px high at most and scrolls to its end, which would hide the run's status.
_IN_CONSOLE = '<div style="max-height: 560px; overflow: auto">{}</div>'

# For each kernel that is followed, what its running cell has been given to show.
_shown: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def kernel_id() -> int | None:
    """Of this thread's kernel. `marimo run` has one for each visitor, all in one process."""
    return None if (kernel := _kernel()) is None else id(kernel)


def follow_cells(before: Callable[[], None], after: Callable[[BaseException | None], None]) -> None:
    """Call these around each cell of this thread's kernel, if any. Only the first call counts."""
    if (kernel := _kernel()) is None or kernel in _shown:
        return
    marimo = running_marimo()
    shown = _shown[kernel] = []

    def start(*_: object) -> None:
        shown.clear()
        before()

    def end(_cell: object, _context: object, result: Any) -> None:
        after(_error(marimo, result.exception))
        if result.exception is not None or result.output is not None:
            _move_to_console(marimo, shown)
        shown.clear()

    try:
        runners, scheduler = marimo._runtime.runner, _context().active_scheduler
        # The cells that are queued now have a copy of the kernel's hooks, and nothing names it.
        found = (each for each in gc.get_objects() if type(each) is runners.cell_runner.Runner)
        for owner in [kernel, *(each for each in found if each._scheduler is scheduler)]:
            owner._hooks.add_pre_execution(start)
            owner._hooks.add_post_execution(end, runners.hooks.Priority.LATE)
    except (AttributeError, TypeError):
        warn(f"marimo {marimo.__version__} does not tell how a cell ends. Use `with watch(...)`.")


def show(widget: object) -> None:
    """Add to the running cell's output, where it outlasts the cell's value or error."""
    marimo = running_marimo()
    marimo.output.append(html := marimo.as_html(widget))
    if (kernel := _kernel()) in _shown:
        _shown[kernel].append(html)


def on_rerun(call: Callable[[], None]) -> None:
    """Call this when the running cell, if there is one, is run again or deleted."""
    with contextlib.suppress(AttributeError, RuntimeError):
        _context().cell_lifecycle_registry.add(_Disposal(call))


class _Disposal:
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def create(self, context: object) -> None:
        pass

    def dispose(self, context: object, deletion: bool) -> bool:
        self._call()
        return True


def _context() -> Any:
    return running_marimo()._runtime.context.get_context()


def _kernel() -> Any:
    try:
        return _context()._kernel
    except AttributeError:
        return None


def _error(marimo: Any, outcome: object) -> BaseException | None:
    """`marimo.stop` is a cell's way to return. Some failures are described, and not raised."""
    if outcome is None or isinstance(outcome, marimo.MarimoStopError):
        return None
    return outcome if isinstance(outcome, BaseException) else RuntimeError(outcome)


def _move_to_console(marimo: Any, shown: list[Any]) -> None:
    """A cell's value or error replaces its whole output."""
    # An exception in a hook would end the kernel.
    with contextlib.suppress(AttributeError, TypeError):
        messaging = marimo._messaging
        for html in shown:
            messaging.notification_utils.CellNotificationUtils.broadcast_console_output(
                channel=messaging.cell_output.CellChannel.MEDIA,
                mimetype="text/html",
                data=_IN_CONSOLE.format(html.text),
                cell_id=None,
                status=None,
            )
