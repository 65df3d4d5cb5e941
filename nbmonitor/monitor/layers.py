"""Passes forward calls on to the activation sample and to listeners."""

from collections.abc import Callable
from typing import Any

from torch import nn

from nbmonitor.capture.activations import ActivationSample, Observed
from nbmonitor.capture.forward import ForwardHooks, is_recomputation, named_outputs
from nbmonitor.listener import ActivationEvent, ModuleEndEvent, ModuleStartEvent
from nbmonitor.monitor.context import Context
from nbmonitor.monitor.evidence import Evidence
from nbmonitor.records import TensorStats
from nbmonitor.schedule import AUTO_INTERVAL
from nbmonitor.schema import Kind

_KINDS: frozenset[Kind] = frozenset(("activations", "activation_gradients"))


class Layers:
    """The hooks exist only while a sample is open or a listener wants module events."""

    def __init__(
        self, context: Context, evidence: Evidence, announce_step: Callable[[], None]
    ) -> None:
        self._evidence = evidence
        self._context, self._announce_step = context, announce_step
        self._kinds = context.options.kinds & _KINDS
        self._hooks = ForwardHooks(context.options.network, self)
        self.sample: ActivationSample | None = None
        self._sample_kinds: frozenset[Kind] = frozenset()
        self._ran_in_eval_mode = False
        self._next_look = 0
        self.observed = Observed()

    def open(self, *, statistics: bool) -> None:
        """Sample the next batch; without `statistics`, note only shapes and order."""
        self._sample_kinds = self._kinds if statistics else frozenset()
        step = self._context.position.step
        # Shapes, order and the findings' evidence need no look at every step.
        if not self._kinds and step < self._next_look:
            return
        self._next_look = step + AUTO_INTERVAL - 1
        self._new_sample()
        self.arm()

    def arm(self) -> None:
        """Put the hooks in place if anything needs them."""
        if self.sample is None and not self._context.audience.hears_modules:
            self._hooks.disarm()
            return
        with self._context.own_work("activations"):
            self._hooks.arm()

    def restart(self) -> None:
        """A step's first batch begins, so any forward call before it was not training."""
        if self.sample is not None and (self.sample.seen or not self._context.position.step):
            self._new_sample()
            self.arm()

    def seal(self) -> None:
        """A batch is over."""
        if self.sample is not None:
            self.sample.seal()

    def suspend(self) -> None:
        """Remove every hook until `arm`."""
        self._hooks.disarm()
        if self.sample is not None:
            self._new_sample()

    def finish(self, gradient_scale: Callable[[], float], *, updated: bool) -> list[TensorStats]:
        """Close the sample, and return its records."""
        sample, records = self.sample, []
        if sample is None:
            return []
        with self._context.own_work("activations"):
            if updated:
                self._hooks.check_after_update()
            scale = gradient_scale() if self._sample_kinds and sample.seen else 1.0
            records = sample.finish(self._context.position.open_step, scale)
            self._explain(sample)
        self.discard()
        return records

    def discard(self) -> None:
        """Close the sample without records."""
        if self.sample is not None:
            self.sample.discard()
            self.sample = None
            self.arm()

    def module_started(self, name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        """From the forward hooks."""
        position, audience = self._context.position, self._context.audience
        if self.sample is not None and position.phase == "train":
            self.sample.module_started(name)
        if audience.hears_modules and not is_recomputation():
            self._announce_step()
            where = position.open_step, position.epoch, position.phase
            for listener in audience.hearers("on_module_start", position.phase, name):
                listener.on_module_start(ModuleStartEvent(*where, name, module, inputs))

    def module_ended(
        self, name: str, module: nn.Module, inputs: tuple[Any, ...], outputs: Any, training: bool
    ) -> None:
        """From the forward hooks."""
        position, audience = self._context.position, self._context.audience
        if self.sample is not None and position.phase == "train":
            if training:
                with self._context.own_work("activations"):
                    self.sample.module_ended(name, module, inputs, outputs)
            else:
                self._ran_in_eval_mode = True
            if self._evidence.watching:
                with self._context.own_work("findings"):
                    self._evidence.module_ended(name, module, inputs, outputs)
        if audience.hears_modules and not is_recomputation():
            where = position.open_step, position.epoch, position.phase
            for listener in audience.hearers("on_activation", position.phase, name):
                for tensor_name, tensor in named_outputs(name, outputs):
                    listener.on_activation(ActivationEvent(*where, tensor_name, tensor.detach()))
            for listener in audience.hearers("on_module_end", position.phase, name):
                listener.on_module_end(ModuleEndEvent(*where, name, module, inputs, outputs))

    def _new_sample(self) -> None:
        if self.sample is not None:
            self.sample.discard()
        options = self._context.options
        self._ran_in_eval_mode = False
        self.sample = ActivationSample(
            self._sample_kinds,
            options.bins,
            options.network.selects,
            self.observed,
            lambda: self._context.own_work("activation_gradients"),
        )

    def _explain(self, sample: ActivationSample) -> None:
        problems, options = self._context.problems, self._context.options
        if reason := self._hooks.blocked:
            if self._context.audience.hears_modules:
                problems.missing("module events for listeners", reason, loudly=True)
            if self._sample_kinds:
                problems.missing("activations", reason, loudly=options.kinds_were_chosen)
        elif self._sample_kinds and self._ran_in_eval_mode and not sample.seen:
            problems.missing("activations", "the model ran in eval mode; call model.train()")
        for name in self.observed.complex_names:
            problems.label(name, "magnitudes of complex values")
