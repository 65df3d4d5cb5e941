"""Ends monitors that nobody closes: at a cell's end, at the next `watch`, and at exit."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from nbmonitor.capture.names import Network
from nbmonitor.errors import warn
from nbmonitor.monitor.session import Session


class Owner(Protocol):
    """Holds a session while it is open. Without it, nobody can go on recording."""

    def _release(self) -> None:
        """Let go of the session, and so of the model."""


class _Ties(NamedTuple):
    owner: Callable[[], Owner | None]
    earlier_error: BaseException | None


_open: dict[Session, _Ties] = {}
_shells: list[Any] = []


def register(session: Session, owner: Owner) -> None:
    """Keep track of a session until it closes."""
    _open[session] = _Ties(weakref.ref(owner), _uncaught_error())
    ipython = sys.modules.get("IPython")
    if not _shells and ipython and (shell := ipython.get_ipython()):
        shell.events.register("pre_run_cell", _before_cell)
        shell.events.register("post_run_cell", _after_cell)
        _shells.append(shell)


def close(
    session: Session, error: BaseException | None = None, *, weights_are_current: bool = True
) -> None:
    """Close a session, unless that has happened or this is a forked child."""
    if session.is_ours and (ties := _open.pop(session, None)):
        try:
            session.close(error, weights_are_current=weights_are_current)
        finally:
            if owner := ties.owner():
                owner._release()


def close_superseded(network: Network, path: Path | None) -> None:
    """Close the monitors of this model or path, and those that nobody holds any more."""
    roots = {id(root) for root in network.roots.values()}
    for session, ties in list(_open.items()):
        recorder = session.recorder
        same_model = roots & {id(root) for root in recorder.context.options.network.roots.values()}
        if same_model or ties.owner() is None or _same_file(recorder.start.path, path):
            # The weights may have been reset in place since its last step.
            close(session, weights_are_current=False)


def _same_file(first: Path, second: Path | None) -> bool:
    try:
        return second is not None and os.path.samefile(first, second)
    except OSError:
        return first == second


def _uncaught_error() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _before_cell(_: object = None) -> None:
    for session in _open:
        session.unpause()


def _after_cell(result: Any = None) -> None:
    for session, ties in list(_open.items()):
        try:
            session.pause(getattr(result, "error_in_exec", None))
            if ties.owner() is None:
                close(session, weights_are_current=False)
        except Exception as failure:
            warn(f"A listener failed at the end of the cell: {failure!r}.")


# The writer's own exit hook was registered before this one, so it runs after it.
@atexit.register
def _at_exit() -> None:
    for session, ties in list(_open.items()):
        error = _uncaught_error()
        crashed = session.recorder.running and error is not ties.earlier_error
        try:
            close(session, error if crashed else None)
        except Exception as failure:
            warn(f"A listener failed at exit: {failure!r}.")
