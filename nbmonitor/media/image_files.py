"""The bytes of still and animated images."""

import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from nbmonitor import signals
from nbmonitor.media import limits
from nbmonitor.media.copies import Array

if TYPE_CHECKING:
    import PIL.Image

_FORMATS = ("PNG", "JPEG", "GIF", "BMP")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


@cache
def load_pillow() -> None:
    """Import what encoding needs, on the training thread.

    A data loader's worker, forked while another thread imports Pillow, would wait for it forever.
    """
    with signals.deferred():
        from PIL import Image

        Image.preinit()
        write_png(np.zeros((1, 1, 3), np.uint8))


def to_pil(pixels: Array) -> "PIL.Image.Image":
    """HWC bytes as Pillow's image."""
    import PIL.Image

    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def from_pil(image: "PIL.Image.Image") -> Array:
    """A copy of the pixels as HWC. A palette's are its colours."""
    array = np.asarray(plain_mode(image))
    return array if array.ndim == 3 else array[..., None]


def plain_mode(image: "PIL.Image.Image") -> "PIL.Image.Image":
    """The image in a mode whose array holds grey levels or colours."""
    if image.mode in ("L", "LA", "RGB", "RGBA", "F") or image.mode.startswith("I"):
        return image
    if image.mode == "1":
        return image.convert("L")
    clear = "transparency" in image.info or image.mode in ("PA", "RGBa")
    return image.convert("RGBA" if clear else "RGB")


def write_png(pixels: Array) -> bytes:
    """HWC bytes as a PNG."""
    buffer = io.BytesIO()
    # Higher levels take several times as long, and save a few percent.
    to_pil(pixels).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def write_animation(frames: Iterable[Array], count: int, fps: float) -> bytes:
    """An animated PNG. Pillow's own writer merges equal frames, and holds them all in memory."""
    rate = Fraction(fps).limit_denominator(max(1, min(65_535, int(65_535 / fps))))
    output = io.BytesIO()
    output.write(_PNG_SIGNATURE)

    def add(kind: bytes, body: bytes) -> None:
        output.write(struct.pack(">I", len(body)) + kind + body)
        output.write(struct.pack(">I", zlib.crc32(kind + body)))

    previous = None
    for index, frame in enumerate(frames):
        top, left, part = (0, 0, frame) if previous is None else _changed(previous, frame)
        chunks = list(_chunks(write_png(part)))
        data = b"".join(body for kind, body in chunks if kind == b"IDAT")
        if previous is None:
            add(*chunks[0])
            add(b"acTL", struct.pack(">II", count, 0))
        place = (part.shape[1], part.shape[0], left, top)
        delay = (rate.denominator, rate.numerator)
        add(b"fcTL", struct.pack(">5I2H2B", max(0, 2 * index - 1), *place, *delay, 0, 0))
        if previous is None:
            add(b"IDAT", data)
        else:
            add(b"fdAT", struct.pack(">I", 2 * index) + data)
        limits.check_bytes("The compressed video", output.tell())
        previous = frame
    add(b"IEND", b"")
    return output.getvalue()


def open_image(data: bytes) -> Any:
    """Pillow's image, of which only the header is read, and found within the limits."""
    import PIL.Image

    limits.check_bytes("The image", len(data))
    if data.startswith(_PNG_SIGNATURE) and data[12:16] == b"IHDR" and len(data) >= 24:
        # Pillow may make room for an animation's first frame as it opens it.
        limits.check_picture(*struct.unpack_from(">II", data, 16)[::-1])
    elif data.startswith(b"GIF8") and len(data) >= 10:
        limits.check_picture(*struct.unpack_from("<HH", data, 6)[::-1])
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise limits.LimitError(f"The image has over {limits.MAX_PIXELS:,} pixels.") from None
    except PIL.UnidentifiedImageError:
        raise ValueError("The data is not a PNG, JPEG, GIF or BMP image.") from None
    limits.check_picture(image.height, image.width)
    return image


def _changed(previous: Array, frame: Array) -> tuple[int, int, Array]:
    """The top, left and pixels of the rectangle that differs. It has at least one pixel."""
    differs = (previous != frame).reshape(len(frame), -1)
    rows = np.flatnonzero(differs.any(axis=1))
    if not rows.size:
        return 0, 0, frame[:1, :1]
    columns = np.flatnonzero(differs.any(axis=0)) // frame.shape[2]
    top, left = int(rows[0]), int(columns[0])
    return top, left, frame[top : rows[-1] + 1, left : columns[-1] + 1]


def _chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = len(_PNG_SIGNATURE)
    while start < len(png):
        length, kind = struct.unpack_from(">I4s", png, start)
        yield kind, png[start + 8 : start + 8 + length]
        start += length + 12
