"""The state of the user's training loop: its steps, epochs and passes, and when it should stop."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from nbmonitor import signals
from nbmonitor.listener import Event, StepEndEvent, StepStartEvent
from nbmonitor.metrics.heads import Counts, Heads
from nbmonitor.monitor.batch_metrics import BatchMetrics, training_metrics
from nbmonitor.monitor.clock import TrainingClock
from nbmonitor.monitor.epoch_results import EpochResults
from nbmonitor.monitor.exception_tracker import ExceptionTracker
from nbmonitor.monitor.logged_values import LoggedValues
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.padding import Observed
from nbmonitor.monitor.passes import Passes
from nbmonitor.monitor.phase import LazyLosses, Phase, plain_metadata
from nbmonitor.monitor.progress import Progress
from nbmonitor.monitor.rank_buffer import RankStep
from nbmonitor.monitor.rank_passes import RankPasses
from nbmonitor.monitor.rank_sync import RankSync
from nbmonitor.monitor.sample_schedule import SampleSchedule
from nbmonitor.monitor.suspects import ObservedBatch
from nbmonitor.monitor.system_sampler import SystemSampler
from nbmonitor.monitor.tensor_sampler import TensorSampler
from nbmonitor.monitor.trained_weights import TrainedWeights
from nbmonitor.monitor.weights import WeightsTracker
from nbmonitor.records import NO_EPOCH, Entry
from nbmonitor.schedule import is_due, next_multiple
from nbmonitor.schema import TRAIN
from nbmonitor.session.losses import Batch
from nbmonitor.session.session import Session
from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.ranks import Ranks
from nbmonitor.torch_utils.scalars import Value

# A short run is drawn smoothly. Once a cell has trained for a while, ticks come half as often.
_TICK_SECONDS, _SHORT_RUN_SECONDS = 0.25, 10.0


class TrainingLoop:
    """`phase` is `training`, or the pass under way. Only this class moves the position."""

    def __init__(
        self, session: Session, options: Options, ranks: Ranks, intervals: frozenset[int]
    ) -> None:
        self.session, self.options, self.position = session, options, session.position
        self._guard, self._listeners, self._queue = session.guard, session.listeners, session.queue
        self.clock, self.heads = TrainingClock(), Heads(options.evaluation)
        self.transfers = Transfers(session.queue.wait_for)
        metrics = BatchMetrics(session, self.heads, self.transfers, ranks, TRAIN)
        self.training = self.phase = Phase(TRAIN, metrics)
        self.progress = Progress(session, self.clock)
        schedule = SampleSchedule(session, options, ranks, self.clock, self.progress, intervals)
        self.sampler = TensorSampler(
            session,
            options,
            ranks,
            schedule,
            self.transfers,
            self._announce_step,
            self._schedule_step,
            self._doubt_model,
        )
        self.every_step = self.sampler.every_step
        if self.every_step is not None:
            self.every_step.loaded = functools.partial(getattr, self.training, "batch")
        modules = (module for _, module, _ in options.models.modules())
        self.heads.examples.follow(modules, self.sampler.activations.take_batch)
        self.system = SystemSampler(session, options, self.clock)
        self.weights = WeightsTracker(session, options.models)
        self.trained_weights = TrainedWeights(session, options, self.weights)
        self.logged = LoggedValues(session.queue)
        self.exceptions = ExceptionTracker(self.position, self._tick_soon)
        shared = RankPasses(self.position, ranks, reads=ranks.writes or bool(options.listeners))
        helpers = self.heads, self.transfers, self.weights, self.sampler.probes, self.system
        self.passes = Passes(session, *helpers, shared, ranks)
        self.rank_sync: RankSync | None = None
        if ranks.size > 1:
            parts = self.heads, self.clock, schedule, self.system, shared
            outbox = self.every_step.reports.outbox if self.every_step else []
            self.rank_sync = RankSync(session, options, ranks, *parts, outbox)
        self._epoch_results = EpochResults(session, metrics, self.system)
        self.next_epoch = session.start.last_epoch + 1
        # When the epoch's loop was left: by a break, or by an error that is yet to be seen.
        self.left_epoch_at: float | None = None
        # Whether the model may have been built anew since the last step.
        self.model_in_doubt = False
        self.on_foreign_optimizer: Callable[[Optimizer], None] = lambda _: None
        self._new_optimizer: weakref.ref[Optimizer] | None = None
        # Steps before this one have nothing scheduled at their end.
        self._due_step = self._next_tick = self._running_since = 0.0
        self._has_trained = self._has_scored = self._stop_requested = self.closed = False

    @property
    def should_stop(self) -> bool:
        """Whether a listener asked to stop; in a distributed job, once all ranks know."""
        return self.rank_sync.stop_agreed if self.rank_sync else self._stop_requested

    @property
    def step_has_begun(self) -> bool:
        """Whether the next training step has a batch under way."""
        return bool(self.training.fetched or self.training.batches or self.sampler.has_stepped)

    # Steps

    def begin_batch(self, batch: Any, data_wait: float | None) -> None:
        """`batch` is about to be worked on."""
        phase = self.phase
        phase.batch, phase.data_wait = batch, data_wait
        if phase is self.training:
            self._note_training()
            if self.system.wants_profile:
                self._begin_profile()
            if self.progress.batches is not None:
                self.progress.batches.done += 1
            if data_wait is not None and self.system.profile is None:
                self.clock.data_wait_seconds += data_wait
                self.clock.waits += 1
            if not phase.batches:
                self.sampler.activations.restart()
            phase.fetched = True
        else:
            phase.announced = False
            self.tick()
        if self._listeners.want_steps:
            self._announce_step()

    def release_batch(self) -> None:
        """Let go of the batch, so that the loader can reuse its memory."""
        self.phase.batch = None

    def observe(
        self, loss: Any, outputs: Any, targets: Any, mask: Any, batch_size: Any, metadata: Any
    ) -> None:
        """Add a batch to the open step or pass. If this raises, nothing has been added."""
        phase = self.phase
        if phase is not self.training:
            given = Observed(loss, outputs, targets, mask, batch_size)
            loss, outputs, targets, mask, batch_size = self.passes.without_padding(given)
        elif not (self._has_trained and self.session.running):
            self._note_training()
        if self._listeners.want_steps:
            self._announce_step()
        read = phase.metrics.read_batch
        if self._guard.annotation is not None:
            read = self._guard.annotation()(read)
        batch = read(loss, outputs, targets, batch_size, phase.batch, mask)
        labels: list[Any] = []
        if not (metadata is outputs is targets is None):
            labels = self._read_metadata(metadata)
            if outputs is not None or targets is not None:
                self.score(outputs, targets, mask)
            phase.metadata += labels
        phase.batches.append(batch)
        if phase is not self.training:
            self.passes.end_batch()
            if self._listeners.want_steps:
                self._announce_end([batch])
            self.tick()
            return
        if self.every_step is not None:
            self.every_step.observed(ObservedBatch(batch, targets, labels), loss)
        if self.sampler.probes.is_active:
            with self._guard("findings"):
                self.sampler.probes.batch_observed(loss, outputs)

    def score(self, outputs: Any, targets: Any, mask: Any) -> None:
        """Count a batch's outputs for the metrics. A prediction pass has no targets."""
        if self.options.every.metrics if self.phase is self.training else targets is not None:
            with (self._guard.annotation or contextlib.nullcontext)():
                self.phase.metrics.score(outputs, targets, mask)
                if self.phase is not self.training:
                    self.passes.scored(outputs)
            if not self._has_scored:
                self._has_scored, self._due_step = True, 0

    def add_metadata(self, metadata: Any) -> None:
        """Add what identifies the step's batches."""
        self.phase.metadata += self._read_metadata(metadata)

    def set_loss(self, loss: Any) -> None:
        """Give the open step a loss that is known only as a whole, whatever its batches were."""
        losses, _ = self.training.metrics.read_batch(loss, None, None, None, None)
        self.training.batches = [(losses, size) for _, size in self.training.batches]

    def log(self, values: Any) -> None:
        """Record the user's values in the open pass, at a step that has begun, or at the last."""
        step = self.position.open_step if self.step_has_begun else self.position.step
        self.record_values(self.phase.metrics.read_logged(values, step), step)

    def record_values(self, values: dict[str, Value], step: int) -> None:
        """Record values whose series have been claimed: with the open pass, or else at `step`."""
        if self.phase is self.training:
            self.logged.add(step, values)
        else:
            for name, value in values.items():
                self.phase.logged.setdefault(name, []).append(value)

    def end_step(self, began: float) -> None:
        """End the open step. An ordinary one only queues a row. `began` is when our part did."""
        position, phase, clock = self.position, self.training, self.clock
        step, batches, timed = position.step + 1, phase.batches, True
        epoch = NO_EPOCH if position.epoch is None else position.epoch
        guarded = self._guard.seconds
        scheduled = signals.Deferral() if step >= self._due_step else None
        try:
            if scheduled:
                scheduled.begin()
                observed, timed = batches, self.system.profile is None
                batches = self._finish_scheduled(step, epoch, timed)
                if not timed:
                    clock.restart_step()
            elif self.every_step is not None:
                self.every_step.end_step(step, batches)
            values = self.sampler.end_step(step) if scheduled or self.sampler.updated else {}
            now = time.perf_counter()
            row = (step, time.time(), epoch, values, batches, timed)
            # Python handles signals at calls, so there is none in these two lines.
            position.step, phase.batches, phase.fetched = step, [], False
            self._queue.rows += (row,)
            clock.own_seconds += max(now - began - (self._guard.seconds - guarded), 0.0)
            clock.step_began = now
            if self.weights.snapshot is not None:
                self.weights.snapshot.take()
            if phase.metadata:
                metadata, phase.metadata = phase.metadata, []
                self.session.emit(Entry(step, "batch", {"metadata": metadata}))
            if scheduled:
                self._after_scheduled(step, observed)
            elif self.every_step is not None and self.every_step.wants_sample:
                with signals.deferred():
                    self.plan_step()
            phase.batch = phase.data_wait = None
        finally:
            if scheduled:
                scheduled.end()
        if now >= self._next_tick:
            self.tick(ends_step=True)

    def abandon_step(self) -> None:
        """An error cut the open step short, so its batches must not join the next one."""
        self.training.clear_step()
        self.training.metrics.drop_open_step()
        self.sampler.abandon_step()
        self._due_step = 0

    def profile_next_step(self) -> None:
        """Profile the next step to begin."""
        self.system.request_profile()
        self._begin_profile()

    def plan_step(self) -> None:
        """Arm for the next step, and find the first one at whose end anything is scheduled."""
        step, every = self.position.step, self.options.every
        due: float = 0
        if self.closed:
            return
        with self._guard("tensors"):
            due = self.sampler.begin_step()
        self._begin_profile()
        system, metrics = 0 if every.system == "auto" else every.system, every.metrics
        steps = [next_multiple(each, step) for each in (system, metrics * self._has_scored) if each]
        if every.profile:
            steps.append(next_multiple(every.profile, step) - 1)
        busy = self.rank_sync or self._listeners.want_steps or self.system.profile
        self._due_step = 0 if busy or self.system.wants_profile else min([due, *steps])

    def _finish_scheduled(self, step: int, epoch: int, timed: bool) -> list[Batch]:
        """Returns the batches that go in the step's own row."""
        self.system.end_profile()
        self.sampler.finish_sample(step)
        shares = self.every_step.end_step(step, self.training.batches) if self.every_step else None
        counts: Counts = {}
        if self._has_scored and is_due(self.options.every.metrics, step):
            # In an epoch, a point covers the epoch so far.
            counts = self.training.metrics.counts(step, restart=epoch == NO_EPOCH)
            with self._guard("metrics"):
                counts = {head: self.transfers.send(each) for head, each in counts.items()}
        if self.rank_sync is not None:
            pending = RankStep(step, epoch, self.training.batches, counts, timed, shares)
            self.rank_sync.buffer.add(pending, self.transfers.latest_events())
            return []
        if counts:
            self._queue.put(training_metrics(step, counts, self.heads))
        return self.training.batches

    def _after_scheduled(self, step: int, batches: list[Batch]) -> None:
        if self.rank_sync is not None:
            self.rank_sync.end_step(self._stop_requested)
            self.passes.record_due()
        elif (every := self.options.every.system) != "auto" and is_due(every, step):
            self.system.sample()
        self.plan_step()
        if self._listeners.want_steps:
            self._announce_end(batches)

    def _begin_profile(self) -> None:
        if self.phase is self.training and not (self.step_has_begun or self.closed):
            self.system.begin_profile()
        self._due_step = 0

    def _read_metadata(self, metadata: Any) -> list[Any]:
        try:
            is_kept = metadata is not None and self.phase is self.training
            return [plain_metadata(metadata)] if is_kept else []
        except Exception as error:
            self._guard.bad_input("batch metadata", error)
            return []

    def _announce_step(self) -> None:
        """Tell listeners that a step, or a pass's batch, has begun, unless they know."""
        phase, position = self.phase, self.position
        if not phase.announced:
            phase.announced = True
            where = position.open_step, position.epoch, position.phase
            event = StepStartEvent(*where, phase.batch, phase.data_wait)
            self._listeners.notify("on_step_start", event)

    def _announce_end(self, batches: list[Batch]) -> None:
        phase, losses = self.phase, LazyLosses(batches, self.transfers.latest_events())
        phase.announced = False
        event = StepEndEvent(*self._where(), phase.batch, phase.data_wait, losses)
        self._listeners.notify("on_step_end", event)

    # Epochs

    def plan(self, *, epochs: int | None, last_epoch: int | None, steps: int | None = None) -> None:
        """Training begins anew, with so many `steps` left if that is known, else `epochs`."""
        self.finish_left_epoch()
        self.progress.plan(epochs, last_epoch, steps)
        self._stop_requested = False
        if self.rank_sync is not None:
            self.rank_sync.clear_stop()

    def plan_batches(self, total: int | None, skipped: int = 0) -> None:
        """A loop over training batches begins."""
        if self.phase is self.training:
            self.progress.plan_batches(total, skipped)

    def begin_epoch(self, epoch: int) -> None:
        """Steps from here on belong to `epoch`."""
        if self.closed:
            return
        with signals.deferred():
            self.end_epoch()
            self._note_training()
            self._epoch_results.begin(self.clock.elapsed())
            self.progress.begin_epoch(epoch)
            self.position.epoch, self.next_epoch = epoch, epoch + 1
            self._listeners.notify("on_epoch_start", Event(*self._where()))

    def leave_epoch(self, epoch: int) -> None:
        """Its loop has been left. Whether by an error is known only at the monitor's next call."""
        if self.position.epoch == epoch:
            self.left_epoch_at = self.clock.elapsed()

    def finish_left_epoch(self, error: BaseException | None = None) -> None:
        """After a break, the epoch counts."""
        if self.left_epoch_at is not None:
            self.end_epoch(whole=error is None)

    @signals.deferred()
    def end_epoch(self, *, whole: bool = True) -> None:
        """Record the open epoch, if there is one and it is `whole`."""
        ended_at, self.left_epoch_at = self.left_epoch_at or self.clock.elapsed(), None
        if self.position.epoch is None or self.closed:
            return
        epoch, self.position.epoch = self.position.epoch, None
        self.progress.end_epoch(whole=whole)
        if not whole:
            self._epoch_results.drop()
            return
        if self.progress.is_complete and not self.step_has_begun:
            # The best weights may be restored before the run is closed.
            self.trained_weights.record(updated=False)
        if event := self._epoch_results.end(epoch, ended_at, self.sync_ranks):
            self._announce_results("on_epoch_end", event)
        # Once more, so that no rank begins an epoch that another has called off.
        self.sync_ranks(f"the decision after epoch {epoch}", {})

    # Passes

    @contextlib.contextmanager
    def evaluation_pass(self, name: str, all_ranks: bool | None) -> Iterator[None]:
        """Observe into a phase of its own, and record one point if it ends without an error."""
        self.finish_left_epoch()
        outer, outer_name = self.phase, self.position.phase
        with self.clock.outside_step(), contextlib.ExitStack() as stack:
            try:
                with signals.deferred():
                    self.system.suspend_profile()
                    # In mid-step, the weights may be the next step's already.
                    opened = self.passes.open(name, all_ranks, settled=not self.step_has_begun)
                    self.phase = stack.enter_context(opened)
                    self.position.phase, self._due_step = name, 0
                    if self.every_step is not None:
                        stack.enter_context(self.every_step.resting())
                    self._listeners.notify("on_phase_start", Event(*self._where()))
                yield
                if not self.closed and (event := self.passes.end(self.sync_ranks)):
                    self._announce_results("on_phase_end", event)
            finally:
                self.phase, self.position.phase = outer, outer_name
        if not self.closed:
            self._begin_profile()
            self.tick()

    @signals.deferred()
    def _announce_results(self, method: str, event: Event) -> None:
        self._queue.drain(wait=True)
        self.session.deliver()
        self._stop_requested |= self._listeners.notify(method, event)

    # All phases

    def sync_ranks(self, occasion: str, counts: Counts) -> Counts:
        """These over all ranks, which also agree on stopping. Every rank must call this."""
        if self.rank_sync is not None:
            counts = self.rank_sync.total(occasion, counts, self._stop_requested)
            self.passes.record_due()
        return counts

    def tick(self, *, ends_step: bool = False) -> None:
        """A few times a second: hand records on, and redraw."""
        now = time.perf_counter()
        if now < self._next_tick or self.closed:
            return
        is_short = now - self._running_since < _SHORT_RUN_SECONDS
        self._next_tick = now + _TICK_SECONDS * (1 if is_short else 2)
        with signals.deferred():
            with self._guard("progress"):
                if self.phase is self.training and self.exceptions.is_needed:
                    self.exceptions.follow_caller()
                # After a pass, the weights need not be those that the last step left.
                may_renew = ends_step or self.weights.snapshot is None
                if may_renew and (self.exceptions.is_needed or self.trained_weights.is_wanted):
                    self.weights.follow()
                if self.rank_sync is None:
                    self.system.sample_if_due(now, short_run=is_short)
                else:
                    self.passes.poll()
                if self.logged.step < self.position.step:
                    self.logged.record_means()
                self.progress.record()
                self._queue.drain(wait=self.transfers.wait_is_due(now))
            self.session.deliver()
            self.session.refresh_view()

    def take_doubt(self) -> Optimizer | None:
        """Any new optimizer of another model that has stepped since the last call."""
        found, self.model_in_doubt, self._new_optimizer = self._new_optimizer, False, None
        return found() if found else None

    def start(self) -> None:
        """Get ready for the first step."""
        self.exceptions.follow_caller()
        self.plan_step()
        self.clock.restart_step()
        self._running_since = time.perf_counter()

    def suspend(self) -> None:
        """Remove the hooks that would see the work of other notebook cells."""
        self.sampler.suspend()
        self.logged.restart()
        self.model_in_doubt = True
        self.system.suspend_profile()
        self._due_step = 0

    def stop(self) -> None:
        """Remove every hook, for good."""
        self.closed = True
        self.sampler.stop()
        self.system.stop()

    def _note_training(self) -> None:
        """An epoch or a training batch has begun, perhaps the first, or the first of a cell."""
        if self.session.running and self._has_trained:
            return
        with signals.deferred():
            self.session.confirm_new_run()
            self.exceptions.follow_caller(anew=True)
            self._has_trained = True
            if not self.session.running:
                self.clock.resume()
                self._next_tick, self._running_since = 0.0, time.perf_counter()
                self.session.set_running()

    def _where(self) -> tuple[int, int | None, str]:
        return self.position.step, self.position.epoch, self.position.phase

    def _doubt_model(self, optimizer: Optimizer) -> None:
        self.model_in_doubt, self._new_optimizer = True, weakref.ref(optimizer)
        self.on_foreign_optimizer(optimizer)

    def _schedule_step(self) -> None:
        self._due_step = 0

    def _tick_soon(self) -> None:
        self._next_tick = 0.0
