import io
import pickle
import struct
import zlib

import matplotlib.pyplot as plt
import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure

from nbmonitor.errors import RunFileError
from nbmonitor.media import Image, LimitError, Video, capture, decode, describe
from tests.media.round_trip import encoded, read_back, record

RGB = np.random.default_rng(0).integers(0, 256, (6, 7, 3), dtype=np.uint8)
CHW = RGB.transpose(2, 0, 1)
RGBA = np.dstack([RGB, RGB[..., 0]])
FRAMES = np.stack([RGB, RGB, RGB // 2, RGB // 2, RGB // 2, RGB, RGB])


class Foreign:
    """Such as a JAX array."""

    def __array__(self, dtype=None, copy=None):
        return RGB


def pixels(value):
    return np.asarray(read_back(value))


def saved(image, file_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (RGB, RGB),
        (CHW, RGB),
        (RGB[None], RGB),
        (CHW[None], RGB),
        (RGBA, RGBA),
        (RGB[..., 0], RGB[..., 0]),
        (CHW[:1], RGB[..., 0]),
        (RGB[:4, :4], RGB[:4, :4]),
        (CHW[:, :4, :4], RGB[:4, :4]),
        (RGB[:3, :3], RGB[:3, :3]),
        (torch.tensor(CHW[:, :3, :3]), RGB[:3, :3]),
        (RGB.tolist(), RGB),
        (RGB.astype(np.float32), RGB),
        (RGB > 99, (RGB > 99) * 255),
        (torch.tensor(CHW > 99), (RGB > 99) * 255),
        (torch.tensor(CHW > 99).bfloat16().requires_grad_(), (RGB > 99) * 255),
        (torch.tensor(CHW).to_sparse(), RGB),
        (Foreign(), RGB),
        (PIL.Image.fromarray(RGBA), RGBA),
        (PIL.Image.fromarray(RGB).quantize(), RGB),
    ],
    ids=lambda value: type(value).__name__,
)
def test_pixels_come_back_exactly(data, expected):
    np.testing.assert_array_equal(pixels(Image(data)), expected)
    np.testing.assert_array_equal(np.asarray(Image(data)), expected)


@pytest.mark.parametrize(
    ("values", "expected", "span"),
    [
        ([0, 0.5, 1], [0, 127, 255], None),
        ([np.nan, 0.5, np.inf], [0, 127, 255], None),
        ([np.nan] * 3, [0, 0, 0], None),
        ([-0.02, 0.5, 1.03], [0, 127, 255], [0, 1]),
        ([-1, 0, 0.5], [0, 128, 191], [-1, 1]),
        ([-2, 0, 3], [0, 102, 255], [-2, 3]),
        ([3.0, 17, 200], [3, 17, 200], [0, 255]),
        ([0, 1, 5], [0, 51, 255], [0, 5]),
        ([-1.7e308, 0, 1.7e308], [0, 128, 255], [-1.7e308, 1.7e308]),
    ],
)
def test_any_range_is_visible_and_recorded(values, expected, span):
    image = Image(np.array([values]))
    assert pixels(image).tolist() == [expected]
    assert encoded(image).details.get("range") == span


@pytest.mark.parametrize("make", [np.array, torch.tensor, PIL.Image.fromarray])
def test_an_image_is_a_copy(make):
    data = make(RGB)
    image = Image(data)
    if isinstance(data, PIL.Image.Image):
        data.paste(0, (0, 0, 7, 6))
    else:
        data[:] = 0
    np.testing.assert_array_equal(pixels(pickle.loads(pickle.dumps(image))), RGB)


def test_a_batch_is_a_grid_with_captions():
    batch = np.stack([CHW // k for k in range(1, 11)])
    found = read_back(Image(batch, caption=torch.arange(10)))
    assert found.size == (8 * 7, 2 * 6)
    np.testing.assert_array_equal(np.asarray(found)[6:, 7:14], RGB // 10)
    assert found.caption == read_back(found).caption == list("0123456789")
    assert pixels(Image(batch[:2, 0], dataformats="NHW")).shape == (6, 14)


def test_a_list_may_mix_sizes_and_modes():
    grey = PIL.Image.fromarray(RGB[:2, :3, 0])
    found = read_back([Image(RGB, caption="a"), grey])
    assert found.caption == ["a", ""]
    np.testing.assert_array_equal(np.asarray(found)[:, :7], RGB)
    np.testing.assert_array_equal(np.asarray(found)[:2, 7:10], np.dstack([grey] * 3))


def test_a_figure_is_drawn_at_once_and_left_alone():
    figure, axes = plt.subplots(figsize=(2, 1))
    axes.plot([0, 1])
    canvas = figure.canvas
    with plt.rc_context({"savefig.bbox": "tight"}):
        copies = [capture(value) for value in (figure, axes, plt)]
    assert figure.canvas is canvas
    assert plt.fignum_exists(figure.number)
    figure.savefig("figure.png")
    figure.clear()
    plt.close("all")
    for copy in copies:
        found = np.asarray(decode(record(*copy.encode())))
        np.testing.assert_array_equal(found, np.asarray(PIL.Image.open("figure.png"))[..., :3])
    with pytest.raises(ValueError, match=r"before plt\.show"):
        capture(plt)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Image(np.zeros((5, 6, 7))), r"\(5, 6, 7\).*dataformats='NHW'"),
        (lambda: Image(np.zeros(5)), r"\(5,\).*Reshape"),
        (lambda: Image(np.zeros((0, 5))), "empty"),
        (lambda: Image(RGB, dataformats="CHW"), "6 channels"),
        (lambda: Image(RGB, dataformats="NCHW"), "names 4 axes"),
        (lambda: Image(RGB, caption=["a", "b"]), "2 captions for 1"),
        (lambda: Image(None), "not NoneType"),
        (lambda: Image(RGB * 1j), "real numbers"),
        (lambda: Image(np.broadcast_to(0, (10**5, 10**5))), "limit is 30,000,000"),
        (lambda: Image(torch.zeros(()).expand(9_000, 3, 999, 999)), "limit is 30,000,000"),
        (lambda: Image(Figure(figsize=(100, 100))), "limit is 30,000,000"),
        (lambda: Video(RGB), r"\(6, 7, 3\).*TCHW"),
        (lambda: Video([RGB, RGB[:5]]), "Resize"),
        (lambda: Video(FRAMES, fps=0), "fps"),
        (lambda: Video("clip.mp4"), "frames instead"),
        (lambda: Video(np.broadcast_to(0, (9_000, 999, 999, 3))), "limit is 500,000,000"),
    ],
)
def test_a_mistake_is_kept_until_it_is_logged(make, message):
    value = make()
    with pytest.raises((ValueError, TypeError), match=message):
        capture(value)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (FRAMES, FRAMES),
        (FRAMES[:2], FRAMES[:2]),
        (FRAMES[:1], FRAMES[:1]),
        (FRAMES[..., 0], FRAMES[..., 0]),
        (np.stack([RGBA, RGBA // 2, RGBA]), np.stack([RGBA, RGBA // 2, RGBA])),
        (torch.tensor(FRAMES).permute(0, 3, 1, 2), FRAMES),
        (list(FRAMES), FRAMES),
        ([PIL.Image.fromarray(frame) for frame in FRAMES], FRAMES),
        (np.stack([FRAMES, FRAMES // 3]), np.concatenate([FRAMES, FRAMES // 3], axis=2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_frame_comes_back(data, expected):
    found = read_back(read_back(Video(data, fps=29.97, caption="c")))
    np.testing.assert_array_equal(found.frames, expected)
    assert (found.fps, found.caption) == (29.97, "c")


@pytest.mark.parametrize("fps", [0.001, 0.3, 4, 29.97, 10_000])
def test_the_animation_alone_holds_the_rate_and_small_changes(fps):
    frames = np.stack([RGB] * 3)
    frames[1, 2:4, 3, 1] += 1
    found = decode(record("video", encoded(Video(frames, fps)).data))
    np.testing.assert_array_equal(found.frames, frames)
    assert found.fps == pytest.approx(fps)


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "GIF", "BMP"])
def test_imported_images(file_format):
    data = saved(PIL.Image.fromarray(RGB), file_format)
    assert describe("image", data).details == {"width": 7, "height": 6}
    found = decode(record("image", data))
    np.testing.assert_array_equal(found, PIL.Image.open(io.BytesIO(data)).convert("RGB"))
    assert found.caption is None


def test_an_imported_gif_has_its_merged_frames_again():
    first, *others = (PIL.Image.fromarray(frame) for frame in FRAMES[1:])
    data = saved(first, "GIF", save_all=True, append_images=others, duration=250)
    assert describe("video", data).details["width"] == 7
    found = decode(record("video", data))
    np.testing.assert_array_equal(found.frames, FRAMES[1:])
    assert found.fps == 4


def _claiming(png, kind, body):
    """`png` with the start of a chunk replaced."""
    start = png.index(kind)
    end = start + 4 + struct.unpack(">I", png[start - 4 : start])[0]
    chunk = kind + body + png[start + 4 + len(body) : end]
    return png[:start] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[end + 4 :]


def test_what_is_too_large_is_refused_from_its_header():
    png, animation = encoded(Image(RGB)).data, encoded(Video(FRAMES)).data
    gif = saved(PIL.Image.fromarray(RGB), "GIF")
    for kind, data in [
        ("image", _claiming(png, b"IHDR", struct.pack(">II", 9_000, 9_000))),
        ("image", _claiming(png, b"IHDR", struct.pack(">II", 90_000, 90_000))),
        ("video", _claiming(animation, b"acTL", struct.pack(">I", 10**6))),
        ("video", gif[:6] + b"\xff" * 4 + gif[10:]),
    ]:
        with pytest.raises(LimitError):
            describe(kind, data)
        with pytest.raises(RunFileError, match=r"'name' at step 3.*limit"):
            decode(record(kind, data))


def test_other_formats_are_not_opened():
    with pytest.raises(ValueError, match="not a PNG"):
        describe("image", saved(PIL.Image.fromarray(RGB), "TIFF"))
