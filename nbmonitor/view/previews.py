"""A logged item in the form that the page shows, within a size. js/src/data/media.ts reads it."""

from __future__ import annotations

import io
import json
import math
import wave
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbmonitor import signals
from nbmonitor.json_values import to_json
from nbmonitor.media import decode, describe, image_files
from nbmonitor.records import Media
from nbmonitor.view import wire

if TYPE_CHECKING:
    from PIL.Image import Image

# The most that the kernel sends of one item.
WHOLE_BYTES = 16_000_000

_MAX_CAPTION = 600
_MAX_CHARACTERS = 200_000
_MAX_ROWS, _MAX_COLUMNS, _MAX_CELL = 1_000, 50, 500
_MAX_BINS = 128
_MAX_ARRAYS = 12
_MAX_FRAMES = 24
# Of a video, this many pixels are decoded at most.
_VIDEO_PIXELS = 20_000_000
_LEAST_SAMPLE_RATE = 11_025
_DEFAULT_MILLISECONDS = 100


class Preview(NamedTuple):
    """`about` is JSON. Under "reduced" it says what the preview lacks, if it is not all."""

    about: Mapping[str, Any]
    data: bytes = b""

    @property
    def size(self) -> int:
        return len(self.data) + len(json.dumps(self.about))


def preview(record: Media, limit: int) -> Preview:
    """The item in about `limit` bytes at most. One that is damaged raises."""
    with signals.deferred():  # Pillow and pandas import their parts as they go.
        about, data = _MAKERS.get(record.kind, _unknown)(record, limit)
    caption = record.details.get("caption", record.details.get("captions"))
    if caption is not None:
        text = " · ".join(map(str, caption)) if isinstance(caption, list) else str(caption)
        about = {**about, "caption": _cut(text, max(_MAX_CAPTION, limit // 100))}
    return Preview({"kind": record.kind, **about}, data)


def failure(error: Exception) -> Preview:
    return Preview({"kind": "error", "text": _cut(str(error) or repr(error), _MAX_CAPTION)})


def pack_previews(previews: Mapping[int, Preview]) -> bytes:
    data = {str(key): np.frombuffer(each.data, np.uint8) for key, each in previews.items()}
    return wire.pack({str(key): each.about for key, each in previews.items()}, data)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _image(record: Media, limit: int) -> Preview:
    image = image_files.open_image(record.data)
    about = {"width": image.width, "height": image.height}
    if len(record.data) <= limit:
        return Preview(about | {"type": image.get_format_mimetype()}, record.data)
    # A sample takes about two bits a pixel.
    data, media_type = _compressed([_shrunk(image, 4 * limit)], 0, limit)
    return Preview(about | {"type": media_type, "reduced": "compressed"}, data)


def _video(record: Media, limit: int) -> Preview:
    details = describe("video", record.data).details
    count, about = details["frames"], {"width": details["width"], "height": details["height"]}
    image = image_files.open_image(record.data)
    if len(record.data) <= limit:
        return Preview(about | {"type": image.get_format_mimetype()}, record.data)
    read = min(count, max(_VIDEO_PIXELS // (image.width * image.height), 2))
    stride, frames, milliseconds = math.ceil(read / _MAX_FRAMES), [], 0.0
    for index in range(read):
        image.seek(index)
        milliseconds += image.info.get("duration") or _DEFAULT_MILLISECONDS
        if index % stride == 0:
            frames.append(_shrunk(image, 8 * limit * stride / read))
    data, media_type = _compressed(frames, milliseconds / len(frames), limit)
    reduced = "compressed" if read == count else f"the first {read:,} of {count:,} frames"
    return Preview(about | {"type": media_type, "reduced": reduced}, data)


def _shrunk(image: Image, pixels: float) -> Image:
    """A copy with at most about so many pixels."""
    from PIL.Image import Resampling

    image = image_files.plain_mode(image)
    if image.mode.startswith("I"):
        image = image_files.to_pil((np.asarray(image) >> 8).astype(np.uint8)[..., None])
    # WebP holds no longer side.
    scale = min(1, math.sqrt(pixels / (image.width * image.height)), 16_000 / max(image.size))
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, Resampling.BOX)


def _compressed(frames: list[Image], milliseconds: float, limit: int) -> tuple[bytes, str]:
    """A still or animated file within `limit`, and its media type."""
    from PIL import features

    clear = frames[0].mode.endswith("A")
    form = "WEBP" if features.check("webp") else "GIF"
    form = "JPEG" if len(frames) == 1 and not clear else form
    options: dict[str, Any] = {"quality": 75, "method": 0}
    while True:
        if len(frames) > 1:
            options |= {"save_all": True, "append_images": frames[1:], "loop": 0}
            options["duration"] = max(round(milliseconds), 20)
        file = io.BytesIO()
        frames[0].save(file, form, **options)
        pixels = frames[0].width * frames[0].height
        if file.tell() <= limit or pixels <= 64:
            return file.getvalue(), f"image/{form.lower()}"
        frames = [_shrunk(frame, 0.8 * pixels * limit / file.tell()) for frame in frames]


def _audio(record: Media, limit: int) -> Preview:
    details = describe("audio", record.data).details
    rate, seconds = details["sample_rate"], details["seconds"]
    about = {"type": "audio/wav", "seconds": seconds}
    if len(record.data) <= limit:
        return Preview(about, record.data)
    # Each sample is the mean of the channels over a few of the original's.
    merged = next(n for n in range(max(rate // _LEAST_SAMPLE_RATE, 1), 0, -1) if rate % n == 0)
    samples = decode(record).samples
    length = min(len(samples) // merged, limit // 2)
    mono = samples[: length * merged].reshape(length, -1).mean(axis=1)
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, rate // merged, length, "NONE", ""))
        sound.writeframes((mono * 32_767).astype("<i2").tobytes())
    is_cut = length < len(samples) // merged
    reduced = f"the first {length * merged / rate:.1f} s" if is_cut else "compressed"
    return Preview(about | {"reduced": reduced}, file.getvalue())


def _text(record: Media, limit: int) -> Preview:
    about: dict[str, Any] = {"type": "text/plain"}
    if len(record.data) <= min(limit, _MAX_CHARACTERS):
        return Preview(about, record.data)
    start = record.data[: min(limit, _MAX_CHARACTERS)].decode(errors="ignore")
    whole = len(record.data.decode(errors="replace"))
    about["reduced"] = f"the first {len(start):,} of {whole:,} characters"
    return Preview(about, start.encode())


def _table(record: Media, limit: int) -> Preview:
    frame = decode(record)
    part = frame.iloc[:_MAX_ROWS, :_MAX_COLUMNS]
    # An index that only counts the rows says nothing.
    indexed = list(part.index) != list(range(len(part)))
    heads = [part.index.name or "", *part.columns][not indexed :]
    longest = max(min(_MAX_CELL, limit // (4 * len(heads) + 1)), limit // 400)
    rows: list[list[str]] = []
    is_cut = False
    for cells in (heads, *part.itertuples(index=indexed, name=None)):
        texts = [str(cell) for cell in cells]
        row = [_cut(text, longest) for text in texts]
        limit -= len(json.dumps(row))
        if limit < 0 and len(rows) > 1:
            break
        rows.append(row)
        is_cut |= row != texts
    numeric = [False] * indexed + [dtype.kind in "iuf" for dtype in part.dtypes]
    about = {"rows": rows, "numeric": numeric, "shape": list(frame.shape)}
    if (len(rows) - 1, part.shape[1]) != frame.shape:
        about["reduced"] = f"the first {len(rows) - 1:,} × {part.shape[1]:,}"  # noqa: RUF001
    elif is_cut:
        about["reduced"] = "long cells cut"
    return Preview(about)


def _histogram(record: Media, limit: int) -> Preview:
    histogram = decode(record)
    edges, counts = histogram.edges.astype(float), histogram.counts.astype(float)
    widths = np.diff(edges / 2)
    exact = len(counts) <= max(_MAX_BINS, limit // 4_000) and bool(
        np.allclose(widths, widths[0], rtol=1e-3, atol=0)
    )
    if not exact:
        edges, counts = _in_equal_bins(edges, counts)
    about = {"low": float(edges[0]), "high": float(edges[-1]), "exact": exact}
    rounded = [int(count) if count.is_integer() else count for count in counts.tolist()]
    return Preview(about | {"counts": rounded, "non_finite": histogram.non_finite})


def _in_equal_bins(edges: wire.Array, counts: wire.Array) -> tuple[wire.Array, wire.Array]:
    """Bars of unequal width would mislead. Each bin's count is taken as spread evenly over it."""
    filled = np.flatnonzero(counts)
    low, high = edges[[filled[0], filled[-1] + 1] if len(filled) else [0, -1]]
    equal = 2 * np.linspace(low / 2, high / 2, _MAX_BINS // 2 + 1)
    below = np.interp(equal / 2, edges / 2, np.append(0, counts.cumsum()))
    below[0], below[-1] = 0, counts.sum()
    return equal, np.array([float(f"{count:.4g}") for count in np.diff(below)])


def _arrays(record: Media, _limit: int) -> Preview:
    shapes = list(dict(record.details.get("shapes") or {}).items())
    shown = [[_cut(str(name), 60), list(shape)[:32]] for name, shape in shapes[:_MAX_ARRAYS]]
    return Preview({"shapes": to_json(shown), "count": len(shapes)})


def _unknown(record: Media, _limit: int) -> Preview:
    raise ValueError(f"This version of nbmonitor cannot show the kind {record.kind!r}.")


_MAKERS: Mapping[str, Callable[[Media, int], Preview]] = {
    "image": _image,
    "video": _video,
    "audio": _audio,
    "text": _text,
    "table": _table,
    "histogram": _histogram,
    "arrays": _arrays,
}
