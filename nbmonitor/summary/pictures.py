"""Images and videos with the very pixels of torch's writer."""

import math
import sys
from functools import cache, partial
from typing import Any

import numpy as np

from nbmonitor import signals
from nbmonitor.errors import wrong_type
from nbmonitor.media import Captured, Encoded, figures, image_files, limits, pixels
from nbmonitor.media.copies import Array, copy_numbers, shape_of
from nbmonitor.media.image import copy_batch, encode_pixels
from nbmonitor.media.video import checked_fps, copy_clips, encode_clips

_COLUMNS = pixels.GRID_COLUMNS
# Pillow draws a line pixel by pixel, however far outside the picture it goes.
_FARTHEST = 10 * limits.MAX_SIDE


def image(data: Any, dataformats: str) -> Captured:
    """One image, or a batch as a grid."""
    if isinstance(data, list | tuple) and len(shape_of(data)) == len(dataformats) + 1:
        dataformats = "N" + dataformats  # tensorboardX names the axes of a list's items.
    batch = copy_batch(data, dataformats, _COLUMNS)
    image_files.load_pillow()
    return Captured(batch.nbytes, partial(_encode_image, batch))


def image_with_boxes(
    data: Any, boxes: Any, rescale: float, dataformats: str, labels: Any
) -> Captured:
    """An image with red boxes, each given as left, top, right and bottom."""
    batch = copy_batch(data, dataformats, _COLUMNS)
    corners = copy_numbers(boxes, "box_tensor")
    if corners.size and (corners.ndim != 2 or corners.shape[1] < 4):
        raise ValueError(
            f"box_tensor has shape {corners.shape}. Give it a row of xmin, ymin, xmax and ymax "
            "for each box."
        )
    labels = [labels] if isinstance(labels, str) else labels
    names = None if labels is None or len(labels) != len(corners) else list(map(_label, labels))
    rows, columns = pixels.grid_shape(len(batch), _COLUMNS)
    height, width = int(rows * batch.shape[1] * rescale), int(columns * batch.shape[2] * rescale)
    if min(height, width) < 1:
        raise ValueError(f"rescale={rescale} leaves no pixel. Give a larger one.")
    limits.check_picture(height, width)
    image_files.load_pillow()
    _font()
    rectangles = corners[:, :4].tolist() if corners.size else []
    return Captured(batch.nbytes, partial(_encode_boxes, batch, rectangles, names, (width, height)))


def figure_pixels(figure: Any, close: bool) -> Array:
    """A figure, or a grid of a list of them, as CHW bytes."""
    listed = figure if isinstance(figure, list | tuple) and figure else [figure]
    for each in listed:
        if not figures.is_figure(each):
            raise wrong_type("figure", each, "a matplotlib figure or a list of them")
    roots = [figures.root_of(each) for each in listed]
    try:
        drawn = [figures.render(root)[..., :3] for root in roots]
    finally:
        # Only pyplot keeps figures open.
        if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
            for root in roots:
                pyplot.close(root)
    return pixels.grid(drawn, *pixels.grid_shape(len(drawn), _COLUMNS)).transpose(2, 0, 1)


def video(data: Any, fps: float, dataformats: str) -> Captured:
    """A batch of videos as a grid."""
    rate, clips = checked_fps(fps), copy_clips(data, dataformats)
    colours = np.broadcast_to(clips, (*clips.shape[:-1], 3)) if clips.shape[-1] == 1 else clips
    return Captured(clips.nbytes, partial(encode_clips, colours, rate))


@cache
def _font() -> Any:
    # First called on the training thread, for the reason that `load_pillow` gives.
    with signals.deferred():
        from PIL import ImageDraw, ImageFont  # noqa: F401

        return ImageFont.load_default()


def _label(label: Any) -> str:
    return "" if label is None else str(label).encode(errors="replace").decode()


def _picture(batch: Array) -> Array:
    picture = pixels.grid(pixels.to_bytes(batch), *pixels.grid_shape(len(batch), _COLUMNS))
    return pixels.with_channels(picture, 3) if picture.shape[2] == 1 else picture


def _encode_image(batch: Array) -> Encoded:
    return encode_pixels(_picture(batch))


def _encode_boxes(
    batch: Array, boxes: list[list[float]], labels: list[str] | None, size: tuple[int, int]
) -> Encoded:
    from PIL import Image, ImageDraw

    picture = image_files.to_pil(_picture(batch))
    draw, font = ImageDraw.Draw(picture), _font()
    for box, label in zip(boxes, labels or [""] * len(boxes), strict=True):
        if any(map(math.isnan, box)):
            continue
        left, top, right, bottom = (min(max(edge, -_FARTHEST), _FARTHEST) for edge in box)
        outline = [(left, top), (left, bottom), (right, bottom), (right, top), (left, top)]
        draw.line(outline, fill="red", width=2)
        if label:
            x0, y0, x1, y1 = font.getbbox(label)
            baseline, margin = bottom - (y1 - y0), math.ceil((y1 - y0) * 0.05)
            draw.rectangle((left, baseline - 2 * margin, left + x1 - x0, bottom), fill="red")
            draw.text((left + margin, baseline - margin), label, fill="black", font=font)
    return encode_pixels(image_files.from_pil(picture.resize(size, Image.Resampling.LANCZOS)))
