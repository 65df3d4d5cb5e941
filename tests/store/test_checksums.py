"""Bits that the disk flips, and bytes that it loses."""

import random
import shutil
import struct
import tracemalloc
import zlib

import h5py
import numpy as np
import pytest

from nbmonitor.errors import RunFileError
from nbmonitor.records import Entry
from nbmonitor.store.disk import Handle
from nbmonitor.store.reader import RunReader
from tests.store.helpers import ROOT, contents, sample, status, write_steps, writer_at

pytestmark = pytest.mark.usefixtures("only_explicit_flushes")


@pytest.fixture
def run(path):
    writer = writer_at(path)
    write_steps(writer, 1, 10, ["first", "second"])
    writer.flush()
    write_steps(writer, 1, 10, ["loss/total"], offset=0.123)
    writer.write(sample(1, "ab"))
    writer.write(Entry(3, "batch", {"metadata": ["a text to find"]}))
    writer.write(status(10))
    writer.close()
    return path


def flip(path, offset, mask):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ mask]))


def place_of_step_4(path):
    return path.read_bytes().index(struct.pack("<qd", 4, 2.123)) + 8


def test_a_flipped_bit_changes_nothing_wherever_it_is(run):
    data, expected, chance = run.read_bytes(), contents(run), random.Random(0)
    used = np.flatnonzero(np.frombuffer(data, "u1")).tolist()
    with h5py.File(run) as file:
        table = file["checksums"].id.get_offset()
    # The superblock, the checksums and the seal, then what is in use, then anything.
    places = [*range(0, 56, 4), *range(table, table + 12, 3), *range(len(data) - 40, len(data), 3)]
    for offset in [*places, *chance.sample(used, 60), *chance.sample(range(len(data)), 20)]:
        mask = 1 << chance.randrange(8)
        flip(run, offset, mask)
        assert contents(run) == expected, offset
        flip(run, offset, mask)


def test_a_run_with_a_flipped_bit_continues_without_taking_it_for_true(run):
    flip(run, place_of_step_4(run) + 7, 1)
    writer = writer_at(run)
    write_steps(writer, 11, 12, ["loss/total"], offset=0.123)
    writer.close()
    assert RunReader(run).series("loss/total").values.tolist() == [
        step / 2 + 0.123 for step in range(1, 13)
    ]


def test_worse_damage_is_named_and_the_rest_still_reads(run):
    flip(run, place_of_step_4(run), 0b11)
    flip(run, run.read_bytes().index(b"a text to find"), 0xFF)
    reader = RunReader(run)
    with pytest.raises(RunFileError, match=r"is damaged: .*checksum, in series/loss/total"):
        reader.series("loss/total")
    with pytest.raises(RunFileError, match=r"is damaged: .*checksum, in entries/batch"):
        reader.entries("batch")
    for name in ("first", "second"):
        assert reader.series(name).values.tolist() == [step / 2 for step in range(1, 11)]
    assert (reader.status(), reader.tensor_names("gradients")) == ("finished", ["a", "b"])


def test_no_damaged_sector_gives_a_wrong_value(run):
    data, expected, errors = run.read_bytes(), contents(run), 0
    for offset in range(0, len(data), 2048):
        noise = random.Random(offset).randbytes(512)[: len(data) - offset]
        run.write_bytes(data[:offset] + noise + data[offset + 512 :])
        try:
            assert contents(run) == expected, offset
        except RunFileError:
            errors += 1
    assert errors > 20


def test_the_checksums_are_as_documented_after_growing_and_shrinking(path):
    writer = writer_at(path)
    for first in range(1, 400_000, 50_000):
        write_steps(writer, first, first + 49_999)
        writer.flush()
    writer.close()
    writer_at(path, resume=399_000).close()
    data = path.read_bytes()
    (size,) = struct.unpack("<Q", data[-12:-4])
    magic, table, length = struct.unpack_from("<8sQI", data, size)
    assert (magic, zlib.crc32(data[size:-4])) == (b"NBMSEAL1", *struct.unpack("<I", data[-4:]))
    with h5py.File(path) as file:
        stored, offset = file["checksums"][:], file["checksums"].id.get_offset()
    assert (offset, len(stored)) == (table, 1024 * length)
    assert length > 1
    stored[table // 4096 :][:length] = struct.unpack_from(f"<{length}I", data, size + 20)
    blocks = [data[at : min(at + 4096, size)].ljust(4096, b"\0") for at in range(0, size, 4096)]
    assert stored[: len(blocks)].tolist() == [zlib.crc32(block) for block in blocks]


def test_an_edit_by_another_program_is_no_damage_and_continuing_seals_it_again(run):
    expected = contents(run)
    with h5py.File(run, "r+") as file:
        file.attrs["note"] = 1
    assert contents(run) == expected
    writer_at(run).close()
    flip(run, place_of_step_4(run), 4)
    assert contents(run) == expected


def test_a_file_from_before_checksums_gets_them_when_it_is_continued(path):
    shutil.copy(ROOT / "tests" / "fixtures" / "format-1.h5", path)
    expected = contents(path)
    writer_at(path, "create_append_nocheck").close()
    loss = RunReader(path).series("loss/total").values[0]
    flip(path, path.read_bytes().index(struct.pack("<qd", 1, loss)) + 15, 1)
    np.testing.assert_equal(contents(path), expected)


def test_a_commit_of_20_series_writes_little(path, monkeypatch):
    names, written, write = [f"series/{number}" for number in range(20)], [], Handle._write_once
    writer = writer_at(path)
    write_steps(writer, 1, 20_000, names)
    writer.flush()
    monkeypatch.setattr(Handle, "_write_once", lambda *a: written.append(write(*a)) or written[-1])
    write_steps(writer, 20_001, 20_001, names)
    writer.flush()
    # Twice what the same commit writes without checksums.
    assert 0 < sum(written) <= 2 * 13_076


def test_blocks_that_are_read_whole_are_not_kept(path):
    writer = writer_at(path)
    for step in range(1, 401):
        writer.write(Entry(step, "confusion", {"phase": "a", "head": "", "counts": [[0] * 10_000]}))
    writer.close()
    reader = RunReader(path)
    tracemalloc.start()
    labels = reader.pass_labels("confusion")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(labels) == 400
    assert peak < 400 * 4096 / 2
