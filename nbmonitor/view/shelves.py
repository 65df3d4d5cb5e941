"""Frames that share many items, so that a new item does not send the others again."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

# Small items share a shelf.
SMALL_BYTES = 12_000
# Shared, since a view that follows a file gets a new feed at a resume.
_NEW_KEYS = itertools.count()


class _Sized(Protocol):
    size: int


Item = TypeVar("Item", bound=_Sized)


def new_keys(items: Iterable[Item]) -> dict[Item, int]:
    """Numbers that no other item in this process has."""
    return {item: next(_NEW_KEYS) for item in items}


class Shelves(Generic[Item]):
    """A new item goes on the emptiest shelf, and only that one is sent again.

    So the latest frames are still the whole state, and an item costs little more than its bytes.
    """

    def __init__(self, names: Sequence[str], pack: Callable[[dict[int, Item]], bytes]) -> None:
        self._shelves: dict[str, dict[int, Item]] = {name: {} for name in names}
        self._pack = pack

    def put(self, items: Iterable[Item], keys: Mapping[Item, int]) -> dict[str, bytes]:
        """The shelves that change. An item without a key stays in the page until its shelf does."""
        shelves = self._shelves = {
            name: {key: item for key, item in shelf.items() if keys.get(item) == key}
            for name, shelf in self._shelves.items()
        }
        sizes = {name: sum(item.size for item in shelf.values()) for name, shelf in shelves.items()}
        name, added, changed = "", 0, set()
        for item in sorted(items, key=lambda item: item.size):
            if not name or added + item.size > SMALL_BYTES:
                name, added = min(sizes, key=sizes.__getitem__), 0
            added += item.size
            shelves[name][keys[item]] = item
            sizes[name] += item.size
            changed.add(name)
        return {name: self._pack(shelves[name]) for name in changed}
