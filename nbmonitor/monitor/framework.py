"""Drives an open monitor from a framework's callbacks, which own no loop."""

import contextlib
import dataclasses
import numbers
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from nbmonitor.capture.batch import Heads, Value, read_number
from nbmonitor.capture.evaluation import Evaluation
from nbmonitor.monitor.interface import Monitor
from nbmonitor.monitor.ledger import ValuesRow
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.position import Count
from nbmonitor.monitor.series import TooManySeriesError, check_pass_name, chosen_in
from nbmonitor.monitor.tally import Tally
from nbmonitor.records import Entry

# Follows the name of a framework's value where the monitor records that name itself.
_LOGGED = "_logged"


class Bridge:
    """A monitor, and the parts of `epochs`, `batches` and `validation` as separate calls."""

    def __init__(self, options: Options) -> None:
        # As in a `with` block, `close` will say how the run ends.
        self.monitor = Monitor(options).__enter__()
        session = self.monitor._session
        assert session is not None
        self._recorder, self._loops = session.recorder, session.loops
        self._context, self._position = session.recorder.context, session.recorder.position
        self.problems, self.own_work = self._context.problems, self._context.own_work
        self.start = self._recorder.start
        self.scores = True
        # The step whose weights are being evaluated, if they come from a checkpoint.
        self.weights_step: int | None = None
        self._pass = contextlib.ExitStack()
        self._steps_left: Count | None = None
        self._earlier: list[Entry] = []

    @property
    def closed(self) -> bool:
        """Whether the monitor has closed, as it also does when another watches its model."""
        return self._recorder.closed

    @property
    def step(self) -> int:
        """The last finished step."""
        return self._position.step

    @property
    def epoch(self) -> int | None:
        """The open epoch."""
        return self._position.epoch

    @property
    def updated(self) -> bool:
        """Whether an optimizer has made an update in the open step."""
        return self._recorder.sampler.updated

    @property
    def open_pass(self) -> str | None:
        """The name of the pass under way."""
        stage = self._recorder.stage
        return None if stage is self._recorder.training else stage.name

    def only_evaluate(self, earlier: list[Entry]) -> None:
        """Leave the run described as training left it, by those `earlier` entries."""
        self._recorder.sampler.layers.discard()
        self._recorder.running, self._earlier = not earlier, earlier
        self._repeat_earlier()

    def close(self, error: BaseException | None) -> None:
        """End whatever is open, and the run."""
        try:
            if error is None:
                self.end_pass()
                self.end_epoch()
        except BaseException as failure:
            error = failure
            raise
        finally:
            if error is not None:
                self.drop_pass(error)
            self._repeat_earlier()
            self.monitor._close(error)

    def plan(self, last_epoch: int | None, *, epochs: int | None, steps: int | None) -> None:
        """Say how much training is left: so many `steps` if that is known, else `epochs`."""
        count = Count(steps or epochs, self._recorder.pace.elapsed(), last=last_epoch)
        self._recorder.epoch_count = count
        self._steps_left = count if steps else None

    def begin_epoch(self, epoch: int, batches: int | None = None, *, skipped: int = 0) -> None:
        """Begin an epoch. In a resumed one, the first batches have been `skipped`."""
        self.end_epoch()
        self._loops.begin_epoch(epoch)
        if self._steps_left is None:
            self._recorder.batch_count = Count(batches, self._recorder.pace.elapsed(), skipped)
        if skipped:
            text = f"epoch {epoch} covers only the steps after {self.step}, where it was resumed"
            self.problems.label("train_epoch", text)

    def end_epoch(self) -> None:
        """End the open epoch, if there is one."""
        if self.epoch is not None:
            if self._steps_left is None and (count := self._recorder.epoch_count):
                count.done += 1
            self._loops.end_epoch()

    def begin_batch(self, batch: Any, data_wait: float | None = None) -> None:
        """A batch of training, or of the open pass, is about to be worked on."""
        self._loops.begin_batch(batch, data_wait)

    def end_step(self) -> None:
        """End the open step, even one without a batch."""
        if self._steps_left is not None:
            self._steps_left.done += 1
        self._recorder.end_step(time.perf_counter())

    def set_loss(self, loss: Tensor) -> None:
        """Give the open step a loss that is known only as a whole, whatever its batches were."""
        recorder = self._recorder
        batches = recorder.training.tally.batches
        recorder.intake.observe(recorder.training, loss, None, None, None, 0, None)
        losses, _ = batches.pop()
        batches[:] = [(losses, size) for _, size in batches]

    def settle_task(
        self,
        outputs: Any,
        targets: Any,
        mask: Any = None,
        *,
        complete: Callable[[Evaluation], Evaluation] | None = None,
    ) -> Exception | None:
        """Settle the task from a first batch, or return why it cannot be scored, and give up."""
        heads, evaluation = self._context.heads, self._context.options.evaluation
        if heads.scorers:
            return None
        try:
            if complete is not None and isinstance(evaluation, Evaluation):
                evaluation = complete(evaluation)
            trial = Heads(evaluation)
            trial.count(outputs, targets, mask, check=True)
        except Exception as error:
            self.scores = False
            return error
        heads.scorers.update(trial.scorers)
        return None

    def score(self, outputs: Any, targets: Any, mask: Any = None) -> None:
        """Count outputs ahead of their batch's `observe`, so that nobody has to keep them."""
        stage = self._recorder.stage
        self._recorder.intake.observe(stage, None, outputs, targets, mask, 0, None)
        stage.tally.batches.pop()

    def begin_pass(self, name: str) -> None:
        """Begin a pass that every rank runs, after ending any other."""
        self.end_pass()
        try:
            check_pass_name(name)
        except ValueError:
            name = f"evaluation_{name}"
        if self.weights_step not in (None, self.step):
            text = f"at step {self.step}: the weights of step {self.weights_step}"
            self.problems.label(name, text)
        self._pass.enter_context(self._loops.evaluation_pass(name, all_ranks=True))

    def end_pass(self, logged: Mapping[str, Any] | None = None) -> None:
        """Record the open pass, if there is one, with the framework's own results."""
        name, stage = self.open_pass, self._recorder.stage
        if name is not None:
            stage.logged.update(self._read(logged or {}, f"{name}/"))
            self._pass.close()
            self.meet(f"the decision after the {name} pass")

    def drop_pass(self, error: BaseException) -> None:
        """Leave the open pass unrecorded."""
        self._pass.__exit__(type(error), error, error.__traceback__)

    def pass_has_loss(self) -> bool:
        """Whether any batch of the open pass came with a loss."""
        return any(losses for losses, _ in self._recorder.stage.tally.batches)

    def log(self, values: Mapping[str, Any]) -> None:
        """Record the numbers among a framework's values, at the last finished step."""
        if readable := self._read(values, ""):
            self._recorder.ledger.add(ValuesRow(self.step, readable))

    def meet(self, occasion: str) -> None:
        """Add up the ranks' steps so far, and agree on stopping. Every rank must call this."""
        if self._recorder.team is not None:
            with self.own_work("values over all ranks"):
                self._recorder.team.total(occasion, Tally())

    def _repeat_earlier(self) -> None:
        for entry in self._earlier:
            self._recorder.ledger.emit(dataclasses.replace(entry, step=self.step))

    def _read(self, values: Mapping[str, Any], prefix: str) -> dict[str, Value]:
        readable = {}
        for name, value in values.items():
            if name and _is_number(value):
                with self.problems.guard("logged values"):
                    free = self._free_name(prefix, str(name))
                    readable[free] = read_number(free, value, self._context.transfers)
        return readable

    def _free_name(self, prefix: str, name: str) -> str:
        names = self._context.names
        # A pass whose batches have no loss takes the framework's.
        if prefix and name == "loss" and not self.pass_has_loss():
            names.claim([prefix + name], chosen_in(prefix.removesuffix("/")))
            return name
        try:
            names.check_logged(prefix + name)
        except TooManySeriesError:
            raise
        except ValueError:
            name += _LOGGED
            names.check_logged(prefix + name)
        return name


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, numbers.Real) or (isinstance(value, np.ndarray) and value.size == 1)
