"""Ends monitors that nobody closes: at a cell's end, at the next `watch`, and at exit."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from nbmonitor.capture.names import Network
from nbmonitor.errors import warn
from nbmonitor.monitor.loops import Loops
from nbmonitor.monitor.recorder import Recorder


class Owner(Protocol):
    """Holds a session while it is open."""

    def _release(self) -> None:
        """Let go of it, and so of the model."""


@dataclass(eq=False)
class Session:
    """An open monitor's parts. `owner` is the `Monitor`, without which nobody can go on."""

    recorder: Recorder
    loops: Loops
    owner: Callable[[], Owner | None]
    earlier_error: object = None

    def close(
        self, error: BaseException | None = None, *, weights_are_current: bool = True
    ) -> None:
        """Close, unless that has happened or this is a forked child."""
        recorder = self.recorder
        if recorder.closed or recorder.process_id != os.getpid():
            return
        try:
            self.loops.finish_left_epoch(error)
        finally:
            _open.remove(self)
            try:
                recorder.close(error, weights_are_current=weights_are_current)
            finally:
                if owner := self.owner():
                    owner._release()


_open: list[Session] = []
_shells: list[Any] = []


def register(recorder: Recorder, owner: Owner) -> Session:
    """Keep track of a monitor until it closes."""
    session = Session(recorder, Loops(recorder), weakref.ref(owner), _uncaught_error())
    _open.append(session)
    ipython = sys.modules.get("IPython")
    if not _shells and ipython and (shell := ipython.get_ipython()):
        shell.events.register("pre_run_cell", _before_cell)
        shell.events.register("post_run_cell", _after_cell)
        _shells.append(shell)
    return session


def close_superseded(network: Network, path: Path | None) -> None:
    """Close the monitors of this model or path, and those that nobody holds any more."""
    roots = {id(root) for root in network.roots.values()}
    for session in list(_open):
        recorder = session.recorder
        same_model = roots & {id(root) for root in recorder.context.options.network.roots.values()}
        if same_model or session.owner() is None or _same_file(recorder.start.path, path):
            # The weights may have been reset in place since its last step.
            session.close(weights_are_current=False)


def _same_file(first: Path, second: Path | None) -> bool:
    try:
        return second is not None and os.path.samefile(first, second)
    except OSError:
        return first == second


def _uncaught_error() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _before_cell(_: object = None) -> None:
    for session in _open:
        session.recorder.unpause()


def _after_cell(result: Any = None) -> None:
    error = getattr(result, "error_in_exec", None)
    for session in list(_open):
        try:
            session.loops.finish_left_epoch(error)
            session.recorder.pause(error)
            if session.owner() is None:
                session.close(weights_are_current=False)
        except Exception as failure:
            warn(f"A listener failed at the end of the cell: {failure!r}.")


# The writer's own exit hook was registered before this one, so it runs after it.
@atexit.register
def _at_exit() -> None:
    for session in list(_open):
        error = _uncaught_error()
        crashed = session.recorder.running and error is not session.earlier_error
        try:
            session.close(error if crashed else None)
        except Exception as failure:
            warn(f"A listener failed at exit: {failure!r}.")
