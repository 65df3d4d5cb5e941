"""Drives a monitor from a framework's callbacks, which own no loop."""

import contextlib
import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from nbmonitor import signals
from nbmonitor.metrics.evaluation import Evaluation
from nbmonitor.monitor import Monitor, lifetime
from nbmonitor.monitor.model_recorder import ModelRecorder
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.recorder import Recorder
from nbmonitor.records import Entry
from nbmonitor.schema import TRAIN_EPOCH, loss_series
from nbmonitor.session.rows import ValuesRow
from nbmonitor.session.series import check_pass_name, quota_of
from nbmonitor.torch_utils.scalars import Value, read_number


class FrameworkDriver:
    """A `monitor`, and its `loop`'s epochs, batches and passes as separate calls."""

    def __init__(self, options: Options) -> None:
        self.monitor = lifetime.open_recorder(options, lambda: ModelRecorder(options), self._own)
        self.monitor.__enter__()
        assert self.recorder.loop is not None
        self.recorder.loop.log_may_step = False
        self.loop, self.session = self.recorder.loop, self.recorder.session
        self.position, self.guard = self.session.position, self.session.guard
        self.can_score = True
        # The step whose weights are being evaluated, if they come from a checkpoint.
        self.weights_step: int | None = None
        self._pass = contextlib.ExitStack()
        self._earlier: list[Entry] = []

    @property
    def open_pass(self) -> str | None:
        """The name of the pass under way."""
        return None if self.loop.phase is self.loop.training else self.loop.phase.name

    def only_evaluate(self, earlier: list[Entry]) -> None:
        """Leave the run described as training left it, by those `earlier` entries."""
        self.loop.sampler.activations.discard()
        self._earlier = earlier
        self.session.repeat_ending(earlier)

    @signals.deferred()
    def close(self, error: BaseException | None) -> None:
        """End whatever is open, and the run."""
        try:
            if error is None:
                self.end_pass()
                self.loop.end_epoch()
        except BaseException as failure:
            error = failure
            raise
        finally:
            if error is not None:
                self.drop_pass(error)
            self.session.repeat_ending(self._earlier)
            self.monitor.__exit__(None, error, None)

    def begin_epoch(self, epoch: int, batches: int | None = None, *, skipped: int = 0) -> None:
        """Begin an epoch. In a resumed one, the first batches have been `skipped`."""
        self.loop.begin_epoch(epoch)
        self.loop.plan_batches(batches, skipped)
        if skipped:
            since = f"the steps after {self.position.step}, where it was resumed"
            self.guard.label(TRAIN_EPOCH, f"epoch {epoch} covers only {since}")

    def end_step(self) -> None:
        """End the open step, even one without a batch."""
        self.loop.end_step(time.perf_counter())

    def infer_task(
        self, outputs: Any, targets: Any, mask: Any, complete: Callable[[Evaluation], Evaluation]
    ) -> Exception | None:
        """Infer the task from a first batch, or return why it cannot be scored, and give up."""
        try:
            self.loop.heads.infer(outputs, targets, mask, complete)
        except Exception as error:
            if signals.is_interrupt(error):
                raise
            self.can_score = False
            return error
        return None

    def forget_scores(self) -> None:
        """What the phase's batches have been scored against has turned out to be wrong."""
        self.loop.phase.metrics.counts(self.position.open_step, restart=True)

    def begin_pass(self, name: str) -> None:
        """Begin a pass that every rank runs, after ending any other."""
        self.end_pass()
        try:
            check_pass_name(name)
        except ValueError:
            name = f"evaluation_{name}"
        if self.weights_step not in (None, step := self.position.step):
            self.guard.label(name, f"at step {step}: the weights of step {self.weights_step}")
        self._pass.enter_context(self.loop.evaluation_pass(name, all_ranks=True))

    def follow_loader(self, loader: Any, first_batch: Any) -> None:
        """The pass has begun after its loader did, and must know that loader's padding."""
        sampler, collate = (getattr(loader, name, None) for name in ("batch_sampler", "collate_fn"))
        self.loop.passes.fetched(sampler, 1, first_batch, collate)

    def end_pass(self, logged: Mapping[str, Any] | None = None) -> None:
        """Record the open pass, if there is one, with the framework's own results."""
        if (name := self.open_pass) is not None:
            self.loop.record_values(self._read(logged or {}, name), self.position.step)
            self._pass.close()
            self.sync_ranks(f"the decision after the {name} pass")

    def drop_pass(self, error: BaseException) -> None:
        """Leave the open pass unrecorded."""
        self._pass.__exit__(type(error), error, error.__traceback__)

    def pass_has_loss(self) -> bool:
        """Whether any batch of the open pass came with a loss."""
        return any(losses for losses, _ in self.loop.phase.batches)

    def log(self, values: Mapping[str, Any]) -> None:
        """Record the numbers among a framework's values, at the last finished step."""
        if readable := self._read(values, None):
            self.session.queue.put(ValuesRow(self.position.step, readable))

    def log_batch(self, values: Mapping[str, Any], *, step_is_open: bool) -> None:
        """Record one batch's values. Its step has their mean over its batches."""
        if readable := self._read(values, None):
            self.loop.record_values(readable, self.position.step + step_is_open)

    def sync_ranks(self, occasion: str) -> None:
        """Add up the ranks' steps so far, and agree on stopping. Every rank must call this."""
        with signals.deferred(), self.guard("values over all ranks"):
            self.loop.sync_ranks(occasion, {})

    def _own(self, recorder: Recorder[Any]) -> Monitor:
        assert isinstance(recorder, ModelRecorder)
        self.recorder = recorder
        return Monitor(recorder)

    def _read(self, values: Mapping[str, Any], in_pass: str | None) -> dict[str, Value]:
        readable = {}
        for name, value in values.items():
            if name and _is_number(value):
                with self.guard("logged values"):
                    series = self._claim(f"{in_pass}/{name}" if in_pass else str(name), in_pass)
                    readable[series] = read_number(series, value, self.loop.transfers)
        return readable

    def _claim(self, name: str, in_pass: str | None) -> str:
        series = self.session.series
        # A pass whose batches have no loss takes the framework's.
        if in_pass and name == loss_series(in_pass).name and not self.pass_has_loss():
            series.claim([loss_series(in_pass)], quota_of(in_pass))
            return name
        return series.claim_apart(name, in_pass)


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, numbers.Real) or (isinstance(value, np.ndarray) and value.size == 1)
