"""Reads the tensors that are due, at the right moments of a step.

A sample that is due waits for the next real update. To tell an optimizer that is accumulating
from one that never steps, samples taken without an update are held back: they are dropped if an
update follows soon, and recorded if none does.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.amp.grad_scaler import GradScaler

from nbmonitor.listener import UpdateEvent
from nbmonitor.monitor.activation_sampler import ActivationSampler
from nbmonitor.monitor.description import describe_model, outline
from nbmonitor.monitor.learning_rates import LearningRateReader
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.parameter_sample import ParameterSample
from nbmonitor.monitor.sample_schedule import NOTHING, SampleRequest, SampleSchedule
from nbmonitor.probes.collector import Probes
from nbmonitor.records import Entry
from nbmonitor.schema import LOSS_SCALE, SKIPPED_STEPS, TRAIN, amp_series, group_series
from nbmonitor.session.rows import RecordRow, Row, ValuesRow
from nbmonitor.session.session import Session
from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.internals import calling_instance
from nbmonitor.torch_utils.loss_scale import LossScale
from nbmonitor.torch_utils.optimizer_hooks import (
    OptimizerHooks,
    ParametersByOptimizer,
    parameters_by_optimizer,
)
from nbmonitor.torch_utils.ranks import Ranks
from nbmonitor.torch_utils.scalars import Value

# Steps without an update after which an optimizer counts as not stepping.
_PATIENCE = 64
# Until the first update shows how long gradients accumulate, this many steps sample activations.
_FIRST_GUESSES = 8


@dataclass
class _OptimizerState:
    """Each optimizer waits for its own update, as a GAN's two take turns."""

    last_update: int
    rates: LearningRateReader
    request: SampleRequest = NOTHING
    sample: ParameterSample | None = None
    sampled_at: int = 0


