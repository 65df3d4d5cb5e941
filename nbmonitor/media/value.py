"""What `Image`, `Audio`, `Video` and `Histogram` share."""

import base64
from collections.abc import Callable
from functools import partial
from typing import Any

from nbmonitor.media import limits
from nbmonitor.media.encoded import Captured, Encoded


class Value:
    """A copy, taken at once. Making one never raises, since that happens inside the user's loop."""

    def __init__(self, copy: Callable[[], Captured]) -> None:
        self._copy: Captured | Exception
        try:
            self._copy = copy()
        except Exception as error:
            self._copy = error

    def captured(self) -> Captured:
        """The copy. Raises what was wrong with the data."""
        if isinstance(self._copy, Exception):
            raise self._copy
        return self._copy


def ready(encoded: Encoded) -> Captured:
    """A value that needs no more work."""
    return Captured(len(encoded.data), partial(Encoded, *encoded))


def caption_details(caption: Any, count: int | None = None) -> dict[str, Any]:
    """The details for one caption, or for a list with one for each of `count` images."""
    if caption is None:
        return {}
    if hasattr(caption, "tolist"):
        caption = caption.tolist()
    details: dict[str, Any]
    if isinstance(caption, list | tuple | range):
        if count is not None and len(caption) != count:
            raise ValueError(
                f"There are {len(caption)} captions for {count} images. "
                "Give one string, or a list with one for each image."
            )
        texts = [_text(each) for each in caption]
        details = {"captions": texts}
    else:
        texts = [_text(caption)]
        details = {"caption": texts[0]}
    length = sum(map(len, texts))
    limits.check("The caption", length, limits.MAX_CAPTION_CHARACTERS, "characters", "Shorten it.")
    return details


def data_url(media_type: str, data: bytes) -> str:
    """An address that holds `data`, for a notebook's output."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _text(caption: Any) -> str:
    # A label is often a tensor of one number.
    plain = caption.tolist() if hasattr(caption, "tolist") else caption
    return "" if plain is None else str(plain).encode(errors="backslashreplace").decode()
