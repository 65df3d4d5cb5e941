"""Looks at each step for a NaN or a spike while its batch is still there.

On the CPU every number is known at once. A device's arrive later, so a step is held until they
have. The one wait is before an update, for the forward pass, while backward is still queued.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from nbmonitor import signals
from nbmonitor.checks.origin import bad_parameter, has_bad_outputs
from nbmonitor.diagnosis.incident_filter import IncidentFilter
from nbmonitor.diagnosis.spikes import gradient_spikes, loss_spikes
from nbmonitor.incidents import IncidentKind
from nbmonitor.monitor.nan_finder import Allowance, NanFinder
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.step_norms import StepNorms
from nbmonitor.monitor.suspects import MOST_BYTES, MicroBatch, ObservedBatch, Suspect
from nbmonitor.monitor.trouble_reports import TroubleReports
from nbmonitor.session.losses import Batch
from nbmonitor.session.session import Session
from nbmonitor.stats.norms import GradientNorms
from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.loss_graph import bad_losses_in_memory, roots_of
from nbmonitor.torch_utils.outer_calls import OuterCalls
from nbmonitor.torch_utils.scalars import Value

_MOST_STEPS_HELD, _MOST_ACCUMULATED = 2, 256
# More are those of a loop that never ends a step.
_MOST_MICRO_BATCHES = 4096


class TroubleWatch:
    """Sets `wants_sample` after trouble, for the sampler to clear."""

    def __init__(
        self,
        session: Session,
        options: Options,
        transfers: Transfers,
        calls: OuterCalls,
        finder: NanFinder,
        reports: TroubleReports,
        is_scaled: Callable[[], bool],
    ) -> None:
        self._guard, self._position, self._models = session.guard, session.position, options.models
        self._transfers, self._calls = transfers, calls
        self._finder, self._reports = finder, reports
        self._allowance, self._is_scaled = Allowance(), is_scaled
        self._detectors = {"loss_spike": loss_spikes(), "gradient_spike": gradient_spikes()}
        self._filter, self._first_step = IncidentFilter(), session.position.step
        self._open, self._held = Suspect(), deque[Suspect]()
        # The steps since the last update, whose gradients the next one applies.
        self._accumulated = deque[Suspect](maxlen=_MOST_ACCUMULATED)
        # The batches that the loop had told of when the calls to come began.
        self._observed = 0
        self._last_update: int | None = None
        self._is_ruined = self.wants_sample = False

    def backward_started(self, loaded: Any, losses: Sequence[Any], roots: list[Any]) -> int:
        """A micro-batch's forward pass is over. Returns the step in which that was."""
        numbers = [self._number(each) for each in losses if type(each) is Tensor]
        if len(self._open.micro_batches) >= _MOST_MICRO_BATCHES:
            self._open, self._observed = Suspect(), 0
        return self._add_batch(loaded, roots, numbers).step

    def backward_ended(self, norms: GradientNorms) -> None:
        """They are of the gradients so far."""
        if batches := self._open.micro_batches:
            last = batches[-1]
            last.norms, last.norm_events = norms, self._transfers.latest_events()
            self._observed = len(self._open.observed)
            if not norms.is_on_host or last.loss_events:
                self._examine(batches[-2:-1])
            elif math.isfinite(norms.total + last.loss):
                last.is_examined, self._is_ruined = True, False
                last.keep_inputs_only()
            else:
                self._examine([last])

    def observed(self, told: ObservedBatch, loss: Any) -> None:
        """A loop that guards itself against a NaN loss has no backward pass."""
        suspect, has_calls = self._open, bool(self._calls.calls)
        numbers = told.batch[0].values()
        if has_calls and any(type(each) is float and not math.isfinite(each) for each in numbers):
            self._without_backward(roots_of(loss), [math.nan])
        if not self._calls.calls:
            self._observed = len(suspect.observed) + 1
        if len(suspect.observed) < _MOST_MICRO_BATCHES:
            suspect.observed.append(told)

    def before_update(self, norms: StepNorms | None, read: Callable[[], GradientNorms]) -> None:
        """The weights are still those that the batches met."""
        suspect = self._open
        self._examine(suspect.micro_batches[-1:])
        suspect.is_updated = True
        self._last_update = norms.step if norms else self._position.step + 1
        if norms is None or self._models.sharded or not norms.is_on_host:
            return
        # With several optimizers there is no total until the last has stepped.
        if (norm := norms.total) is None:
            norm = norms.updates[-1].unclipped().total
        if math.isfinite(norm):
            self._judge_gradients(suspect, norms, are_updated=False)
        elif not self._is_scaled() and not math.isfinite((applied := read()).total):
            # Otherwise the loop has mended or dropped them.
            suspect.is_ruined = True
            if not (suspect.nan or self._is_ruined) and suspect.micro_batches:
                suspect.nan = self._finder.after_backward(suspect.micro_batches[-1], norms, applied)
                self.wants_sample = True
            self._is_ruined = True

    def end_step(self, step: int, batches: list[Batch], norms: StepNorms | None) -> None:
        """Judge the steps whose numbers have arrived."""
        suspect, self._open, self._observed = self._open, Suspect(), 0
        suspect.step, suspect.norms, suspect.events = step, norms, self._transfers.latest_events()
        suspect.batches = batches
        for each in suspect.micro_batches[-2:]:
            each.keep_inputs_only()
        if suspect.events or self._held:
            self._held.append(suspect)
            self._judge_arrived()
        else:
            self._judge(suspect)

    def catch_up(self) -> None:
        """The loop may have stopped, perhaps in the middle of a step, on seeing a NaN."""
        suspect = self._open
        suspect.step = self._position.step + 1
        while self._held:
            self._judge(self._held.popleft())
        self._examine(suspect.micro_batches[-1:])
        if calls := [each for each in self._calls.calls if each.nodes and each.module.training]:
            if roots := bad_losses_in_memory(calls[-1].nodes):
                self._without_backward(roots, [math.nan])
            elif any(map(has_bad_outputs, calls)):
                self._without_backward([], [])
        self._report_nan(suspect)

    def finish(self) -> None:
        """Training has stopped, so no forward pass will show what the last update did."""
        self.catch_up()
        suspect = self._open
        step = self._last_update
        is_unseen = step and step >= self._position.step and not (self._is_ruined or suspect.nan)
        if step and is_unseen and (origin := bad_parameter(self._models)):
            self._is_ruined = True
            self._reports.of_last_update(step, {**origin, "update_step": step})

    def forget_step(self) -> None:
        """The open one will not end."""
        self._open, self._observed = Suspect(), 0
        self._accumulated.clear()
        self._calls.take()

    def _number(self, loss: Tensor) -> Value:
        return self._transfers.number(loss if loss.numel() == 1 else loss.detach().sum())

    def _add_batch(self, loaded: Any, roots: list[Any], losses: list[Value]) -> MicroBatch:
        (calls, is_complete), events = self._calls.take(), self._transfers.latest_events()
        # A loop may end its step between the forward pass and backward.
        step = calls[-1].step if calls and calls[-1].nodes else self._position.step + 1
        batch = MicroBatch(step, calls, is_complete, roots, loaded, self._observed, losses, events)
        self._open.add(batch)
        return batch

    def _without_backward(self, roots: list[Any], losses: list[Value]) -> None:
        """Without `losses`, only the outputs are known to be bad."""
        if self._open.nan is None:
            batch = self._add_batch(None, roots, losses)
            batch.is_examined = True
            self._find_nan(self._open, batch, loss_is_finite=False, are_finite=None)
            batch.keep_inputs_only()

    def _examine(self, batches: list[MicroBatch]) -> None:
        """Wait for their losses, and look for the origin of any NaN that has shown by then."""
        for batch in batches:
            if batch.is_examined:
                continue
            batch.is_examined = True
            for event in batch.loss_events:
                event.synchronize()
            if self._held:
                # An earlier step's gradient may be what has ruined the weights.
                self._judge_arrived()
            self._look_at(self._open, batch)
            batch.keep_inputs_only()

    def _look_at(self, suspect: Suspect, batch: MicroBatch) -> None:
        has_norms = batch.norms is not None and all(each.query() for each in batch.norm_events)
        loss_is_finite = math.isfinite(batch.loss)
        are_finite = math.isfinite(batch.norm) if has_norms else None
        if not loss_is_finite or are_finite is False:
            self._find_nan(suspect, batch, loss_is_finite=loss_is_finite, are_finite=are_finite)
        elif are_finite:
            self._is_ruined = False

    def _find_nan(
        self, suspect: Suspect, batch: MicroBatch, *, loss_is_finite: bool, are_finite: bool | None
    ) -> None:
        is_scaled, was_ruined = self._is_scaled(), self._is_ruined
        self._is_ruined |= are_finite is False and not is_scaled
        if suspect.nan or was_ruined or (loss_is_finite and is_scaled):
            return
        # Harmless ones must not use up the searches.
        if self._allowance.take((is_scaled, are_finite), batch.step):
            with signals.deferred(), self._guard("the origin of a NaN"):
                suspect.nan = self._finder.find(
                    batch, self._last_update, loss_is_finite, are_finite
                )
                self.wants_sample |= not is_scaled

    def _judge_arrived(self) -> None:
        held = self._held
        while held and (len(held) > _MOST_STEPS_HELD or all(e.query() for e in held[0].events)):
            self._judge(held.popleft())

    def _judge(self, suspect: Suspect) -> None:
        for event in suspect.events:
            event.synchronize()
        norms, accumulated = suspect.norms, self._accumulated
        if suspect.has_spike is None and norms and not self._models.sharded:
            self._judge_gradients(suspect, norms, are_updated=True)
        for batch in suspect.micro_batches if suspect.events else ():
            self._look_at(suspect, batch)
        if suspect.nan:
            self._report_nan(suspect)
        elif suspect.has_spike and norms:
            self._reports.of_gradient_spike(norms.step, [*accumulated, suspect])
        if self._is_spike("loss_spike", suspect, suspect.step, suspect.loss, suspect.is_updated):
            self._reports.of_loss_spike(suspect)
        if norms or suspect.is_updated:
            accumulated.clear()
        # Where the update comes first in a step, it has applied the step before.
        if suspect.micro_batches and not (norms and norms.step >= suspect.micro_batches[-1].step):
            if sum(each.size for each in accumulated) > MOST_BYTES:
                accumulated[-1].drop_inputs()
            accumulated.append(suspect)

    def _report_nan(self, suspect: Suspect) -> None:
        if suspect.nan and not suspect.is_reported:
            suspect.is_reported = True
            self._reports.of_nan(suspect, suspect.nan, is_scaled=self._is_scaled())

    def _judge_gradients(self, suspect: Suspect, norms: StepNorms, *, are_updated: bool) -> None:
        if (norm := norms.total) is not None:
            suspect.has_spike = self._is_spike(
                "gradient_spike", suspect, norms.step, norm, are_updated
            )

    def _is_spike(
        self,
        kind: IncidentKind,
        suspect: Suspect,
        step: int,
        value: float | None,
        are_updated: bool,
    ) -> bool:
        """Whether the diagnosis, which gets the same values, is going to list one."""
        detector = self._detectors[kind]
        if value is None or not (math.isfinite(value) and detector.is_spike(value)):
            return False
        if self._filter.admit(kind, step, step - self._first_step, value - detector.usual) is None:
            return False
        if self._allowance.take(kind, step):
            self.wants_sample = True
            copy = self._reports.kept.copy_weights
            suspect.weights = suspect.weights or copy(self._models, kind, are_updated=are_updated)
        return True
