"""A run's entries and findings for the page, as bounded JSON. js/src/data/run-info.ts types it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nbmonitor.records import Entry, Finding, Points
from nbmonitor.redaction import Redactor
from nbmonitor.view.incident_log import IncidentLog
from nbmonitor.view.profiles import MAX_OPERATORS, compact_profile, fitted
from nbmonitor.view.spikes import Spikes

# How many of each are shown. The file has the rest.
_MAX_FINDINGS = 200
_MAX_NOTES = 200
MAX_PROFILES = 200


class RunInfo:
    """Three groups, by how often they change: `structure`, `notes` and `summary`."""

    def __init__(self) -> None:
        self.structure_revision = 0
        self.notes_revision = 0
        self.spikes = Spikes()
        self.incidents = IncidentLog()
        # A file that an earlier version wrote may hold credentials.
        self.redactor = Redactor()
        self._session: Mapping[str, Any] = {}
        # As in `RunReader.config`: the last that a session had, and the settings that were logged.
        self._given_config: Mapping[str, Any] = {}
        self._logged_config: dict[str, Any] = {}
        self._model: Mapping[str, Any] = {}
        self._status: Mapping[str, Any] = {}
        self._progress: Mapping[str, Any] = {}
        self._sessions: list[dict[str, Any]] = []
        self._findings: list[dict[str, Any]] = []
        self._finding_count = 0
        self._notes: dict[str, dict[object, dict[str, Any]]] = {
            "gaps": {},
            "labels": {},
            "profiles": {},
        }

    def add(self, entry: Entry) -> None:
        if entry.topic in ("session", "config"):
            self.redactor.learn(entry.data.get("config"))
        entry = self.redactor.record(entry)
        data = entry.data
        match entry.topic:
            case "progress":
                self._progress = data
            case "status":
                self._status = data
            case "batch":
                self.notes_revision += self.spikes.add_batch(entry)
            case "incident":
                self.incidents.add(entry, self.redactor)
                self.notes_revision += 1
            case "model":
                self.structure_revision += data != self._model
                self._model = data
            case "session":
                self._session, self._progress, self._status = data, {}, {}
                self._given_config = data.get("config") or self._given_config
                began = {"step": entry.step, "started": data.get("started")}
                self._sessions = [*self._sessions[-_MAX_NOTES:], began | {"host": data.get("host")}]
                self.structure_revision += 1
            case "config":
                self._logged_config.update(data.get("config") or {})
                self.structure_revision += 1
            case "gap":
                self._add_gap(entry)
            case "label":
                self._note("labels", (data.get("about"), data.get("text")), 0, data, _MAX_NOTES)
            case "profile":
                top = compact_profile(entry, MAX_OPERATORS)
                self._note("profiles", entry.step, entry.step, top, MAX_PROFILES)

    def add_finding(self, finding: Finding) -> None:
        self._finding_count += 1
        self.notes_revision += 1
        self._findings.append(dataclasses.asdict(self.redactor.record(finding)))
        if len(self._findings) > _MAX_FINDINGS:
            notes = (at for at, kept in enumerate(self._findings) if kept["severity"] == "note")
            del self._findings[next(notes, -1)]

    def add_loss(self, loss: Points) -> None:
        self.notes_revision += self.spikes.add_loss(loss)

    def structure(self) -> dict[str, Any]:
        session = {**self._session, "config": {**self._given_config, **self._logged_config}}
        return {"session": session, "sessions": self._sessions, "model": self._model}

    def notes(self) -> dict[str, Any]:
        return {
            **{group: list(notes.values()) for group, notes in self._notes.items()},
            "profiles": fitted(list(self._notes["profiles"].values())),
            "findings": self._findings,
            "finding_count": self._finding_count,
            "incidents": self.incidents.to_json(),
            "incident_count": self.incidents.count,
            "batches": self.spikes.to_json(self.incidents.nan_steps()),
        }

    def summary(self) -> dict[str, Any]:
        return {
            "status": self._status.get("status", "running"),
            "error": self._status.get("error"),
            "progress": self._progress,
        }

    def _add_gap(self, entry: Entry) -> None:
        """A gap that carries on from one with the same cause lengthens it."""
        cause = (entry.data.get("what"), entry.data.get("reason"))
        first = entry.step
        for gap in self._notes["gaps"].values():
            same = (gap.get("what"), gap.get("reason")) == cause
            if same and gap.get("last_step") == entry.step - 1:
                first = gap["step"]
        self._note("gaps", (first, *cause), first, entry.data, _MAX_NOTES)

    def _note(
        self, group: str, key: object, step: int, data: Mapping[str, Any], limit: int
    ) -> None:
        notes = self._notes[group]
        note = {**data, "step": step}
        if notes.get(key) != note:
            notes[key] = note
            self.notes_revision += 1
        if len(notes) > limit:
            del notes[next(iter(notes))]
