"""Logged values that are not numbers: copying, encoding and decoding them, without torch."""

from nbmonitor.media.encoded import Captured, Encoded
from nbmonitor.records import Media

__all__ = ["Captured", "Encoded", "capture", "decode"]


def capture(value: object) -> Captured | None:
    """A copy of `value`, or None if it is no kind of media. A wrong one raises."""
    if isinstance(value, str):
        return Captured(len(value), lambda: Encoded("text", value.encode(), {}))
    return None


def decode(record: Media) -> object:
    """The value that was logged."""
    return record.data.decode()
