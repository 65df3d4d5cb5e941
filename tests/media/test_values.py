import datetime
import decimal
import io
import json
import subprocess
import sys
import wave
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import nbmonitor
from nbmonitor import media
from nbmonitor.errors import RunFileError
from nbmonitor.media import Audio, Histogram, Image, Video, capture, decode, describe
from tests.media.round_trip import encoded, read_back, record

WAVE = np.sin(np.arange(800) / 5)
VALUES = np.random.default_rng(0).normal(size=500)


@pytest.mark.parametrize(
    "value", [1, 1.5, None, np.float32(1), np.zeros((3, 3)), torch.zeros(3, 3), [], [1.0], {}]
)
def test_numbers_and_bare_arrays_are_no_media(value):
    assert capture(value) is None


IMPORTS = """
import sys
from nbmonitor import media
from nbmonitor.summary import pictures
print(sorted({"torch", "tensorboard", "pandas", "matplotlib", "PIL"} & set(sys.modules)))
for make in (
    lambda: media.Histogram([1, 2], "auto").captured(),
    lambda: media.Audio([0.5], 8000).captured(),
    lambda: media.capture(media.Arrays(a=[1])),
    lambda: media.Video([[[0.5]]]).captured(),
    lambda: media.Image([[0.5]]).captured(),
    lambda: pictures.image_with_boxes([[0.5]], [[0, 0, 1, 1]], 2, "HW", "label"),
):
    copy, loaded = make(), set(sys.modules)
    copy.encode()
    print(*set(sys.modules) - loaded, end="")
"""


def test_nothing_heavy_is_imported_and_nothing_by_the_encoding_thread():
    root = Path(nbmonitor.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", IMPORTS], cwd=root).strip() == b"[]"


def test_text_is_valid_utf8():
    assert read_back("é😀\0<b>") == "é😀\0<b>"
    assert encoded("a\ud800").data.decode() == "a\\ud800"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (WAVE, WAVE),
        (torch.tensor(WAVE)[None].requires_grad_(), WAVE),
        (np.stack([WAVE, -WAVE]), np.stack([WAVE, -WAVE], axis=1)),
        (np.stack([WAVE, -WAVE], axis=1), np.stack([WAVE, -WAVE], axis=1)),
        (np.rint(WAVE * 32767).astype(np.int16), WAVE),
        (WAVE * 9, WAVE / np.abs(WAVE).max()),
        ([np.nan, np.inf, 0.5], [0, 1, 0.5]),
    ],
)
def test_sounds(data, expected):
    found = read_back(read_back(Audio(data, sample_rate=8000, caption="c")))
    np.testing.assert_allclose(found.samples, expected, atol=0.51 / 32767)
    assert (found.sample_rate, found.caption) == (8000, "c")


@pytest.mark.parametrize(("width", "half"), [(1, b"\xc0"), (3, b"\0\0\x40"), (4, b"\0\0\0\x40")])
def test_wav_files_of_other_widths(width, half):
    with wave.open("sound.wav", "wb") as file:
        file.setparams((1, width, 100, 0, "NONE", ""))
        file.writeframes(half * 50)
    assert describe("audio", Path("sound.wav").read_bytes()).details["seconds"] == 0.5
    assert read_back(Audio("sound.wav")).samples.tolist() == [0.5] * 50


@pytest.mark.parametrize("bins", [64, 3, "auto", [-9, 0, 0.1, 9]])
def test_histograms_are_numpys(bins):
    values = torch.tensor([*VALUES, np.nan, -np.inf])
    histogram = Histogram(values, bins=bins)
    values.zero_()
    counts, edges = np.histogram(VALUES, bins)
    for found in (histogram, read_back(histogram), Histogram(np_histogram=(counts, edges))):
        np.testing.assert_array_equal(found.edges, edges)
        np.testing.assert_array_equal(found.counts, counts)
    assert read_back(read_back(histogram)).non_finite == 2


@pytest.mark.parametrize("bins", [64, "auto"])
@pytest.mark.parametrize(
    "values",
    [[1e20] * 2, [-1.7e308, 1.7e308], np.float32([1, 1.0000001]), [True, False], [np.nan, 0.0]],
)
def test_any_range_can_be_counted(values, bins):
    found = read_back(Histogram(values, bins))
    assert found.counts.sum() + found.non_finite == 2


def test_an_outlier_does_not_make_endless_bins():
    assert len(Histogram([*VALUES, 1e8], "fd").counts) == 64


