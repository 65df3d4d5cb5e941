"""Passes the modules' forward calls on to the activation sample, the probes and listeners."""

from collections.abc import Callable
from typing import Any

from torch import nn

from nbmonitor import signals
from nbmonitor.listener import ActivationEvent, ModuleEndEvent, ModuleStartEvent
from nbmonitor.monitor.options import Options
from nbmonitor.probes.collector import Probes
from nbmonitor.records import TensorStats
from nbmonitor.schedule import AUTO_INTERVAL
from nbmonitor.schema import TRAIN, Kind
from nbmonitor.session.session import Session
from nbmonitor.stats.activations import MOST_VALUES, ActivationSample
from nbmonitor.stats.module_trace import ModuleTrace
from nbmonitor.torch_utils.encodings import Encodings
from nbmonitor.torch_utils.examples import SeenBatch
from nbmonitor.torch_utils.forward_hooks import ForwardHooks, named_outputs
from nbmonitor.torch_utils.internals import autograd_is_compiled, is_recomputation

_KINDS: frozenset[Kind] = frozenset(("activations", "activation_gradients"))
_IN_PART = (
    f"a tensor of over {MOST_VALUES:,} values is described by an evenly spread part, of as many "
    "as its count says; Every(tensors=n) reads all"
)
_COMPILED = "the layers inside code that torch.compile runs are not seen"
_PART_GRADIENT = "a compiled graph with several outputs shows only part of their gradients"


