"""A kill at every moment at which the disk can change, and a disk that refuses at each of them."""

import errno
import os
import shutil
from itertools import count, groupby

import h5py
import pytest

from nbmonitor.records import Entry, Finding
from nbmonitor.store import layout
from nbmonitor.store.reader import RunReader
from tests.store.helpers import contents, sample, status, write_steps, writer_at

pytestmark = [
    pytest.mark.usefixtures("only_explicit_flushes"),
    pytest.mark.skipif(not hasattr(os, "pwrite"), reason="intercepts POSIX system calls"),
]

CALLS_THAT_WRITE = ("pwrite", "ftruncate", "link", "unlink", "replace")


@pytest.fixture(autouse=True)
def _tiny_chunks(monkeypatch):
    """So that a few hundred steps split B-tree nodes, as millions would."""
    monkeypatch.setattr(layout.POINTS, "chunks", (2,))
    monkeypatch.setattr("nbmonitor.store.disk.Handle.sync", lambda self: None)


def life_of_a_run(path, committed):
    """Creation, new series, new tensors, a continuation and a resume."""
    writer = writer_at(path)
    committed()
    write_steps(writer, 1, 120)
    writer.write(sample(1, "a"))
    writer.flush()
    committed()
    write_steps(writer, 121, 140, ("loss", "new"))
    writer.write(sample(130, "ab"))
    writer.write(Entry(130, "batch", {"metadata": [1]}))
    writer.write(Finding("rule", "note", 135, None, "Message.", "Advice."))
    writer.close()
    committed()
    writer = writer_at(path, resume=125)
    committed()
    write_steps(writer, 125, 130, offset=7)
    writer.write(sample(128, "cb", bins=8))
    writer.write(status(130))
    writer.close()
    committed()


