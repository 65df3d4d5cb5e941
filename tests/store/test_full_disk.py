"""A disk that stops taking data."""

import threading

import pytest

from nbmonitor.records import Entry
from nbmonitor.store import backlog
from nbmonitor.store.disk import Handle
from nbmonitor.store.reader import RunReader
from tests.store.helpers import full_disk, sample, status, write_steps, writer_at

pytestmark = pytest.mark.usefixtures("only_explicit_flushes")


def test_each_outage_is_one_problem_and_loses_nothing(path):
    writer, last = writer_at(path), 0
    for room in (0, 1000):
        with full_disk(path, room):
            for first in range(last + 1, last + 6000, 2000):
                write_steps(writer, first, first + 1999)
                writer.flush()
                assert RunReader(path).last_step() == last
        (problem,) = writer.take_problems()
        assert "Training goes on" in problem
        writer.flush()
        last += 6000
        assert RunReader(path).series("loss").steps.tolist() == list(range(1, last + 1))
    writer.close()
    assert writer.take_problems() == []
    assert RunReader(path).entries("gap") == []


def test_an_overflow_drops_tensors_first_and_records_exactly_what_is_missing(path, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 100_000)
    writer = writer_at(path)
    with full_disk(path):
        for step in range(1, 201):
            write_steps(writer, step, step)
            writer.write(sample(step, "abcd"))
            writer.write(Entry(step, "progress", {}))
            if step % 20 == 0:
                writer.flush()
        writer.write(status(200))
    writer.flush()
    write_steps(writer, 201, 202)
    writer.close()
    assert len(writer.take_problems()) == 1

    reader = RunReader(path)
    gaps = {gap.data["what"]: (gap.step, gap.data["last_step"]) for gap in reader.entries("gap")}
    assert gaps.keys() == {"gradients", "scalars"}
    assert 1 < gaps["gradients"][0] < gaps["scalars"][0]
    assert gaps["gradients"][1] == gaps["scalars"][1] == 200
    assert reader.tensor_steps("gradients").tolist() == list(range(1, gaps["gradients"][0]))
    missing = set(range(1, 203)) - (set(reader.series("loss").steps) & set(reader.clock().steps))
    assert missing <= set(range(gaps["scalars"][0], 201))
    assert reader.status() == "finished"


def test_a_disk_that_hangs_holds_up_no_write(path, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 10_000)
    writer, hanging, freed = writer_at(path), threading.Event(), threading.Event()
    monkeypatch.setattr(Handle, "sync", lambda self: hanging.set() or freed.wait())
    write_steps(writer, 1, 1)
    flushing = threading.Thread(target=writer.flush)
    flushing.start()
    hanging.wait()
    for step in range(2, 100):
        write_steps(writer, step, step)
    problems = writer.take_problems()
    freed.set()
    flushing.join()
    writer.close()
    assert ["gaps" in problem for problem in problems + writer.take_problems()] == [True]
    assert RunReader(path).latest("gap").data["last_step"] == 99


def test_closing_on_a_full_disk_says_what_is_lost_and_unlocks(path):
    writer = writer_at(path)
    write_steps(writer, 1, 5)
    writer.flush()
    with full_disk(path):
        write_steps(writer, 6, 9)
        writer.close()
    (problem,) = writer.take_problems()
    assert "last records of the run are not in" in problem
    assert writer_at(path).last_step == 5


def test_deleting_the_file_is_reported(path):
    writer = writer_at(path)
    try:
        path.unlink()
    except PermissionError:
        pytest.skip("this system does not delete open files")
    for step in (1, 2):
        write_steps(writer, step, step)
        writer.flush()
    (problem,) = writer.take_problems()
    assert "was deleted" in problem
