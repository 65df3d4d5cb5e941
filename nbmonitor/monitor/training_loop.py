"""The loop of a watched model: its steps and passes, with all that is sampled in them."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from nbmonitor import signals
from nbmonitor.listener import Event
from nbmonitor.metrics.details import merged_by_head
from nbmonitor.metrics.heads import Counts, Heads
from nbmonitor.metrics.private_targets import InputSizes
from nbmonitor.monitor.batch_metrics import BatchMetrics
from nbmonitor.monitor.evaluations import Evaluations
from nbmonitor.monitor.first_pass_batch import FirstPassBatch
from nbmonitor.monitor.loop import FetchTimer, Loop
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.padding import Observed
from nbmonitor.monitor.passes import Passes
from nbmonitor.monitor.phase import Phase
from nbmonitor.monitor.progress import Progress
from nbmonitor.monitor.rank_buffer import RankStep
from nbmonitor.monitor.rank_passes import RankPasses
from nbmonitor.monitor.rank_sync import RankSync
from nbmonitor.monitor.sample_schedule import SampleSchedule
from nbmonitor.monitor.step_calls import caller_may_step
from nbmonitor.monitor.suspects import ObservedBatch
from nbmonitor.monitor.system_sampler import SystemSampler
from nbmonitor.monitor.tensor_sampler import TensorSampler
from nbmonitor.monitor.trained_weights import TrainedWeights
from nbmonitor.monitor.weights import WeightsTracker
from nbmonitor.probes.probe import NOT_LOADED, Loaded, Told
from nbmonitor.records import NO_EPOCH, Entry
from nbmonitor.schedule import is_due, next_multiple
from nbmonitor.schema import TRAIN, TRAIN_EPOCH
from nbmonitor.session.logger import Logged
from nbmonitor.session.losses import Batch
from nbmonitor.session.session import Session
from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.loss_scale import scalers
from nbmonitor.torch_utils.ranks import Ranks
from nbmonitor.torch_utils.scalars import read_number

# So long after a tick was due, the loop is taken to make none by itself.
_OVERDUE_SECONDS = 1.0


class TrainingLoop(Loop[BatchMetrics]):
    """Where nothing calls `step`, a `log` after an update ends the step, if it `log_may_step`."""

    def __init__(
        self, session: Session, options: Options, ranks: Ranks, intervals: frozenset[int]
    ) -> None:
        self.options, self.heads = options, Heads(options.evaluation)
        self.transfers = Transfers(session.queue.wait_for)
        metrics = BatchMetrics(session, self.heads, self.transfers, ranks, TRAIN)
        super().__init__(session, Phase(TRAIN, metrics))
        # Not through `metrics`: the session outlasts the model.
        session.logger.read_number = functools.partial(read_number, transfers=self.transfers)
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
        self.sampler.probes.batches.loaded = functools.partial(
            _loaded, self.training, self.progress
        )
        self.every_step = self.sampler.every_step
        if self.every_step is not None:
            self.every_step.loaded = functools.partial(getattr, self.training, "batch")
        modules = [module for _, module, _ in options.models.modules()]
        self.heads.examples.follow(modules, self.sampler.activations.take_batch)
        encodings = self.sampler.activations.encodings
        self._first_batch = FirstPassBatch(options.models, encodings, session.guard)
        self.system = SystemSampler(session, options, self.clock)
        self.weights = WeightsTracker(session, options.models)
        self.trained_weights = TrainedWeights(session, options, self.weights)
        shared = RankPasses(self.position, ranks, reads=ranks.writes or bool(options.listeners))
        helpers = self.heads, self.transfers, self.weights, self.sampler.probes, self.system
        inputs = InputSizes(modules, encodings)
        self._evaluations, self._ranks = Evaluations(session, self.heads, inputs), ranks
        self.passes = Passes(session, *helpers, self._evaluations, shared, ranks)
        self.rank_sync: RankSync | None = None
        if ranks.size > 1:
            parts = self.heads, self._evaluations, self.clock, schedule, self.system, shared
            outbox = self.every_step.reports.outbox if self.every_step else []
            self.rank_sync = RankSync(session, options, ranks, *parts, outbox)
        self.on_foreign_optimizer: Callable[[Optimizer], None] = lambda _: None
        self._new_optimizer: weakref.ref[Optimizer] | None = None
        # Steps before this one have nothing scheduled at their end.
        self._due_step = self._next_drawing = 0.0
        self._has_scored = False
        # Ranks seldom all log, and each must end the same steps.
        self.log_may_step = ranks.size == 1

    @property
    def should_stop(self) -> bool:
        """Whether a listener asked to stop; in a distributed job, once all ranks know."""
        return self.rank_sync.stop_agreed if self.rank_sync else self._stop_requested

    @property
    def step_has_begun(self) -> bool:
        return bool(self.training.fetched or self.training.batches or self.sampler.has_stepped)

    # Steps

    def fetch_timer(self) -> FetchTimer:
        return self.system.wait_timer()

    def _begin_training_batch(self, data_wait: float | None) -> None:
        if self.system.wants_profile:
            self._begin_profile()
        if data_wait is not None and self.system.profile is None:
            self.clock.data_wait_seconds += data_wait
            self.clock.waits += 1
        if not self.training.batches:
            self.sampler.activations.restart()

    def observe(
        self, loss: Any, outputs: Any, targets: Any, mask: Any, batch_size: Any, metadata: Any
    ) -> None:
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
                self.score(outputs, targets, mask, metadata)
            phase.metadata += labels
        phase.batches.append(batch)
        if phase is not self.training:
            self.passes.end_batch()
            self.sampler.probes.batches.pass_told(Told(loss, outputs, targets, mask))
            if self._listeners.want_steps:
                self._announce_end([batch], self.transfers.latest_events())
            self.tick()
            return
        if self.every_step is not None:
            self.every_step.observed(ObservedBatch(batch, targets, labels), loss)
        if self.sampler.probes.is_active:
            with self._guard("findings"):
                self.sampler.probes.batch_observed(Told(loss, outputs, targets, mask))

    def score(self, outputs: Any, targets: Any, mask: Any, metadata: Any = None) -> None:
        """Count a batch's outputs for the metrics. A prediction pass has no targets.

        `metadata` goes with a pass's hardest examples.
        """
        if self.options.every.metrics if self.phase is self.training else targets is not None:
            with (self._guard.annotation or contextlib.nullcontext)():
                stand_in = None if self.phase is self.training else self._first_batch.take()
                batch = stand_in if self.phase.batch is None else self.phase.batch
                self.phase.metrics.score(outputs, targets, mask, metadata, batch)
                if self.phase is not self.training:
                    self.passes.scored(outputs)
            if not self._has_scored:
                self._has_scored, self._due_step = True, 0

    def end_batch(self) -> None:
        self.sampler.activations.end_batch()

    def set_losses(self, losses: Sequence[Any]) -> None:
        """Replace the loss of each of the open step's batches."""
        read, batches = self.training.metrics.read_batch, self.training.batches
        self.training.batches = [
            (read(loss, None, None, None, None)[0], size)
            for loss, (_, size) in zip(losses, batches, strict=True)
        ]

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
        super().abandon_step()
        self.training.metrics.drop_open_step()
        self.sampler.abandon_step()
        self._due_step = 0

    def profile_next_step(self) -> None:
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
            self._queue.put(self._evaluations.step_row(step, counts))
        return self.training.batches

    def _after_scheduled(self, step: int, batches: list[Batch]) -> None:
        if self.rank_sync is not None:
            self.rank_sync.end_step(self._stop_requested)
            self.passes.record_due()
        elif (every := self.options.every.system) != "auto" and is_due(every, step):
            self.system.sample()
        self.plan_step()
        if self._listeners.want_steps:
            self._announce_end(batches, self.transfers.latest_events())

    def _begin_profile(self) -> None:
        if self.phase is self.training and not (self.step_has_begun or self.closed):
            self.system.begin_profile()
        self._due_step = 0

    # Logging

    def _log_in_training(self, logged: Logged, step: int) -> None:
        self._record_logged(logged, step)
        if self.log_may_step and self.sampler.has_stepped and self._only_logs:
            with self._guard("steps without step()"):
                self.log_may_step = bool(self._logged_steps) or not caller_may_step()
            if self.log_may_step:
                began = time.perf_counter()
                self._note_handled()
                self.observe(None, None, None, None, None, None)
                self._logged_steps += 1
                self.end_step(began)

    def after_logging(self) -> None:
        now = time.perf_counter()
        if now >= max(self._next_tick + _OVERDUE_SECONDS, self._next_drawing):
            self._next_drawing = now + _OVERDUE_SECONDS / 2
            # Less than a tick, whose samples belong between steps.
            with signals.deferred(), self._ticking:
                self._queue.drain(wait=self.transfers.wait_is_due(now))
                self.session.deliver()
                self.session.refresh_view()

    # Epochs

    def plan(self, *, epochs: int | None, last_epoch: int | None, steps: int | None = None) -> None:
        super().plan(epochs=epochs, last_epoch=last_epoch, steps=steps)
        if self.rank_sync is not None:
            self.rank_sync.clear_stop()

    def _before_epoch_results(self) -> None:
        if self.progress.is_complete and not self.step_has_begun:
            # The best weights may be restored before the run is closed.
            self.trained_weights.record(updated=False)

    def _score_epoch(self, counts: Counts) -> dict[str, float]:
        details = self.training.metrics.details.finish(to_send=False)
        if self.heads.has_ranking_metrics:
            details = merged_by_head(self._ranks.exchange("an epoch's scores", details))
        return self._evaluations.record(TRAIN_EPOCH, self.position.step, counts, details, {})

    # Passes

    @contextlib.contextmanager
    def evaluation_pass(self, name: str, all_ranks: bool | None) -> Iterator[None]:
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
                    stack.enter_context(self._first_batch.in_pass())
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

    # All phases

    def sync_ranks(self, occasion: str, counts: Counts) -> Counts:
        if self.rank_sync is not None:
            counts = self.rank_sync.total(occasion, counts, self._stop_requested)
            self.passes.record_due()
        return counts

    def _sample(self, now: float, *, ends_step: bool, short_run: bool) -> bool:
        # After a pass, the weights need not be those that the last step left.
        may_renew = ends_step or self.weights.snapshot is None
        if may_renew and (self.exceptions.is_needed or self.trained_weights.is_wanted):
            self.weights.follow()
        if self.rank_sync is None:
            self.system.sample_if_due(now, short_run=short_run)
        else:
            self.passes.poll()
        return self.transfers.wait_is_due(now)

    def take_doubt(self) -> Optimizer | None:
        """Any new optimizer of another model that has stepped since the last call."""
        found, self.model_in_doubt, self._new_optimizer = self._new_optimizer, False, None
        return found() if found else None

    def flush(self) -> None:
        self.training.metrics.flush()
        self.sampler.record_held_samples()
        super().flush()
        self.passes.flush()

    def start(self) -> None:
        scalers.follow(self)
        self.plan_step()
        super().start()

    def suspend(self) -> None:
        """Remove the hooks that would see the work of other notebook cells."""
        self.sampler.suspend()
        scalers.unfollow(self)
        super().suspend()
        self.model_in_doubt = True
        self.system.suspend_profile()
        self._due_step = 0

    def resume(self) -> None:
        super().resume()
        scalers.follow(self)
        self.sampler.resume()

    def stop(self) -> None:
        """Remove every hook, for good."""
        super().stop()
        self.sampler.stop()
        scalers.unfollow(self)
        self.system.stop()

    def _record_system(self, values: dict[str, float]) -> None:
        self.system.record(values)

    def _doubt_model(self, optimizer: Optimizer) -> None:
        self.model_in_doubt, self._new_optimizer = True, weakref.ref(optimizer)
        self.on_foreign_optimizer(optimizer)

    def _schedule_step(self) -> None:
        self._due_step = 0


def _loaded(training: Phase[BatchMetrics], progress: Progress) -> Loaded:
    if training.batch is None:
        return NOT_LOADED
    if (loop := progress.batches) is None:
        return Loaded(training.batch)
    return Loaded(training.batch, loop.done, loop.total, loop.first_step)
