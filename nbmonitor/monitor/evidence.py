"""Starts the diagnosis, and gathers what its rules need beyond the usual records."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from nbmonitor.capture import evidence_modes
from nbmonitor.capture.evidence_gradients import IdleProbe, LeftoverProbe
from nbmonitor.capture.evidence_loss import OutputProbe, Squashed, squashed_input
from nbmonitor.diagnosis import RULES, Diagnosis
from nbmonitor.monitor.context import Context
from nbmonitor.records import Entry, Finding

# What goes into the loss is a matter of code, so a few looks in each cell settle it.
_LOSS_LOOKS = 3
# Steps for which the gradients are followed after a sample, at most.
_PROBE_STEPS = 256
_NAMES_KEPT = 8


class Evidence:
    """Emits "evidence" entries, only of what looks wrong. The monitor guards and times each call.

    `watching` is true in sampled steps, and for a few updates after the first of them in a cell.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._network = context, context.options.network
        self._roots = {id(root) for root in self._network.roots.values()}
        self.watching = self._started = self._sampled = False
        self._probes: dict[str, LeftoverProbe] | None = None
        self._idle_probe: IdleProbe | None = None
        self._probe_steps = self._loss_looks = self._eval_samples = 0
        self._output_probe: OutputProbe | None = None
        self._squashed: Squashed | None = None
        self._ran_in_train_mode = self._pass_reported = self._ever_updated = False
        self._had_graph: dict[str, bool] = {}
        self._without_graph: list[str] = []

    def start(self, report: Callable[[Finding], None], earlier: Sequence[Finding]) -> None:
        """Before the first record: add the diagnosis to `context.audience.own`."""
        if not self._context.options.silenced.issuperset(RULES):
            self._context.audience.own["findings"] = Diagnosis(report, earlier)
            self._started = True

    def open_step(self, *, sampled: bool, follows_update: bool = False) -> None:
        """The next step is about to begin. The first is looked at even if it is not `sampled`."""
        if self._started and (sampled or self._probes is None):
            self.watching = self._sampled = True

    def module_ended(self, name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        """A module has run, in a step whose activations are sampled."""
        has_graph = torch.is_grad_enabled()
        if module._parameters:
            self._had_graph[name] = has_graph or self._had_graph.get(name, False)
        if has_graph and module.training and evidence_modes.depends_on_mode(module):
            self._ran_in_train_mode = True
        if id(module) in self._roots and self._loss_looks < _LOSS_LOOKS and not self._output_probe:
            self._output_probe = OutputProbe.on(outputs)

    def batch_observed(self, loss: Any, outputs: Any) -> None:
        """The user's own values, with their graph."""
        if self._sampled and self._loss_looks < _LOSS_LOOKS and self._squashed is None:
            self._squashed = squashed_input(loss, outputs)

    def close_step(self, *, updated: bool) -> None:
        """The step is ending."""
        self.watching = False
        facts: dict[str, Any] = {}
        if self._sampled:
            self._sampled = False
            facts |= self._loss_facts() | self._graph_facts()
            if updated or not self._context.options.optimizers:
                facts |= self._mode_facts()
            self._ran_in_train_mode = False
        self._ever_updated |= updated
        if self._probes is None:
            self._start_probes()
        facts |= self._leftover_facts() if updated else self._idle_facts()
        self._probe_steps += 1
        if self._probe_steps >= _PROBE_STEPS:
            self._stop_probes()
        self._emit(facts)
        self.watching = bool(self._probes)

    def pass_batch(self, name: str) -> None:
        """The first batch of a pass has been observed."""
        if not self._started or self._pass_reported:
            return
        if layers := evidence_modes.evaluating_in_train_mode(self._network):
            self._pass_reported = True
            self._emit({"pass_in_train_mode": {"pass": name, **_some(layers)}})

    def suspend(self) -> None:
        """The cell or the run has ended: remove every hook. The next cell may run other code."""
        self._stop_probes()
        if self._output_probe is not None:
            self._output_probe.remove()
        self._probes = self._output_probe = None
        self._probe_steps = self._loss_looks = 0
        self._ran_in_train_mode, self._had_graph = False, {}
        self.watching = self._sampled = self._started

    def _emit(self, facts: dict[str, Any]) -> None:
        if facts:
            self._context.ledger.emit(Entry(self._context.position.open_step, "evidence", facts))

    def _loss_facts(self) -> dict[str, Any]:
        found, probe = self._squashed, self._output_probe
        self._squashed = self._output_probe = None
        self._loss_looks += 1
        if probe is not None:
            probe.remove()
            found = found or probe.result()
        if found is None:
            return {}
        self._loss_looks = _LOSS_LOOKS
        return {"probabilities_in_loss": found._asdict()}

    def _graph_facts(self) -> dict[str, Any]:
        names = [name for name, had_graph in self._had_graph.items() if not had_graph]
        self._had_graph = {}
        if not names or names == self._without_graph:
            return {}
        self._without_graph = names
        return {"ran_without_graph": names}

    def _mode_facts(self) -> dict[str, Any]:
        layers: list[str] = []
        # The flags may have been changed since the forward pass, to score the batch again.
        if not self._ran_in_train_mode and not all(
            root.training for root in self._network.roots.values()
        ):
            layers = evidence_modes.learning_in_eval_mode(self._network, self._held())
        self._eval_samples = self._eval_samples + 1 if layers else 0
        if not 0 < self._eval_samples <= _LOSS_LOOKS:
            return {}
        return {"training_in_eval_mode": {"samples": self._eval_samples, **_some(layers)}}

    def _held(self) -> set[int] | None:
        optimizers = self._context.options.optimizers.values()
        if not optimizers or self._network.sharded:
            return None
        groups = (group for each in optimizers for group in each.param_groups)
        return {id(parameter) for group in groups for parameter in group["params"]}

    def _start_probes(self) -> None:
        optimizers = self._context.options.optimizers
        self._probes = {key: LeftoverProbe(each) for key, each in optimizers.items()}
        self._idle_probe = None if self._ever_updated else IdleProbe(optimizers.values())

    def _leftover_facts(self) -> dict[str, Any]:
        probes, self._idle_probe = self._probes or {}, None
        for probe in probes.values():
            probe.step_ended(alone=len(self._context.options.optimizers) == 1)
        self._probes = {key: probe for key, probe in probes.items() if not probe.done}
        stale = {key: probe.stale_updates for key, probe in probes.items() if probe.confirmed}
        return {"stale_updates": stale} if stale else {}

    def _idle_facts(self) -> dict[str, Any]:
        probe = self._idle_probe
        if probe is None or probe.done or not probe.step_ended():
            return {}
        return {"steps_without_update": probe.steps}

    def _stop_probes(self) -> None:
        for probe in (self._probes or {}).values():
            probe.stop()
        self._probes, self._idle_probe = {}, None


def _some(layers: list[str]) -> dict[str, Any]:
    return {"layers": layers[:_NAMES_KEPT], "count": len(layers)}
