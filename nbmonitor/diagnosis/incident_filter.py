"""The filter that bounds the incidents of a run that keeps spiking."""

from collections import defaultdict
from dataclasses import dataclass

from nbmonitor.incidents import IncidentKind
from nbmonitor.records import Entry
from nbmonitor.text import counted

# Of each kind, the first are all listed. After those, the run must have grown since the last one,
# or the new one must be much larger than any so far.
_FIRST, _MOST, _MOST_LARGER = 20, 100, 30
_GROWTH, _LARGER = 1.2, 3.0


@dataclass
class _Tally:
    listed: int = 0
    larger: int = 0
    last_age: int = 0
    largest: float = 0.0
    left_out: int = 0


class IncidentFilter:
    """Decides before an incident is worked out, so one that is left out costs next to nothing."""

    def __init__(self) -> None:
        self._tallies: defaultdict[IncidentKind, _Tally] = defaultdict(_Tally)
        self._unreported = self._first_step = self._last_step = 0

    def admit(self, kind: IncidentKind, step: int, age: int, size: float) -> int | None:
        """None to leave it out, and otherwise how many of its kind were since the last one."""
        tally = self._tallies[kind]
        if tally.listed < _FIRST or (tally.listed < _MOST and age >= _GROWTH * tally.last_age):
            tally.listed, tally.last_age = tally.listed + 1, age
        elif size > _LARGER * tally.largest and tally.larger < _MOST_LARGER:
            tally.larger += 1
        else:
            tally.left_out += 1
            self._first_step = self._first_step if self._unreported else step
            self._unreported, self._last_step = self._unreported + 1, step
            return None
        left_out, tally.left_out, tally.largest = tally.left_out, 0, max(tally.largest, size)
        return left_out

    def take_gap(self) -> Entry | None:
        """The record of those left out since the last call."""
        count, self._unreported = self._unreported, 0
        reason = f"There were so many that they were thinned out, by {counted(count, 'incident')}."
        data = {"what": "incidents", "reason": reason, "last_step": self._last_step}
        return Entry(self._first_step, "gap", data) if count else None
