"""Opens recorders, and ends those that nobody closes: after a cell, at the next watch, at exit."""

import contextlib
import os
import sys
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nbmonitor import exits, marimo_kernel, signals
from nbmonitor.errors import NbmonitorError, warn
from nbmonitor.hosts import ipython_shell, running_marimo
from nbmonitor.monitor.recorder import Recorder
from nbmonitor.monitor.run_options import RunOptions
from nbmonitor.records import Entry
from nbmonitor.session.session import Session, ending, status_after
from nbmonitor.store.reader import RunReader
from nbmonitor.store.writer import open_writer, save_waiting

Owner = TypeVar("Owner")

# A script that catches its error, closes the monitor and exits with 1 does so within this time.
_EXIT_SECONDS = 10.0


class _Open(NamedTuple):
    owner: Callable[[], object]
    earlier_error: BaseException | None
    marimo_kernel: int | None


class _Finished(NamedTuple):
    session: Session
    process_id: int
    closed_at: float


_just_finished: _Finished | None = None
_open: dict[Recorder[Any], _Open] = {}
_shells: list[Any] = []
# Each is called with a recorder that has just started.
on_start: list[Callable[[Recorder[Any]], None]] = []


def open_recorder(
    options: RunOptions,
    make_recorder: Callable[[], Recorder[Any]],
    make_owner: Callable[[Recorder[Any]], Owner],
) -> Owner:
    """Start recording. Once nobody holds the owner, nobody can go on, and the recorder closes."""
    recorder = None
    try:
        with signals.deferred():
            _close_superseded(options)
            recorder = make_recorder()
            owner = make_owner(recorder)
            kernel = marimo_kernel.kernel_id()
            _open[recorder] = _Open(weakref.ref(owner), exits.uncaught_error(), kernel)
            _install_handlers()
            recorder.start(options, in_shell=bool(_shells or running_marimo()))
            for hear in on_start:
                hear(recorder)
    except BaseException as error:
        if recorder is not None:
            close(recorder, error)
        raise
    return owner


def open_recorders() -> list[Recorder[Any]]:
    """Those of this process."""
    return [recorder for recorder in _open if recorder.is_ours]


def recorder_at(path: Path) -> Recorder[Any] | None:
    """The open recorder whose file is at `path`."""
    found = (each for each in open_recorders() if _same_file(each.session.path, path))
    return next(found, None) if path.exists() else None


def hold(recorder: Recorder[Any], make_owner: Callable[[Recorder[Any]], object]) -> object:
    """An open recorder's owner, which is a new one if nobody has held the last."""
    owner = _open[recorder].owner() or make_owner(recorder)
    _open[recorder] = _open[recorder]._replace(owner=weakref.ref(owner))
    return owner


def close(recorder: Recorder[Any], error: BaseException | None) -> None:
    """Close a recorder at the user's word. It may be closed already."""
    session = recorder.session
    if session.writer is not None and session.running:
        session.writer.restore_if_deleted()
    _close(recorder, error, weights_are_current=True)


def unseen_error(recorder: Recorder[Any], *, in_flight: bool) -> BaseException | None:
    """What ended a recorder's training without its being told. It may still be `in_flight`."""
    entry, loop = _open.get(recorder), recorder.loop
    if entry is None or loop is None or not recorder.is_ours or not recorder.session.running:
        return None
    at_hand = loop.exceptions.error_in_flight() if in_flight else None
    at_hand = at_hand or exits.fatal_error(entry.earlier_error)
    is_ours = not loop.exceptions.has_yielded and status_after(at_hand) != "finished"
    return at_hand if is_ours else loop.exceptions.error()


@signals.deferred()
def _close(
    recorder: Recorder[Any], error: BaseException | None, *, weights_are_current: bool
) -> None:
    global _just_finished
    if not recorder.is_ours:
        return
    session = recorder.session
    was_training = session.running and session.has_worked
    try:
        recorder.close(error, weights_are_current=weights_are_current)
    finally:
        _open.pop(recorder, None)
    if was_training and status_after(error) == "finished":
        _just_finished = _Finished(session, os.getpid(), time.monotonic())


