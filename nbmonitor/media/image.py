"""Images, and batches of them as grids."""

import os
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nbmonitor.errors import wrong_type
from nbmonitor.media import figures, image_files, limits, pixels
from nbmonitor.media.copies import Array, copy_numbers, is_instance, is_tensor, shape_of
from nbmonitor.media.encoded import Captured, Encoded
from nbmonitor.media.value import Value, caption_details
from nbmonitor.records import Media


class _Batch(NamedTuple):
    """NHWC values that share one range. A figure's alpha is dropped where it is all opaque."""

    values: Array
    figure: bool = False


class Image(Value):
    """A picture to log: an array or tensor, a PIL image, a figure, a path, or a list of them.

    A batch becomes a grid, and `caption` may then be a list. `dataformats`, such as "NHW", names
    the axes where their order is not HW, HWC, CHW, NHWC or NCHW.
    """

    def __init__(self, data: Any, caption: Any = None, *, dataformats: str | None = None) -> None:
        self.caption = caption
        self._batches: list[_Batch] = []
        super().__init__(lambda: self._take(data, caption, dataformats))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        self.captured()
        return np.array(image_files.to_pil(_draw(self._batches)[0]), dtype)

    def _repr_png_(self) -> bytes:
        return self.captured().encode().data

    def _take(self, data: Any, caption: Any, dataformats: str | None) -> Captured:
        items = data if _is_list_of_pictures(data, dataformats) else [data]
        limits.check("The list", len(items), limits.MAX_IMAGES, "images", "Log fewer.")
        count = height = width = 0
        captions = []
        for item in items:
            batches = self._batches_of(item, dataformats)
            self._batches += batches
            more = sum(len(batch.values) for batch in batches)
            captions += _captions_of(item, more)
            count += more
            height = max(height, *(batch.values.shape[1] for batch in batches))
            width = max(width, *(batch.values.shape[2] for batch in batches))
            check_grid(count, height, width)
        if caption is not None:
            details = caption_details(caption, count)
        elif items is data:
            details = caption_details(captions) if any(captions) else {}
        else:
            details = caption_details(_own_caption(data))
        self.caption = details.get("caption", details.get("captions"))
        image_files.load_pillow()
        size = sum(batch.values.nbytes for batch in self._batches)
        return Captured(size, partial(_encode, self._batches, details))

    @staticmethod
    def _batches_of(data: Any, dataformats: str | None) -> list[_Batch]:
        if isinstance(data, Image):
            data.captured()
            return data._batches  # noqa: SLF001
        if isinstance(data, str | os.PathLike):
            import PIL.Image

            with PIL.Image.open(data) as opened:
                return Image._batches_of(opened, None)
        if is_pil(data):
            pixels.axis_sizes("The image", (data.height, data.width), "HW", "NHWC")
            limits.check_picture(data.height, data.width)
            return [_Batch(image_files.from_pil(data)[None])]
        if figures.is_figure(data):
            return [_Batch(figures.render(data)[None], figure=True)]
        if not (hasattr(data, "__array__") or isinstance(data, list | tuple)):
            raise wrong_type("An image", data, "an array, a tensor, a PIL image or a figure")
        return [_Batch(copy_batch(data, dataformats))]


def is_pil(value: object) -> bool:
    """Whether `value` is Pillow's image."""
    return is_instance(value, "PIL.Image", "Image")


def is_picture(value: object) -> bool:
    """Whether `value` can be nothing but an image."""
    return isinstance(value, Image) or is_pil(value) or figures.is_figure(value)


def copy_batch(data: Any, dataformats: str | None, columns: int | None = None) -> Array:
    """A copy of an array as NHWC, if its grid is within the limits."""
    shape = shape_of(data)
    axes = _infer_axes(shape, is_tensor(data)) if dataformats is None else dataformats.upper()
    sizes = pixels.axis_sizes("The image", shape, axes, "NHWC")
    check_grid(sizes["N"], sizes["H"], sizes["W"], columns)
    return pixels.arrange(copy_numbers(data, "An image"), axes, "NHWC")


def check_grid(count: int, height: int, width: int, columns: int | None = None) -> None:
    """Refuse a grid that is too large."""
    limits.check("The batch", count, limits.MAX_IMAGES, "images", "Log fewer.")
    rows, columns = pixels.grid_shape(count, columns)
    limits.check_picture(rows * height, columns * width)


def encode_pixels(picture: Array, **details: Any) -> Encoded:
    """HWC bytes as a record's PNG."""
    size = {"width": picture.shape[1], "height": picture.shape[0]}
    return Encoded("image", image_files.write_png(picture), size | details)


def describe_image(data: bytes) -> Encoded:
    """An image file as a record, from its header."""
    image = image_files.open_image(data)
    return Encoded("image", data, {"width": image.width, "height": image.height})


def decode_image(record: Media) -> Any:
    """A PIL image, with the `caption` that was logged: a string, a list or None."""
    # A copy is a plain image, which holds no file.
    image: Any = image_files.plain_mode(image_files.open_image(record.data)).copy()
    image.caption = record.details.get("caption", record.details.get("captions"))
    return image


def _infer_axes(shape: tuple[int, ...], tensor: bool) -> str:
    if len(shape) == 2:
        return "HW"
    first = pixels.channels_first(shape[-3], shape[-1], tensor) if len(shape) in (3, 4) else None
    if first is None:
        raise ValueError(
            f"An image cannot have shape {shape}. Reshape it to HW, HWC, CHW, NHWC or NCHW, with "
            "1, 3 or 4 channels, or name its axes: dataformats='NHW' is a batch of grey images."
        )
    return ("NCHW" if first else "NHWC")[-len(shape) :]


def _is_list_of_pictures(data: Any, dataformats: str | None) -> bool:
    if not isinstance(data, list | tuple) or not data or "N" in (dataformats or "").upper():
        return False
    first = data[0]
    if is_picture(first) or isinstance(first, str | os.PathLike):
        return True
    return hasattr(first, "__array__") and len(shape_of(first)) >= 2


def _own_caption(item: Any) -> Any:
    return getattr(item, "caption", None) if isinstance(item, Image) or is_pil(item) else None


def _captions_of(item: Any, count: int) -> list[Any]:
    caption = _own_caption(item)
    if not isinstance(caption, list):
        return [caption] * count
    return caption if len(caption) == count else [", ".join(map(str, caption))] * count


def _draw(batches: list[_Batch]) -> tuple[Array, dict[str, Any]]:
    pictures: list[Array] = []
    spans = []
    for values, figure in batches:
        opaque = figure and values[..., 3].min() == 255
        spans.append(pixels.visible_range(values))
        pictures.extend(pixels.to_bytes(values[..., :3] if opaque else values, spans[-1]))
    details: dict[str, Any] = {}
    if len(set(spans)) > 1:
        details["ranges"] = [span and list(span) for span in spans]
    elif spans[0]:
        details["range"] = list(spans[0])
    if len(pictures) == 1:
        return pictures[0], details
    rows, columns = pixels.grid_shape(len(pictures))
    return pixels.grid(pictures, rows, columns), details | {"rows": rows, "columns": columns}


def _encode(batches: list[_Batch], details: dict[str, Any]) -> Encoded:
    picture, drawn = _draw(batches)
    return encode_pixels(picture, **drawn, **details)