class ActivationSampler:
    """The hooks exist only while a sample is open or a listener wants module events."""

    def __init__(
        self,
        session: Session,
        options: Options,
        probes: Probes,
        announce_step: Callable[[], None],
        before_forward: Callable[[], None],
    ) -> None:
        self._before_forward = before_forward
        self._position, self._guard = session.position, session.guard
        self._listeners, self._options = session.listeners, options
        self._probes, self._announce_step = probes, announce_step
        self._kinds = options.kinds & _KINDS
        self._hooks = ForwardHooks(options.models, self)
        self.sample: ActivationSample | None = None
        self._sample_kinds: frozenset[Kind] = frozenset()
        self._ran_in_eval_mode = self._stopped = self._has_sampled = False
        self._next_look = 0
        self.trace, self.encodings = ModuleTrace(), Encodings()

    def open(self, *, statistics: bool) -> None:
        """Sample the next batch; without `statistics`, note only shapes and order."""
        self._sample_kinds = self._kinds if statistics else frozenset()
        step = self._position.step
        # Shapes, order and the findings' evidence need no look at every step.
        if not self._kinds and step < self._next_look:
            return
        self._next_look = step + AUTO_INTERVAL - 1
        self._new_sample()
        self.arm()

    def arm(self) -> None:
        """Put the hooks in place if anything needs them."""
        if self._stopped or (self.sample is None and not self._listeners.want_modules):
            self._hooks.disarm()
            return
        with signals.deferred(), self._guard("activations"):
            if not self._stopped:
                self._hooks.arm()

    def restart(self) -> None:
        """A step's first batch begins, so any forward call before it was not training."""
        if self.sample is not None and (self.sample.seen or not self._position.step):
            self._new_sample()
            self.arm()

    def end_batch(self) -> None:
        """A batch is over."""
        if self.sample is not None:
            self.sample.end_batch()

    def take_batch(self) -> SeenBatch | None:
        """What has been seen of a sampled step's first batch, once."""
        if self.sample is None:
            return None
        batch, self.sample.batch = self.sample.batch, None
        # An unseen layer may be the one that takes time first.
        return None if self.trace.is_partial else batch

    def suspend(self) -> None:
        """Remove every hook until `arm`."""
        self._hooks.disarm()
        if self.sample is not None:
            self._new_sample()

    def stop(self) -> None:
        """Remove every hook, for good."""
        self._stopped = True
        self.discard()
        self._hooks.disarm()

    def finish(
        self, gradient_scale: Callable[[], float | None], *, updated: bool
    ) -> list[TensorStats]:
        """Close the sample, and return its records."""
        sample, records = self.sample, []
        if sample is None:
            return []
        with self._guard("activations"):
            if updated:
                self._hooks.check_after_update()
            scale = gradient_scale() if self._sample_kinds and sample.seen else 1.0
            records = sample.finish(self._position.open_step, scale)
            self._explain(sample)
        self._has_sampled |= sample.seen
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
        position, listeners = self._position, self._listeners
        self._before_forward()
        if (sample := self.sample) is not None and position.phase == TRAIN:
            with self._guard("activations"):
                sample.module_started(name, module, inputs)
        if listeners.want_modules and not is_recomputation():
            self._announce_step()
            where = position.open_step, position.epoch, position.phase
            listeners.notify(
                "on_module_start", ModuleStartEvent(*where, name, module, inputs), name
            )

    def module_ended(
        self, name: str, module: nn.Module, inputs: tuple[Any, ...], outputs: Any, training: bool
    ) -> None:
        """From the forward hooks."""
        position, listeners = self._position, self._listeners
        if (sample := self.sample) is not None and position.phase == TRAIN:
            if training:
                with self._guard("activations"):
                    sample.module_ended(name, module, inputs, outputs)
            else:
                self._ran_in_eval_mode = True
                sample.module_skipped(name)
            if self._probes.is_active:
                with self._guard("findings"):
                    self._probes.module_ended(name, module)
        if listeners.want_modules and not is_recomputation():
            where = position.open_step, position.epoch, position.phase
            if listeners.wanting("on_activation", name):
                for output, tensor in named_outputs(name, outputs):
                    event = ActivationEvent(*where, output, tensor.detach())
                    listeners.notify("on_activation", event, name)
            ended = ModuleEndEvent(*where, name, module, inputs, outputs)
            listeners.notify("on_module_end", ended, name)

    def modules_hidden(self) -> None:
        """From the forward hooks."""
        if self._position.phase == TRAIN:
            self.trace.is_partial = True

    def _new_sample(self) -> None:
        if self.sample is not None:
            self.sample.discard()
        options = self._options
        self._ran_in_eval_mode = False
        self.sample = ActivationSample(
            self._sample_kinds,
            options.bins,
            options.models.selects,
            self.trace,
            lambda: self._guard("activation_gradients"),
            is_exact=options.every.tensors != "auto",
            encodings=None if self._has_sampled else self.encodings,
        )

    def _explain(self, sample: ActivationSample) -> None:
        guard, options = self._guard, self._options
        if reason := self._hooks.blocked or (self.trace.is_partial and _COMPILED):
            if self._listeners.want_modules:
                guard.unavailable("module events for listeners", reason, loudly=True)
            if self._sample_kinds:
                guard.unavailable("activations", reason, loudly=options.kinds_were_chosen)
        if self._sample_kinds and self._ran_in_eval_mode and not sample.seen:
            guard.unavailable("activations", "the model ran in eval mode; call model.train()")
        elif self._sample_kinds and not sample.has_trained_call:
            if self._hooks.saw_transform:
                guard.unavailable("activations", "the model ran under torch.func or a tracer")
            elif sample.saw_other_call:
                guard.unavailable(
                    "activations", "no call of the model was one that backward reached"
                )
        for kind in sorted(self._sample_kinds) if sample.took_a_part else ():
            guard.label(kind, _IN_PART)
        if "activation_gradients" in self._sample_kinds and autograd_is_compiled():
            guard.unavailable(
                "activation_gradients", "hooks would change compiled autograd's graph"
            )
        elif sample.saw_part_gradient:
            guard.unavailable("activation_gradients", _PART_GRADIENT)
        for name in self.trace.complex_names:
            guard.label(name, "magnitudes of complex values")
