"""Each example's own part of a batch's metadata."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_CHARACTERS, _MOST_DEPTH = 2_000, 8


class _Column(list[Any]):
    """It has an item for each example."""


class BatchMetadata(NamedTuple):
    """That of `size` examples, from position `start` in their pass, as `by_example` gives it."""

    start: int
    size: int
    value: Any

    def entry(self, position: int) -> Any:
        """An example's item of each column, with all the rest."""
        entry = _entry(self.value, position - self.start)
        if len(text := json.dumps(entry, ensure_ascii=False)) > _MOST_CHARACTERS:
            return f"{text[:_MOST_CHARACTERS]}..."
        return entry

    def names(self) -> NDArray[np.uint64] | None:
        """A hash of what each example has for itself, if it has anything."""
        if not (columns := [*_columns(self.value)] or [[self.value]] * (self.size == 1)):
            return None
        texts = (ascii(row).encode() for row in zip(*columns, strict=True))
        digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
        return np.frombuffer(digests, "<u8")


def by_example(value: Any, size: int, plain: Callable[[Any], Any], depth: int = 0) -> Any:
    """What `plain` makes of it in JSON types, with the columns of `size` examples marked."""
    if depth > _MOST_DEPTH:
        return plain(value)
    if dataclasses.is_dataclass(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping) or hasattr(type(value), "itertuples"):
        return {str(key): by_example(item, size, plain, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and _has_fields(value, size):
        return [by_example(item, size, plain, depth + 1) for item in value]
    found = plain([*value] if isinstance(value, range) and len(value) == size else value)
    return _Column(found) if isinstance(found, list) and len(found) == size else found


def _has_fields(value: list[Any] | tuple[Any, ...], size: int) -> bool:
    """Whether it is a tuple of columns, as a loader makes of its examples' tuples."""
    if len(value) != size:
        return len(value) < 100

    def is_column(item: Any) -> bool:
        is_texts = isinstance(item, tuple) and all(isinstance(each, str) for each in item)
        return len(item) == size if is_texts else tuple(getattr(item, "shape", ()))[:1] == (size,)

    return all(map(is_column, value))


def _entry(value: Any, index: int) -> Any:
    if isinstance(value, _Column):
        return value[index]
    if isinstance(value, dict):
        return {key: _entry(item, index) for key, item in value.items()}
    return [_entry(item, index) for item in value] if isinstance(value, list) else value


def _columns(value: Any) -> Iterator[list[Any]]:
    if isinstance(value, _Column):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _columns(item)
