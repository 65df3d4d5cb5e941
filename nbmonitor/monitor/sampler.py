"""Reads the tensors that are due, at the right moments of a step.

A sample that is due waits for the next real update. To tell an optimizer that is accumulating
from one that never steps, samples taken without an update are held back: they are dropped if an
update follows soon, and recorded if none does.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from nbmonitor.capture import loss_scale
from nbmonitor.capture.batch import Value
from nbmonitor.capture.description import describe_model, outline
from nbmonitor.capture.loss_scale import LossScale, calling_scaler
from nbmonitor.capture.optimizers import Holdings, OptimizerTap, holdings
from nbmonitor.listener import UpdateEvent
from nbmonitor.monitor.context import Context
from nbmonitor.monitor.evidence import Evidence
from nbmonitor.monitor.layers import Layers
from nbmonitor.monitor.ledger import Routed, Row, ValuesRow
from nbmonitor.monitor.rates import Rates
from nbmonitor.monitor.sample import NOTHING, ParameterSample, Wants
from nbmonitor.monitor.timetable import Rhythm, Timetable
from nbmonitor.records import Entry
from nbmonitor.schedule import is_due


@dataclass
class _Lane:
    """One optimizer's part. Each waits for its own update, as a GAN's two take turns."""

    last_update: int
    rates: Rates
    wants: Wants = NOTHING
    sample: ParameterSample | None = None
    sampled_at: int = 0


class Sampler:
    """`values` collects the open step's learning rates, gradient norms and loss scale.

    `updated` says whether an optimizer has made an update in that step. Steps before `calm_until`
    have nothing to sample or arm, at their start or their end.
    """

    def __init__(
        self, context: Context, evidence: Evidence, announce_step: Callable[[], None]
    ) -> None:
        self._evidence = evidence
        self._context, self._announce_step = context, announce_step
        self._position, self._every = context.position, context.options.every
        optimizers = context.options.optimizers
        self.taps = [
            OptimizerTap(key, optimizer, f"{key}/" if len(optimizers) > 1 else "")
            for key, optimizer in optimizers.items()
        ]
        self._lanes = {tap: _Lane(self._position.step, Rates(context, tap)) for tap in self.taps}
        self.layers = Layers(context, evidence, announce_step)
        self.timetable, self._rhythm = Timetable(context), Rhythm(self._position.step)
        self.values: dict[str, Value] = {}
        scaler = context.options.scaler
        self._scale = LossScale(scaler) if scaler else None
        self._wants = self._newly_due = NOTHING
        self._next_chance = self.calm_until = 0.0
        self._rows: list[Row] = []
        self._held: list[Row] = []
        self._norms: dict[str, float] = {}
        self.updated = self._overflowed = False
        self._outline: object = None
        self._holdings: Holdings | None = None

    def start(self) -> None:
        """Describe the model, and hook the optimizers."""
        self._describe(self._position.step)
        self._holdings = None
        if self._scale:
            self._context.names.claim(loss_scale.SERIES)
        for tap in self.taps:
            self._lanes[tap].rates.claim_names()
            tap.attach(self)

    def stop(self) -> None:
        """Remove every hook."""
        for tap in self.taps:
            tap.detach()
        self.layers.discard()
        self.suspend()

    def suspend(self) -> None:
        """Remove the hooks that would see the work of other notebook cells."""
        self.layers.suspend()
        with self._context.own_work("findings"):
            self._evidence.suspend()

    def abandon_step(self) -> None:
        """Forget what an unfinished step has read, and sample the next one in its place."""
        self.values, self._rows, self._norms, self.updated = {}, [], {}, False
        self._holdings = None
        for lane in self._lanes.values():
            lane.wants = self._wants.plus(lane.wants) or NOTHING
            lane.sample, lane.sampled_at = None, 0
            lane.rates.due |= is_due(self._every.learning_rate, self._position.step + 1)

    def release_held(self) -> None:
        """Record the samples that no update has overtaken."""
        for row in self._held:
            self._context.ledger.add(row)
        self._held = []

    def open_step(self) -> None:
        """Work out what the next step is due, and arm for it."""
        step = self._position.step + 1
        if self._every.learning_rate > 1 and is_due(self._every.learning_rate, step):
            for lane in self._lanes.values():
                lane.rates.due = True
        self._newly_due = due = NOTHING
        if step >= self._next_chance:
            self._newly_due = due = self.timetable.due(step)
            self._next_chance = self.timetable.next_chance(step)
        elif step < self.calm_until:
            return
        # The step before a chance has to open it.
        calm = due is NOTHING and self._is_at_rest() and step > self.timetable.first_step
        self.calm_until = self._next_chance - 1 if calm else 0
        if calm:
            return
        if due is not NOTHING:
            self._wants = self._wants.plus(due)
            for lane in self._lanes.values():
                lane.wants = lane.wants.plus(due)
        is_first, tensors = step == self.timetable.first_step, self._wants.tensors
        if self._wants is NOTHING and not is_first:
            return
        with self._context.own_work("findings"):
            self._evidence.open_step(sampled=tensors)
        if is_first or (tensors and self._rhythm.update_is_likely(step, newly_due=due.tensors)):
            self.layers.open(statistics=tensors)

    def close_step(self) -> dict[str, Value]:
        """Finish any sample, and return the step's values."""
        step = self._position.step + 1
        if self._evidence.watching:
            with self._context.own_work("findings"):
                self._evidence.close_step(updated=self.updated)
        if self._wants is not NOTHING or self._rows or self.layers.sample is not None:
            self._close_sample(step)
        values = self.close_calm_step(step)
        if self._scale is not None:
            with self._context.own_work("the loss scale"):
                values.update(self._scale.end_step(self._context.transfers))
        return values

    def close_calm_step(self, step: int) -> dict[str, Value]:
        """All that `close_step` does in a step before `calm_until`."""
        if self.updated:
            self._rhythm.note_update(step)
            self.updated, self._held = False, []
        values, self.values, self._holdings = self.values, {}, None
        return values

    def before_update(self, tap: OptimizerTap) -> bool:
        """From the optimizer's hooks."""
        position, lane, audience = self._position, self._lanes[tap], self._context.audience
        if position.phase != "train":
            return False
        position.begun = True
        if audience.hears_steps:
            self._announce_step()
        try:
            if lane.rates.due:
                lane.rates.read_into(self.values)
            if not self._rhythm.begun and self._scale is None:
                self._find_scaler()
            if lane.wants is not NOTHING or audience.hears_updates:
                return self._begin_sample(tap, lane)
        except Exception as error:
            self._context.problems.fault("the optimizer's step", error)
        self.updated, lane.last_update = True, position.step + 1
        return False

    def update_captured(self) -> None:
        """From the optimizer's hooks."""
        reason = "the optimizer's step is replayed from a CUDA graph, which runs no hooks"
        self._context.problems.missing("learning rates, updates and activations", reason)

    def gradients_ready(self, tap: OptimizerTap) -> None:
        """From the optimizer's hooks."""
        self.layers.seal()
        if sample := self._lanes[tap].sample:
            sample.read_gradients(tap.gradient_scale())

    def after_update(self, tap: OptimizerTap) -> None:
        """From the optimizer's hooks."""
        lane, position = self._lanes[tap], self._position
        sample, lane.sample = lane.sample, None
        if sample is None:
            return
        sample.read_updates()
        self._rows += sample.rows
        if sample.gradient_norm is not None:
            self._norms[tap.key] = sample.gradient_norm
        if lane.wants:
            lane.wants, lane.sampled_at = NOTHING, position.open_step
        if hearers := self._context.audience.hearers("on_update", position.phase):
            for change in sample.reader.changes():
                event = UpdateEvent(position.open_step, position.epoch, position.phase, *change)
                for listener in hearers:
                    listener.on_update(event)

    def _is_at_rest(self) -> bool:
        """Whether no sample waits, for the step or for one optimizer, and no scaler is followed."""
        waiting = self._wants is not NOTHING or any(lane.wants for lane in self._lanes.values())
        may_scale = self._scale is not None or (self.taps and not self._rhythm.begun)
        return not (waiting or may_scale or self.layers.sample is not None)

    def _find_scaler(self) -> None:
        if scaler := calling_scaler():
            self._scale = LossScale(scaler) if scaler.is_enabled() else None
            self._context.names.claim(loss_scale.SERIES)

    def _begin_sample(self, tap: OptimizerTap, lane: _Lane) -> bool:
        lane.sample = None
        if tap.overflowed():
            self._overflowed = True
            return False
        self.updated, lane.last_update = True, self._position.open_step
        parameters = self._parameters_by_tap()[tap]
        lane.sample = sample = ParameterSample(self._context, parameters, lane.wants)
        sample.read_parameters(update_follows=True)
        sample.keep_copies(has_state=bool(tap.optimizer.state))
        return True

    def _parameters_by_tap(self) -> Holdings:
        """Looked up once in a step."""
        if self._holdings is None:
            with self._context.own_work("parameters"):
                self._holdings = holdings(self._context.options.network, self.taps)
        return self._holdings or {tap: {} for tap in (*self.taps, None)}

    def _close_sample(self, step: int) -> None:
        automatic = self._wants.tensors
        with self._context.problems.guard("tensors"):
            if self.updated or (not self.taps and not self._was_skipped()):
                self._complete(step)
            elif self._newly_due and self._rhythm.is_late(step) and not self._was_skipped():
                self._held += self._read_the_rest(step, self._newly_due, with_gradients=True)
            if not self.updated and self._held and self._rhythm.has_stalled(step):
                self.release_held()
                self._wants = NOTHING
        self._overflowed, self._rows, self._norms = False, [], {}
        self.layers.discard()
        if self._newly_due or self.updated or step == self.timetable.first_step:
            self._describe(step)
        # What listeners and update ratios ask for at steps of their own is outside the budget.
        if automatic:
            self.timetable.budget.charge(self._context.sampling_seconds)
            if not self._wants.tensors:
                self.timetable.budget.end_sample(self._context.pace.training_seconds)
        self._context.sampling_seconds = 0.0

    def _was_skipped(self) -> bool:
        return self._overflowed or (self._scale is not None and self._scale.skipped())

    def _complete(self, step: int) -> None:
        if self._wants:
            self._rows += self._read_the_rest(step, self._wants, with_gradients=not self.taps)
            self._wants = NOTHING
        else:
            self.layers.finish(self._gradient_scale, updated=self.updated)
        norms = {f"gradient_norm/{key}": n for key, n in self._norms.items() if len(self.taps) > 1}
        if self._norms and len(self._norms) == len(self.taps):
            norms["gradient_norm/total"] = math.hypot(*self._norms.values())
        self._context.names.claim(norms)
        self.values.update(norms)
        for row in self._rows:
            self._context.ledger.add(row)

    def _read_the_rest(self, step: int, wants: Wants, *, with_gradients: bool) -> list[Row]:
        """Activations, and the parameters that no update has read in this step."""
        records = self.layers.finish(self._gradient_scale, updated=self.updated)
        rows: list[Row] = [Routed(record) for record in records]
        norms = []
        for tap, parameters in self._parameters_by_tap().items():
            lane = self._lanes[tap] if tap else None
            if not parameters or (lane and lane.sampled_at == step):
                continue
            sample = ParameterSample(self._context, parameters, wants)
            sample.read_parameters(update_follows=False)
            # Between its updates, an optimizer's gradients are partial sums or leftovers.
            stalled = lane is None or self._rhythm.has_stalled(step, lane.last_update)
            # A scaler unscales only the gradients that an optimizer steps with.
            scaled = self._scale is not None and bool(self.taps)
            if (with_gradients or stalled) and not scaled:
                sample.read_gradients(1.0)
                norms += [] if sample.gradient_norm is None else [sample.gradient_norm]
            rows += sample.rows
        if with_gradients and norms:
            self._context.names.claim(["gradient_norm/total"])
            rows.append(ValuesRow(step, {"gradient_norm/total": math.hypot(*norms)}))
        return rows

    def _gradient_scale(self) -> float:
        return self._scale.used() if self._scale else 1.0

    def _describe(self, step: int) -> None:
        with self._context.own_work("the model's description"):
            network, observed = self._context.options.network, self.layers.observed
            if (now := outline(self._parameters_by_tap(), observed)) != self._outline:
                self._outline = now
                described = describe_model(network, self.taps, observed)
                self._context.ledger.emit(Entry(step, "model", described))
