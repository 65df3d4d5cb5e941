"""The passes that a view holds in detail: the latest, the best by the goal, and a spread."""

from __future__ import annotations

import bisect
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nbmonitor import signals
from nbmonitor.records import Entry, Topic
from nbmonitor.redaction import Redactor
from nbmonitor.view.evaluation_parts import BRIEF, pack_part
from nbmonitor.view.goal_tracker import GoalTracker
from nbmonitor.view.thinning import spread_evenly

if TYPE_CHECKING:
    from nbmonitor.store.reader import PassLabel, RunReader

TOPICS: tuple[Topic, ...] = ("confusion", "evaluation")
# For the latest and the best passes of all tracks, and for the others.
_LEADING_BYTES, SPREAD_BYTES = 500_000, 400_000
_MAX_TRACKS = 48
_MAX_PARTS = 128


class Subject(NamedTuple):
    topic: Topic
    phase: str | None
    head: str | None


@dataclass(eq=False)
class Part:
    """One entry. It holds a way to get that until its JSON is `made`."""

    step: int
    source: Callable[[], Entry] | None
    # Of its JSON, or a guess at it.
    size: int = 0
    made: bytes | None = None


@dataclass(eq=False)
class Track:
    """Matrices have tracks of their own: they are small, so far more of them fit."""

    # Of the steps that have an entry.
    count: int = 0
    # That of the part that was made last.
    size: int = 0
    parts: list[Part] = field(default_factory=list)


class EvaluationHistory:
    """Its memory does not grow with the run. A part is made only when a view wants it."""

    def __init__(self, redactor: Redactor, goal: GoalTracker) -> None:
        self.tracks: dict[Subject, Track] = {}
        self.revision = 0
        self._redactor, self._goal = redactor, goal
        # By topic, the labels of the last step that has been read from the file.
        self._last_labels: dict[Topic, list[PassLabel]] = {}

    def add(self, entry: Entry) -> None:
        subject = Subject(entry.topic, entry.data.get("phase"), entry.data.get("head"))
        self._take(subject, [Part(entry.step, lambda: entry)], [entry.step])
        self._fit()

    def catch_up(self, reader: RunReader) -> None:
        """Take the entries that the file has gained, and read next to none."""
        found: dict[Subject, dict[int, PassLabel]] = {}
        for topic in TOPICS:
            for label in self._new_labels(reader, topic):
                found.setdefault(Subject(topic, label.phase, label.head), {})[label.step] = label
        for subject in sorted(found, key=lambda each: max(found[each]))[-_MAX_TRACKS:]:
            by_step = found[subject]
            steps = np.array(list(by_step))
            chosen = steps[spread_evenly(steps, _MAX_PARTS, self._best_steps())]
            parts = [Part(step, partial(_read, reader, by_step[step])) for step in chosen.tolist()]
            self._take(subject, parts, by_step)
        if found:
            self._fit()

    def make(self, track: Track, part: Part) -> bytes:
        if part.made is None:
            try:
                assert part.source is not None
                part.made = pack_part(part.source(), self._redactor, BRIEF)
            # One bad entry must cost the view nothing else.
            except Exception as error:
                if signals.is_interrupt(error):
                    raise
                part.made = json.dumps({"error": self._redactor.text(repr(error))}).encode()
            part.source, part.size = None, len(part.made)
            track.size = part.size
        return part.made

    def leading(self) -> set[Part]:
        """Each track's latest part and then its best, as far as they fit. Recent tracks first."""
        tracks, best = [*self.tracks.values()][::-1], self._best_steps()
        wanted = [track.parts[-1] for track in tracks if track.parts]
        wanted += [part for track in tracks for part in track.parts[:-1] if part.step in best]
        sizes = np.cumsum([part.size for part in wanted])
        return {*wanted[: max(int((sizes <= _LEADING_BYTES).sum()), 1)]}

    def spread(self, budget: int) -> dict[Subject, list[Part]]:
        """The leading parts, and others up to about `budget` bytes. Heavy tracks give way."""
        leading = self.leading()
        kept = {subject: list(track.parts) for subject, track in self.tracks.items()}
        weights = {
            subject: sum(part.size for part in parts if part not in leading)
            for subject, parts in kept.items()
        }
        while sum(weights.values()) > budget:
            subject = max(weights, key=weights.__getitem__)
            weights[subject] -= _drop_least_missed(kept[subject], leading).size
        return kept

    def _best_steps(self) -> list[int]:
        standing = self._goal.leading()
        return [standing.best.step] if standing and standing.best else []

    def _new_labels(self, reader: RunReader, topic: Topic) -> list[PassLabel]:
        known = self._last_labels.get(topic, [])
        labels = reader.pass_labels(topic, first=known[0].step if known else None)
        # An entry for an earlier step, such as a correction, has moved the rows.
        if labels[: len(known)] != known:
            self.tracks = {key: each for key, each in self.tracks.items() if key.topic != topic}
            known, labels = [], reader.pass_labels(topic)
        self._last_labels[topic] = [at for at in labels if at.step == labels[-1].step]
        return labels[len(known) :]

    def _take(self, subject: Subject, parts: list[Part], steps: Iterable[int]) -> None:
        """Take `parts` for some of the `steps` that have new entries."""
        track = self.tracks[subject] = self.tracks.pop(subject, Track())
        if len(self.tracks) > _MAX_TRACKS:
            del self.tracks[next(iter(self.tracks))]
        steps = set(steps)
        track.count += sum(not track.parts or step > track.parts[-1].step for step in steps)
        track.parts = [part for part in track.parts if part.step not in steps]
        if not track.size:
            self.make(track, parts[-1])
        for part in parts:
            part.size = part.size or track.size
            bisect.insort(track.parts, part, key=lambda each: each.step)
        while len(track.parts) > _MAX_PARTS:
            _drop_least_missed(track.parts, self.leading())
        self.revision += 1

    def _fit(self) -> None:
        for subject, parts in self.spread(SPREAD_BYTES).items():
            track = self.tracks[subject]
            # The latest stays even where no view has room for it, since `count` goes by it.
            track.parts = parts if track.parts[-1] in parts else [*parts, track.parts[-1]]


def _read(reader: RunReader, label: PassLabel) -> Entry:
    if not (entries := reader.pass_entries([label])):
        raise LookupError("This pass has been superseded.")
    return entries[0]


def _drop_least_missed(parts: list[Part], spared: set[Part]) -> Part:
    """The part that leaves the smallest gap. The ends go last."""

    def gap(at: int) -> float:
        if not 0 < at < len(parts) - 1:
            return np.inf
        return (parts[at + 1].step - parts[at - 1].step) * (1.5 if parts[at].made else 1)

    return parts.pop(min((at for at, part in enumerate(parts) if part not in spared), key=gap))
