"""Looks at each step for a NaN or a spike while its batch is still there, and reports "evidence".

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
from nbmonitor.checks.tracing import bad_examples, is_finite
from nbmonitor.diagnosis.spikes import gradient_spikes, loss_spikes
from nbmonitor.incidents import IncidentKind, Trouble
from nbmonitor.monitor.kept_steps import KeptBatch, KeptSteps, Weights
from nbmonitor.monitor.nan_finder import Allowance, NanFinder
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.step_norms import StepNorms
from nbmonitor.monitor.suspects import MicroBatch, ObservedBatch, Suspect
from nbmonitor.session.losses import Batch
from nbmonitor.session.rows import RecordRow
from nbmonitor.session.session import Session
from nbmonitor.stats.norms import GradientNorms
from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.outer_calls import OuterCall
from nbmonitor.torch_utils.scalars import Value

Calls = tuple[list[OuterCall], bool]
Report = Callable[[int, Trouble], None]

_MOST_STEPS_HELD = 2
# More are those of a loop that never ends a step.
_MOST_MICRO_BATCHES = 4096


class TroubleWatch:
    """Sets `wants_sample` after trouble, for the sampler to clear."""

    def __init__(
        self,
        session: Session,
        options: Options,
        transfers: Transfers,
        finder: NanFinder,
        kept: KeptSteps,
        report: Report,
        is_scaled: Callable[[], bool],
    ) -> None:
        self._session, self._position, self._models = session, session.position, options.models
        self._transfers, self._finder, self._kept, self._report = transfers, finder, kept, report
        self._allowance, self._is_scaled = Allowance(), is_scaled
        self._loss_spikes, self._gradient_spikes = loss_spikes(), gradient_spikes()
        self._open, self._held = Suspect(), deque[Suspect]()
        # The batches that the loop had told of when the calls to come began.
        self._observed = 0
        self._last_update: int | None = None
        self._is_ruined = self.wants_sample = False

    def backward_started(self, calls: Calls, loaded: Any, losses: Sequence[Any]) -> None:
        """A micro-batch's forward pass is over."""
        numbers = [self._number(each) for each in losses if type(each) is Tensor]
        events = self._transfers.latest_events()
        if len(self._open.micro_batches) >= _MOST_MICRO_BATCHES:
            self._open, self._observed = Suspect(), 0
        self._open.add(MicroBatch(*calls, loaded, self._observed, numbers, events))

    def backward_ended(self, norms: GradientNorms | None) -> None:
        """Without `norms`, it was another model's."""
        batches = self._open.micro_batches
        if not batches:
            return
        if norms is None:
            batches.pop()
            return
        last = batches[-1]
        last.norms, last.norm_events = norms, self._transfers.latest_events()
        self._observed = len(self._open.observed)
        is_here = norms.is_on_host and all(type(each) is float for each in last.losses)
        self._examine(batches[-2:] if is_here else batches[-2:-1])

    def observed(self, told: ObservedBatch, has_calls: bool, take: Callable[[], Calls]) -> None:
        """A loop that guards itself against a NaN loss has no backward pass."""
        suspect = self._open
        if has_calls and any(
            type(v) is float and not math.isfinite(v) for v in told.batch[0].values()
        ):
            self._without_backward(take())
        if not has_calls or suspect.nan:
            self._observed = len(suspect.observed) + 1
        if len(suspect.observed) < _MOST_MICRO_BATCHES:
            suspect.observed.append(told)

    def before_update(self, norms: StepNorms | None, read: Callable[[], GradientNorms]) -> None:
        """The weights are still those that the batches met."""
        suspect = self._open
        self._examine(suspect.micro_batches[-1:])
        suspect.is_updated = True
        if norms is None or self._models.sharded:
            return
        found = norms.updates[-1].before_clipping or norms.updates[-1].after_backward
        if found is None or not found.is_on_host:
            return
        if (norm := norms.total) is not None and math.isfinite(norm):
            self._judge_gradients(suspect, norm, are_updated=False)
        elif not math.isfinite(found.total):
            # The loop may have mended or dropped them.
            suspect.is_ruined |= not math.isfinite(read().total)

    def end_step(self, step: int, batches: list[Batch], norms: StepNorms | None) -> None:
        """Judge the steps whose numbers have arrived."""
        suspect, self._open, self._observed = self._open, Suspect(), 0
        suspect.step, suspect.norms, suspect.events = step, norms, self._transfers.latest_events()
        suspect.batches = batches
        for each in suspect.micro_batches[-2:]:
            each.keep_inputs_only()
        self._held.append(suspect)
        self._judge_arrived()

    def settle(self, calls: Calls, norms: StepNorms | None) -> None:
        """The loop has stopped, perhaps in the middle of a step, on seeing a NaN."""
        suspect = self._open
        self._examine(suspect.micro_batches[-1:])
        if any(call.has_grad and has_bad_outputs(call) for call in calls[0]):
            self._without_backward(calls, only_if_found=True)
        suspect.has_spike = False
        self.end_step(self._position.step + 1, [], norms)
        while self._held:
            self._judge(self._held.popleft())
        # No forward pass has shown what the last update did.
        is_unseen = self._last_update == self._position.step and not (
            self._is_ruined or suspect.nan
        )
        if is_unseen and (origin := bad_parameter(self._models)):
            self._is_ruined, origin["update_step"] = True, self._position.step
            self._report(self._position.step + 1, {"kind": "non_finite", "origin": origin})

    def _number(self, loss: Tensor) -> Value:
        return self._transfers.number(loss if loss.numel() == 1 else loss.detach().sum())

    def _without_backward(self, calls: Calls, *, only_if_found: bool = False) -> None:
        suspect = self._open
        if suspect.nan is None:
            suspect.add(batch := MicroBatch(*calls, None, len(suspect.observed), [math.nan], []))
            self._examine([batch])
            if only_if_found and suspect.nan and suspect.nan.origin["where"] == "loss":
                suspect.nan = None

    def _examine(self, batches: list[MicroBatch]) -> None:
        """Wait for their losses, and look for the origin of any NaN that has shown by then."""
        for batch in batches:
            if batch.is_examined:
                continue
            batch.is_examined = True
            for event in batch.loss_events:
                event.synchronize()
            # An earlier step's gradient may be what has ruined the weights.
            self._judge_arrived()
            has_norms = batch.norms is not None and all(e.query() for e in batch.norm_events)
            self._find_nan(self._open, self._position.step + 1, batch, has_norms=has_norms)
            batch.keep_inputs_only()

    def _find_nan(self, suspect: Suspect, step: int, batch: MicroBatch, *, has_norms: bool) -> None:
        loss_is_finite = math.isfinite(batch.loss)
        are_finite = not has_norms or math.isfinite(batch.norm)
        if loss_is_finite and are_finite:
            self._is_ruined &= not has_norms
            return
        is_scaled, was_ruined = self._is_scaled(), self._is_ruined
        self._is_ruined |= not (are_finite or is_scaled)
        if suspect.nan or was_ruined or (loss_is_finite and is_scaled):
            return
        # Harmless ones must not use up the searches.
        if self._allowance.take((is_scaled, are_finite), step):
            with signals.deferred(), self._session.guard("the origin of a NaN"):
                suspect.nan = self._finder.find(batch, step, loss_is_finite=loss_is_finite)
                self.wants_sample |= not is_scaled

    def _judge_arrived(self) -> None:
        held = self._held
        while held and (len(held) > _MOST_STEPS_HELD or all(e.query() for e in held[0].events)):
            self._judge(held.popleft())

    def _judge(self, suspect: Suspect) -> None:
        for event in suspect.events:
            event.synchronize()
        if suspect.has_spike is None and suspect.norms and not self._models.sharded:
            norm = suspect.norms.total
            if norm is not None and math.isfinite(norm):
                self._judge_gradients(suspect, norm, are_updated=True)
        loss = suspect.loss
        for batch in suspect.micro_batches if suspect.events else ():
            self._find_nan(suspect, suspect.step, batch, has_norms=True)
        if suspect.nan:
            self._report_nan(suspect, loss)
        elif suspect.has_spike:
            self._report_spike(suspect, "gradient_spike", suspect.with_highest_gradient())
        if loss is not None and math.isfinite(loss) and self._loss_spikes.is_spike(loss):
            if self._allowance.take("loss_spike", suspect.step):
                self.wants_sample = True
                suspect.weights = suspect.weights or self._weights("loss_spike", suspect.is_updated)
            self._report_spike(suspect, "loss_spike", suspect.with_highest_loss())
        if suspect.is_updated:
            self._last_update = suspect.step

    def _judge_gradients(self, suspect: Suspect, norm: float, *, are_updated: bool) -> None:
        suspect.has_spike = self._gradient_spikes.is_spike(norm)
        if suspect.has_spike and self._allowance.take("gradient_spike", self._position.step):
            self.wants_sample = True
            suspect.weights = self._weights("gradient_spike", are_updated)

    def _weights(self, kind: IncidentKind, are_updated: bool) -> Weights | None:
        return self._kept.copy_weights(self._models, kind, are_updated=are_updated)

    def _report_nan(self, suspect: Suspect, loss: float | None) -> None:
        assert suspect.nan is not None
        batch, origin, loss_is_finite, weights, records = suspect.nan
        has_bad_gradient = suspect.with_bad_gradient() is not None
        # A mean over no targets is NaN, and does no harm.
        was_told = any(losses for losses, _ in suspect.batches)
        if was_told and not has_bad_gradient and (loss is None or math.isfinite(loss)):
            return
        told = suspect.told_of(batch)
        targets = told.targets if told else None
        if origin["where"] == "loss" and isinstance(targets, Tensor) and not is_finite(targets):
            origin = {**origin, "argument": "targets", **bad_examples(targets)}
        if origin["where"] == "parameter" and self._last_update is not None:
            origin = {**origin, "update_step": self._last_update}
        skipped = has_bad_gradient and self._is_scaled()
        applied = suspect.is_ruined or bool(suspect.events and suspect.is_updated)
        for record in () if skipped else records:
            self._session.queue.put(RecordRow(record))
        trouble: Trouble = {"kind": "non_finite", "origin": origin, **suspect.describe(batch)}
        trouble |= {"loss_is_finite": loss_is_finite, "skipped": skipped}
        trouble["applied"] = applied and has_bad_gradient and not skipped
        self._report(suspect.step, trouble)
        if not skipped:
            self._keep(
                suspect, "non_finite", origin.get("update_step", suspect.step), batch, weights
            )

    def _report_spike(self, suspect: Suspect, kind: IncidentKind, batch: MicroBatch | None) -> None:
        if batch is not None:
            self._report(suspect.step, {"kind": kind, **suspect.describe(batch)})
            self._keep(suspect, kind, suspect.step, batch, suspect.weights)

    def _keep(
        self,
        suspect: Suspect,
        kind: IncidentKind,
        step: int,
        batch: MicroBatch,
        weights: Weights | None,
    ) -> None:
        told, call = suspect.told_of(batch), next(iter(batch.calls), None)
        if call is not None or batch.loaded is not None:
            self._kept.add(
                kind, step, KeptBatch.of(call, batch.loaded, told and told.targets, weights)
            )
