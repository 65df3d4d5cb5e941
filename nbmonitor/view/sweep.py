"""All the runs in a catalog, kept up to date with little work."""

import contextlib
import math
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, thread_time
from typing import NamedTuple, Protocol

from nbmonitor.store.reader import RunReader
from nbmonitor.view.standings import Referee, Standings
from nbmonitor.view.tracked_run import TrackedRun

# For all the runs' curves, at up to 18 bytes each.
TOTAL_POINTS = 300_000
# A run that grows is sent whole, up to once a second.
_RUN_POINTS = 24_000
# Of a core: for looks that find nothing new, and for reading the runs that grow.
_IDLE_SHARE, _READING_SHARE = 0.01, 0.25
_LEAST_REST, _LONGEST_READING_REST = 0.5, 10.0
# What failed may mend with no change in its file, as when a folder's logs or a disk come back.
_RETRY_SECONDS = 10.0
# A large tree is searched less often, so that searching takes this share of a core.
_SEARCH_SHARE, _LEAST_SEARCH_REST = 0.015, 0.8


class Place(NamedTuple):
    """`path` is what to open. Any file may be a run, but only some are `expected` to be."""

    name: str
    path: Path
    expected: bool


class Catalog(Protocol):
    def search(self) -> dict[str, Place]:
        """The places that may hold a run, by id."""

    def open(self, place: Place) -> RunReader: ...

    def complaint(self, place: Place, error: Exception) -> str | None:
        """What to say of a place that cannot be read, if anything."""


class Listing:
    """A catalog's places as they were last found. Any thread may ask it."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._lock = threading.Lock()
        self._places: dict[str, Place] = {}
        self._due = 0.0

    def places(self, *, anew: bool = False) -> dict[str, Place]:
        """It is the same object until something comes or goes."""
        with self._lock:
            if anew or monotonic() >= self._due:
                began = thread_time()
                if (found := self.catalog.search()) != self._places:
                    self._places, began = found, thread_time()
                rest = (thread_time() - began) / _SEARCH_SHARE
                self._due = monotonic() + max(rest, _LEAST_SEARCH_REST)
            return self._places


def points_for_each(count: int, most: int = _RUN_POINTS) -> int:
    """Shares halve as runs come, so that it is seldom that every run is sent again."""
    return min(TOTAL_POINTS >> max(count - 1, 0).bit_length(), most)


@dataclass
class _Slot:
    place: Place
    run: TrackedRun | None = None
    problem: str | None = None
    # When to look next. It is 0 until the first look.
    due: float = 0.0
    # Of a file that held no run, when that was found.
    stamp: object = None
    retry: float = float("inf")

    @property
    def kind(self) -> str:
        """Each kind has its own share of the time, so that a heap of files delays no run."""
        if self.run is None:
            return "expected" if self.place.expected else "other"
        return "running" if self.run.status == "running" else "ended"


class Sweep:
    """It holds up to `most_points` of any one run."""

    def __init__(self, listing: Listing, referee: Referee, most_points: int = _RUN_POINTS) -> None:
        self._listing, self._catalog, self._referee = listing, listing.catalog, referee
        # A kernel may answer a widget on one thread while it runs a cell on another.
        self._lock = threading.Lock()
        self._places: dict[str, Place] = {}
        self._slots: dict[str, _Slot] = {}
        self._budget = self._most_points = most_points

    @property
    def runs(self) -> dict[str, TrackedRun]:
        return {key: slot.run for key, slot in self._slots.items() if slot.run}

    @property
    def problems(self) -> list[str]:
        return [slot.problem for slot in self._slots.values() if slot.problem]

    @property
    def unread(self) -> int:
        """How many likely runs have not been looked at yet."""
        return sum(slot.place.expected and not slot.due for slot in self._slots.values())

    def catch_up(self, seconds: float) -> Standings:
        """Look at what is due, for about this long."""
        return self._update(seconds, is_all_due=False)

    def read_all(self) -> Standings:
        """Look at everything as it is now."""
        return self._update(math.inf, is_all_due=True)

    def _update(self, seconds: float, *, is_all_due: bool) -> Standings:
        with self._lock:
            self._take_places(self._listing.places(anew=is_all_due))
            self._share_points()
            self._look_around(seconds, is_all_due=is_all_due)
            return self._referee.standings(self.runs)

    def _look_around(self, seconds: float, *, is_all_due: bool) -> None:
        now = monotonic()
        counts = Counter(slot.kind for slot in self._slots.values())
        # The longest overdue first, so that none starves; but files that are hardly runs last.
        due = [slot for slot in self._slots.values() if is_all_due or slot.due <= now]
        due.sort(key=lambda slot: (slot.kind == "other", slot.due))
        for slot in due:
            began = thread_time()
            has_changed = self._look(slot)
            cost = thread_time() - began
            if has_changed:
                rest = min(cost * max(counts["running"], 1) / _READING_SHARE, _LONGEST_READING_REST)
            else:
                rest = cost * counts[slot.kind] / _IDLE_SHARE
            slot.due = monotonic() + max(rest, _LEAST_REST)
            if monotonic() > now + seconds:
                break

    def _take_places(self, places: dict[str, Place]) -> None:
        if places is self._places:
            return
        known, self._places, self._slots = self._slots, places, {}
        for key, place in places.items():
            is_same = key in known and known[key].place == place
            self._slots[key] = known[key] if is_same else _Slot(place)

    def _share_points(self) -> None:
        count = sum(bool(slot.run or slot.place.expected) for slot in self._slots.values())
        if (budget := points_for_each(count, self._most_points)) != self._budget:
            self._budget = budget
            for run in self.runs.values():
                run.curves.fit(budget)

    def _look(self, slot: _Slot) -> bool:
        """Whether anything had to be read."""
        stamp = None
        try:
            if slot.run:
                return slot.run.catch_up()
            with contextlib.suppress(OSError):
                stat = slot.place.path.stat()
                stamp = stat.st_ino, stat.st_size, stat.st_ctime_ns
            if slot.due and stamp == slot.stamp and monotonic() < slot.retry:
                return False
            reader, goal = self._catalog.open(slot.place), self._referee.request.goal
            slot.run, slot.problem = TrackedRun(reader, self._budget, goal), None
        # Whatever is wrong with one file, the others are shown.
        except Exception as error:
            slot.run, slot.stamp = None, stamp
            slot.problem = self._catalog.complaint(slot.place, error)
            slot.retry = monotonic() + _RETRY_SECONDS if slot.problem else float("inf")
        return True
