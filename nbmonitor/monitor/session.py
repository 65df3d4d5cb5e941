"""The beginning, the pauses and the end of one `watch`."""

import dataclasses
import functools
import os

from nbmonitor import exits
from nbmonitor.checks.model import setup_findings
from nbmonitor.errors import warn
from nbmonitor.listener import PhaseEndEvent
from nbmonitor.monitor.express import Express
from nbmonitor.monitor.loops import Loops
from nbmonitor.monitor.opening import describe_session
from nbmonitor.monitor.recorder import Recorder
from nbmonitor.records import Entry, Status
from nbmonitor.view.live import LiveView


class RankError(Exception):
    """Another rank of the job has failed."""


class Session:
    """A notebook cell's end pauses it; `close` ends it."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.loops = recorder, Loops(recorder)
        self.express = Express(recorder, self.loops)
        self._context, self._problems = recorder.context, recorder.problems
        self._process_id = os.getpid()
        self._step_at_cell_start, self._reminded = -1, False
        # The weights at `watch` or at the end of the last cell, and the step that they belong to.
        self._resting: tuple[int, str | None] = (-1, None)
        self._step_at_poll = -1
        self.in_notebook = False

    @property
    def is_ours(self) -> bool:
        """False in a forked child, such as a loader's worker."""
        return os.getpid() == self._process_id

    def begin(self) -> None:
        """Record the session and put the hooks in place."""
        recorder, options, start = self.recorder, self._context.options, self.recorder.start
        if recorder.writer is not None:
            with self._problems.guard("the display"):
                locate = functools.partial(getattr, recorder.writer, "path")
                recorder.view = LiveView(locate, show=options.show, continued=start.continued)
                recorder.audience.own["the display"] = recorder.view
            with self._problems.guard("findings"):
                recorder.evidence.start(recorder.add_finding, start.findings)
        recorder.emit_status("running")
        self._resting = (start.step, recorder.fingerprint())
        with self._problems.guard("the machine's description"):
            described = describe_session(options, self._context.ranks, start, self._resting[1])
            recorder.ledger.emit(Entry(start.step, "session", described))
        recorder.audience.tell("on_phase_start", recorder.position.event())
        if options.network.sharded:
            # Reading shards takes every rank, whichever one has the listener.
            recorder.sampler.timetable.set_intervals(start.intervals)
        recorder.sampler.start()
        self._qualify()
        with self._problems.guard("the model check"):
            for finding in setup_findings(options.network.wrapped, options.optimizers):
                recorder.add_finding(dataclasses.replace(finding, step=start.step))
        recorder.start_stepping(self._rest_if_left)

    def unpause(self) -> None:
        """A notebook cell begins, which may train."""
        self._step_at_cell_start = self.recorder.position.step
        self.recorder.pace.resume()
        self.recorder.sampler.layers.arm()

    def pause(self, error: BaseException | None) -> None:
        """A notebook cell, or a worker's task, has ended. The run is at an end for now."""
        recorder, step = self.recorder, self.recorder.position.step
        error = error or recorder.scope.error()
        recorder.scope.clear()
        try:
            self.loops.finish_left_epoch(error)
        finally:
            recorder.sampler.suspend()
            recorder.profiling.suspend()
            if error is not None:
                recorder.abandon_step()
            else:
                self._warn_if_never_stepped()
            # A new run's first step may fail before the monitor hears of it.
            is_blank = not step and not recorder.start.continued
            if recorder.running or (is_blank and error is not None):
                self._rest(error)
            recorder.pace.pause(counted=step != self._step_at_cell_start)
            try:
                recorder.flush()
            finally:
                self._settle_view()

    def close(self, error: BaseException | None, *, weights_are_current: bool) -> None:
        """Finish the file and remove every hook, whatever a listener raises."""
        recorder = self.recorder
        try:
            try:
                self.loops.finish_left_epoch(error)
            finally:
                self._wind_up(error, weights_are_current)
            recorder.flush()
            end = PhaseEndEvent(recorder.position.step, None, "train", recorder.pace.elapsed(), {})
            recorder.audience.tell("on_phase_end", end)
        finally:
            recorder.scope.clear()
            recorder.close_file()
            self._settle_view()

    def _wind_up(self, error: BaseException | None, weights_are_current: bool) -> None:
        recorder = self.recorder
        recorder.closed = True
        recorder.sampler.stop()
        recorder.profiling.suspend()
        if recorder.team is not None:
            with self._problems.guard("values over all ranks"):
                ours = (
                    exits.describe(error) if error and status_after(error) != "finished" else None
                )
                if (theirs := recorder.team.disband(ours)) and not ours:
                    error = RankError(theirs)
        if error is None:
            self._warn_if_never_stepped()
        if recorder.running or error is not None:
            self._conclude(error, recorder.fingerprint() if weights_are_current else self._last())

    def _last(self) -> str | None:
        """The fingerprint of the weights that the last step left, if they can still be had."""
        recorder, (step, resting) = self.recorder, self._resting
        if step == recorder.position.step:
            return resting
        with self._problems.guard("the weights' fingerprint"):
            # The loop may call `step` before the optimizer's.
            if recorder.sampler.updated or (recorder.witness and recorder.witness.are_unchanged()):
                return recorder.fingerprint()
        return None

    def _rest(self, error: BaseException | None) -> None:
        self._resting = (self.recorder.position.step, self.recorder.fingerprint())
        self._conclude(error, self._resting[1])

    def _rest_if_left(self) -> None:
        """On the writer's thread. No cell ends after training in a thread or a callback."""
        recorder, step = self.recorder, self.recorder.position.step
        before, self._step_at_poll = self._step_at_poll, step
        if self.in_notebook and recorder.running and recorder.scope.has_left and step == before:
            self._resting = (step, recorder.fingerprint())
            self._emit_ending(recorder.scope.error(), self._resting[1])
            recorder.running = False

    def _conclude(self, error: BaseException | None, digest: str | None) -> None:
        recorder = self.recorder
        recorder.running = False
        recorder.sampler.release_held()
        if recorder.team is None or not recorder.team.parked:
            recorder.system.take()
        recorder.emit_progress()
        self._emit_ending(error, digest)

    def _emit_ending(self, error: BaseException | None, digest: str | None) -> None:
        recorder, status = self.recorder, status_after(error)
        failure = exits.describe(error) if error and status == "failed" else None
        if status == "finished" and recorder.position.step == recorder.start.step:
            # Evaluating a run that failed does not finish it.
            earlier = recorder.start.ending
            status, failure = earlier.get("status", status), earlier.get("error")
        recorder.emit_status(status, digest, failure)

    def _warn_if_never_stepped(self) -> None:
        recorder = self.recorder
        trained = recorder.sampler.updated or len(recorder.training.tally.batches) > 1
        if trained and recorder.position.step == recorder.start.step and not self._reminded:
            self._reminded = True
            warn("No step was recorded. Call monitor.step() at the end of each training step.")

    def _qualify(self) -> None:
        """Say what the numbers are not."""
        options, problems, start = self._context.options, self._problems, self.recorder.start
        if "gradients" in options.kinds and options.optimizers:
            problems.label("gradients", "as the optimizer applies them, after any clipping")
        for kind in sorted(options.kinds):
            if kind.startswith("activation"):
                if self.recorder.team is not None:
                    problems.label(kind, "rank 0 only")
            elif options.network.flattened:
                problems.label(kind, "this rank's shard only; FSDP2 gives whole tensors")
        if options.kinds and (reason := options.network.why_nothing_is_selected()):
            problems.missing("tensors", reason, loudly=True)
        if options.every.system and start.totals_step != start.step:
            problems.missing(
                "system/total_examples",
                f"the totals leave out steps {start.totals_step + 1} to {start.step}, "
                "which were not counted before the run was continued",
            )

    def _settle_view(self) -> None:
        if self.recorder.view is not None:
            with self._problems.guard("the display"):
                self.recorder.view.settle()


def status_after(error: BaseException | None) -> Status:
    """The status of a run that `error` has ended."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    return "failed" if isinstance(error, Exception | SystemExit) else "interrupted"
