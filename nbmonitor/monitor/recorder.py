"""The life of one `watch`: it opens, pauses between a notebook's cells, and closes."""

import dataclasses
import os
from typing import Any, NamedTuple

from nbmonitor import exits, signals
from nbmonitor.checks.model import setup_findings
from nbmonitor.errors import warn
from nbmonitor.listener import Event, PhaseEndEvent
from nbmonitor.monitor.kept_steps import KeptSteps
from nbmonitor.monitor.opening import describe_session, open_session
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.training_loop import TrainingLoop
from nbmonitor.records import Entry
from nbmonitor.redaction import without_home
from nbmonitor.schema import TRAIN, loss_series
from nbmonitor.session.opening import Start
from nbmonitor.session.session import Session, status_after
from nbmonitor.store.names import settled
from nbmonitor.torch_utils.ranks import Ranks


class RankError(Exception):
    """Another rank of the job has failed."""


class Outcome(NamedTuple):
    """What a closed monitor still knows of its loop."""

    should_stop: bool = False
    next_epoch: int = 0


class Recorder:
    """Closing lets go of the `loop`, and so of the model. The `session` stays, to be read."""

    def __init__(self, options: Options) -> None:
        self._link, self._process_id = options.destination.link, os.getpid()
        self._step_at_cell_start = self._step_at_poll = -1
        self._reminded = self._closing = self._has_ended = False
        self.outcome = Outcome()
        self._ranks = Ranks(options.distributed)
        self.session, self._processes, intervals = open_session(options, self._ranks)
        try:
            self.loop: TrainingLoop | None = TrainingLoop(
                self.session, options, self._ranks, intervals
            )
        except BaseException:
            self._ranks.disconnect()
            self.session.close()
            raise
        self.kept = self.loop.every_step.reports.kept if self.loop.every_step else KeptSteps()

    def __getstate__(self) -> dict[str, Any]:
        return self.resume_point()

    def __setstate__(self, point: dict[str, Any]) -> None:
        """A copy is closed, and only knows where the run is."""
        start = Start(settled(point["path"]), point["run_id"], point["step"])
        self.session, self.loop, self.outcome = Session(None, start), None, Outcome()
        self._link, self._process_id = point.get("link"), os.getpid()
        self.kept = KeptSteps()

    @property
    def is_ours(self) -> bool:
        """False in a forked child, such as a loader's worker."""
        return os.getpid() == self._process_id

    def start(self, *, in_shell: bool) -> None:
        """Record the session and put the hooks in place."""
        assert self.loop is not None
        session, loop, options = self.session, self.loop, self.loop.options
        step = session.start.step
        session.open(show=options.show)
        fingerprint = loop.weights.remember()
        with session.guard("the machine's description"):
            described = describe_session(session, options, self._ranks, self._processes)
            session.emit(Entry(step, "session", {**described, "fingerprint": fingerprint}))
        session.series.claim([loss_series(TRAIN)])
        session.listeners.notify("on_phase_start", Event(step, None, TRAIN))
        loop.sampler.start()
        loop.system.start()
        self._label_limits(options)
        with session.guard("the model check"):
            for finding in setup_findings(options.models.wrapped, options.optimizers):
                session.add_finding(dataclasses.replace(finding, step=step))
        session.flush()
        session.start_polling(self._end_if_left if in_shell else lambda: None)
        loop.start()

    @signals.deferred()
    def flush(self) -> None:
        """Return once everything recorded so far is committed."""
        session, loop = self.session, self.loop
        if session.writer is not None:
            session.writer.restore_if_deleted()
        if loop is not None and self.is_ours:
            loop.finish_left_epoch()
            if loop.every_step is not None:
                loop.every_step.catch_up()
            self._flush(loop)
        elif session.writer is not None:
            # After a full disk, a closed writer goes on trying.
            session.writer.flush()

    @signals.deferred()
    def checkpoint(self) -> dict[str, Any]:
        """Commit all that `watch(resume=...)` needs, and return `resume_point`."""
        if (loop := self.loop) is not None and self.is_ours:
            self.session.confirm_new_run()
            if not loop.step_has_begun:
                loop.weights.record()
            if loop.rank_sync is None:
                # So that the totals continue exactly.
                loop.system.sample()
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
            loop.clock.resume()
            loop.sampler.resume()

    def pause(self, error: BaseException | None) -> None:
        """A notebook cell, or a worker's task, has ended. The run is at an end for now."""
        if (loop := self.loop) is None:
            return
        session, step = self.session, loop.position.step
        error = (None if loop.exceptions.has_yielded else error) or loop.exceptions.error()
        loop.exceptions.clear()
        try:
            loop.finish_left_epoch(error)
        finally:
            loop.suspend()
            if session.running:
                self._record_trained_weights(loop, error)
            if error is not None:
                loop.abandon_step()
            else:
                self._warn_if_never_stepped(loop)
            # A new run's first step may fail before the monitor hears of it.
            is_blank = not step and not session.start.continued
            if session.running or (is_blank and error is not None):
                self._end(loop, error, loop.weights.remember())
            loop.clock.pause(counted=step != self._step_at_cell_start)
            try:
                self._flush(loop)
            finally:
                session.settle_view()

    def close(self, error: BaseException | None, *, weights_are_current: bool) -> None:
        """Finish the file and remove every hook, whatever a listener raises."""
        session, loop = self.session, self.loop
        if loop is None or self._closing:
            return
        try:
            self._closing = True
            loop.finish_left_epoch(error)
            self._stop(loop, error, weights_are_current)
            self._flush(loop)
            end = PhaseEndEvent(loop.position.step, None, TRAIN, loop.clock.elapsed(), {})
            session.listeners.notify("on_phase_end", end)
            self._release(loop)
        except BaseException:
            # Both may be repeated, so whichever was cut short or never reached is done now.
            try:
                self._stop(loop, error, weights_are_current)
            finally:
                self._release(loop)
            raise

    def _stop(self, loop: TrainingLoop, error: BaseException | None, current: bool) -> None:
        if self._has_ended:
            return
        loop.stop()
        if loop.rank_sync is not None:
            with self.session.guard("values over all ranks"):
                failed = error is not None and status_after(error) != "finished"
                theirs = loop.rank_sync.finish(exits.describe(error) if error and failed else None)
                error = RankError(theirs) if theirs and not failed else error
        if error is None:
            self._warn_if_never_stepped(loop)
        if self.session.running or error is not None:
            weights = loop.weights
            # The loop may call `step` before the optimizer's.
            digest = weights.remember() if current else weights.last(updated=loop.sampler.updated)
            if digest is not None:
                self._record_trained_weights(loop, error)
            self._end(loop, error, digest)
        self._has_ended = True

    def _release(self, loop: TrainingLoop) -> None:
        loop.exceptions.clear()
        self.outcome, self.loop = Outcome(loop.should_stop, loop.next_epoch), None
        self.session.close()

    def _flush(self, loop: TrainingLoop) -> None:
        loop.training.metrics.flush()
        loop.sampler.record_held_samples()
        loop.logged.record_means()
        loop.passes.flush()
        self.session.flush(closing=loop.closed)

    def _end(self, loop: TrainingLoop, error: BaseException | None, digest: str | None) -> None:
        loop.sampler.record_held_samples()
        if loop.rank_sync is None or not loop.rank_sync.buffer.has_steps:
            loop.system.sample()
        loop.progress.record()
        self.session.set_ended(error, digest)

    def _record_trained_weights(self, loop: TrainingLoop, error: BaseException | None) -> None:
        """An error may have come in the middle of an update, or from the device."""
        if error is None or not (loop.sampler.has_stepped or status_after(error) == "failed"):
            loop.trained_weights.record(updated=loop.sampler.updated)

    def _end_if_left(self) -> None:
        """On the writer's thread. No cell ends after training in a thread or a callback."""
        loop, step = self.loop, self.session.position.step
        before, self._step_at_poll = self._step_at_poll, step
        if loop and self.session.running and loop.exceptions.caller_has_left and step == before:
            self.session.set_ended(loop.exceptions.error(), loop.weights.remember())

    def _warn_if_never_stepped(self, loop: TrainingLoop) -> None:
        trained = loop.sampler.updated or len(loop.training.batches) > 1
        if trained and not self.session.has_stepped and not self._reminded:
            self._reminded = True
            warn("No step was recorded. Call monitor.step() at the end of each training step.")

    def _label_limits(self, options: Options) -> None:
        """Say what the numbers are not."""
        guard, start = self.session.guard, self.session.start
        for kind in sorted(options.kinds):
            if kind in ("activations", "activation_gradients"):
                if self._ranks.size > 1:
                    guard.label(kind, "rank 0 only")
            elif options.models.flattened:
                guard.label(kind, "this rank's shard only; FSDP2 gives whole tensors")
        if options.kinds and (reason := options.models.why_nothing_is_selected()):
            guard.unavailable("tensors", reason, loudly=True)
        if options.every.system and start.totals_step != start.step:
            guard.unavailable(
                "system/total_examples",
                f"the totals leave out steps {start.totals_step + 1} to {start.step}, "
                "which were not counted before the run was continued",
            )
