"""The frames of a view's media: an index, and shelves of previews.

A new preview goes on the emptiest shelf, and only that one is sent again. So the latest frames are
still the whole state, and a picture costs little more than its own bytes.
"""

import itertools
from time import thread_time

from nbmonitor.view import wire
from nbmonitor.view.media_history import MEDIA_BYTES, Item, MediaHistory

_SHELVES = 32
MEDIA_FRAMES = (*(f"shelf_{number}" for number in range(_SHELVES)), "media")

_BYTES_PER_SECOND = 50_000
# Previews get this share of the training thread's time, in turns of about this size.
_TIME_SHARE = 0.02
_TURN_SECONDS, _TURN_BYTES = 0.01, 100_000
# Shared, since a view that follows a file gets a new feed at a resume.
_NEW_KEYS = itertools.count()


class MediaFeed:
    """Brings one view up to date with as many previews as fit in `budget` bytes."""

    def __init__(self, media: MediaHistory, budget: int = MEDIA_BYTES) -> None:
        self._media = media
        self._budget = min(budget, MEDIA_BYTES)
        self._shelves: list[dict[Item, int]] = [{} for _ in range(_SHELVES)]
        self._keys: dict[Item, int] = {}
        self._shown: dict[str, list[Item]] = {}
        self._revision: int | None = 0
        self._rests_until = float("-inf")

    def frames(self, now: float, *, force: bool) -> dict[str, bytes]:
        """The frames that have changed, if they are due; with `force`, all that is missing."""
        if self._revision == self._media.revision or (now < self._rests_until and not force):
            return {}
        start = thread_time()
        wanted = self._media.spread(self._budget)
        waiting = self._waiting(wanted)
        taken = self._previewed(waiting, force=force)
        self._revision = self._media.revision if len(taken) == len(waiting) else None
        self._keys |= {item: next(_NEW_KEYS) for item in taken}
        self._shown = {name: self._to_show(name, items) for name, items in wanted.items()}
        self._keys = {item: self._keys[item] for items in self._shown.values() for item in items}
        frames = self._shelve(taken) | {"media": self._index()}
        seconds = sum(map(len, frames.values())) / _BYTES_PER_SECOND
        self._rests_until = now + max(seconds, (thread_time() - start) / _TIME_SHARE * (not force))
        return frames

    def _waiting(self, wanted: dict[str, list[Item]]) -> list[Item]:
        """Each name's latest first, and first of those the one that has waited longest."""

        def last_served(name: str) -> int:
            return max(map(self._keys.__getitem__, self._shown.get(name, ())), default=-1)

        turns = [wanted[name] for name in sorted(wanted, key=last_served)]
        ordered = [
            item for part in (slice(-1, None), slice(-1)) for of in turns for item in of[part]
        ]
        return [item for item in ordered if item not in self._keys]

    def _previewed(self, waiting: list[Item], *, force: bool) -> list[Item]:
        """Those for which this turn has room. The last goes too, or new ones could starve it."""
        start, size = thread_time(), 0
        taken: list[Item] = []
        for item in [*waiting[:1], *waiting[1:][-1:], *waiting[1:-1]]:
            is_spent = thread_time() - start > _TURN_SECONDS or size > _TURN_BYTES
            if is_spent and len(taken) > 1 and not force:
                break
            size += len(self._media.preview(item).data)
            taken.append(item)
        return taken

    def _to_show(self, name: str, wanted: list[Item]) -> list[Item]:
        """Until the latest item has its preview, the one that was shown last stays."""
        ready = [item for item in wanted if item in self._keys]
        if wanted and wanted[-1] not in self._keys:
            after = ready[-1].step if ready else float("-inf")
            ready += [item for item in self._shown.get(name, [])[-1:] if item.step > after]
        return ready

    def _shelve(self, items: list[Item]) -> dict[str, bytes]:
        """The shelves that change. What has left one stays in the page until that is next sent."""
        from nbmonitor.view.previews import pack_previews

        shelves = self._shelves = [
            {item: key for item, key in shelf.items() if item in self._keys}
            for shelf in self._shelves
        ]
        sizes, changed = [sum(item.size for item in shelf) for shelf in shelves], set()
        for item in items:
            number = sizes.index(min(sizes))
            shelves[number][item] = self._keys[item]
            sizes[number] += item.size
            changed.add(number)
        return {
            MEDIA_FRAMES[number]: pack_previews(
                {key: self._media.preview(item) for item, key in shelves[number].items()}
            )
            for number in changed
        }

    def _index(self) -> bytes:
        def moment(step: int, time: float) -> list[float | None]:
            return [step, round(time, 3) if abs(time) < float("inf") else None]

        return wire.pack(
            [
                {
                    "name": name,
                    "kind": track.kind,
                    "own": all(item.own_steps for item in track.items),
                    "count": track.count,
                    "ends": [moment(*end) for end in track.ends],
                    "items": [
                        [*moment(item.step, item.time), self._keys[item]]
                        for item in self._shown.get(name, ())
                    ],
                }
                for name, track in self._media.names.items()
            ]
        )
