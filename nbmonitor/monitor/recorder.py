"""The life of one `watch`: it opens, pauses between a notebook's cells, and closes."""

import abc
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from nbmonitor import signals
from nbmonitor.incidents import Incident
from nbmonitor.listener import Event, PhaseEndEvent
from nbmonitor.monitor.loop import Loop
from nbmonitor.monitor.run_options import RunOptions
from nbmonitor.records import Entry
from nbmonitor.redaction import without_home
from nbmonitor.schema import TRAIN
from nbmonitor.session.opening import Start
from nbmonitor.session.session import Session
from nbmonitor.store.names import settled

ItsLoop = TypeVar("ItsLoop", bound=Loop[Any])


class Outcome(NamedTuple):
    """What a closed monitor still knows of its loop."""

    should_stop: bool = False
    next_epoch: int = 0


class Recorder(abc.ABC, Generic[ItsLoop]):
    """Closing lets go of the `loop`, and so of any model. The `session` stays, to be read."""

    def __init__(self, session: Session, loop: ItsLoop | None, link: Path | None) -> None:
        self.session, self.loop, self.outcome = session, loop, Outcome()
        self._link, self._process_id = link, os.getpid()
        self._step_at_cell_start = self._work_at_poll = -1
        self._closing = self._has_ended = False

    def __getstate__(self) -> dict[str, Any]:
        return self.resume_point()

    def __setstate__(self, point: dict[str, Any]) -> None:
        """A copy is closed, and only knows where the run is."""
        start = Start(settled(point["path"]), point["run_id"], point["step"])
        Recorder.__init__(self, Session(None, start), None, point.get("link"))

    @property
    def is_ours(self) -> bool:
        """False in a forked child, such as a loader's worker."""
        return os.getpid() == self._process_id

    @property
    def model_ids(self) -> set[int]:
        """The `id` of each model that is being watched."""
        return set()

    def with_batches(self, incidents: Iterable[Incident]) -> list[Incident]:
        """These, with the batches that are still in memory."""
        return list(incidents)

    def start(self, options: RunOptions, *, in_shell: bool) -> None:
        """Record the session, and get ready for the first step."""
        assert self.loop is not None
        session, loop, step = self.session, self.loop, self.session.start.step
        session.open(show=options.show)
        with session.guard("the machine's description"):
            if (described := self._describe(loop)) is not None:
                about: dict[str, Any] = {"run_id": session.start.run_id, "started": time.time()}
                about["file"] = session.start.path.name
                about |= {"goal": list(session.goal)} if session.goal else {}
                session.emit(Entry(step, "session", about | described | {"config": options.config}))
        session.listeners.notify("on_phase_start", Event(step, None, TRAIN))
        self._prepare(loop)
        session.flush()
        session.start_polling(lambda: self._poll(in_shell=in_shell))
        loop.start()

    @signals.deferred()
    def flush(self) -> None:
        """Return once everything recorded so far is committed."""
        session, loop = self.session, self.loop
        if session.writer is not None:
            session.writer.restore_if_deleted()
        if loop is not None and self.is_ours:
            loop.finish_left_epoch()
            self._catch_up(loop)
            self._flush(loop)
        elif session.writer is not None:
            # After a full disk, a closed writer goes on trying.
            session.writer.flush()

    @signals.deferred()
    def checkpoint(self) -> dict[str, Any]:
        """Commit all that `watch(resume=...)` needs, and return `resume_point`."""
        if (loop := self.loop) is not None and self.is_ours:
            self._before_checkpoint(loop)
        self.flush()
        return self.resume_point()

    def resume_point(self) -> dict[str, Any]:
        """The run and its last finished step, in plain values."""
        session = self.session
        run_id, step = (session.writer or session.start).run_id, session.position.step
        # A copy of the project may have a folder of its own where this one has a link.
        link = {} if self._link is None else {"link": without_home(self._link)}
        return {"path": without_home(session.path), "run_id": run_id, "step": step, **link}

    def resume(self) -> None:
        """A notebook cell begins, which may train."""
        if (loop := self.loop) is not None:
            self._step_at_cell_start = loop.position.step
            loop.resume()

    def pause(self, error: BaseException | None, *, settle: bool = True) -> None:
        """A notebook cell, or a worker's task, has ended. The run is at an end for now.

        Unless it is to `settle`, the display stays live.
        """
        if (loop := self.loop) is None:
            return
        session = self.session
        error = (None if loop.exceptions.has_yielded else error) or loop.exceptions.error()
        loop.exceptions.clear()
        try:
            loop.finish_left_epoch(error)
        finally:
            loop.suspend()
            self._before_pause(loop, error)
            if error is not None:
                loop.abandon_step()
            # A new run's first step may fail before the monitor hears of it.
            is_blank = not (session.has_worked or loop.position.step or session.start.continued)
            if session.running or (is_blank and error is not None):
                self._end(loop, error, self._fingerprint(loop))
            loop.clock.pause(counted=loop.position.step != self._step_at_cell_start)
            try:
                self._flush(loop)
            finally:
                if settle:
                    session.settle_view()

    def close(self, error: BaseException | None, *, weights_are_current: bool) -> None:
        """Finish the file and remove every hook, whatever a listener raises."""
        session, loop = self.session, self.loop
        if loop is None or self._closing:
            return
        try:
            self._closing = True
            loop.finish_left_epoch(error)
            self._stop_once(loop, error, weights_are_current)
            self._flush(loop)
            end = PhaseEndEvent(loop.position.step, None, TRAIN, loop.clock.elapsed(), {})
            session.listeners.notify("on_phase_end", end)
            self._release(loop)
        except BaseException:
            # Both may be repeated, so whichever was cut short or never reached is done now.
            try:
                self._stop_once(loop, error, weights_are_current)
            finally:
                self._release(loop)
            raise

    @abc.abstractmethod
    def _describe(self, loop: ItsLoop) -> dict[str, Any] | None:
        """For the "session" entry, if there is to be one."""

    @abc.abstractmethod
    def _fingerprint(self, loop: ItsLoop) -> str | None:
        """Of the weights that the run ends with, if it ends now."""

    @abc.abstractmethod
    def _stop(self, loop: ItsLoop, error: BaseException | None, weights_are_current: bool) -> None:
        """The loop has stopped for good: `_end` the run if it has not ended."""

    def _prepare(self, loop: ItsLoop) -> None:
        """The session has been recorded."""

    def _catch_up(self, loop: ItsLoop) -> None:
        """The user is about to read the run."""

    def _before_checkpoint(self, loop: ItsLoop) -> None:
        """Record what a resume will need."""

    def _before_pause(self, loop: ItsLoop, error: BaseException | None) -> None:
        """The loop has been suspended."""

    def _stop_once(self, loop: ItsLoop, error: BaseException | None, current: bool) -> None:
        if not self._has_ended:
            loop.stop()
            self._stop(loop, error, current)
            self._has_ended = True

    def _end(self, loop: ItsLoop, error: BaseException | None, digest: str | None) -> None:
        loop.progress.record()
        self.session.set_ended(error, digest)

    def _flush(self, loop: ItsLoop) -> None:
        loop.flush()
        self.session.flush(closing=loop.closed)

    def _release(self, loop: ItsLoop) -> None:
        loop.exceptions.clear()
        self.outcome, self.loop = Outcome(loop.should_stop, loop.next_epoch), None
        self.session.close()

    def _poll(self, *, in_shell: bool) -> None:
        """On the writer's thread. No cell ends after training in a thread or a callback."""
        if (loop := self.loop) is None or not in_shell:
            return
        before, self._work_at_poll = self._work_at_poll, loop.work_done()
        is_idle = before == self._work_at_poll
        if self.session.running and loop.exceptions.caller_has_left and is_idle:
            self.session.set_ended(loop.exceptions.error(), self._fingerprint(loop))
