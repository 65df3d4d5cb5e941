"""One example's part of a batch's metadata, which is in JSON types."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_CHARACTERS = 2_000


class BatchMetadata(NamedTuple):
    """That of `size` examples, from position `start` in their pass."""

    start: int
    size: int
    value: Any

    def entry(self, position: int) -> Any:
        """An example's item of each list that has one for every example, with all the rest."""
        entry = self._entry(self.value, position - self.start)
        if len(text := json.dumps(entry, ensure_ascii=False)) > _MOST_CHARACTERS:
            return f"{text[:_MOST_CHARACTERS]}..."
        return entry

    def names(self) -> NDArray[np.uint64] | None:
        """A hash of what each example has for itself, if it has anything."""
        if not (columns := [[self.value]] if self.size == 1 else [*self._columns(self.value)]):
            return None
        texts = (ascii(row).encode() for row in zip(*columns, strict=True))
        digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
        return np.frombuffer(digests, "<u8")

    def _entry(self, value: Any, index: int) -> Any:
        if isinstance(value, dict):
            return {key: self._entry(item, index) for key, item in value.items()}
        if not isinstance(value, list):
            return value
        if self._is_column(value):
            return value[index]
        return [self._entry(item, index) for item in value]

    def _columns(self, value: Any) -> Iterator[list[Any]]:
        if isinstance(value, list) and self._is_column(value):
            yield value
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from self._columns(item)

    def _is_column(self, value: list[Any]) -> bool:
        """A loader makes fields of an example's tuple, and there may be as many as examples."""
        fields = (isinstance(item, list) and len(item) == self.size for item in value)
        return len(value) == self.size and not all(fields)
