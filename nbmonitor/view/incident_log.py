"""A run's incidents as bounded JSON, and the steps that keep their detail because of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbmonitor.incidents import Incident
from nbmonitor.records import Entry, Ints
from nbmonitor.redaction import Redactor
from nbmonitor.view.spikes import describe_metadata

# The steps this near an incident are not thinned. js/src/panels/incidents.ts shows as many.
REACH = 40
_MAX_INCIDENTS, _MAX_DETAILED = 200, 32
# Where there is not room for all, a NaN keeps this many times as many steps as a spike.
_NON_FINITE_REACH = 4


class IncidentLog:
    """Where not all fit, NaNs go before spikes, and larger spikes before smaller ones."""

    def __init__(self) -> None:
        self.count = 0
        # Of the incidents that keep their detail, the most important first.
        self.steps: Ints = np.empty(0, np.int64)
        # The steps around those, at which a heatmap's column should begin, likewise.
        self.edges: Ints = np.empty(0, np.int64)
        self._incidents: list[dict[str, Any]] = []

    def add(self, entry: Entry, redactor: Redactor) -> None:
        incident = Incident.from_entry(entry)
        metadata, reason = incident.metadata, incident.evidence.get("reason")
        shown = {
            **incident.to_entry().data,
            "step": entry.step,
            "metadata": None if metadata is None else describe_metadata(metadata, redactor),
            "evidence": {**incident.evidence, "reason": reason and redactor.text(str(reason))},
        }
        self.count += 1
        self._incidents = _ranked([*self._incidents, shown])[:_MAX_INCIDENTS]
        detailed = self._incidents[:_MAX_DETAILED]
        self.steps = np.array([each["step"] for each in detailed], np.int64)
        is_spike = [each["kind"] != "non_finite" for each in detailed]
        offsets = np.arange(-REACH, REACH + 2)
        distances = (
            np.floor(np.abs(offsets - 0.5)) * np.where(is_spike, _NON_FINITE_REACH, 1)[:, None]
        )
        edges = (self.steps[:, None] + offsets).ravel()[np.argsort(distances, None, "stable")]
        self.edges = edges[np.sort(np.unique(edges, return_index=True)[1])]

    def nan_steps(self) -> set[int]:
        return {each["step"] for each in self._incidents if each["kind"] == "non_finite"}

    def to_json(self) -> list[dict[str, Any]]:
        return sorted(self._incidents, key=lambda incident: incident["step"])


def _ranked(incidents: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The last NaN leads, as it may be the one that ruined the run. The others keep their order."""
    in_order = sorted(incidents, key=lambda each: each["step"])
    nans = [each for each in in_order if each["kind"] == "non_finite"]
    spikes = [each for each in in_order if each["kind"] != "non_finite"]
    return [*nans[-1:], *nans[:-1], *sorted(spikes, key=_factor, reverse=True)]


def _factor(spike: Mapping[str, Any]) -> float:
    value, usual = (spike["evidence"].get(key) for key in ("value", "usual"))
    are_numbers = isinstance(value, int | float) and isinstance(usual, int | float)
    return float(abs(value / usual)) if are_numbers and usual else 0.0