def film(monkeypatch, folder, frames):
    """Add to `frames` what a kill would leave in `folder`: in, and after, each system call."""

    def shoot():
        frames.append({file.name: file.read_bytes() for file in folder.iterdir()})

    def filmed(name, call):
        def run(*arguments, **options):
            if name == "pwrite":
                descriptor, data, offset = arguments
                is_append = offset >= os.fstat(descriptor).st_size
                for cut in (1, len(data) // 2, len(data) - 1) if is_append else (len(data) // 2,):
                    assert call(descriptor, data[:cut], offset) == cut
                    shoot()
            result = call(*arguments, **options)
            shoot()
            return result

        return run

    for name in CALLS_THAT_WRITE:
        monkeypatch.setattr(os, name, filmed(name, getattr(os, name)))


def restore(frame, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, data in frame.items():
        (folder / name).write_bytes(data)
    return folder / "run.h5"


def assert_continues(path):
    writer = writer_at(path)
    last = writer.last_step
    write_steps(writer, last + 1, last + 2)
    writer.close()
    assert writer.take_problems() == []
    with h5py.File(path, "r") as plain:
        assert plain["series/loss"]["step"].tolist() == list(range(1, last + 3))


def test_a_kill_at_any_write_leaves_a_whole_commit_that_can_be_continued(tmp_path, monkeypatch):
    live, frames, commits = tmp_path / "live", [], []
    live.mkdir()
    with monkeypatch.context() as patch:
        film(patch, live, frames)
        path = live / "run.h5"
        life_of_a_run(path, lambda: commits.append((len(frames), contents(path))))
    assert len(frames) > 150

    seen = set()
    for number, frame in enumerate(frames, 1):
        if number > 1 and frame == frames[number - 2]:
            continue
        path = restore(frame, tmp_path / "killed")
        returned = [state for end, state in commits if end <= number]
        if "run.h5" not in frame:
            assert not returned
        else:
            allowed = [state for _, state in commits[max(len(returned) - 1, 0) : len(returned) + 1]]
            found = contents(path)
            assert found in allowed, f"frame {number}"
            assert path.read_bytes() == frame["run.h5"], "a reader never writes"
            seen.add(next(index for index, (_, state) in enumerate(commits) if state == found))
        assert_continues(path)
    assert seen == set(range(len(commits)))


def test_a_kill_while_a_journal_is_replayed_loses_nothing(tmp_path, monkeypatch):
    folder, frames = tmp_path / "live", []
    folder.mkdir()
    writer = writer_at(folder / "run.h5")
    write_steps(writer, 1, 5)
    writer.flush()
    with monkeypatch.context() as patch:
        film(patch, folder, frames)
        write_steps(writer, 6, 9)
        writer.close()
    expected = contents(folder / "run.h5")
    path = restore(max(frames[::-1], key=lambda frame: len(frame["run.h5"])), folder)
    frames.clear()
    with monkeypatch.context() as patch:
        film(patch, folder, frames)
        writer_at(path).close()
    assert len(frames) > 10
    for frame in frames:
        assert contents(restore(frame, folder)) == expected


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_kill_while_a_run_is_set_aside_keeps_it(tmp_path, monkeypatch, hard_links):
    folder, frames = tmp_path / "live", []
    writer = writer_at(folder / "run.h5")
    write_steps(writer, 1, 5)
    writer.close()
    expected = contents(writer.path)
    if not hard_links:
        monkeypatch.setattr(os, "link", refusal(errno.EPERM))
    with monkeypatch.context() as patch:
        film(patch, folder, frames)
        writer_at(writer.path, "auto").close()
    for frame in frames:
        path = restore(frame, folder)
        writer_at(path, "auto").close()
        assert expected in [contents(file) for file in folder.glob("*.h5") if file.stat().st_size]


def refusal(code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.mark.parametrize("lasting", [False, True])
def test_a_refusal_of_any_system_call_neither_loses_nor_repeats_a_row(path, monkeypatch, lasting):
    monkeypatch.setattr("nbmonitor.store.disk.Handle.sync", lambda self: os.fsync(self.descriptor))
    for failing in count():
        path.unlink(missing_ok=True)
        writer = writer_at(path)
        write_steps(writer, 1, 3)
        writer.flush()
        calls = count()

        def unreliable(call, calls=calls, failing=failing):
            def run(*arguments):
                number = next(calls)
                if number == failing or (lasting and number > failing):
                    refusal(errno.EIO)()
                return call(*arguments)

            return run

        with monkeypatch.context() as patch:
            for name in ("pread", "pwrite", "ftruncate", "fsync"):
                patch.setattr(os, name, unreliable(getattr(os, name)))
            write_steps(writer, 4, 6)
            writer.write(Entry(5, "label", {"text": "once"}))
            writer.flush()
        assert RunReader(path).series("loss").steps.tolist() in ([1, 2, 3], [1, 2, 3, 4, 5, 6])
        writer.close()
        reader = RunReader(path)
        assert reader.series("loss").steps.tolist() == [1, 2, 3, 4, 5, 6]
        assert not len(reader.series("loss", superseded=True).steps)
        assert len(reader.entries("label")) == 1
        assert len(writer.take_problems()) <= 1
        if next(calls) <= failing:
            break
    assert failing > 20


def test_short_reads_and_writes_are_completed(tmp_path, monkeypatch):
    life_of_a_run(tmp_path / "usual.h5", lambda: None)
    pread, pwrite = os.pread, os.pwrite
    monkeypatch.setattr(os, "pread", lambda fd, length, at: pread(fd, (length + 1) // 2, at))
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, data[:101], at))
    life_of_a_run(tmp_path / "short.h5", lambda: None)
    assert contents(tmp_path / "short.h5") == contents(tmp_path / "usual.h5")


def test_a_commit_is_synced_before_anything_is_overwritten(path, monkeypatch):
    writer = writer_at(path)
    size, events, pwrite, ftruncate = path.stat().st_size, [], os.pwrite, os.ftruncate

    def write(descriptor, data, offset):
        events.append("append" if offset >= size else "overwrite")
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", write)
    monkeypatch.setattr(os, "ftruncate", lambda *a: (events.append("truncate"), ftruncate(*a)))
    monkeypatch.setattr("nbmonitor.store.disk.Handle.sync", lambda self: events.append("sync"))
    write_steps(writer, 1, 3)
    writer.flush()
    assert [event for event, _ in groupby(events)] == [
        "append",
        "sync",
        "overwrite",
        "sync",
        "truncate",
    ]
