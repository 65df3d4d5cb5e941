"""An open monitor's engine: ends steps, and moves records to the file and the listeners."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbmonitor.capture.batch import Counts, Heads
from nbmonitor.capture.devices import Transfers
from nbmonitor.capture.fingerprint import fingerprint
from nbmonitor.capture.ranks import Ranks
from nbmonitor.errors import warn
from nbmonitor.listener import StepEndEvent, StepStartEvent
from nbmonitor.monitor.audience import Audience, LazyLosses
from nbmonitor.monitor.context import Context
from nbmonitor.monitor.evidence import Evidence
from nbmonitor.monitor.intake import Intake, Stage
from nbmonitor.monitor.ledger import BatchesRow, Ledger
from nbmonitor.monitor.opening import Start, Writer
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.position import Count, Pace, Position, progress
from nbmonitor.monitor.problems import Problems
from nbmonitor.monitor.profiling import Profiling
from nbmonitor.monitor.sampler import Sampler
from nbmonitor.monitor.scope import Scope
from nbmonitor.monitor.series import SeriesNames
from nbmonitor.monitor.system import SystemSamples
from nbmonitor.monitor.tally import Batch, Tally
from nbmonitor.monitor.team import Team
from nbmonitor.monitor.undecided import UndecidedWriter
from nbmonitor.monitor.weights import WeightsWitness
from nbmonitor.records import NO_EPOCH, Entry, Finding, Record, Status
from nbmonitor.redaction import Redactor
from nbmonitor.schedule import is_due
from nbmonitor.view.live import LiveView

# A short run is drawn smoothly. Once a cell has trained for a while, ticks come half as often.
_TICK_SECONDS, _SHORT_RUN_SECONDS = 0.25, 10.0
_ERROR_LENGTH = 1000


class Recorder:
    """`running` is false between notebook cells, when the run counts as finished."""

    def __init__(self, options: Options, ranks: Ranks, writer: Writer | None, start: Start) -> None:
        self.start, self.writer, self._every = start, writer, options.every
        self.context = context = _context(options, ranks, start, self._write)
        self.position, self.pace, self.ledger = context.position, context.pace, context.ledger
        self.problems, self.audience = context.problems, context.audience
        self.training = self.stage = Stage("train")
        self.intake = Intake(context)
        self.evidence = Evidence(context)
        self.sampler = Sampler(context, self.evidence, self.announce_step)
        self.profiling, self.system = Profiling(context), SystemSamples(context)
        self.team = Team(context, self.sampler.timetable, self._commit) if ranks.size > 1 else None
        self.view: LiveView | None = None
        self.findings = list(start.findings)
        self.epoch_count: Count | None = None
        self.batch_count: Count | None = None
        self.running, self.closed = True, False
        self.next_tick, self._woke_at = 0.0, time.perf_counter()
        self.scope = Scope(lambda: self.position.step, self._tick_soon)
        # A `with` block will say how the run ends, and with which weights.
        self.in_block = False
        self.witness: WeightsWitness | None = None
        self._has_trained, self._weights_step = False, 0

    def start_stepping(self, on_poll: Callable[[], None]) -> None:
        """Commit what `watch` recorded, and get ready for the first step.

        The writer's thread calls `on_poll` before each of its own flushes.
        """
        self.system.garbage.start()
        self.flush()
        if self.writer is not None:
            self.writer.start(functools.partial(self._collect, on_poll))
        self.scope.follow()
        self._open_step()
        self.pace.mark = time.perf_counter()

    def add_finding(self, finding: Finding) -> None:
        """Record a finding, unless an earlier session of the run has made the same."""
        repeated = any(
            (f.rule, f.message) == (finding.rule, finding.message) for f in self.findings
        )
        if not repeated and finding.rule not in self.context.options.silenced:
            self.findings.append(finding)
            self.ledger.emit(finding)

    @property
    def path(self) -> Path:
        """Where the run is now."""
        return (self.writer or self.start).path

    @property
    def should_stop(self) -> bool:
        """Whether a listener asked to stop; in a distributed job, once all ranks know."""
        return self.team.stop_agreed if self.team else self.audience.stop_requested

    def note_training(self) -> None:
        """An epoch or a training batch has begun, perhaps the first, or the first of a cell."""
        if self.running and self._has_trained:
            return
        self._has_trained = True
        self.begin_run()
        self.scope.follow(anew=True)
        if not self.running:
            self.running = True
            self.pace.resume()
            self.next_tick, self._woke_at = 0.0, time.perf_counter()
            self.emit_status("running")

    def begin_run(self) -> None:
        """If the records have been waiting to see, they are a new run's."""
        if isinstance(self.writer, UndecidedWriter) and self.writer.leave_earlier():
            with self.ledger.lock:
                self.writer.begin_run()

    def fingerprint(self) -> str | None:
        """Of the weights as they are now. Only the rank that writes has a use for it."""
        if self.writer is not None:
            with self.problems.guard("the weights' fingerprint"):
                return fingerprint(self.context.options.network)
        return None

    def note_weights(self) -> None:
        """Record which weights this step has, to know them again if they come back as the best."""
        step = self.position.step
        if step > max(self._weights_step, self.start.step) and not self.position.begun:
            self._weights_step = step
            self.ledger.emit(Entry(step, "weights", {"fingerprint": self.fingerprint()}))

    def announce_step(self) -> None:
        """Tell listeners that a step, or a pass's batch, has begun, unless they know."""
        stage, position = self.stage, self.position
        if not stage.announced:
            stage.announced = True
            where = position.open_step, position.epoch, position.phase
            self.audience.tell(
                "on_step_start", StepStartEvent(*where, stage.batch, stage.data_wait)
            )

    def announce_end(self, batches: list[Batch]) -> None:
        """Tell listeners that it has ended."""
        stage, position = self.stage, self.position
        stage.announced = False
        where = position.step, position.epoch, position.phase
        losses = LazyLosses(batches, self.context.transfers.latest_events())
        self.audience.tell(
            "on_step_end", StepEndEvent(*where, stage.batch, stage.data_wait, losses)
        )

    def observe(
        self, loss: Any, outputs: Any, targets: Any, mask: Any, batch_size: Any, metadata: Any
    ) -> None:
        """Add a batch to the open step or pass."""
        stage, context = self.stage, self.context
        if stage is self.training:
            self.note_training()
        if self.audience.hears_steps:
            self.announce_step()
        if context.profiling:
            with context.unprofiled():
                self.intake.observe(stage, loss, outputs, targets, mask, batch_size, metadata)
        else:
            self.intake.observe(stage, loss, outputs, targets, mask, batch_size, metadata)
        if stage is self.training:
            self.position.begun = True
            if self.evidence.watching:
                with context.own_work("findings"):
                    self.evidence.batch_observed(loss, outputs)
            return
        if len(stage.tally.batches) == 1:
            with context.own_work("findings"):
                self.evidence.pass_batch(stage.name)
        if self.audience.hears_steps:
            self.announce_end(stage.tally.batches[-1:])
        self.tick()

    def end_step(self, began: float) -> None:
        """Close the open step. An ordinary one only queues a row."""
        position, pace, stage, every = self.position, self.pace, self.training, self._every
        own_before, timed = pace.own_seconds, not self.context.profiling
        if not timed:
            self.profiling.close_step()
        values = self.sampler.close_step()
        step, epoch = position.step + 1, NO_EPOCH if position.epoch is None else position.epoch
        batches, stage.tally.batches = stage.tally.batches, []
        counts = self._due_counts(step) if stage.pile.steps or stage.tally.counts else None
        if self.team is None:
            self.ledger.add((step, time.time(), epoch, values, batches, counts, timed))
        else:
            self.ledger.add((step, time.time(), epoch, values, [], None, timed))
            row = BatchesRow(step, epoch, Tally(batches, counts or {}), timed)
            self.team.parked.add(row, self.context.transfers.latest_events())
        position.step, position.begun, self.problems.strict = step, False, False
        if self.witness is not None:
            self.witness.note()
        if stage.metadata:
            self.ledger.emit(Entry(step, "batch", {"metadata": stage.metadata}))
            stage.metadata = []
        now = time.perf_counter()
        if timed:
            pace.window_seconds += now - pace.mark
        pace.mark = now
        if self.team is not None:
            if step >= self.team.next_meeting:
                self._meet(self.team)
        elif every.system != "auto" and is_due(every.system, step):
            self.system.take()
        pace.own_seconds = own_before + time.perf_counter() - began
        self._open_step()
        if self.audience.hears_steps:
            self.announce_end(batches)
        stage.batch = stage.data_wait = None
        if now >= self.next_tick:
            self.tick()

    def abandon_step(self) -> None:
        """An error cut the open step short, so its batches must not join the next one."""
        stage = self.training
        stage.tally.batches, stage.metadata, stage.batch, stage.data_wait = [], [], None, None
        stage.announced = self.position.begun = False
        self.sampler.abandon_step()

    def tick(self) -> None:
        """A few times a second: hand records on, and redraw."""
        now = time.perf_counter()
        if now < self.next_tick:
            return
        is_short = now - self._woke_at < _SHORT_RUN_SECONDS
        self.next_tick = now + _TICK_SECONDS * (1 if is_short else 2)
        with self.context.own_work("progress"):
            if self.stage is self.training and not self.in_block:
                self._follow_loop()
            if self._every.system == "auto" and self.team is None:
                self.system.take_if_due(now, short_run=is_short)
            self.emit_progress()
            self.ledger.drain(wait=self.context.transfers.wait_is_due(now))
        own_before, began = self.pace.own_seconds, time.perf_counter()
        self.deliver()
        if self.view is not None and self.running and not self.problems.strict:
            with self.context.own_work("the display"):
                self.view.refresh()
        self.pace.own_seconds = own_before + time.perf_counter() - began

    def deliver(self) -> None:
        """Give listeners the records made so far, and warn of what other threads met."""
        while self.ledger.faults:
            self.problems.fault(*self.ledger.faults.popleft())
        self._warn_of_file()
        self.audience.deliver(self.ledger.outbox, self.position.event())

    def flush(self) -> None:
        """Return once everything recorded is committed."""
        self.intake.settle(self.training)
        self.sampler.release_held()
        self.problems.write_repeats()
        self.ledger.catch_up()
        try:
            self.deliver()
        finally:
            # Listeners may have recorded more.
            self.ledger.catch_up()
            undecided = self.writer if isinstance(self.writer, UndecidedWriter) else None
            if undecided and undecided.is_in_doubt and not self.closed:
                self.begin_run()
            if self.writer is not None:
                self.writer.flush()
        self.deliver()

    def close_file(self) -> None:
        """Commit the rest and let go of the file. No listener is called."""
        self.system.garbage.stop()
        try:
            self.ledger.catch_up()
        finally:
            if self.writer is not None:
                self.writer.close()
        self._warn_of_file()

    def emit_progress(self) -> None:
        """Record how far the loops have come."""
        data = progress(self.position, self.epoch_count, self.batch_count, self.pace.elapsed())
        self.ledger.emit(Entry(self.position.step, "progress", data))

    def emit_status(
        self, status: Status, digest: str | None = None, error: str | None = None
    ) -> None:
        """Record the run's status, with the weights' fingerprint once it is at an end."""
        # Redacted before it is cut, which could leave half of a credential.
        error = error and self.ledger.redactor.text(error)[:_ERROR_LENGTH]
        data = {"status": status, "fingerprint": digest, "error": error}
        self.ledger.emit(Entry(self.position.step, "status", data))

    def _tick_soon(self) -> None:
        self.next_tick = 0.0

    def _follow_loop(self) -> None:
        """Prepare for an end that nobody announces."""
        self.scope.follow()
        if self.witness is not None:
            self.witness.renew()
        elif self.writer is not None:
            self.witness = WeightsWitness(self.context.options.network)

    def _open_step(self) -> None:
        try:
            self.sampler.open_step()
        except Exception as error:
            self.problems.fault("tensors", error)
        if self._every.profile or self.profiling.requested:
            self.profiling.open_step()

    def _due_counts(self, step: int) -> Counts | None:
        if not is_due(self._every.metrics, step):
            return None
        self.intake.settle(self.training)
        tally, send = self.training.tally, self.context.transfers.send
        counts = {head: send(head_counts) for head, head_counts in tally.counts.items()}
        if self.position.epoch is None:
            tally.counts = {}
        return counts

    def _meet(self, team: Team) -> None:
        try:
            if team.meet_at_step():
                self.system.take()
        except Exception as error:
            self.problems.fault("values over all ranks", error)
            self.context.ranks.leave()

    def _warn_of_file(self) -> None:
        for message in self.writer.take_problems() if self.writer else ():
            warn(message)

    def _write(self, record: Record) -> None:
        if self.writer is not None:
            self.writer.write(record)

    def _commit(self) -> None:
        """From any thread, without waiting for a device."""
        self.ledger.drain(wait=False)
        if self.writer is not None:
            self.writer.flush()

    def _collect(self, on_poll: Callable[[], None]) -> None:
        on_poll()
        self.ledger.drain(wait=False)
        self.pace.writer_seconds = time.thread_time()


def _context(
    options: Options, ranks: Ranks, start: Start, write: Callable[[Record], None]
) -> Context:
    position, transfers, heads = Position(start.step), Transfers(), Heads(options.evaluation)
    redactor = Redactor(options.config)
    ledger = Ledger(write, heads, transfers, options.every.loss, redactor)
    ledger.total_examples = start.totals.get("total_examples", 0.0)
    ledger.total_batches = start.totals.get("total_batches", 0.0)
    problems = Problems(ledger.emit, lambda: position.open_step, redactor)
    pace, names = Pace(start.totals.get("run_seconds", 0.0)), SeriesNames(start.names, ledger.emit)
    audience = Audience(options.listeners, problems)
    return Context(
        options, ranks, position, pace, transfers, heads, names, ledger, problems, audience
    )
