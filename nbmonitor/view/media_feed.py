"""The frames of a view's media: an index, and shelves of previews."""

from time import thread_time

from nbmonitor.view import wire
from nbmonitor.view.media_history import MEDIA_BYTES, Item, MediaHistory
from nbmonitor.view.shelves import SMALL_BYTES, Shelves, new_keys

_SHELVES = tuple(f"shelf_{number}" for number in range(32))
MEDIA_FRAMES = (*_SHELVES, "media")

_BYTES_PER_SECOND = 50_000
# Previews get this share of the training thread's time, in turns of about this size.
_TIME_SHARE = 0.02
_TURN_SECONDS, _TURN_BYTES = 0.01, 100_000
# When all is wanted at once, earlier items are left out after this long.
_FORCED_SECONDS = 2.0
# A quiet time saves up this much for a burst.
_SAVED_SECONDS = 5.0


class MediaFeed:
    """Brings one view up to date with as many previews as fit in `budget` bytes."""

    def __init__(self, media: MediaHistory, budget: int = MEDIA_BYTES) -> None:
        self._media = media
        self._budget = min(budget, MEDIA_BYTES)
        self._shelves = Shelves(_SHELVES, self._pack_shelf)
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
        latest, earlier = self._waiting(wanted)
        taken = self._previewed(latest, earlier, force=force)
        self._revision = self._media.revision if len(taken) == len(latest + earlier) else None
        self._keys |= new_keys(taken)
        self._shown = {name: self._to_show(name, items) for name, items in wanted.items()}
        self._keys = {item: self._keys[item] for items in self._shown.values() for item in items}
        frames = self._shelves.put(taken, self._keys) | {"media": self._index()}
        rest = sum(map(len, frames.values())) / _BYTES_PER_SECOND
        rest = 0 if force else max(rest, (thread_time() - start) / _TIME_SHARE)
        self._rests_until = max(self._rests_until, now - _SAVED_SECONDS) + rest
        return frames

    def _waiting(self, wanted: dict[str, list[Item]]) -> tuple[list[Item], list[Item]]:
        """The names' latest items and their earlier ones, first those that have waited longest."""

        def last_served(name: str) -> int:
            return max(map(self._keys.__getitem__, self._shown.get(name, ())), default=-1)

        turns = [wanted[name] for name in sorted(wanted, key=last_served)]
        latest = [item for items in turns for item in items[-1:] if item not in self._keys]
        return latest, [item for items in turns for item in items[:-1] if item not in self._keys]

    def _previewed(self, latest: list[Item], earlier: list[Item], *, force: bool) -> list[Item]:
        """Those for which this turn has room: at least one of each list, lest either starve."""
        start, size = thread_time(), 0
        seconds, room = (_FORCED_SECONDS, self._budget) if force else (_TURN_SECONDS, _TURN_BYTES)
        taken = []
        for items in (latest, earlier):
            for place, item in enumerate(items):
                is_spent = thread_time() - start > seconds or size > room
                is_free = item.made and force
                # Small previews never wait behind large ones.
                is_owed = items is latest and (force or (item.size <= SMALL_BYTES and size < room))
                if not place or not is_spent or is_free or is_owed:
                    size += self._media.preview(item).size
                    taken.append(item)
        return taken

    def _to_show(self, name: str, wanted: list[Item]) -> list[Item]:
        """Until the latest item has its preview, the one that was shown last stays."""
        ready = [item for item in wanted if item in self._keys]
        if wanted and wanted[-1] not in self._keys:
            after = ready[-1].step if ready else float("-inf")
            ready += [item for item in self._shown.get(name, [])[-1:] if item.step > after]
        return ready

    def _pack_shelf(self, items: dict[int, Item]) -> bytes:
        from nbmonitor.view.previews import pack_previews

        return pack_previews({key: self._media.preview(item) for key, item in items.items()})

    def _index(self) -> bytes:
        def moment(step: int, time: float, own: bool) -> list[float | None]:
            return [step, round(time, 3) if own and abs(time) < float("inf") else None]

        tracks = []
        for name, track in self._media.names.items():
            own, shown = all(item.own_steps for item in track.items), self._shown.get(name, ())
            about = {"name": name, "kind": track.kind, "own": own, "count": track.count}
            ends = [moment(step, time, own) for step, time in track.ends]
            items = [[*moment(item.step, item.time, own), self._keys[item]] for item in shown]
            tracks.append(about | {"ends": ends, "items": items})
        return wire.pack(tracks)