def _frames():
    times = pd.date_range("2024-03-30", periods=3, tz="Europe/Paris")
    objects = [(1, "a"), {"k": [10**30, None], 2: b"\xff"}, decimal.Decimal("1.10")]
    yield pd.DataFrame(
        {
            "large": [2**63 - 1, -(2**63), 0],
            "unsigned": np.array([2**64 - 1, 0, 1], np.uint64),
            "float": [np.nan, np.inf, 1e300],
            "single": np.float32([0.1, -np.inf, 3]),
            "complex": [1j, 2, np.nan],
            "flag": [True, False, True],
            "nullable": pd.array([2**60 + 1, None, 3], "Int64"),
            "maybe": pd.array([True, None, False], "boolean"),
            "text": ["<b>é", None, "\ud800"],
            "time": pd.to_datetime(["2024-01-01 00:00:00.000000001", None, None]),
            "zoned": times,
            "span": pd.to_timedelta([1, None, -(10**15)]),
            "month": pd.period_range("2024-01", periods=3, freq="M"),
            "kind": pd.Categorical(["b", None, "a"], ["c", "b", "a"], ordered=True),
            "bin": pd.cut([1, 2, 3], 2),
            "day": [datetime.date(2024, 1, 1), datetime.time(3), 1.5],
            "objects": objects,
        }
    )
    yield pd.DataFrame(np.eye(3), index=times, columns=[0, 0, "0"])
    pairs = pd.MultiIndex.from_product([["a", "b"], [1]], names=["x", None])
    yield pd.DataFrame(np.eye(2), index=pairs, columns=pairs)
    yield pd.DataFrame({"a": np.int8([])})
    yield pd.DataFrame(index=["a", "b"])
    yield pd.DataFrame()


@pytest.mark.parametrize("frame", list(_frames()))
def test_tables_keep_their_types(frame):
    pd.testing.assert_frame_equal(read_back(frame), frame, check_exact=True)
    json.loads(media.encode_table(frame).data.decode(), parse_constant=pytest.fail)


def test_a_table_is_a_copy_down_to_its_objects():
    tensor, items = torch.tensor(0.5), [1]
    frame = pd.DataFrame({"a": [1, 2, 3], "b": pd.Series([tensor, items, range(2)], dtype=object)})
    copy = capture(frame)
    frame.loc[0, "a"] = 9
    tensor.zero_()
    items.clear()
    found = decode(record(*copy.encode()))
    assert found.to_dict("list") == {"a": [1, 2, 3], "b": [0.5, [1], "range(0, 2)"]}
    assert read_back(frame["a"]).to_dict("list") == {"a": [9, 2, 3]}


def test_arrays():
    given = {"file": torch.ones(2, 3).bfloat16(), "a/b": np.array(["x", "é"]), "one": np.array(1j)}
    found = read_back(decode(record(*media.encode_arrays(given))))
    assert {name: array.tolist() for name, array in found.items()} == {
        name: array.tolist() for name, array in given.items()
    }
    with pytest.raises(TypeError, match="Python objects"):
        media.encode_arrays({"a": np.array([{}])})


@pytest.mark.parametrize(
    ("descr", "shape", "message"), [("<f8", (10**12,), "cut short"), ("|O", (1,), "allow_pickle")]
)
def test_an_archive_is_not_trusted(descr, shape, message):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive, archive.open("a.npy", "w") as file:
        header = {"descr": descr, "shape": shape, "fortran_order": False}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(RunFileError, match=message):
        decode(record("arrays", buffer.getvalue()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Audio(WAVE), "sample_rate=16000"),
        (lambda: Audio(np.zeros((16, 800)), 8000), r"\(16, 800\).*one clip"),
        (lambda: Audio(np.broadcast_to(0.0, 10**10), 8000), "limit is 60,000,000"),
        (lambda: [Audio(WAVE, 8000)], "its own name"),
        (lambda: Histogram([]), "no values"),
        (lambda: Histogram(), "either values"),
        (lambda: Histogram(VALUES, bins="many"), "a count"),
        (lambda: Histogram(VALUES, bins=10**9), "limit is 100,000"),
        (lambda: Histogram(np_histogram=([0, 1, 2], [1, 1])), "one more edge"),
        (lambda: Histogram(np_histogram=([1], [1, 0])), "ascend"),
        (lambda: "a" * 10_000_001, "limit is 10,000,000"),
        (lambda: pd.DataFrame(np.zeros((10**6, 3), bool)), "limit is 2,000,000"),
        (lambda: pd.DataFrame({"a": ["a" * 10**6] * 99}), "limit is 10,000,000"),
    ],
)
def test_a_mistake_is_kept_until_it_is_logged(make, message):
    value = make()
    with pytest.raises((ValueError, TypeError), match=message):
        capture(value)


@pytest.mark.parametrize(
    "value",
    [
        Image(VALUES.reshape(20, 25)),
        Video(VALUES.reshape(5, 10, 10)),
        Audio(WAVE, 8000),
        Histogram(VALUES),
        pd.DataFrame({"a": VALUES}),
        media.Arrays(a=VALUES),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_damaged_record_says_where_it_is(value):
    kind, data, details = encoded(value)
    for damaged in (data[: len(data) // 2], data[9:], b""):
        with pytest.raises(RunFileError, match=f"The {kind} 'name' at step 3 cannot be read"):
            decode(record(kind, damaged, details))
