"""What a comparison keeps of one run. It is read from where it was left, into bounded memory."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbmonitor.errors import RunFileError
from nbmonitor.records import Clock, Floats, Status
from nbmonitor.schema import SeriesInfo
from nbmonitor.view.overlay import POINTS_AT_ONCE, Curves, drawn, pauses_of, shared_clock
from nbmonitor.view.settings import config_of, set_up_of

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader, SeriesChange, SeriesCursor


class Extremes(NamedTuple):
    """A series' finite range before its `final` value, which may yet be superseded."""

    low: float = math.inf
    high: float = -math.inf
    final: float = math.nan

    def then(self, values: Floats) -> Extremes:
        """With these values in place of the final one."""
        settled = values[:-1][np.isfinite(values[:-1])]
        low, high = settled.min(initial=self.low), settled.max(initial=self.high)
        return Extremes(float(low), float(high), float(values[-1]))

    def best(self, direction: int) -> float:
        finite = filter(math.isfinite, self)
        return (max if direction > 0 else min)(finite, default=math.nan)


class Outline(NamedTuple):
    """What decides the table's columns. It seldom changes."""

    schema: dict[str, SeriesInfo]
    config: dict[str, Any]
    set_up: dict[str, Any]


class _Look(NamedTuple):
    resumes: list[int]
    status: Status
    steps: int
    outline: Outline
    pauses: list[int]
    clock: Clock
    changes: list[SeriesChange]
    unread: list[str]


class TrackedRun:
    """It follows the path: `version` changes when what was read before no longer holds."""

    def __init__(self, reader: RunReader, budget: int) -> None:
        self.reader = reader
        self._revision: object = None
        self._resumes: list[int] | None = None
        self._begin(budget)
        self.catch_up()

    @property
    def version(self) -> str:
        return f"{self.reader.run_id} {len(self._resumes or ())}"

    def catch_up(self) -> bool:
        """Read what the run has gained. Returns whether its file had changed."""
        if (revision := self.reader.revision()) is not None and revision == self._revision:
            return False
        try:
            look = self.reader.at_once(self._look)
        except RunFileError:
            if self._resumes is None:
                raise
            self.reader, look = self.reader.reopened(), None
        if look is None or self._resumes not in (None, look.resumes):
            self._begin(self.curves.budget)
            look = self.reader.at_once(self._look)
        self._add(look)
        self._revision = revision
        return True

    def _begin(self, budget: int) -> None:
        self.curves = Curves(budget)
        self.extremes: dict[str, Extremes] = {}
        self.outline = Outline({}, {}, {})
        self._cursors: dict[str, SeriesCursor] = {}

    def _look(self, reader: RunReader) -> _Look:
        """It changes nothing, since a commit may make it start again."""
        schema, config = reader.schema(), config_of(reader)
        names, changes, points = drawn(schema), [], 0
        unread: list[str] = []
        for change in reader.changes(self._cursors, names):
            changes.append(change)
            if (points := points + len(change.points.steps)) > POINTS_AT_ONCE:
                unread = names[names.index(change.name) + 1 :]
                break
        set_up = {} if config else self.outline.set_up or set_up_of(reader)
        return _Look(
            reader.resumes(),
            reader.status(),
            reader.last_step(),
            Outline(schema, config, set_up),
            pauses_of(reader),
            shared_clock(reader, self.curves.last_step + 1),
            changes,
            unread,
        )

    def _add(self, look: _Look) -> None:
        self._resumes, self.steps, self.outline = look.resumes, look.steps, look.outline
        # The writer may have ended in good order since the commit that was looked at.
        self.status = self.reader.status() if look.status == "killed" else look.status
        self.curves.add_clock(look.clock, look.pauses)
        self._add_series(look.changes)
        for change in self.reader.changes(self._cursors, look.unread):
            self._add_series([change])

    def _add_series(self, changes: list[SeriesChange]) -> None:
        for name, points, _, is_whole, cursor in changes:
            known = Extremes() if is_whole else self.extremes[name]
            self.extremes[name], self._cursors[name] = known.then(points.values), cursor
            if is_whole:
                self.curves.drop(name)
        self.curves.add({c.name: c.points for c in changes}, {c.name: c.times for c in changes})
