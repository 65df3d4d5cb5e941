"""Ends monitors that nobody closes: after a cell or a task, at the next `watch`, and at exit."""

import contextlib
import os
import sys
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from nbmonitor import exits
from nbmonitor.capture.names import Network
from nbmonitor.errors import NbmonitorError, warn
from nbmonitor.monitor.opening import Writer
from nbmonitor.monitor.session import Session, status_after
from nbmonitor.records import Entry
from nbmonitor.redaction import Redactor
from nbmonitor.store.reader import RunReader
from nbmonitor.store.writer import open_writer, save_waiting


class Owner(Protocol):
    """Holds a session while it is open. Without it, nobody can go on recording."""

    def _release(self) -> None:
        """Let go of the session, and so of the model."""


class _Ties(NamedTuple):
    owner: Callable[[], Owner | None]
    earlier_error: BaseException | None


class _Finished(NamedTuple):
    writer: Writer
    redactor: Redactor
    process_id: int
    closed_at: float


# A script that catches its error, closes the monitor and exits with 1 does so within this time.
_EXIT_SECONDS = 10.0

_just_finished: _Finished | None = None
_open: dict[Session, _Ties] = {}
_shells: list[Any] = []


def register(session: Session, owner: Owner) -> None:
    """Keep track of a session until it closes."""
    _open[session] = _Ties(weakref.ref(owner), exits.uncaught_error())
    exits.follow_exit_code()
    # After the writer's own, so that this runs first.
    exits.at_exit(_at_exit)
    exits.after_task(_after_task)
    ipython = sys.modules.get("IPython")
    if not _shells and ipython and (shell := ipython.get_ipython()):
        shell.events.register("pre_run_cell", _before_cell)
        shell.events.register("post_run_cell", _after_cell)
        _shells.append(shell)
    session.in_notebook = bool(_shells)


def unseen_error(session: Session, *, in_flight: bool) -> BaseException | None:
    """What ended a session's training without its being told. It may still be `in_flight`."""
    ties, scope = _open.get(session), session.recorder.scope
    if ties is None or not session.is_ours or not session.recorder.running:
        return None
    at_hand = scope.error_in_flight() if in_flight else None
    at_hand = at_hand or exits.fatal_error(ties.earlier_error)
    return scope.error() if scope.is_settled or status_after(at_hand) == "finished" else at_hand


def close(
    session: Session, error: BaseException | None = None, *, weights_are_current: bool = True
) -> None:
    """Close a session, unless that has happened or this is a forked child."""
    global _just_finished
    if session.is_ours and (ties := _open.pop(session, None)):
        recorder = session.recorder
        was_training = recorder.running and recorder.position.step > recorder.start.step
        try:
            session.close(error, weights_are_current=weights_are_current)
        finally:
            if owner := ties.owner():
                owner._release()
        if was_training and recorder.writer and status_after(error) == "finished":
            redactor = recorder.ledger.redactor
            _just_finished = _Finished(recorder.writer, redactor, os.getpid(), time.monotonic())


def close_superseded(network: Network, path: Path | None) -> None:
    """Close the monitors of this model or path, and those that nobody holds any more."""
    global _just_finished
    roots = {id(root) for root in network.roots.values()}
    for session, ties in list(_open.items()):
        recorder = session.recorder
        same_model = roots & {id(root) for root in recorder.context.options.network.roots.values()}
        if same_model or ties.owner() is None or _same_file(recorder.path, path):
            # The weights may have been reset in place since its last step.
            close(session, unseen_error(session, in_flight=False), weights_are_current=False)
        elif session.is_ours and recorder.running and recorder.position.step > recorder.start.step:
            recorder.scope.settle()
    _just_finished = None


def _same_file(first: Path, second: Path | None) -> bool:
    try:
        return second is not None and os.path.samefile(first, second)
    except OSError:
        return first == second


def _before_cell(_: object = None) -> None:
    for session in _open:
        if session.is_ours:
            session.unpause()


def _after_cell(result: Any = None) -> None:
    _pause_all(getattr(result, "error_in_exec", None))


def _pause_all(error: BaseException | None) -> None:
    for session, ties in list(_open.items()):
        try:
            if session.is_ours:
                session.pause(None if session.recorder.scope.is_settled else error)
            if ties.owner() is None:
                close(session, weights_are_current=False)
        except Exception as failure:
            warn(f"A listener failed at the end of the cell or task: {failure!r}.")


def _after_task() -> None:
    """The pool may kill this worker as soon as it has the result, or give it another task."""
    _pause_all(sys.exc_info()[1])
    save_waiting()
    _before_cell()


def _at_exit() -> None:
    global _just_finished
    # A worker's handlers run while its exception is still on its way up.
    _take_back_finished(sys.exc_info()[1] or exits.fatal_error(None))
    for session in list(_open):
        try:
            if writer := session.recorder.writer:
                writer.insist(if_stepped_since=True)
            close(session, unseen_error(session, in_flight=True))
        except Exception as failure:
            warn(f"A listener failed at exit: {failure!r}.")
    _just_finished = None


def _take_back_finished(error: BaseException | None) -> None:
    """A run that is closed on the way to a failing exit has not finished.

    Nor has one whose `finally` block took a `StopIteration` for the end of the data. Any other
    exception after a clean close is about later work.
    """
    last = _just_finished
    if last is None or last.process_id != os.getpid() or status_after(error) == "finished":
        return
    is_exit = exits.is_exiting() or isinstance(error, SystemExit | StopIteration)
    if error is None or not is_exit or time.monotonic() - last.closed_at > _EXIT_SECONDS:
        return
    path, run_id = last.writer.path, last.writer.run_id
    # The file may have been deleted or replaced since, and Python 3.12 starts no thread at exit.
    with contextlib.suppress(OSError, NbmonitorError, RuntimeError):
        writer = open_writer(
            path,
            mode="create_append_nocheck",
            resume=None,
            run_id=run_id,
            shapes={},
            fingerprint=str,
        )
        with contextlib.closing(writer):
            if (latest := RunReader(path).latest("status")) and latest.data["status"] == "finished":
                status = status_after(error)
                failure = exits.describe(error) if status == "failed" else None
                data = {**latest.data, "status": status, "error": failure}
                writer.write(last.redactor.record(Entry(latest.step, "status", data)))
