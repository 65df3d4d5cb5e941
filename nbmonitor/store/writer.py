"""Writes records to a run file from a background thread."""

import atexit
import contextlib
import functools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from nbmonitor.records import Entry, Record
from nbmonitor.store.backlog import Backlog, store
from nbmonitor.store.modes import MODES, Opening, Request, Shapes, open_run_file
from nbmonitor.store.names import fresh_path

__all__ = ["MODES", "RunWriter", "fresh_path", "open_writer"]

FLUSH_SECONDS = 1.0
_COMMIT_BYTES = 16_000_000
# While the disk refuses, each try should cost training little.
_TRIAL_COMMIT_BYTES = 100_000
# A wait without a timeout cannot be interrupted on Windows.
_WAKE_SECONDS = 0.05

_open_writers: set["RunWriter"] = set()


def open_writer(
    path: Path,
    *,
    mode: str,
    resume: int | None,
    run_id: str | None,
    shapes: Shapes,
    fingerprint: Callable[[], str],
    first_step: int = 0,
) -> "RunWriter":
    """Create or continue the run at `path`, as docs/run-files.md describes.

    `resume` is the last step to keep, and `run_id` the run that the file must hold. `shapes` has
    the model's parameters, with None for a lazy one. `first_step` is where a new file's count
    starts; if it is set, `resume` does not insist on a file.
    """
    path = Path(os.path.abspath(path.expanduser()))
    request = Request(mode, resume, run_id, shapes, fingerprint, first_step)
    try:
        opening = open_run_file(path, request)
    except OSError as error:
        if error.errno is None or error.strerror != os.strerror(error.errno):
            raise
        advice = f"{error.strerror}. Give a path that can be written, in place of"
        raise OSError(error.errno, advice, str(path)) from None
    try:
        return RunWriter(path, opening)
    except BaseException:
        opening.file.close()
        raise


class RunWriter:
    """The one writer of a run.

    Every commit is made by its thread, out of reach of `KeyboardInterrupt` and signal handlers.
    So `flush` and `close` must not be called while holding a lock that `collect` needs.
    """

    def __init__(self, path: Path, opening: Opening) -> None:
        self.path = path
        self.run_id = opening.file.identity.run_id
        self.continued = opening.continued
        self.last_step = opening.last_step
        self.last_epoch = opening.last_epoch
        self.renamed_to = opening.renamed_to
        self._file = opening.file
        self._backlog = Backlog()
        self._problems: deque[str] = deque()
        self._reported: set[str] = set()
        self._refusal: str | None = None
        self._collect: Callable[[], None] | None = None
        self._requests: queue.SimpleQueue[threading.Lock] = queue.SimpleQueue()
        self._closing = False
        self._finished = False
        self._process_id = os.getpid()
        self._report_opening(opening)
        self._thread = threading.Thread(target=self._work, name="nbmonitor-writer", daemon=True)
        self._thread.start()
        _open_writers.add(self)

    def start(self, collect: Callable[[], None]) -> None:
        """Have the thread call `collect` before each of its own flushes."""
        self._collect = collect

    def write(self, record: Record) -> None:
        """Queue a record. This never raises, and never waits for the disk."""
        if os.getpid() != self._process_id or self._finished:
            return
        try:
            self._backlog.add(record)
        except Exception as error:
            self._report("record", f"A record could not be stored in {self.path}: {error!r}.")

    def flush(self) -> None:
        """Return once all that was written is committed, or the disk has refused it."""
        if os.getpid() != self._process_id or threading.get_ident() == self._thread.ident:
            return
        # An interrupt can leave an `Event` stuck, or `Thread.is_alive` wrong, but not a bare lock.
        waiting = threading.Lock()
        waiting.acquire()
        self._requests.put(waiting)
        while not self._finished and not waiting.acquire(timeout=_WAKE_SECONDS):
            pass

    def take_problems(self) -> list[str]:
        """What the user should be warned of, each returned once."""
        if self._backlog.has_overflowed and self._refusal is None:
            self._report(
                "overflow",
                f"Records arrive faster than {self.path} can take them, so the run will have "
                "gaps. Record less often, or to a faster disk.",
            )
        return [self._problems.popleft() for _ in range(len(self._problems))]

    def close(self) -> None:
        """Flush, end the thread and unlock. If this is interrupted, the thread still does so."""
        if os.getpid() != self._process_id:
            return
        self._closing = True
        if threading.get_ident() != self._thread.ident:
            while not self._finished:
                self.flush()
            self._thread.join()

    def _report_opening(self, opening: Opening) -> None:
        if not opening.file.claim.is_locked:
            self._report(
                "locks",
                f"The file system of {self.path} has no locks. Make sure that no other process "
                "records to this path.",
            )
        if opening.last_step > opening.stored_step:
            first, last = opening.stored_step + 1, opening.last_step
            reason = f"The run was resumed after step {last}, and its file ended before that."
            gap = {"what": "steps", "reason": reason, "last_step": last}
            self._backlog.add(Entry(first, "gap", gap))
            self._report("behind", f"{self.path} lacks steps {first} to {last}. {reason}")

    def _report(self, subject: str, message: str) -> None:
        if subject not in self._reported:
            self._reported.add(subject)
            self._problems.append(message)

    def _work(self) -> None:
        due = time.monotonic() + FLUSH_SECONDS
        while not self._finished:
            request = None
            with contextlib.suppress(queue.Empty):
                request = self._requests.get(timeout=max(due - time.monotonic(), 0))
            # Read before the commit, which then covers all that was written before `close`.
            closing = self._closing
            if request is None:
                due = time.monotonic() + FLUSH_SECONDS
                self._run_collect()
            self._commit_backlog()
            if closing:
                self._finish()
            if request is not None:
                request.release()

    def _run_collect(self) -> None:
        try:
            if self._collect is not None and not self._closing:
                self._collect()
        except BaseException as error:  # Even SystemExit must not end the thread.
            self._report("collect", f"The latest steps could not be collected: {error!r}.")

    def _commit_backlog(self) -> None:
        try:
            self._commit_waiting()
        except Exception as error:
            self._refusal = getattr(error, "strerror", None) or str(error)
            if self._closing:
                return
            self._report(
                "outage",
                f"Cannot write to {self.path}: {self._refusal}. Training goes on, and the file is "
                "whole. New records wait in memory, and are written once the disk takes them.",
            )
            return
        if self._refusal is not None:
            self._backlog.has_overflowed = False
            self._refusal = None
            self._reported.discard("outage")

    def _commit_waiting(self) -> None:
        size = _COMMIT_BYTES if self._refusal is None else _TRIAL_COMMIT_BYTES
        waiting = len(self._backlog)
        while waiting > 0:
            items = self._backlog.oldest(size)
            self._file.edit(functools.partial(store, items))
            self._backlog.remove(len(items))
            waiting += self._backlog.queue_gaps() - len(items)
            size = min(2 * size, _COMMIT_BYTES)
            if self._file.is_deleted():
                self._report("deleted", f"{self.path} was deleted, so this run is not being kept.")

    def _finish(self) -> None:
        if self._refusal is not None:
            self._report(
                "lost",
                f"The last records of the run are not in {self.path}, which could not be written "
                f"before it closed: {self._refusal}.",
            )
        self._backlog.clear()
        self._collect = None
        self._file.close()
        self._finished = True
        _open_writers.discard(self)


@atexit.register
def _close_all() -> None:
    # A daemon thread that is inside HDF5 when Python shuts down can hang or crash it.
    for writer in list(_open_writers):
        writer.close()
