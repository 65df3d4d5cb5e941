"""The logged pictures, sounds, texts and the like that a view holds: a spread of each name's."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nbmonitor import signals
from nbmonitor.records import Media
from nbmonitor.view.thinning import spread_evenly

if TYPE_CHECKING:
    from nbmonitor.store.reader import MediaIndex, RunReader
    from nbmonitor.view.previews import Preview

# For the previews of all names.
MEDIA_BYTES = 1_200_000
_MAX_ITEMS = 100
# Of each kind, so many names have previews. The rest are only listed.
_NAMES_OF_A_KIND = 60
MAX_NAMES = 5_000
# A preview's size, with few names and with many. What plays gets several times as much.
_LARGEST, _SMALLEST = 48_000, 8_000
_FACTORS = {"audio": 3.0, "video": 3.0, "text": 0.25, "table": 0.25}
# However small, an item counts as this much, which bounds their number.
_LEAST_WEIGHT = 2_000
# Of records that still wait for their previews.
_HELD_BYTES = 32_000_000


@dataclass(eq=False)
class Item:
    """One step's value. It holds the record, or a way to read it, until its preview is `made`."""

    step: int
    time: float
    kind: str
    source: Media | Callable[[], Media] | None
    # The preview's size, or a guess at it.
    size: int
    # Of an item in a file, this is known once it has been read.
    own_steps: bool = True
    made: Preview | None = None

    def preview(self, limit: int) -> Preview:
        from nbmonitor.view.previews import failure, preview

        if self.made is None:
            try:
                record = self.source() if callable(self.source) else self.source
                assert record is not None
                self.own_steps = record.own_steps
                self.made = preview(record, limit)
            # One bad item must cost the view nothing else.
            except Exception as error:
                if signals.is_interrupt(error):
                    raise
                self.made = failure(error)
            self.source, self.size = None, self.made.size
        return self.made


@dataclass(eq=False)
class Track:
    """One name's items. `count` is of the steps that have one, if that is known."""

    kind: str
    has_previews: bool
    # The step and time at each end.
    ends: list[tuple[int, float]] = field(default_factory=list)
    count: int | None = 0
    items: list[Item] = field(default_factory=list)

    def take(self, items: list[Item], count: int) -> None:
        """Take some of `count` new steps: the first, the last, and all that replace kept ones."""
        is_complete = self.count == len(self.items)
        steps = {item.step for item in items}
        replaced = sum(item.step in steps for item in self.items)
        follows = not self.ends or items[0].step > self.ends[-1][0]
        if self.count is not None:
            self.count = self.count + count - replaced
            self.count = self.count if is_complete or follows or replaced == count else None
        ends = dict([*self.ends, *((item.step, item.time) for item in (items[0], items[-1]))])
        self.ends = [(step, ends[step]) for step in sorted({min(ends), max(ends)})]
        if self.has_previews:
            self.items = [item for item in self.items if item.step not in steps]
            for item in items:
                bisect.insort(self.items, item, key=lambda each: each.step)
            while len(self.items) > _MAX_ITEMS:
                del self.items[_least_missed(self.items)]