class TensorSampler:
    """`updated` says whether an optimizer has made an update in the open step."""

    def __init__(
        self,
        session: Session,
        options: Options,
        ranks: Ranks,
        schedule: SampleSchedule,
        transfers: Transfers,
        announce_step: Callable[[], None],
    ) -> None:
        self._session, self._position, self._guard = session, session.position, session.guard
        self._options, self._schedule, self._transfers = options, schedule, transfers
        self._listeners, self._announce_step = session.listeners, announce_step
        self._new_sample = functools.partial(ParameterSample, session, options, ranks)
        step, optimizers = session.position.step, options.optimizers
        self._states: dict[OptimizerHooks, _OptimizerState] = {}
        for key, optimizer in optimizers.items():
            hooked = OptimizerHooks(key, optimizer, f"{key}/" if len(optimizers) > 1 else "")
            rates = LearningRateReader(session, hooked, transfers, options.every.learning_rate)
            self._states[hooked] = _OptimizerState(step, rates)
        self.probes = Probes(options.models, optimizers, self._report, enabled=session.diagnoses)
        self.activations = ActivationSampler(session, options, self.probes, announce_step)
        self._scale: LossScale | None = None
        self._request = self._newly_due = NOTHING
        self._next_due = 0.0
        # The numbers of steps between updates so far, which show how long gradients accumulate.
        self.last_update, self._gaps = step, set[int]()
        self._held: list[Row] = []
        self._outline: object = None
        # The open step's learning rates, gradient norms and loss scale, and its records.
        self._values: dict[str, Value] = {}
        self._rows: list[Row] = []
        self._norms: dict[str, float] = {}
        self._parameters: ParametersByOptimizer | None = None
        self.updated = self._overflowed = False

    @property
    def has_stepped(self) -> bool:
        """Whether `optimizer.step()` has run in the open step, even if it skipped its update."""
        return self.updated or self._overflowed

    def start(self) -> None:
        """Describe the model, and hook the optimizers."""
        self._describe(self._position.step)
        self._parameters = None
        self._follow_scaler(self._options.scaler)
        for hooked, state in self._states.items():
            state.rates.claim_names()
            hooked.attach(self)

    def stop(self) -> None:
        """Remove every hook."""
        for hooked in self._states:
            hooked.detach()
        self.activations.discard()
        self.suspend()

    def suspend(self) -> None:
        """Remove the hooks that would see the work of other notebook cells."""
        self.activations.suspend()
        with self._guard("findings"):
            self.probes.suspend()

    def abandon_step(self) -> None:
        """Forget what an unfinished step has read, and sample the next one in its place."""
        self._values, self._rows, self._norms, self._parameters = {}, [], {}, None
        self.updated = self._overflowed = False
        for state in self._states.values():
            state.request = self._request.plus(state.request) or NOTHING
            state.sample, state.sampled_at = None, 0
            state.rates.begin_step(self._position.step + 1)

    def release_held(self) -> None:
        """Record the samples that no update has overtaken."""
        held, self._held = self._held, []
        for row in held:
            self._session.queue.put(row)

    def begin_step(self) -> float:
        """Arm for the next step. Returns the first step that needs `finish_sample` and this."""
        step, due = self._position.step + 1, NOTHING
        if step >= self._next_due:
            due, self._next_due = self._schedule.request(step), self._schedule.next_step(step)
            for state in self._states.values():
                state.rates.begin_step(step)
        self._newly_due, is_first = due, step == self._schedule.first_step
        if due is not NOTHING:
            self._request = self._request.plus(due)
            for state in self._states.values():
                state.request = state.request.plus(due)
        if self._request is not NOTHING or is_first:
            tensors = self._request.tensors
            self._schedule.begin_step()
            self.probes.begin_step(sampled=tensors)
            if is_first or (tensors and self._update_is_likely(step, newly_due=due.tensors)):
                self.activations.open(statistics=tensors)
            return step
        return self._next_due - 1 if self._is_at_rest() else step

    def finish_sample(self, step: int) -> None:
        """Read what is left to read at the end of a step."""
        if self.probes.is_active:
            with self._guard("findings"):
                self.probes.end_step(step, updated=self.updated)
        if self._request is not NOTHING or self._rows or self.activations.sample is not None:
            self._close_sample(step)
        if self._scale is not None:
            with self._guard("the loss scale"):
                self._values.update(self._scale.end_step(self._transfers))

    def end_step(self, step: int) -> dict[str, Value]:
        """The step's values."""
        if self.updated:
            self._gaps.add(step - self.last_update)
            self.last_update, self._held = step, []
        values, self._values, self._parameters = self._values, {}, None
        self.updated = self._overflowed = False
        return values

    def before_update(self, hooked: OptimizerHooks) -> bool:
        """From the optimizer's hooks."""
        position, state, listeners = self._position, self._states[hooked], self._listeners
        if position.phase != TRAIN:
            return False
        if listeners.want_steps:
            self._announce_step()
        try:
            if state.rates.due:
                state.rates.read_into(self._values)
            if not self._gaps and self._scale is None:
                self._follow_scaler(calling_instance(GradScaler, "step"))
            if state.request is not NOTHING or listeners.want_updates:
                return self._begin_sample(hooked, state)
        except Exception as error:
            self._guard.failed("the optimizer's step", error)
        self.updated, state.last_update = True, position.step + 1
        return False

    def update_captured(self) -> None:
        """From the optimizer's hooks."""
        reason = "the optimizer's step is replayed from a CUDA graph, which runs no hooks"
        self._guard.unavailable("learning rates, updates and activations", reason)

    def gradients_ready(self, hooked: OptimizerHooks) -> None:
        """From the optimizer's hooks."""
        self.activations.seal()
        if sample := self._states[hooked].sample:
            sample.read_gradients(hooked.gradient_scale())

    def after_update(self, hooked: OptimizerHooks) -> None:
        """From the optimizer's hooks."""
        state, position = self._states[hooked], self._position
        sample, state.sample = state.sample, None
        if sample is None:
            return
        sample.read_updates()
        self._rows += sample.rows
        if sample.gradient_norm is not None:
            self._norms[hooked.key] = sample.gradient_norm
        if state.request:
            state.request, state.sampled_at = NOTHING, position.open_step
        if self._listeners.wanting("on_update"):
            for change in sample.reader.changes():
                event = UpdateEvent(position.open_step, position.epoch, position.phase, *change)
                self._listeners.notify("on_update", event)

    def _is_at_rest(self) -> bool:
        """Whether no optimizer's sample waits, and neither a probe nor a scaler is followed."""
        waiting = any(state.request for state in self._states.values())
        may_scale = self._scale is not None or (self._states and not self._gaps)
        return not (waiting or may_scale or self.probes.is_active or self.activations.sample)

    def _update_is_likely(self, step: int, *, newly_due: bool) -> bool:
        """Under steady accumulation, only the micro-batch before an update is worth sampling."""
        idle = step - self.last_update
        return idle >= min(self._gaps) if self._gaps else idle <= _FIRST_GUESSES or newly_due

    def _has_stalled(self, step: int, last_update: int) -> bool:
        return step - last_update > max(_PATIENCE, 2 * max(self._gaps, default=0))

    def _follow_scaler(self, scaler: GradScaler | None) -> None:
        if scaler is not None and scaler.is_enabled():
            self._session.series.claim(map(amp_series, (LOSS_SCALE, SKIPPED_STEPS)))
            self._scale = LossScale(scaler)

    def _report(self, evidence: dict[str, Any]) -> None:
        self._session.emit(Entry(self._position.open_step, "evidence", evidence))

    def _claim_norms(self, norms: dict[str, float]) -> dict[str, float]:
        """The same by series name."""
        series = {group_series("gradient_norm", key): norm for key, norm in norms.items()}
        self._session.series.claim(series)
        return {info.name: norm for info, norm in series.items()}

    def _begin_sample(self, hooked: OptimizerHooks, state: _OptimizerState) -> bool:
        state.sample = None
        if hooked.overflowed():
            self._overflowed = True
            return False
        self.updated, state.last_update = True, self._position.open_step
        parameters = self._by_optimizer()[hooked]
        state.sample = sample = self._new_sample(parameters, state.request)
        sample.read_parameters(update_follows=True)
        has_state = bool(hooked.optimizer.state)
        sample.keep_copies(has_state=has_state, for_listeners=self._listeners.want_updates)
        return True

    def _by_optimizer(self) -> ParametersByOptimizer:
        """Looked up once in a step."""
        if self._parameters is None:
            with self._guard("parameters"):
                self._parameters = parameters_by_optimizer(self._options.models, [*self._states])
        return self._parameters or {hooked: {} for hooked in (*self._states, None)}

    def _close_sample(self, step: int) -> None:
        automatic = self._request.tensors
        with self._guard("tensors"):
            is_late = step - self.last_update > max(self._gaps, default=0)
            if self.updated or (not self._states and not self._was_skipped()):
                self._complete(step)
            elif self._newly_due and is_late and not self._was_skipped():
                self._held += self._read_the_rest(step, self._newly_due, with_gradients=True)
            if not self.updated and self._held and self._has_stalled(step, self.last_update):
                self.release_held()
                self._request = NOTHING
        self._rows, self._norms = [], {}
        self.activations.discard()
        if self._newly_due or self.updated or step == self._schedule.first_step:
            self._describe(step)
        # What listeners and update ratios ask for at steps of their own is outside the budget.
        if automatic:
            self._schedule.charge(is_complete=not self._request.tensors)

    def _was_skipped(self) -> bool:
        return self._overflowed or (self._scale is not None and self._scale.skipped())

    def _complete(self, step: int) -> None:
        if self._request:
            self._rows += self._read_the_rest(step, self._request, with_gradients=not self._states)
            self._request = NOTHING
        else:
            self.activations.finish(self._gradient_scale, updated=self.updated)
        norms = dict(self._norms) if len(self._states) > 1 else {}
        if self._norms and len(self._norms) == len(self._states):
            norms["total"] = math.hypot(*self._norms.values())
        self._values.update(self._claim_norms(norms))
        for row in self._rows:
            self._session.queue.put(row)

    def _read_the_rest(
        self, step: int, request: SampleRequest, *, with_gradients: bool
    ) -> list[Row]:
        """Activations, and the parameters that no update has read in this step."""
        records = self.activations.finish(self._gradient_scale, updated=self.updated)
        rows: list[Row] = [RecordRow(record) for record in records]
        norms = []
        for hooked, parameters in self._by_optimizer().items():
            state = self._states[hooked] if hooked else None
            if not parameters or (state and state.sampled_at == step):
                continue
            sample = self._new_sample(parameters, request)
            sample.read_parameters(update_follows=False)
            # Between its updates, an optimizer's gradients are partial sums or leftovers.
            stalled = state is None or self._has_stalled(step, state.last_update)
            # A scaler unscales only the gradients that an optimizer steps with.
            scaled = self._scale is not None and bool(self._states)
            if (with_gradients or stalled) and not scaled:
                sample.read_gradients(1.0)
                norms += [] if sample.gradient_norm is None else [sample.gradient_norm]
            rows += sample.rows
        if with_gradients and norms:
            rows.append(ValuesRow(step, self._claim_norms({"total": math.hypot(*norms)})))
        return rows

    def _gradient_scale(self) -> float:
        return self._scale.used() if self._scale else 1.0

    def _describe(self, step: int) -> None:
        with self._guard("the model's description"):
            models, trace = self._options.models, self.activations.trace
            if (now := outline(self._by_optimizer(), trace)) != self._outline:
                self._outline = now
                described = describe_model(models, [*self._states], trace)
                self._session.emit(Entry(step, "model", described))
