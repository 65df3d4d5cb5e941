"""From arrays of any layout and range to bytes, and from batches to grids."""

from collections.abc import Sequence

import numpy as np

from nbmonitor.media.copies import Array

CHANNELS = (1, 3, 4)
GRID_COLUMNS = 8


def channels_first(first: int, last: int, tensor: bool) -> bool | None:
    """Which of a picture's outer axes holds the channels; None if neither can."""
    if first not in CHANNELS and last not in CHANNELS:
        return None
    if first not in CHANNELS or last not in CHANNELS:
        return first in CHANNELS
    # Both can. Three is likelier a count of colours, and otherwise each library has its habit.
    return first == 3 if (first == 3) != (last == 3) else tensor


def axis_sizes(what: str, shape: tuple[int, ...], axes: str, known: str) -> dict[str, int]:
    """The size of each of the `known` axes, 1 where `axes` lacks it."""
    letters = set(axes)
    if len(letters) != len(axes) or not {"H", "W"} <= letters <= set(known):
        raise ValueError(
            f"dataformats={axes!r} must have H and W, and may have any other of {known}, once each."
        )
    if len(shape) != len(axes):
        raise ValueError(
            f"{what} has shape {shape}, but dataformats={axes!r} names {len(axes)} axes. "
            "Give dataformats a letter for each axis, such as 'HW', 'HWC', 'CHW' or 'NCHW'"
            + (", with T for time." if "T" in known else ".")
        )
    if 0 in shape:
        raise ValueError(f"{what} has shape {shape}, so it is empty. Log at least one pixel.")
    sizes = dict.fromkeys(known, 1) | dict(zip(axes, shape, strict=True))
    if sizes["C"] > 4:
        raise ValueError(
            f"{what} has shape {shape}, which as {axes!r} is {sizes['C']} channels. There may be "
            "1, 3 or 4: give dataformats the order of the axes, such as 'HWC' or 'CHW'."
        )
    return sizes


def arrange(array: Array, axes: str, order: str) -> Array:
    """A view of `array` with the axes of `order`."""
    missing = "".join(letter for letter in order if letter not in axes)
    array = array[(None,) * len(missing)]
    return array.transpose([(missing + axes).index(letter) for letter in order])


def visible_range(array: Array) -> tuple[float, float] | None:
    """The values to draw as black and white, or None for uint8 and for 0 to 1."""
    if array.dtype == np.uint8:
        return None
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        finite = array[np.isfinite(array)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if low >= 0 and high <= 1:
        return None
    # Resizing overshoots a little.
    if low > -0.1 and 0.5 < high < 1.1:
        return 0.0, 1.0
    if low >= -1 and high <= 1:
        return -1.0, 1.0
    # Below 64 a picture would be almost black, so it is likelier a mask of classes.
    whole_colours = array.dtype.kind in "iu" and array.shape[-1] > 1
    if low >= 0 and high <= 255 and (high >= 64 or whole_colours):
        return 0.0, 255.0
    return min(low, 0.0), max(high, 0.0)


def to_bytes(array: Array, span: tuple[float, float] | None = None) -> Array:
    """uint8 pixels. Without a `span` they are TensorBoard's. NaN is black."""
    if array.dtype == np.uint8:
        return array
    with np.errstate(all="ignore"):
        if span is None or span == (0.0, 1.0):
            scaled = array.astype(np.float32) * 255
        else:
            # Halved, so that the widest range of floats does not overflow.
            low, high = span[0] / 2, span[1] / 2
            scaled = np.rint((array.astype(np.float64) / 2 - low) / (high - low) * 255)
    pixels: Array = np.fmin(np.fmax(scaled, 0), 255).astype(np.uint8)
    return pixels


def grid_shape(count: int, columns: int | None = None) -> tuple[int, int]:
    """Rows and columns for `count` pictures. Up to 64, they are TensorBoard's and torchvision's."""
    columns = min(count, columns or max(GRID_COLUMNS, int(np.ceil(np.sqrt(count)))))
    return -(-count // columns), columns


def grid(pictures: Sequence[Array] | Array, rows: int, columns: int) -> Array:
    """HWC bytes, row by row, each in the top left of a black cell as large as the largest."""
    height, width, _ = np.max([picture.shape for picture in pictures], axis=0)
    kinds = {picture.shape[2] for picture in pictures}
    channels = (3 if max(kinds) >= 3 else 1) + bool(kinds & {2, 4})
    canvas = np.zeros((rows * height, columns * width, channels), np.uint8)
    for index, picture in enumerate(pictures):
        top, left = index // columns * height, index % columns * width
        cell = canvas[top : top + picture.shape[0], left : left + picture.shape[1]]
        cell[:] = with_channels(picture, channels)
    return canvas


def with_channels(picture: Array, channels: int) -> Array:
    """Grey as colour, and opaque where transparency is added."""
    found = picture.shape[-1]
    if found == channels:
        return picture
    colours = picture[..., : 3 if found >= 3 else 1]
    result = np.full((*picture.shape[:-1], channels), 255, np.uint8)
    result[..., : 3 if channels >= 3 else 1] = colours
    if found % 2 == 0 and channels % 2 == 0:
        result[..., -1] = picture[..., -1]
    return result
