"""A logged value on its way to the file: first a copy, and then bytes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nbmonitor.records import MediaKind


class Encoded(NamedTuple):
    """What a `Media` record holds of its value."""

    kind: MediaKind
    data: bytes
    details: Mapping[str, Any]


class Captured(NamedTuple):
    """A copy that takes about `size` bytes. Another thread will call `encode`."""

    size: int
    encode: Callable[[], Encoded]
