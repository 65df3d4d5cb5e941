"""Tells the diagnosis what was seen in a bad step, and keeps that step's batch."""

import math
from collections.abc import Sequence

from torch import Tensor

from nbmonitor.checks.tracing import bad_examples, is_finite
from nbmonitor.incidents import IncidentKind, Origin, Trouble
from nbmonitor.monitor.kept_steps import KeptBatch, KeptSteps
from nbmonitor.monitor.suspects import FoundNan, MicroBatch, Suspect
from nbmonitor.records import Entry
from nbmonitor.session.rows import RecordRow
from nbmonitor.session.session import Session
from nbmonitor.torch_utils.ranks import Ranks


class TroubleReports:
    """What only another rank can record goes to `outbox`."""

    def __init__(self, session: Session, ranks: Ranks) -> None:
        self._session, self._ranks = session, ranks
        self.kept = KeptSteps(ranks.rank)
        self.outbox: list[Entry] = []

    def of_nan(self, suspect: Suspect, nan: FoundNan, *, is_scaled: bool) -> None:
        """With `is_scaled`, a GradScaler skips the update if the gradients are not finite."""
        batch, origin, loss = nan.micro_batch, nan.origin, suspect.loss
        has_bad_gradient = suspect.is_ruined or suspect.with_bad_gradient() is not None
        # A mean over no targets is NaN, and does no harm.
        was_told = batch.step == suspect.step and any(losses for losses, _ in suspect.batches)
        if was_told and not has_bad_gradient and (loss is None or math.isfinite(loss)):
            return
        targets = suspect.targets_of(batch)
        if origin["where"] == "loss" and isinstance(targets, Tensor) and not is_finite(targets):
            origin = {**origin, "argument": "targets", **bad_examples(targets)}
        skipped = has_bad_gradient and is_scaled
        applied = suspect.is_ruined or bool(suspect.events and suspect.is_updated)
        trouble: Trouble = {"kind": "non_finite", "origin": origin, **suspect.describe(batch)}
        trouble |= {"skipped": skipped, "applied": applied and has_bad_gradient and not skipped}
        if batch.losses:
            trouble["loss_is_finite"] = math.isfinite(batch.loss)
        if skipped and nan.ruined_buffers:
            trouble["ruined_buffers"] = nan.ruined_buffers
        self._report(batch.step, trouble)
        if not skipped or nan.ruined_buffers or "update_step" in origin:
            for record in nan.records:
                self._session.queue.put(RecordRow(record))
            self._keep("non_finite", origin.get("update_step", batch.step), nan.kept, targets)

    def of_last_update(self, step: int, origin: Origin) -> None:
        """It has ruined a parameter, which no batch has met."""
        self._report(step + 1, {"kind": "non_finite", "origin": origin})

    def of_loss_spike(self, suspect: Suspect) -> None:
        """It is put down to the micro-batch with the highest loss."""
        if batch := suspect.with_highest_loss():
            self._report(suspect.step, {"kind": "loss_spike", **suspect.describe(batch)})
            kept = KeptBatch.of(batch.intact_call(suspect), batch.loaded, suspect.weights)
            self._keep("loss_spike", suspect.step, kept, suspect.targets_of(batch))

    def of_gradient_spike(self, step: int, accumulated: Sequence[Suspect]) -> None:
        """It is put down to the micro-batch that added most, in any of the update's steps."""
        if self._ranks.size > 1:
            if self._ranks.writes:
                self._report(step, {"kind": "gradient_spike", "is_averaged": True})
            return
        pairs: list[tuple[Suspect, MicroBatch]] = [
            (each, batch) for each in accumulated for batch in each.micro_batches
        ]
        norms = [0.0, *(batch.norm for _, batch in pairs)]
        if pairs:
            its, batch = pairs[max(range(len(pairs)), key=lambda at: norms[at + 1] - norms[at])]
            self._report(step, {"kind": "gradient_spike", **its.describe(batch)})
            kept = KeptBatch.of(batch.intact_call(its), batch.loaded, accumulated[-1].weights)
            self._keep("gradient_spike", step, kept, its.targets_of(batch))

    def _keep(self, kind: IncidentKind, step: int, kept: KeptBatch | None, targets: object) -> None:
        if kept is not None:
            self.kept.add(kind, step, kept, targets)

    def _report(self, step: int, trouble: Trouble) -> None:
        if self._ranks.size > 1 and "is_averaged" not in trouble:
            trouble["rank"] = self._ranks.rank
        entry = Entry(step, "evidence", {"trouble": trouble})
        (self._session.emit if self._ranks.writes else self.outbox.append)(entry)
