"""All the runs in a catalog, kept up to date with little work."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from time import monotonic, thread_time

from nbmonitor.server.catalog import Catalog, Place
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


def points_for_each(count: int) -> int:
    """Shares halve as runs come, so that it is seldom that every run is sent again."""
    return min(TOTAL_POINTS >> max(count - 1, 0).bit_length(), _RUN_POINTS)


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
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._places: dict[str, Place] = {}
        self._slots: dict[str, _Slot] = {}
        self._budget = points_for_each(1)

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

    def catch_up(self, seconds: float) -> set[str]:
        """Look at what is due, for about this long. Returns the ids of the runs that changed."""
        self._take_places()
        now, changed = monotonic(), self._share_points()
        counts = Counter(slot.kind for slot in self._slots.values())
        # The longest overdue first, so that none starves; but files that are hardly runs last.
        due = [(key, slot) for key, slot in self._slots.items() if slot.due <= now]
        due.sort(key=lambda pair: (pair[1].kind == "other", pair[1].due))
        for key, slot in due:
            began = thread_time()
            has_changed = self._look(slot)
            cost = thread_time() - began
            if has_changed:
                changed.add(key)
                rest = min(cost * max(counts["running"], 1) / _READING_SHARE, _LONGEST_READING_REST)
            else:
                rest = cost * counts[slot.kind] / _IDLE_SHARE
            slot.due = monotonic() + max(rest, _LEAST_REST)
            if monotonic() > now + seconds:
                break
        return changed

    def _take_places(self) -> None:
        if (places := self._catalog.places()) is self._places:
            return
        known, self._places, self._slots = self._slots, places, {}
        for key, place in places.items():
            is_same = key in known and known[key].place == place
            self._slots[key] = known[key] if is_same else _Slot(place)

    def _share_points(self) -> set[str]:
        count = sum(bool(slot.run or slot.place.expected) for slot in self._slots.values())
        if (budget := points_for_each(count)) == self._budget:
            return set()
        self._budget = budget
        for run in self.runs.values():
            run.curves.fit(budget)
        return set(self.runs)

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
            slot.run, slot.problem = TrackedRun(self._catalog.open(slot.place), self._budget), None
        # Whatever is wrong with one file, the others are shown.
        except Exception as error:
            slot.run, slot.stamp = None, stamp
            slot.problem = self._catalog.complaint(slot.place, error)
            slot.retry = monotonic() + _RETRY_SECONDS if slot.problem else float("inf")
        return True
