"""Starts the diagnosis, and gathers what its rules need beyond the usual records."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from nbmonitor.capture.evidence_gradients import IdleProbe, LeftoverProbe, StarvationProbe
from nbmonitor.capture.evidence_loss import OutputProbe, Squashed, squashed_input
from nbmonitor.capture.evidence_modes import EvalModeProbe, PassModeProbe
from nbmonitor.diagnosis import RULES, Diagnosis
from nbmonitor.monitor.context import Context
from nbmonitor.records import Entry, Finding

# What goes into the loss is a matter of code, so a few looks in each cell settle it.
_LOSS_LOOKS = 3
# The gradients are followed for at most this many steps of a cell.
_PROBE_STEPS = 256
_NAMES_KEPT = 12


class Evidence:
    """Emits "evidence" entries, only of what looks wrong. The monitor guards and times each call.

    `watching` is true in sampled steps, in the step after a pass, and for as long as a probe has
    an open question: a large model's second sample may be hundreds of steps away.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._network = context, context.options.network
        self._optimizers = context.options.optimizers
        self.watching = self._started = self._sampled = False
        self._modes = EvalModeProbe(self._network, self._optimizers.values())
        self._pass_modes = PassModeProbe(self._network)
        self._leftovers: dict[str, LeftoverProbe] | None = None
        self._idle: IdleProbe | None = None
        self._starvation: StarvationProbe | None = None
        self._output_probe = OutputProbe()
        self._squashed: Squashed | None = None
        self._probe_steps = self._loss_looks = 0
        self._ever_updated = self._ever_had_graph = self._pass_reported = False
        self._had_graph: dict[str, bool] = {}
        self._without_graph: list[str] = []

    def start(self, report: Callable[[Finding], None], earlier: Sequence[Finding]) -> None:
        """Before the first record: add the diagnosis to `context.audience.own`."""
        if not self._context.options.silenced.issuperset(RULES):
            self._context.audience.own["findings"] = Diagnosis(report, earlier)
            self._started = True

    def open_step(self, *, sampled: bool) -> None:
        """The next step is about to begin. The first is looked at even if it is not `sampled`."""
        if self._started and (sampled or self._leftovers is None):
            self.watching = self._sampled = True

    def module_ended(self, name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        """A module has run, in a step whose activations are sampled."""
        has_graph = torch.is_grad_enabled()
        if module._parameters:
            self._had_graph[name] = has_graph or self._had_graph.get(name, False)
        if has_graph:
            self._ever_had_graph = True
            self._modes.module_ran(module)
        if self._loss_looks < _LOSS_LOOKS:
            self._output_probe.module_ended(outputs)

    def batch_observed(self, loss: Any, outputs: Any) -> None:
        """The user's own values, with their graph."""
        if self._sampled and self._loss_looks < _LOSS_LOOKS and self._squashed is None:
            self._squashed = squashed_input(loss, outputs)

    def close_step(self, *, updated: bool) -> None:
        """The step is ending."""
        self.watching = False
        # In case a pass had no batch.
        self._pass_modes.stop()
        facts = self._loss_facts() | self._graph_facts() if self._sampled else {}
        self._sampled = False
        # Without an optimizer, only a graph tells training from inference.
        if updated or (self._ever_had_graph and not self._optimizers):
            facts |= self._mode_facts()
        if self._leftovers is None:
            self._start_probes(updated=updated)
        facts |= self._update_facts() if updated else self._idle_facts()
        self._probe_steps += 1
        if self._probe_steps >= _PROBE_STEPS:
            self._stop_probes()
        self._emit(facts)
        self.watching = bool(self._leftovers or self._starvation or self._modes.undecided)

    def pass_started(self) -> None:
        """A pass begins."""
        if self._started and not self._pass_reported:
            self.watching = True
            self._pass_modes.pass_started()

    def pass_batch(self, name: str) -> None:
        """The first batch of a pass has been observed."""
        if not self._started:
            return
        self.watching = self._modes.undecided = True
        if not self._pass_reported and (layers := self._pass_modes.batch_observed()):
            self._pass_reported = True
            self._emit({"pass_in_train_mode": {"pass": name, **_some(layers)}})

    def suspend(self) -> None:
        """The cell or the run has ended: remove every hook. The next cell may run other code."""
        self._stop_probes()
        self._output_probe.stop()
        self._leftovers = None
        self._probe_steps = self._loss_looks = 0
        self._had_graph = {}
        self._modes.forget()
        self._pass_modes.stop()
        self.watching = self._sampled = self._started

    def _emit(self, facts: dict[str, Any]) -> None:
        if facts:
            self._context.ledger.emit(Entry(self._context.position.open_step, "evidence", facts))

    def _loss_facts(self) -> dict[str, Any]:
        found, self._squashed = self._squashed or self._output_probe.result(), None
        self._output_probe.stop()
        self._loss_looks += 1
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
        if not (layers := self._modes.trained(self._context.position.open_step)):
            return {}
        return {"training_in_eval_mode": {"since": self._modes.since, **_some(layers)}}

    def _start_probes(self, *, updated: bool) -> None:
        self._leftovers = {key: LeftoverProbe(each) for key, each in self._optimizers.items()}
        if not (updated or self._ever_updated):
            self._idle = IdleProbe(self._optimizers.values())
        # With several, one may rest for a long time while another trains.
        if len(self._optimizers) == 1:
            self._starvation = StarvationProbe(self._network.readable_parameters())

    def _update_facts(self) -> dict[str, Any]:
        self._ever_updated, self._idle = True, None
        facts: dict[str, Any] = {}
        probes = self._leftovers or {}
        for probe in probes.values():
            probe.step_ended(alone=len(self._optimizers) == 1)
        self._leftovers = {key: probe for key, probe in probes.items() if not probe.done}
        if stale := {key: probe.stale_updates for key, probe in probes.items() if probe.confirmed}:
            facts["stale_updates"] = stale
        if self._starvation and (starved := self._starvation.updated()) is not None:
            if starved:
                facts["without_gradient"] = {"names": starved, "updates": self._starvation.updates}
            self._starvation = None
        return facts

    def _idle_facts(self) -> dict[str, Any]:
        probe = self._idle
        if probe is None or probe.done or not probe.step_ended():
            return {}
        return {"steps_without_update": probe.steps}

    def _stop_probes(self) -> None:
        for probe in (self._leftovers or {}).values():
            probe.stop()
        self._leftovers, self._idle, self._starvation = {}, None, None


def _some(layers: list[str]) -> dict[str, Any]:
    return {"layers": layers[:_NAMES_KEPT], "count": len(layers)}
