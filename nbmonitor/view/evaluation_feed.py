"""The frames of a view's passes: an index, and shelves of parts."""

from time import thread_time

from nbmonitor.view import wire
from nbmonitor.view.evaluation_history import SPREAD_BYTES, EvaluationHistory, Part, Subject
from nbmonitor.view.shelves import Shelves, new_keys

_SHELVES = tuple(f"passes_{number}" for number in range(24))
PASS_FRAMES = (*_SHELVES, "passes")
# Of passes other than the latest and the best, in the copy that a notebook saves.
SAVED_BYTES = 80_000

_BYTES_PER_SECOND = 20_000
# Parts get this share of the training thread's time. Those that do not lead wait for such a turn.
_TIME_SHARE = 0.01
_TURN_SECONDS, _TURN_BYTES = 0.005, 20_000
# A quiet time saves up this much for a burst.
_SAVED_SECONDS = 5.0


class EvaluationFeed:
    """Brings one view up to date with the leading parts, and `budget` bytes of others."""

    def __init__(self, history: EvaluationHistory, budget: int = SPREAD_BYTES) -> None:
        self._history, self._budget = history, budget
        self._shelves = Shelves(_SHELVES, _pack_shelf)
        self._keys: dict[Part, int] = {}
        self._revision: int | None = 0
        self._rests_until = float("-inf")

    def frames(self, now: float, *, force: bool) -> dict[str, bytes]:
        """The frames that have changed, if they are due; with `force`, all that is missing."""
        history = self._history
        if self._revision == history.revision or (now < self._rests_until and not force):
            return {}
        start = thread_time()
        taken, is_all = self._made(force=force)
        self._revision = history.revision if is_all else None
        # Parts may be larger than was guessed, so they are fitted again.
        ready = self._keys | new_keys(taken)
        shown = {
            subject: [part for part in parts if part in ready]
            for subject, parts in history.spread(self._budget).items()
        }
        self._keys = {part: ready[part] for parts in shown.values() for part in parts}
        frames = self._shelves.put([part for part in taken if part in self._keys], self._keys)
        frames["passes"] = self._index(shown)
        rest = sum(map(len, frames.values())) / _BYTES_PER_SECOND
        rest = 0 if force else max(rest, (thread_time() - start) / _TIME_SHARE)
        self._rests_until = max(self._rests_until, now - _SAVED_SECONDS) + rest
        return frames

    def _made(self, *, force: bool) -> tuple[list[Part], bool]:
        """The new parts for which this turn has room, and whether those are all."""
        history, leading = self._history, self._history.leading()
        waiting = [
            (history.tracks[subject], part)
            for subject, parts in history.spread(self._budget).items()
            for part in parts
            if part not in self._keys
        ]
        taken = [part for track, part in waiting if part in leading and history.make(track, part)]
        start, size = thread_time(), 0
        for track, part in sorted(waiting, key=lambda each: each[1].size):
            has_room = size < _TURN_BYTES and (not size or thread_time() - start < _TURN_SECONDS)
            if part not in leading and (force or has_room):
                size += len(history.make(track, part))
                taken.append(part)
        return taken, len(taken) == len(waiting)

    def _index(self, shown: dict[Subject, list[Part]]) -> bytes:
        history = self._history
        return wire.pack(
            [
                {
                    **subject._asdict(),
                    "count": history.tracks[subject].count,
                    "last": history.tracks[subject].parts[-1].step,
                    "parts": [[part.step, self._keys[part]] for part in parts],
                }
                for subject, parts in shown.items()
            ]
        )


def _pack_shelf(parts: dict[int, Part]) -> bytes:
    return wire.nest(None, {str(key): part.made or b"" for key, part in parts.items()})
