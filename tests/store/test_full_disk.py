"""A disk that stops taking data."""

import json
import re
import sys
import threading

import pytest

from nbmonitor import open_run
from nbmonitor.records import Entry
from nbmonitor.store import backlog
from nbmonitor.store.disk import Handle
from nbmonitor.store.reader import RunReader
from tests.store.helpers import (
    full_disk,
    run_python,
    sample,
    status,
    wait_until,
    write_steps,
    writer_at,
)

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


def closed_on_a_full_disk(path):
    writer = writer_at(path)
    write_steps(writer, 1, 5)
    writer.flush()
    with full_disk(path):
        write_steps(writer, 6, 9)
        writer.write(status(9))
        writer.close()
    (problem,) = writer.take_problems()
    assert "last records wait in memory" in problem
    return writer


def test_a_closed_writer_goes_on_trying_and_then_unlocks(path, monkeypatch):
    monkeypatch.setattr("nbmonitor.store.writer.FLUSH_SECONDS", 0.01)
    writer = closed_on_a_full_disk(path)
    wait_until(lambda: not writer.lingers)
    assert (RunReader(path).status(), writer_at(path).last_step) == ("finished", 9)


def test_the_next_writer_of_the_path_comes_after_what_was_waiting(path):
    closed_on_a_full_disk(path)
    assert writer_at(path, "auto").last_step == 9


# The limit stands for a disk that has no room at all, or none in the project's folder.
EXIT_ON_A_FULL_DISK = """
    import os, resource, tempfile, warnings
    from tests.store.helpers import full_disk, Path
    from tests.store.training import Training

    for name in ("XDG_CACHE_HOME", "TMPDIR"):
        os.environ[name] = tempfile.tempdir = os.path.abspath("elsewhere")
    os.mkdir("elsewhere")
    warnings.simplefilter("ignore")
    training = Training()
    monitor = training.watch(config={"lr": 0.05})
    for _ in range(100_000 if sys.argv[1] == "all" else 10):
        monitor.step(1.0)
    monitor.flush()
    if sys.argv[1] == "all":
        limit = os.path.getsize("run.h5")
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    else:
        outage = full_disk(Path("run.h5").resolve())
        outage.__enter__()
    training.train(monitor, 20)
    print(training.losses)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache folder, and limits file sizes")
@pytest.mark.parametrize("disks", ["project", "all"])
def test_at_exit_what_still_waits_is_saved_elsewhere(disks, tmp_path, monkeypatch):
    done = run_python(EXIT_ON_A_FULL_DISK, disks)
    losses, first = json.loads(done.stdout), 100_001 if disks == "all" else 11
    saved = open_run(re.search(r"are saved in (.*)\.$", done.stderr)[1])
    assert saved.series("loss/total").loc[first:].to_dict() == dict(enumerate(losses, first))
    assert (saved.status, saved.info["config"]) == ("finished", {"lr": 0.05})
    assert len(open_run("run.h5").series("loss/total")) == first - 1
    if disks == "all":
        assert [(gap["step"], gap["last_step"]) for gap in saved.gaps] == [(1, 100_000)]
        return
    # With the same cache folder, the path gives the whole run, and the next writer brings it home.
    cache = tmp_path / "elsewhere" / "nbmonitor"
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: cache)
    assert len(open_run("run.h5").series("loss/total")) == 30
    writer_at("run.h5", "create_append_nocheck").close()
    assert not list(cache.iterdir())
    assert len(open_run("run.h5").series("loss/total")) == 30
