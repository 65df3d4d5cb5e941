"""Videos, kept as animated images."""

import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from nbmonitor.media import image_files, limits, pixels
from nbmonitor.media.copies import Array, copy_numbers, is_tensor, shape_of
from nbmonitor.media.encoded import Captured, Encoded
from nbmonitor.media.image import is_pil
from nbmonitor.media.value import Value, caption_details, data_url, ready
from nbmonitor.records import Media

# What browsers give a GIF's frame that names no time.
_DEFAULT_MILLISECONDS = 100


class Video(Value):
    """Frames to log: an array or tensor, a list of frames, or the path of a GIF.

    The axes are TCHW, THWC or THW, with N before them for a batch, which becomes a grid.
    `dataformats` names another order. `format` is W&B's, and changes nothing.
    """

    def __init__(
        self,
        frames: Any,
        fps: float = 4,
        caption: Any = None,
        *,
        dataformats: str | None = None,
        format: str | None = None,
    ) -> None:
        self.fps, self.caption = fps, caption
        super().__init__(lambda: _capture(frames, fps, caption_details(caption), dataformats))

    @cached_property
    def frames(self) -> Array:
        """The pixels that are stored, as uint8: THWC, or THW if they are grey."""
        return _read(self.captured().encode().data)[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.frames, dtype) if copy else np.asarray(self.frames, dtype)

    def _repr_html_(self) -> str:
        data = self.captured().encode().data
        return f'<img src="{data_url("image/gif" if data[:3] == b"GIF" else "image/png", data)}">'


def copy_clips(data: Any, dataformats: str | None) -> Array:
    """A copy of frames as TNHWC, if they are within the limits."""
    listed = isinstance(data, list | tuple) and len(data) > 0
    pil = listed and is_pil(data[0])
    shape = (len(data), data[0].height, data[0].width, 3) if pil else shape_of(data)
    if pil:
        axes = "THWC"
    elif dataformats is None:
        axes = _infer_axes(shape, is_tensor(data[0] if listed else data))
    else:
        axes = dataformats.upper()
    sizes = pixels.axis_sizes("The video", shape, axes, "NTHWC")
    rows, columns = clip_grid(sizes["N"])
    limits.check("The batch", sizes["N"], limits.MAX_IMAGES, "videos", "Log fewer.")
    limits.check_video(sizes["T"], rows * sizes["H"], columns * sizes["W"])
    if listed and len(found := {frame.size if pil else shape_of(frame) for frame in data}) > 1:
        first, second, *_ = sorted(found)
        raise ValueError(f"The frames have shapes {first} and {second}. Resize them to one.")
    image_files.load_pillow()
    if pil:
        data = [np.asarray(frame.convert("RGB")) for frame in data]
    return pixels.arrange(copy_numbers(data, "A video"), axes, "TNHWC")


def clip_grid(count: int) -> tuple[int, int]:
    """Rows and columns for a batch of videos, as in TensorBoard."""
    rows = 2 ** ((count.bit_length() - 1) // 2)
    return rows, 2 ** (count - 1).bit_length() // rows


def checked_fps(fps: Any) -> float:
    """Frames a second, as an animated image can hold them."""
    if not 0.001 <= float(fps) <= 10_000:
        raise ValueError(f"fps must be between 0.001 and 10,000, not {fps}.")
    return float(fps)


def encode_clips(
    clips: Array, fps: float, span: tuple[float, float] | None = None, **details: Any
) -> Encoded:
    """TNHWC values as a record's animated PNG."""
    count, batch, height, width, _ = clips.shape
    rows, columns = clip_grid(batch)
    frames = (pixels.grid(pixels.to_bytes(frame, span), rows, columns) for frame in clips)
    details |= {"width": columns * width, "height": rows * height, "frames": count, "fps": fps}
    if span:
        details["range"] = list(span)
    return Encoded("video", image_files.write_animation(frames, count, fps), details)


def describe_video(data: bytes) -> Encoded:
    """An animated image as a record, from its headers."""
    image = _open(data)
    details = {"width": image.width, "height": image.height, "frames": _count(image)}
    return Encoded("video", data, details)


def decode_video(record: Media) -> Video:
    """A `Video` with every frame."""
    frames, fps = _read(record.data)
    video = Video.__new__(Video)
    Value.__init__(video, lambda: ready(Encoded("video", record.data, record.details)))
    video.frames, video.fps = frames, record.details.get("fps", fps)
    video.caption = record.details.get("caption", record.details.get("captions"))
    return video


def _capture(data: Any, fps: Any, details: dict[str, Any], dataformats: str | None) -> Captured:
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        if path.suffix.lower() not in (".gif", ".png", ".apng"):
            raise ValueError(f"{path.name} is not a GIF or PNG. Log the video's frames instead.")
        limits.check_bytes(path.name, path.stat().st_size)
        found = describe_video(path.read_bytes())
        return ready(Encoded("video", found.data, {**found.details, **details}))
    rate = checked_fps(4 if fps is None else fps)
    clips = copy_clips(data, dataformats)
    return Captured(clips.nbytes, partial(_encode, clips, rate, details))


def _encode(clips: Array, fps: float, details: dict[str, Any]) -> Encoded:
    return encode_clips(clips, fps, pixels.visible_range(clips), **details)


def _infer_axes(shape: tuple[int, ...], tensor: bool) -> str:
    if len(shape) == 3 and shape[-1] not in (3, 4):
        return "THW"
    first = pixels.channels_first(shape[-3], shape[-1], tensor) if len(shape) in (4, 5) else None
    if first is None:
        raise ValueError(
            f"A video cannot have shape {shape}. Reshape it to TCHW, THWC or THW, with 1, 3 or 4 "
            "channels and N first for a batch, or name its axes, as in dataformats='CTHW'."
        )
    return ("NTCHW" if first else "NTHWC")[-len(shape) :]


def _count(image: Any) -> int:
    return int(getattr(image, "n_frames", 1))


def _open(data: bytes) -> Any:
    image = image_files.open_image(data)
    if image.format == "GIF":
        # Pillow walks a GIF to count its frames. Counting their headers first is far quicker.
        limits.check_video(data.count(b"\x00\x21\xf9\x04"), image.height, image.width)
    limits.check_video(_count(image), image.height, image.width)
    return image


def _read(data: bytes) -> tuple[Array, float]:
    """The frames, and how many are shown in a second."""
    image = _open(data)
    count, size, gif = _count(image), image.size, image.format == "GIF"
    frames, times = [], []
    for index in range(count):
        image.seek(index)
        if image.size != size:
            raise ValueError("A frame lies outside the picture.")
        frames.append(np.asarray(image.convert("RGB") if gif else image_files.plain_mode(image)))
        times.append(image.info.get("duration") or _DEFAULT_MILLISECONDS)
    # Other writers merge equal frames into a longer one.
    repeats = [round(time / min(times)) for time in times] if len(set(times)) > 1 else [1] * count
    limits.check_video(sum(repeats), image.height, image.width)
    every = [frame for frame, repeat in zip(frames, repeats, strict=True) for _ in range(repeat)]
    return np.stack(every), 1000 * len(every) / sum(times)
