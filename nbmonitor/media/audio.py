"""Sounds, kept as WAV."""

import io
import math
import os
import wave
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from nbmonitor.media import limits
from nbmonitor.media.copies import Array, copy_numbers, shape_of
from nbmonitor.media.encoded import Captured, Encoded
from nbmonitor.media.value import Value, caption_details, data_url, ready
from nbmonitor.records import Media

FULL_SCALE = 32_767
_MAX_CHANNELS = 8


class Audio(Value):
    """A sound to log: samples from -1 to 1, or int16, or the path of a WAV file.

    Of two axes, the shorter holds the channels.
    """

    def __init__(self, data: Any, sample_rate: float | None = None, caption: Any = None) -> None:
        self.sample_rate, self.caption = sample_rate, caption
        super().__init__(lambda: _capture(data, sample_rate, caption_details(caption)))

    @cached_property
    def samples(self) -> Array:
        """The samples that are stored, as float32 from -1 to 1, with any channels last."""
        return _read(self.captured().encode().data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.samples, dtype) if copy else np.asarray(self.samples, dtype)

    def _repr_html_(self) -> str:
        source = data_url("audio/wav", self.captured().encode().data)
        return f'<audio controls src="{source}"></audio>'


def copy_samples(data: Any) -> Array:
    """A copy with the channels as columns, if it is within the limits."""
    shape = shape_of(data)
    axes = [size for size in shape if size != 1]
    if not shape or 0 in shape or len(axes) > 2 or (len(axes) == 2 and min(axes) > _MAX_CHANNELS):
        raise ValueError(
            f"A sound cannot have shape {shape}. Give one clip: a row of samples, or one for each "
            f"of up to {_MAX_CHANNELS} channels."
        )
    _check_length(math.prod(shape))
    samples = copy_numbers(data, "A sound").reshape(axes if len(axes) == 2 else (-1, 1))
    return samples.T if samples.shape[0] < samples.shape[1] else samples


def checked_rate(sample_rate: Any) -> int:
    """Samples a second, as a WAV file can hold them."""
    if sample_rate is None or not 1 <= float(sample_rate) <= 10_000_000:
        raise ValueError(
            f"sample_rate is {sample_rate}. Give the samples a second, as in sample_rate=16000."
        )
    return round(float(sample_rate))


def encode_samples(samples: Array, sample_rate: int, **details: Any) -> Encoded:
    """Whole numbers within int16, with the channels as columns, as a record's WAV."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(samples.shape[1])
        file.setsampwidth(2)
        file.setframerate(sample_rate)
        file.writeframes(samples.astype(np.int16).tobytes())
    found = describe_audio(buffer.getvalue())
    return Encoded("audio", found.data, {**found.details, **details})


def describe_audio(data: bytes) -> Encoded:
    """A WAV file as a record, from its header."""
    with _open(data) as file:
        rate, length, channels = file.getframerate(), file.getnframes(), file.getnchannels()
    details = {"sample_rate": rate, "seconds": length / rate, "channels": channels}
    return Encoded("audio", data, details)


def decode_audio(record: Media) -> Audio:
    """An `Audio` with its samples."""
    details = {**record.details, **describe_audio(record.data).details}
    audio = Audio.__new__(Audio)
    Value.__init__(audio, lambda: ready(Encoded("audio", record.data, details)))
    audio.samples, audio.sample_rate = _read(record.data), details["sample_rate"]
    audio.caption = details.get("caption")
    return audio


def _capture(data: Any, sample_rate: Any, details: dict[str, Any]) -> Captured:
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        limits.check_bytes(path.name, path.stat().st_size)
        found = describe_audio(path.read_bytes())
        return ready(Encoded("audio", found.data, {**found.details, **details}))
    samples = copy_samples(data)
    return Captured(samples.nbytes, partial(_encode, samples, checked_rate(sample_rate), details))


def _encode(samples: Array, sample_rate: int, details: dict[str, Any]) -> Encoded:
    if samples.dtype == np.int16:
        return encode_samples(samples, sample_rate, **details)
    values = samples.astype(np.float64)
    if samples.dtype == np.uint8:
        values = (values - 128) / 128
    # Clipping would distort a loud sound, so it is turned down.
    peak = float(np.abs(values).max(where=np.isfinite(values), initial=1))
    if peak > 1:
        details = details | {"range": [-peak, peak]}
    values = np.nan_to_num(values / peak, posinf=1, neginf=-1)
    return encode_samples(np.rint(values * FULL_SCALE), sample_rate, **details)


def _check_length(count: int) -> None:
    limits.check("The sound", count, limits.MAX_SAMPLES, "samples", "Log a shorter clip.")


def _open(data: bytes) -> wave.Wave_read:
    limits.check_bytes("The sound", len(data))
    try:
        file: wave.Wave_read = wave.open(io.BytesIO(data))  # noqa: SIM115
    except (wave.Error, EOFError, RuntimeError):
        raise ValueError("The data is not a WAV file of integer samples.") from None
    if file.getframerate() < 1 or file.getsampwidth() > 4:
        raise ValueError("The WAV file's header is damaged.")
    _check_length(file.getnframes() * file.getnchannels())
    return file


def _read(data: bytes) -> Array:
    with _open(data) as file:
        width, shape = file.getsampwidth(), (file.getnframes(), file.getnchannels())
        raw = file.readframes(shape[0])
    if len(raw) != width * math.prod(shape):
        raise ValueError("The WAV file is cut short.")
    samples: Array
    if width == 1:
        samples = np.frombuffer(raw, np.uint8) / 128 - 1
    elif width == 2:
        samples = np.maximum(np.frombuffer(raw, np.int16) / np.float32(FULL_SCALE), -1)
    else:
        padded = np.pad(np.frombuffer(raw, np.uint8).reshape(-1, width), [(0, 0), (4 - width, 0)])
        samples = padded.view("<i4") / 2**31
    return samples.astype(np.float32).reshape(shape if shape[1] > 1 else -1)
