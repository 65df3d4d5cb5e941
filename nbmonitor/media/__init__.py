"""Logged values that are not numbers: copying, encoding and decoding them, without torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nbmonitor.errors import RunFileError
from nbmonitor.media import limits
from nbmonitor.media.arrays import Arrays, capture_arrays, decode_arrays, encode_arrays
from nbmonitor.media.audio import Audio, decode_audio, describe_audio
from nbmonitor.media.copies import is_instance, is_tensor
from nbmonitor.media.encoded import Captured, Encoded
from nbmonitor.media.histogram import Histogram, decode_histogram, encode_histogram
from nbmonitor.media.image import Image, decode_image, describe_image, is_picture
from nbmonitor.media.limits import LimitError
from nbmonitor.media.value import Value
from nbmonitor.media.video import Video, decode_video, describe_video
from nbmonitor.records import Media, MediaKind

__all__ = [
    "Arrays",
    "Audio",
    "Captured",
    "Encoded",
    "Histogram",
    "Image",
    "LimitError",
    "Video",
    "capture",
    "decode",
    "describe",
    "encode_arrays",
    "encode_histogram",
    "encode_table",
]

_PLAIN = frozenset({float, int, bool, dict})


def capture(value: object) -> Captured | None:
    """A copy of `value`, or None if it is no kind of media. A wrong one raises."""
    if type(value) in _PLAIN or is_tensor(value):
        return None
    if isinstance(value, Value):
        return value.captured()
    if isinstance(value, str):
        limits.check("The text", len(value), limits.MAX_CHARACTERS, "characters", "Log a part.")
        return Captured(len(value), partial(_encode_text, value))
    if isinstance(value, Arrays):
        return capture_arrays(value)
    if isinstance(value, list | tuple):
        if value and is_picture(value[0]):
            return Image(value).captured()
        if value and isinstance(value[0], Value):
            kind = type(value[0]).__name__
            raise TypeError(f"Only images can be logged as a list. Give each {kind} its own name.")
        return None
    if is_picture(value):
        return Image(value).captured()
    if is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series"):
        from nbmonitor.media.table import capture_table

        return capture_table(value)
    return None


def encode_table(frame: Any) -> Encoded:
    """A DataFrame as a record's JSON."""
    from nbmonitor.media.table import capture_table

    return capture_table(frame).encode()


def describe(kind: MediaKind, data: bytes) -> Encoded:
    """The bytes of an image, a video or a sound as a record, checked from their headers alone.

    Raises `ValueError`, which is a `LimitError` if they are too large.
    """
    reader = {"image": describe_image, "video": describe_video, "audio": describe_audio}[kind]
    try:
        return reader(data)
    except ValueError:
        raise
    except Exception as error:  # Pillow raises many kinds.
        raise ValueError(f"The {kind} is damaged: {error}") from error


def decode(record: Media) -> Any:
    """The value that was logged. Raises `RunFileError` if it is damaged or beyond a limit."""
    try:
        limits.check_bytes("The record", len(record.data))
        if record.kind not in _DECODERS:
            raise ValueError("This version of nbmonitor does not know that kind.")
        return _DECODERS[record.kind](record)
    except Exception as error:  # Pillow, zipfile and pandas raise many kinds.
        reason = error if isinstance(error, ValueError) else f"It is damaged ({error!r})."
        what = f"The {record.kind} {record.name!r} at step {record.step}"
        raise RunFileError(f"{what} cannot be read. {reason}") from error


def _encode_text(text: str) -> Encoded:
    return Encoded("text", text.encode(errors="backslashreplace"), {})


def _decode_table(record: Media) -> Any:
    from nbmonitor.media.table import decode_table

    return decode_table(record)


_DECODERS: dict[str, Callable[[Media], Any]] = {
    "image": decode_image,
    "video": decode_video,
    "audio": decode_audio,
    "text": lambda record: record.data.decode(errors="replace"),
    "table": _decode_table,
    "histogram": decode_histogram,
    "arrays": decode_arrays,
}