class MediaHistory:
    """Its memory does not grow with the run. A preview is made only when a view wants it."""

    def __init__(self) -> None:
        self.names: dict[str, Track] = {}
        self.revision = 0
        self.highest_step: int | None = None
        self._previewed: dict[str, Track] = {}
        self._kinds: Counter[str] = Counter()
        self._rows_read = 0

    def add(self, record: Media) -> None:
        item = Item(
            record.step, record.time, record.kind, record, len(record.data), record.own_steps
        )
        self._take(record.name, [item], 1)
        self._fit()
        self._let_go()

    def catch_up(self, reader: RunReader) -> None:
        """Take the items that the file has gained, without reading any."""
        if reader.media_count() == self._rows_read:
            return
        indexes = reader.media_index(self._rows_read)
        for name, index in indexes.items():
            self._rows_read = max(self._rows_read, int(index.rows.max()) + 1)
            kept = [item.step for item in self.names[name].items] if name in self.names else []
            is_drawn = self._has_previews(name, str(index.kinds[-1]))
            chosen = spread_evenly(index.steps, _MAX_ITEMS if is_drawn else 2)
            chosen = np.union1d(chosen, np.flatnonzero(np.isin(index.steps, kept)))
            items = stored_items(reader, index, chosen.tolist())
            self._take(name, items, len(index.steps))
        self._fit()

    def preview(self, item: Item) -> Preview:
        return item.preview(self._limit(item.kind))

    def spread(self, budget: int) -> dict[str, list[Item]]:
        """The kept items by name, or fewer if that is needed for about `budget` bytes."""
        return _fitted({name: track.items for name, track in self._previewed.items()}, budget)

    def latest_picture(self) -> tuple[str, int, bytes] | None:
        """The name, step and preview of the first name's last image."""
        for name, track in self._previewed.items():
            if (
                track.kind == "image"
                and track.items
                and (data := self.preview(track.items[-1]).data)
            ):
                return name, track.items[-1].step, data
        return None

    def _has_previews(self, name: str, kind: str) -> bool:
        known = self.names.get(name)
        return known.has_previews if known else self._kinds[kind] < _NAMES_OF_A_KIND

    def _take(self, name: str, items: list[Item], count: int) -> None:
        last = items[-1]
        if name not in self.names:
            if len(self.names) >= MAX_NAMES:
                return
            self.names[name] = Track(last.kind, self._has_previews(name, last.kind))
            if self.names[name].has_previews:
                self._previewed[name] = self.names[name]
                self._kinds[last.kind] += 1
        for item in items:
            item.size = min(item.size, self._limit(item.kind))
        self.names[name].take(items, count)
        known = self.highest_step
        self.highest_step = last.step if known is None else max(last.step, known)
        self.revision += 1

    def _limit(self, kind: str) -> int:
        """Each name that is large by nature has room for a few previews."""
        large = sum(self._kinds[each] * _FACTORS.get(each, 1) for each in ("image", *_FACTORS))
        share = min(max(MEDIA_BYTES / (3 * large or 1), _SMALLEST), _LARGEST)
        return int(share * _FACTORS.get(kind, 1))

    def _fit(self) -> None:
        for name, items in self.spread(MEDIA_BYTES).items():
            self._previewed[name].items = items

    def _let_go(self) -> None:
        """Where large records come faster than previews are made, keep fewer of them."""
        held = [
            (len(item.source.data), track, item)
            for track in self._previewed.values()
            for item in track.items[1:-1]
            if isinstance(item.source, Media)
        ]
        if sum(size for size, _, _ in held) > _HELD_BYTES:
            _, track, _ = max(held, key=lambda each: each[0])
            waiting = [track.items[0], *(item for _, of, item in held if of is track)]
            track.items.remove(waiting[_least_missed([*waiting, track.items[-1]])])


def stored_items(reader: RunReader, index: MediaIndex, places: Iterable[int]) -> list[Item]:
    """The items at these places of an index, which are read when their previews are wanted."""

    def read(row: int) -> Media:
        return reader.media([row])[0]

    return [
        Item(
            int(index.steps[at]),
            float(index.times[at]),
            str(index.kinds[at]),
            partial(read, int(index.rows[at])),
            int(index.sizes[at]),
        )
        for at in places
    ]


def _weight(item: Item) -> int:
    return max(item.size, _LEAST_WEIGHT)


def _fitted(items: Mapping[str, list[Item]], budget: int) -> dict[str, list[Item]]:
    """The heaviest name gives way first, but none loses its latest while another has more."""
    kept = {name: list(each) for name, each in items.items()}
    weights = {name: sum(map(_weight, each)) for name, each in kept.items()}
    while sum(weights.values()) > budget:
        name = max(weights, key=lambda each: (len(kept[each]) > 1, weights[each]))
        weights[name] -= _weight(kept[name].pop(_least_missed(kept[name])))
    return kept


def _least_missed(items: list[Item]) -> int:
    """The place of the item that leaves the smallest gap. The first goes last but for the last."""

    def loss(at: int) -> float:
        return (items[at + 1].step - items[at - 1].step) * (1.5 if items[at].made else 1)

    return min(range(1, len(items) - 1), key=loss, default=0)
