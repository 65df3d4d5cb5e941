"""Finds out which ranks ran an evaluation pass, and collects their parts, with no collective.

A rank that skips a pass cannot be told from one that is late for it. So each rank posts to the
job's store that it has begun, and then its part, which usually settles the pass as it ends. The
ranks' next meeting, or the end of the run, settles any other.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbmonitor.monitor.pass_parts import Part
from nbmonitor.session.position import Position
from nbmonitor.torch_utils.ranks import Ranks

# The least wait for a rank that is in the pass.
_PATIENCE_SECONDS = 2.0
# If results are needed now, the wait for a rank that should come. Rank 0 may be saving the model.
_LATE_SECONDS, _RANK_0_LATE_SECONDS = 1.0, 30.0
# How long a pass is looked for in the store, if no meeting settles it.
_OPEN_SECONDS, _POLL_SECONDS = 20.0, 0.005
_BEGUN, _DROPPED = "begun", "dropped"


class PassId(NamedTuple):
    """The same on every rank: `number` counts the passes of this name at that `place`."""

    place: str
    name: str
    number: int


# A rank's passes, each with its step, and its part unless an error ended it.
Parts = Mapping[PassId, tuple[int, Part | None]]


@dataclass
class SharedPass:
    """What a rank knows of a pass. `name` is the one to record under, if this rank ended it."""

    step: int
    name: str
    parts: dict[int, Part | None] = field(default_factory=dict)
    begun: set[int] = field(default_factory=set)
    is_sharded: bool = False
    # The ranks that ran the last such pass, or that probably run the first.
    expected: frozenset[int] = frozenset()
    ended_at: float = field(default_factory=time.monotonic)
    is_settled: bool = False
    # The ranks whose parts are in the recorded point.
    recorded: frozenset[int] = frozenset()
    results: dict[str, float] = field(default_factory=dict)

    @property
    def finished(self) -> frozenset[int]:
        """The ranks whose parts are here."""
        return frozenset(rank for rank, part in self.parts.items() if part is not None)

    @property
    def under_way(self) -> set[int]:
        """The ranks that are known to be in the pass."""
        return set() if self.is_settled else self.begun - self.parts.keys()

    @property
    def late(self) -> frozenset[int]:
        """The ranks that should run the pass, and have not begun."""
        return frozenset() if self.is_settled else self.expected - self.begun - {*self.parts}

    @property
    def is_awaited(self) -> bool:
        """Whether more parts should come."""
        return bool(self.under_way or self.late)


class RankPasses:
    """`own` has this rank's passes since the last meeting. One that `reads` gets all parts."""

    def __init__(self, position: Position, ranks: Ranks, *, reads: bool) -> None:
        self._position, self._ranks, self._reads = position, ranks, reads
        self.rank, self.size = ranks.rank, ranks.size
        self.own: dict[PassId, tuple[int, Part | None]] = {}
        self.pending: dict[PassId, SharedPass] = {}
        self._numbers: Counter[tuple[str, str]] = Counter()
        self._last_ranks: dict[tuple[str, bool], frozenset[int]] = {}
        self._by_epoch = False

    @property
    def can_meet(self) -> bool:
        """False once the ranks have parted."""
        return self._ranks.connected

    def match_by_epoch(self) -> None:
        """From now on the ranks' steps differ."""
        self._by_epoch = True

    def begin(self, name: str, *, announce: bool) -> PassId:
        """This rank begins a pass. The others need no announcement if they will meet after it."""
        position = self._position
        place = f"epoch {position.epoch}" if self._by_epoch else f"step {position.step}"
        self._numbers[place, name] += 1
        pass_id = PassId(place, name, self._numbers[place, name])
        if announce:
            self._ranks.post(_key(pass_id, self.rank), _BEGUN)
        return pass_id

    def end(
        self, pass_id: PassId, name: str, part: Part | None, *, is_sharded: bool, announce: bool
    ) -> SharedPass:
        """This rank has ended a pass, with no `part` after an error."""
        step, everyone = self._position.step, frozenset(range(self.size))
        if self.can_meet:
            self.own[pass_id] = step, part
        if announce:
            self._ranks.post(_key(pass_id, self.rank), part or _DROPPED)
        # A pass that only some ranks run is rank 0's, as a rule.
        first = everyone if is_sharded or self.rank else frozenset()
        expected = self._last_ranks.get((pass_id.name, is_sharded), first)
        shared = SharedPass(step, name, {self.rank: part}, set(), is_sharded, expected)
        if self._reads:
            self.pending[pass_id] = shared
        return shared

    def wait(self, shared: SharedPass, seconds: float, *, for_late: bool) -> None:
        """Wait for the ranks that are in a pass, at most the `seconds` that it took here."""
        late = (_RANK_0_LATE_SECONDS if self.rank else _LATE_SECONDS) * for_late
        self._wait(lambda: shared.late, late)
        self._wait(lambda: shared.under_way, max(seconds, _PATIENCE_SECONDS))

    def wait_for_late(self) -> None:
        """The file is about to be read: give the ranks that are just behind time to catch up."""
        if awaited := [each for each in self.pending.values() if each.is_awaited]:
            left = awaited[-1].ended_at + _LATE_SECONDS - time.monotonic()
            self._wait(lambda: awaited[-1].is_awaited, left)

    def poll(self) -> None:
        """Take in what the other ranks have posted."""
        for pass_id, shared in self.pending.items():
            is_old = time.monotonic() - shared.ended_at > _OPEN_SECONDS
            if shared.is_settled or (is_old and self.can_meet and not shared.is_awaited):
                continue
            missing = set(range(self.size)) - shared.parts.keys()
            closed = {rank for rank in missing if self._handed_in(rank)}
            for rank in missing:
                if (posted := self._ranks.read(_key(pass_id, rank))) is not None:
                    shared.begun.add(rank)
                    if posted != _BEGUN:
                        shared.parts[rank] = posted if isinstance(posted, Part) else None
            if not shared.begun <= shared.expected:
                shared.expected = frozenset(range(self.size))
            is_over = is_old and not self.can_meet and not shared.under_way
            if is_over or missing <= {*shared.parts, *closed}:
                self._settle(pass_id, shared)

    def meet(self, everyones: Sequence[Parts]) -> None:
        """The ranks have exchanged their `own`, so no more is to come of these passes."""
        self._take(everyones)
        for pass_id in self.own:
            self._ranks.withdraw(_key(pass_id, self.rank))
        self.own = {}

    def hand_in(self) -> None:
        """This rank will run no more passes."""
        self._ranks.post(f"passes/{self.rank}", [self.own if self.rank else {}])

    def finish(self, *, patient: bool) -> None:
        """Settle every pass. Rank 0 has waited for the others to end, unless they had parted."""
        if self.rank:
            self.pending.clear()
            return
        seconds = _OPEN_SECONDS if patient and self._ranks.failure else 0
        self._wait(lambda: any(each.is_awaited for each in self.pending.values()), seconds)
        self._take([next(iter(self._handed_in(rank)), {}) for rank in range(self.size)])

    def take_settled(self) -> Iterator[SharedPass]:
        """The first passes, as far as they are settled. A later one may yet be recorded again."""
        for pass_id, shared in list(self.pending.items()):
            if not shared.is_settled:
                return
            yield self.pending.pop(pass_id)

    def _handed_in(self, rank: int) -> list[Parts]:
        return self._ranks.read(f"passes/{rank}") or []

    def _take(self, everyones: Sequence[Parts]) -> None:
        for rank, parts in enumerate(everyones if self._reads else ()):
            for pass_id, (step, part) in parts.items():
                # One of ours that is not pending has been recorded in full.
                if pass_id in self.pending or pass_id.number > self._numbers[pass_id[:2]]:
                    shared = self.pending.setdefault(pass_id, SharedPass(step, pass_id.name))
                    shared.parts.setdefault(rank, part)
        for pass_id, shared in self.pending.items():
            self._settle(pass_id, shared)

    def _settle(self, pass_id: PassId, shared: SharedPass) -> None:
        shared.is_settled = True
        self._last_ranks[pass_id.name, shared.is_sharded] = frozenset(shared.parts)

    def _wait(self, goes_on: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.poll()
        while self._reads and goes_on() and self._ranks.has_store and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self.poll()


def _key(pass_id: PassId, rank: int) -> str:
    return "/".join(map(str, ("pass", *pass_id, rank)))
