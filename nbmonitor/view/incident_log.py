"""A run's incidents as bounded JSON, and the steps that keep their detail because of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbmonitor.records import Entry, Ints
from nbmonitor.redaction import Redactor
from nbmonitor.view.spikes import describe_metadata

# The steps this near an incident are not thinned. js/src/panels/incidents.ts shows as many.
REACH = 40
_MAX_INCIDENTS, _MAX_DETAILED = 100, 32
# Where there is not room for all, a NaN keeps this many times as many steps as a spike.
_NON_FINITE_REACH = 4


class IncidentLog:
    """NaNs go before spikes, and earlier incidents before later ones."""

    def __init__(self) -> None:
        # Of the incidents that keep their detail, the most important first.
        self.steps: Ints = np.empty(0, np.int64)
        # The steps around those, at which a heatmap's column should begin, likewise.
        self.edges: Ints = np.empty(0, np.int64)
        self._incidents: dict[tuple[bool, int, str], dict[str, Any]] = {}

    def add(self, entry: Entry, redactor: Redactor) -> None:
        data, kind = entry.data, str(entry.data.get("kind"))
        metadata, evidence = data.get("metadata"), data.get("evidence")
        self._incidents[kind != "non_finite", entry.step, kind] = {
            "step": entry.step,
            "kind": kind,
            **{key: data.get(key) for key in ("subject", "micro_batch", "rank")},
            "message": str(data.get("message", "")),
            "metadata": None if metadata is None else describe_metadata(metadata, redactor),
            "evidence": _shown(evidence if isinstance(evidence, Mapping) else {}, redactor),
        }
        ranked = sorted(self._incidents)
        for key in ranked[_MAX_INCIDENTS:]:
            del self._incidents[key]
        is_spike, self.steps = np.array([key[:2] for key in ranked[:_MAX_DETAILED]], np.int64).T
        offsets = np.arange(-REACH, REACH + 2)
        distances = np.floor(np.abs(offsets - 0.5)) * np.where(is_spike, _NON_FINITE_REACH, 1)[:, None]
        edges = (self.steps[:, None] + offsets).ravel()[np.argsort(distances, None, "stable")]
        self.edges = edges[np.sort(np.unique(edges, return_index=True)[1])]

    def to_json(self) -> list[dict[str, Any]]:
        return sorted(self._incidents.values(), key=lambda incident: incident["step"])


def _shown(evidence: Mapping[str, Any], redactor: Redactor) -> dict[str, Any]:
    """Names of tensors must stay as they are, so only free text is redacted."""
    reason = evidence.get("reason")
    return {**evidence, **({"reason": redactor.text(reason)} if isinstance(reason, str) else {})}
