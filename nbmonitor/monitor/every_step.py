"""What is looked at in every step where gradients are recorded: the layer norms, and trouble."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from nbmonitor.diagnosis import RULES
from nbmonitor.incidents import Trouble
from nbmonitor.monitor.kept_steps import KeptSteps
from nbmonitor.monitor.nan_finder import NanFinder
from nbmonitor.monitor.norm_reader import NormReader
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.scaler_tracker import ScalerTracker
from nbmonitor.monitor.step_norms import StepNorms
from nbmonitor.monitor.suspects import ObservedBatch
from nbmonitor.monitor.trouble import TroubleWatch
from nbmonitor.records import Entry
from nbmonitor.schema import TRAIN
from nbmonitor.session.losses import Batch
from nbmonitor.session.session import Session
from nbmonitor.stats.activations import ModuleTrace
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.backward_calls import backward_calls
from nbmonitor.torch_utils.deepspeed import DeepSpeedOptimizer
from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.optimizer_hooks import OptimizerHooks
from nbmonitor.torch_utils.outer_calls import OuterCalls
from nbmonitor.torch_utils.ranks import Ranks

_WHAT = "gradient norms at every step"


class EveryStep:
    """Has `trouble` unless the diagnosis is off. What another rank must hear goes to `outbox`.

    `loaded` gives the loader's batch.
    """

    def __init__(
        self,
        session: Session,
        options: Options,
        ranks: Ranks,
        transfers: Transfers,
        scalers: ScalerTracker,
        trace: Callable[[], ModuleTrace],
    ) -> None:
        self._session, self._position, self._guard = session, session.position, session.guard
        self._options, self._ranks, self._scalers = options, ranks, scalers
        self._transfers = transfers
        self._reader = NormReader(session, options, ranks, transfers)
        self._calls = OuterCalls(options.models)
        self.kept = KeptSteps(ranks.rank)
        self.loaded: Callable[[], Any] = lambda: None
        self.outbox: list[Entry] = []
        self.trouble: TroubleWatch | None = None
        # Apple's MPS has no way to wait for a part of its work.
        can_wait = all(each.type in ("cpu", "cuda") for each in options.models.devices())
        if can_wait and not options.silenced.issuperset(RULES):
            finder = NanFinder(options, self.kept, trace, writes=ranks.writes)
            parts = finder, self.kept, self._report, scalers.may_skip
            self.trouble = TroubleWatch(session, options, transfers, *parts)
        self._used_model = self._is_armed = self._has_stopped = False

    @property
    def wants_sample(self) -> bool:
        """Whether there has been trouble since the last."""
        return self.trouble is not None and self.trouble.wants_sample

    def look_again(self) -> None:
        """The model or its optimizers may have changed."""
        with self._guard(_WHAT):
            self._reader.look_again()
            self._calls.look_again()
            optimizers = self._options.optimizers.values()
            if any(isinstance(each, DeepSpeedOptimizer) for each in optimizers):
                self._give_up("DeepSpeed keeps the gradients to itself")
            elif self._options.models.flattened:
                self._give_up("the first FSDP flattens the parameters; FSDP2 does not")
            elif self._options.models.sharded and not self._ranks.connected:
                self._give_up("the parameters are sharded, and this rank has only its own part")

    def arm(self) -> None:
        """Training may go on."""
        if not self._has_stopped:
            self._is_armed = True
            backward_calls.follow(self)
            if self.trouble is not None:
                self._calls.arm()

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        """Without hooks, for a pass."""
        was_armed = self._is_armed
        try:
            self.disarm()
            yield
        finally:
            if was_armed:
                self.arm()

    def disarm(self) -> None:
        """Remove the hooks."""
        self._is_armed = False
        backward_calls.unfollow(self)
        self._calls.disarm()

    def settle(self) -> None:
        """Training has stopped, perhaps in the middle of a step."""
        if self._is_armed and self.trouble is not None and self._session.running:
            self.disarm()
            with self._guard(_WHAT):
                norms = self._close_norms(only_if_bad=True)
                if norms is not None and not self._options.models.sharded:
                    self._session.queue.put(norms.row(self._position.step + 1))
                self.trouble.settle(self._calls.take(), norms)
        self.disarm()
        self._calls.take()

    def stop(self) -> None:
        """Remove every hook, for good."""
        self.settle()
        self._has_stopped = True

    def backward_started(self, losses: Sequence[Any]) -> None:
        """From `backward_calls`."""
        self._run(self._before_backward, losses)

    def backward_ended(self) -> None:
        """From `backward_calls`."""
        self._run(self._after_backward)

    def clipping_started(self, norm: Tensor | None, limit: float | None) -> None:
        """From `backward_calls`."""
        self._run(self._reader.before_clipping, norm, limit)

    def value_clipping_ended(self) -> None:
        """From `backward_calls`."""
        self._run(self._reader.after_value_clipping)

    def observed(self, told: ObservedBatch) -> None:
        """The loop has told of a training batch."""
        if self.trouble is not None:
            self._run(self.trouble.observed, told, bool(self._calls.calls), self._calls.take)

    def before_update(self, hooked: OptimizerHooks) -> None:
        """The optimizer is about to apply the gradients."""
        self._run(self._add_update, hooked)

    def end_step(self, step: int, batches: list[Batch]) -> StepNorms | None:
        """Queues the step's norms. Returns them where they are a shard's, for the ranks to add."""
        shares: list[StepNorms] = []
        self._run(self._end_step, step, batches, shares)
        return shares[0] if shares else None

    def _run(self, work: Callable[..., None], *arguments: Any) -> None:
        """As under the guard, for less."""
        if self._position.phase != TRAIN or self._has_stopped:
            return
        guard = self._guard
        if guard.annotation is not None:
            work = guard.annotation()(work)
        began, before = time.perf_counter(), guard.seconds
        try:
            work(*arguments)
        except Exception as error:
            guard.failed(_WHAT, error)
        hooks, self._calls.seconds = self._calls.seconds, 0.0
        guard.seconds = before + hooks + time.perf_counter() - began

    def _before_backward(self, losses: Sequence[Any]) -> None:
        calls = self._calls.take()
        self._used_model = any(each.has_grad for each in calls[0])
        if self.trouble is not None:
            self.trouble.backward_started(calls, self.loaded(), losses)

    def _after_backward(self) -> None:
        norms = self._reader.after_backward(used_model=self._used_model)
        if self.trouble is not None:
            self.trouble.backward_ended(norms)

    def _add_update(self, hooked: OptimizerHooks) -> None:
        norms = None
        if internals.is_recomputation():
            self._give_up("the optimizers step during the backward pass")
        elif (
            self._reader.latest is None and self._calls.saw_compiled and self._reader.were_changed()
        ):
            reason = "backward runs under torch.compile, where the gradients may also be clipped"
            self._guard.unavailable(_WHAT, reason)
        else:
            norms = self._reader.add_update(
                hooked, self._scalers.scale_of_update(self._transfers, has_stepped=True)
            )
        if self.trouble is not None:
            self.trouble.before_update(norms, self._reader.read)

    def _end_step(self, step: int, batches: list[Batch], shares: list[StepNorms]) -> None:
        norms = self._close_norms(only_if_bad=False)
        if norms is not None and self._options.models.sharded:
            shares.append(norms)
        elif norms is not None:
            self._session.queue.put(norms.row(step))
        if self.trouble is not None:
            self.trouble.end_step(step, batches, norms)
            self._calls.saw_compiled = False
            # A loop may end its step between the forward pass and backward.
            if norms is not None:
                self._calls.take()
            if self._is_armed:
                self._calls.arm()

    def _close_norms(self, *, only_if_bad: bool) -> StepNorms | None:
        """Gradients that no optimizer has applied count where they are not a partial sum."""
        reader = self._reader
        if reader.has_unused and (latest := reader.latest) is not None:
            is_bad = latest.is_on_host and not math.isfinite(latest.total)
            is_final = reader.is_clipped_unused or not self._options.optimizers
            if (is_bad or (is_final and not only_if_bad)) and not self._scalers.is_hidden():
                reader.add_update(
                    None, self._scalers.scale_of_update(self._transfers, has_stepped=False)
                )
        return reader.end_step()

    def _give_up(self, reason: str) -> None:
        self._guard.unavailable(_WHAT, reason)
        self.disarm()
        self._has_stopped = True

    def _report(self, step: int, trouble: Trouble) -> None:
        if self._ranks.size > 1:
            if trouble["kind"] == "gradient_spike":
                # The ranks' gradients have been averaged, so none can tell whose batch it was.
                return
            trouble["rank"] = self._ranks.rank
        entry = Entry(step, "evidence", {"trouble": trouble})
        (self._session.emit if self._ranks.writes else self.outbox.append)(entry)
