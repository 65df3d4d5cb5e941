"""The media that a view holds: which, how large, and at what cost."""

import io
import tracemalloc
import wave

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import nbmonitor
from nbmonitor.records import Media
from nbmonitor.store.reader import RunReader
from nbmonitor.view.history import History
from nbmonitor.view.media_feed import MediaFeed
from nbmonitor.view.media_history import MEDIA_BYTES
from nbmonitor.view.page import fragment
from nbmonitor.view.previews import preview
from nbmonitor.view.queries import answer
from tests.view.frames import logged, shown_media, unpack, unpack_page, write_run

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.integers(256, size=shape, dtype=np.uint8)


def test_a_live_view_holds_the_latest_and_an_even_spread_within_its_rate():
    history, held, sent = History("run"), {}, 0
    feed, png = MediaFeed(history.media), logged("a", 0, nbmonitor.Image(noise(100, 100, 3))).data
    for step in range(1, 1_001):
        history.add(Media("a", step, step, "image", png))
        frames = feed.frames(step / 4, force=False)
        sent += sum(map(len, frames.values()))
        held |= frames
    steps = list(shown_media(held)["a"])
    assert (steps[0], len(steps) > 25, steps[-1] > 900) == (1, True, True)
    assert sent / 250 < 55_000
    held |= feed.frames(250, force=True)
    steps = list(shown_media(held)["a"])
    assert steps[-1] == 1_000
    assert np.diff(steps).max() < 3 * 1_000 / len(steps)
    assert sum(map(len, held.values())) < 1.5 * MEDIA_BYTES


def test_memory_is_flat_though_no_view_asks_for_previews():
    history, sizes = History("run"), []
    tracemalloc.start()
    for step in range(600):
        history.add(Media("a", step, step, "image", bytes(1_000_000)))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(sizes) < 40_000_000


def test_a_later_item_at_a_step_stands_and_a_damaged_one_says_so():
    history = History("run")
    for step, text in [(7, "old"), (-3, "early"), (7, "new")]:
        history.add(logged("note", step, text))
    history.add(Media("broken", 1, 0, "image", b"no picture"))
    shown = shown_media(unpack_page(fragment(history))[1])
    assert {step: data for step, (_, data) in shown["note"].items()} == {-3: b"early", 7: b"new"}
    assert "not a PNG" in shown["broken"][1][0]["text"]


def test_a_file_is_read_only_for_what_is_shown_and_the_kernel_has_the_rest(monkeypatch):
    big = logged("big", 5, nbmonitor.Image(noise(300, 300, 3)))
    records = [Media("many", step, step, "text", b"%d" % step) for step in range(3_000)]
    records += [Media(f"name {number}", 1, 1, "text", b"x") for number in range(500)]
    reader, read, media = write_run("run.h5", [*records, big]), [], RunReader.media
    monkeypatch.setattr(RunReader, "media", lambda it, rows: read.extend(rows) or media(it, rows))
    shown = shown_media(unpack_page(fragment(History.load(reader)))[1])
    assert (len(shown), len(read) < 200, max(shown["many"])) == (502, True, 2_999)
    assert shown["big"][5][0]["reduced"]
    for name, step, data in [("many", 1_234, b"1234"), ("big", 5, big.data), ("name 499", 1, b"x")]:
        _, arrays = unpack(answer(reader, {"about": "media", "name": name, "step": step}))
        assert arrays[str(step)].tobytes() == data


@pytest.mark.parametrize("shape", [(400, 600, 3), (400, 600, 4), (1, 90_000, 3), (30, 90, 90, 3)])
def test_a_large_picture_or_video_is_reduced_to_its_limit(shape):
    value = (nbmonitor.Image if len(shape) == 3 else nbmonitor.Video)(noise(*shape))
    about, data = preview(logged("a", 1, value), 10_000)
    assert (about["height"], about["width"]) == shape[-3:-1]
    assert (len(data) <= 10_000, about["reduced"]) == (True, "compressed")
    assert getattr(Image.open(io.BytesIO(data)), "is_animated", False) == (len(shape) == 4)


def test_a_long_sound_keeps_its_pitch_and_says_where_it_is_cut():
    tone = np.sin(2 * np.pi * 440 * np.arange(441_000) / 44_100)
    about, data = preview(logged("a", 1, nbmonitor.Audio(tone, 44_100)), 44_100)
    with wave.open(io.BytesIO(data)) as sound:
        samples, rate = np.frombuffer(sound.readframes(10**6), "<i2"), sound.getframerate()
    assert np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples) == 440
    assert (about["seconds"], about["reduced"]) == (10, "the first 2.0 s")


def test_a_long_table_says_its_true_size():
    frame = pd.DataFrame({"text": ["<b>"] * 5_000, "n": range(5_000)})
    about, _ = preview(logged("a", 1, frame), 2_000)
    assert about["rows"][:2] == [["text", "n"], ["<b>", "0"]]
    assert about["shape"] == [5_000, 2]
    assert about["reduced"].startswith(f"the first {len(about['rows']) - 1} ")


def test_unequal_bins_are_drawn_by_their_density():
    histogram = nbmonitor.Histogram(np_histogram=([64, 64], [0, 1, 4]))
    about, _ = preview(logged("a", 1, histogram), 2_000)
    assert about["counts"] == pytest.approx([4] * 16 + [4 / 3] * 48, rel=1e-3)
    assert (about["low"], about["high"], about["exact"]) == (0, 4, False)