def _install_handlers() -> None:
    signals.protect_finalizers()
    exits.follow_exit_code()
    # After the writer's own, so that this runs first.
    exits.at_exit(_at_exit)
    exits.after_task(_after_task)
    if not _shells and (shell := ipython_shell()):
        shell.events.register("pre_run_cell", _before_cell)
        shell.events.register("post_run_cell", _after_cell)
        _shells.append(shell)
    marimo_kernel.follow_cells(_before_cell, _end_cell)


def _close_superseded(options: RunOptions) -> None:
    """Close the recorders of this model or path, and those that nobody holds any more."""
    global _just_finished
    for recorder, entry in list(_open.items()):
        session, loop = recorder.session, recorder.loop
        if (
            options.model_ids & recorder.model_ids
            or entry.owner() is None
            or _same_file(session.path, options.destination.path)
        ):
            # The weights may have been reset in place since its last step.
            _close(recorder, unseen_error(recorder, in_flight=False), weights_are_current=False)
        elif loop and recorder.is_ours and session.running and session.has_worked:
            loop.exceptions.yield_to_new_run()
    _just_finished = None


def _same_file(first: Path, second: Path | None) -> bool:
    try:
        return second is not None and os.path.samefile(first, second)
    except OSError:
        return first == second


def _of_this_notebook() -> list[tuple[Recorder[Any], _Open]]:
    kernel = marimo_kernel.kernel_id()
    return [item for item in list(_open.items()) if item[1].marimo_kernel == kernel]


@signals.deferred()
def _before_cell(_: object = None) -> None:
    for recorder, _entry in _of_this_notebook():
        if recorder.is_ours:
            recorder.resume()


def _after_cell(result: Any = None) -> None:
    _end_cell(getattr(result, "error_in_exec", None))


def _end_cell(error: BaseException | None) -> None:
    # A second press of the stop button has nothing left to stop.
    with contextlib.suppress(*[KeyboardInterrupt] * isinstance(error, KeyboardInterrupt)):
        _pause_all(error)


@signals.deferred()
def _pause_all(error: BaseException | None) -> None:
    for recorder, entry in _of_this_notebook():
        try:
            if recorder.is_ours:
                recorder.pause(error)
            if entry.owner() is None:
                _close(recorder, None, weights_are_current=False)
        except Exception as failure:
            warn(f"A listener failed at the end of the cell or task: {failure!r}.")


def _after_task() -> None:
    """The pool may kill this worker as soon as it has the result, or give it another task."""
    _pause_all(sys.exc_info()[1])
    save_waiting()
    _before_cell()


@signals.deferred()
def _at_exit() -> None:
    global _just_finished
    # A worker's handlers run while its exception is still on its way up.
    _take_back_finished(sys.exc_info()[1] or exits.fatal_error(None))
    for recorder in list(_open):
        try:
            if writer := recorder.session.writer:
                writer.restore_if_deleted(if_stepped_since=True)
            _close(recorder, unseen_error(recorder, in_flight=True), weights_are_current=True)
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
    closed = last.session.writer
    if closed is None or not is_exit or time.monotonic() - last.closed_at > _EXIT_SECONDS:
        return
    # The file may have been deleted or replaced since, and Python 3.12 starts no thread at exit.
    with contextlib.suppress(OSError, NbmonitorError, RuntimeError):
        path, mode = closed.path, "create_append_nocheck"
        writer = open_writer(
            path, mode=mode, resume=None, run_id=closed.run_id, shapes=None, fingerprint=str
        )
        with contextlib.closing(writer):
            if (latest := RunReader(path).latest("status")) and latest.data["status"] == "finished":
                data = {**latest.data, **ending(error, last.session.redactor)}
                writer.write(Entry(latest.step, "status", data))
