"""Logs that are cut off, damaged or beyond a limit."""

import struct
import zlib

import pytest
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

import nbmonitor
from nbmonitor import MonitorWarning
from nbmonitor.records import MAX_NAME_LENGTH
from nbmonitor.tfevents import event_source
from nbmonitor.tfevents.framing import MAX_RECORD_BYTES
from tests.tfevents.helpers import append, event, framed, points, scalar

FIRST, SECOND, THIRD = (framed(scalar(step, step)) for step in (1, 2, 3))


def opened(match):
    with pytest.warns(MonitorWarning, match=match) as caught:
        run = nbmonitor.open_run("logs")
    assert len(caught) == 1
    return run


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]


def test_a_cut_record_is_read_once_it_is_whole():
    append(FIRST)
    run = nbmonitor.open_run("logs")
    for start in range(0, len(SECOND), 5):
        assert points(run) == {1: 1}
        append(SECOND[start : start + 5])
    assert (points(run), run.gaps) == ({1: 1, 2: 2}, [])


@pytest.mark.parametrize(
    "middle",
    [
        *(flipped(SECOND, at) for at in (0, 2, 7, 9, 20, len(SECOND) - 1)),
        SECOND[:20],
        bytes(100_000),
        framed(b"\x2a\x7f is no event"),
    ],
    ids=range(9),
)
def test_what_is_sound_around_damage_is_read(middle):
    path = append(FIRST + middle + THIRD)
    run = opened(rf"{path.name}, at byte {len(FIRST)}: ")
    append(framed(scalar(4, 4)))
    assert points(run) == {1: 1, 3: 3, 4: 4}
    assert [f"at byte {len(FIRST)}" in gap["reason"] for gap in run.gaps] == [True]


def test_bytes_that_arrive_late_are_no_damage():
    path = append(FIRST + bytes(len(SECOND)))
    run = opened("no sound one was found after it")
    path.write_bytes(FIRST + SECOND + THIRD)
    assert (points(run), run.gaps) == ({1: 1, 2: 2, 3: 3}, [])


@pytest.mark.parametrize("length", [MAX_RECORD_BYTES + 1, 2**63])
def test_a_record_beyond_the_limit(length):
    header = struct.pack("<Q", length)
    path = append(FIRST + header + struct.pack("<I", masked_crc32c(header)))
    if length < 2**32:
        with path.open("r+b") as file:
            file.truncate(len(FIRST) + length + 16)
    append(THIRD)
    assert points(opened(f"A record of {length:,} bytes is beyond the limit")) == {1: 1, 3: 3}


def huge_png():
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", 50_000, 50_000, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT") + chunk(b"IEND")


HUGE = {"dim": [{"size": 10**6}] * 2}


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ({"image": {"encoded_image_string": huge_png()}}, "limit"),
        ({"image": {"encoded_image_string": b"<svg/>"}}, "left out"),
        ({"audio": {"encoded_audio_string": b"RIFF"}}, "WAV"),
        ({"tensor": {"dtype": 1, "float_val": [1], "tensor_shape": HUGE}}, "limit"),
        ({"tensor": {"dtype": 7, "string_val": [b""], "tensor_shape": HUGE}}, "limit"),
        ({"tensor": {"dtype": 1, "tensor_content": b"123"}}, "left out"),
        ({"tensor": {"dtype": 21}}, "type number 21"),
        ({"histo": {"bucket": [1, 2], "bucket_limit": [1]}}, "edges"),
        ({"simple_value": 1, "tag": "x" * (MAX_NAME_LENGTH + 1)}, "characters"),
    ],
)
def test_a_value_that_is_refused(value, reason):
    append(FIRST + framed(event({"value": [{"tag": "bad", **value}]}, 7)) + THIRD)
    run = opened(f"at byte {len(FIRST)}: .*{reason}")
    assert (run.names, run.media_names, points(run), len(run.gaps)) == (["a"], [], {1: 1, 3: 3}, 1)


def test_too_many_series_and_too_many_problems(monkeypatch):
    monkeypatch.setattr(event_source, "MAX_SERIES", 2)
    append(framed(*(scalar(0, 1, tag) for tag in "abcd"), *[scalar(2**60, 1)] * 200))
    run = opened("beyond the limit of 2 for series.*'c'.*100 more")
    assert (run.names, points(run), len(run.gaps)) == (["a", "b"], {0: 1}, 101)
    assert "Further problems" in run.gaps[-1]["reason"]


def test_a_damaged_run_file_beside_event_files():
    append(FIRST).with_name("nbmonitor.h5").write_bytes(b"something else")
    assert points(opened("nbmonitor.h5 is not an nbmonitor run")) == {1: 1}
