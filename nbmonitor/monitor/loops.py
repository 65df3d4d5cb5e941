"""Epochs, batches and evaluation passes."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Generic, TypeVar

from nbmonitor.errors import warn
from nbmonitor.listener import EpochEndEvent, PhaseEndEvent
from nbmonitor.monitor.intake import Stage
from nbmonitor.monitor.ledger import ValuesRow
from nbmonitor.monitor.position import Count
from nbmonitor.monitor.recorder import Recorder
from nbmonitor.monitor.series import chosen_in
from nbmonitor.monitor.tally import (
    LossMeans,
    Tally,
    confusion_entries,
    invalid_targets,
    mean_losses,
    results_of,
)
from nbmonitor.monitor.unwinding import ForLoop

T = TypeVar("T")


class Loop(Generic[T]):
    """Can be iterated again, and has the length of what it wraps, as a loader does."""

    def __init__(self, begin: Callable[[], Iterator[T]], source: Any) -> None:
        self._begin, self._source = begin, source
        self._under_way: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        under_way, self._under_way = self._under_way, None
        return under_way or self._begin()

    def __next__(self) -> T:
        self._under_way = self._under_way or self._begin()
        return next(self._under_way)

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return True


class Pass(contextlib.ContextDecorator):
    """Can be entered again, and warns if it never was: its batches would count as training."""

    def __init__(self, begin: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._begin, self._entered = begin, False
        self._under_way: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._entered = True
        begun = self._begin()
        begun.__enter__()
        self._under_way.append(begun)

    def __exit__(self, *error: Any) -> None:
        self._under_way.pop().__exit__(*error)

    def __del__(self) -> None:
        if not self._entered:
            warn(
                "validation() was called without `with`, so batches observed after it count as "
                "training. Write `with monitor.validation():` around the pass."
            )


class Loops:
    """A framework's callback may call the begin and end methods itself."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._context = recorder, recorder.context
        self._position = recorder.position
        self.next_epoch = recorder.start.last_epoch + 1
        self._loss_curve = recorder.start.loss_curve
        self._epoch_start = (0, 0.0)
        # When the epoch's loop was left: by a break, or by an error that is yet to be seen.
        self.left_epoch_at: float | None = None

    def epochs(self, numbers: range) -> Iterator[int]:
        """Yield `numbers`, each as an epoch."""
        recorder = self._recorder
        self.finish_left_epoch()
        recorder.audience.stop_requested = False
        if recorder.team is not None:
            recorder.team.stop_agreed = False
        last = numbers[-1] if numbers else None
        recorder.epoch_count = count = Count(len(numbers), recorder.pace.elapsed(), last=last)
        recorder.batch_count, loop = None, ForLoop()
        for epoch in numbers:
            if recorder.should_stop:
                return
            self.begin_epoch(epoch)
            try:
                yield epoch
            except GeneratorExit:
                # No listener may run here, where Python would swallow its exception.
                if self._position.epoch == epoch:
                    self.left_epoch_at = recorder.pace.elapsed()
                self._note_exit(loop)
                raise
            count.done += 1
            self.end_epoch()

    def begin_epoch(self, epoch: int) -> None:
        """Steps from here on belong to `epoch`."""
        recorder = self._recorder
        if recorder.closed:
            return
        self.end_epoch()
        recorder.note_training()
        self._position.epoch, self.next_epoch = epoch, epoch + 1
        self._epoch_start = (self._position.step, recorder.pace.elapsed())
        recorder.intake.take_counts(recorder.training)
        recorder.audience.tell("on_epoch_start", self._position.event())

    def end_epoch(self, *, whole: bool = True) -> None:
        """Record the open epoch, if there is one and it is `whole`."""
        recorder, position = self._recorder, self._position
        ended_at, self.left_epoch_at = self.left_epoch_at or recorder.pace.elapsed(), None
        if position.epoch is None or recorder.closed:
            return
        epoch, position.epoch = position.epoch, None
        recorder.batch_count = None
        counts = recorder.intake.take_counts(recorder.training)
        first_step, began = self._epoch_start
        results: dict[str, float] = {}
        with self._context.own_work("the epoch's results"):
            if recorder.team is not None and whole:
                counts = recorder.team.total(f"the end of epoch {epoch}", Tally([], counts)).counts
            recorder.ledger.catch_up()
            losses, recorder.ledger.epoch_losses = recorder.ledger.epoch_losses.means(), LossMeans()
            if whole and position.step > first_step:
                results = self._record("train_epoch", losses, Tally([], counts))
                self._record_seconds("system/epoch_seconds", ended_at - began)
                for name, value in losses.items():
                    self._loss_curve.setdefault(name, []).append(value)
        if whole and recorder.audience.hearers("on_epoch_end", "train"):
            self._deliver()
            curve = {name: tuple(values) for name, values in self._loss_curve.items()}
            event = EpochEndEvent(position.step, epoch, "train", ended_at - began, results, curve)
            recorder.audience.tell("on_epoch_end", event, may_stop=True)
        if recorder.team is not None and whole:
            # A second meeting, so that no rank begins an epoch that another has called off.
            recorder.team.total(f"the decision after epoch {epoch}", Tally())

    def finish_left_epoch(self, error: BaseException | None = None) -> None:
        """Now it is known why the loop was left: after a break, the epoch counts."""
        if self.left_epoch_at is not None:
            self.end_epoch(whole=error is None)

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """Yield the loader's batches, never reading ahead."""
        recorder = self._recorder
        self.finish_left_epoch()
        if recorder.stage is recorder.training:
            recorder.batch_count = Count(length_of(loader), recorder.pace.elapsed())
        began, loop = time.perf_counter(), ForLoop()
        if self._stops():
            return
        for batch in loader:
            if not recorder.closed:
                self.begin_batch(batch, time.perf_counter() - began)
            try:
                yield batch
            except GeneratorExit:
                self._note_exit(loop)
                raise
            # So that the loader can reuse the batch's memory.
            del batch
            recorder.stage.batch = None
            if self._stops():
                return
            began = time.perf_counter()

    def begin_batch(self, batch: Any, data_wait: float | None) -> None:
        """`batch` is about to be worked on."""
        recorder = self._recorder
        stage = recorder.stage
        stage.batch, stage.data_wait = batch, data_wait
        if stage is recorder.training:
            recorder.note_training()
            if recorder.batch_count is not None:
                recorder.batch_count.done += 1
            if data_wait is not None and not self._context.profiling:
                recorder.pace.window_wait += data_wait
                recorder.pace.window_waits += 1
            if not stage.tally.batches:
                if recorder.profiling.requested:
                    recorder.profiling.open_step()
                recorder.sampler.layers.restart()
            self._position.begun = True
        else:
            stage.announced = False
            recorder.tick()
        if recorder.audience.hears_steps:
            recorder.announce_step()

    @contextlib.contextmanager
    def evaluation_pass(self, name: str, all_ranks: bool) -> Iterator[None]:
        """Observe into a stage of its own, and record one point if it ends without an error."""
        recorder, position = self._recorder, self._position
        self.finish_left_epoch()
        outer, stage = recorder.stage, Stage(name)
        recorder.profiling.suspend()
        began = time.perf_counter()
        with recorder.pace.apart():
            recorder.stage, position.phase = stage, name
            try:
                with self._context.own_work("findings"):
                    recorder.evidence.pass_started()
                recorder.audience.tell("on_phase_start", position.event())
                yield
                if not recorder.closed:
                    self._end_pass(stage, all_ranks, began)
            finally:
                recorder.stage, position.phase = outer, outer.name
        if not recorder.closed:
            recorder.profiling.open_step()
            recorder.tick()

    def _end_pass(self, stage: Stage, all_ranks: bool, began: float) -> None:
        recorder, position, tally = self._recorder, self._position, stage.tally
        results: dict[str, float] = {}
        with self._context.own_work(f"the {stage.name} pass"):
            recorder.intake.settle(stage)
            if recorder.team is not None and all_ranks:
                tally = recorder.team.total(f"the {stage.name} pass", tally)
            if recorder.team is not None and not (all_ranks and self._context.ranks.together):
                recorder.problems.label(stage.name, "rank 0 only")
            recorder.ledger.catch_up()
            results = self._record(stage.name, mean_losses(tally.batches), tally)
            results |= self._record_logged(stage, results)
            recorder.note_weights()
            if recorder.writer is not None:
                recorder.writer.note_pass()
        seconds = time.perf_counter() - began
        self._record_seconds(f"system/pass_seconds/{stage.name}", seconds, stage.name)
        if recorder.audience.hearers("on_phase_end", stage.name):
            self._deliver()
            event = PhaseEndEvent(position.step, position.epoch, stage.name, seconds, results)
            recorder.audience.tell("on_phase_end", event, may_stop=True)

    def _record(self, phase: str, losses: dict[str, float], tally: Tally) -> dict[str, float]:
        context, step = self._context, self._position.step
        counts = {head: head_counts.cpu() for head, head_counts in tally.counts.items()}
        results = results_of(losses, counts, context.heads)
        context.ledger.add(ValuesRow(step, {f"{phase}/{k}": v for k, v in results.items()}))
        for entry in confusion_entries(step, phase, counts, context.heads):
            context.ledger.emit(entry)
        for error in invalid_targets(counts, context.heads):
            context.problems.fault("metrics", error)
        return results

    def _record_logged(self, stage: Stage, own: dict[str, float]) -> dict[str, float]:
        for name in stage.logged.keys() & own.keys():
            advice = f"The monitor records '{stage.name}/{name}' itself. Log under another name."
            self._context.problems.fault("logged values", ValueError(advice))
        logged = {name: float(value) for name, value in stage.logged.items() if name not in own}
        values = {f"{stage.name}/{name}": value for name, value in logged.items()}
        self._context.ledger.add(ValuesRow(self._position.step, values))
        return logged

    def _record_seconds(self, name: str, seconds: float, phase: str = "train") -> None:
        if self._context.options.every.system:
            with self._context.problems.guard(name):
                self._context.names.claim([name], chosen_in(phase))
                self._context.ledger.add(ValuesRow(self._position.step, {name: seconds}))

    def _note_exit(self, loop: ForLoop) -> None:
        """The user's function may catch the exception itself, and nothing else would tell."""
        if not self._recorder.in_block and loop.is_unwinding():
            self._recorder.scope.note_unwinding()

    def _deliver(self) -> None:
        self._recorder.ledger.catch_up()
        self._recorder.deliver()

    def _stops(self) -> bool:
        """A pass is never cut short: its results would be wrong."""
        return self._recorder.stage is self._recorder.training and self._recorder.should_stop


def length_of(loader: object) -> int | None:
    """A loader's length, if it knows. One over an iterable dataset raises instead."""
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except (TypeError, NotImplementedError):
        return None
