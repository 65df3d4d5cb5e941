"""Logs that change give what a first reading of them would, whatever becomes of the cache."""

import multiprocessing
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto import event_pb2
from tensorboard.plugins.text.summary_v2 import text_pb
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import nbmonitor
from nbmonitor.records import Media, Points, Scalars
from nbmonitor.store.run_file import LockedFile, RunFile
from nbmonitor.tfevents import cache, cache_folder, event_source, reader
from tests.store.helpers import writer_at
from tests.tfevents.helpers import append, event, event_file, framed, points, scalar
from tests.view.frames import shown_series


def note(step, text):
    return event(text_pb("note", text), step)


def folder_writer(folder, name="nbmonitor.h5"):
    return writer_at(Path(folder, name))


def log(writer, step, value, time):
    series = {"a": Points(np.array([step]), np.array([value], float))}
    writer.write(Scalars(series, {"a": np.array([time], float)}))
    writer.write(Media("note", step, time, "text", b"%d" % value, {}, own_steps=True))


def assert_has(run, logged):
    """`logged` has (step, value), in the order in which later ones stand."""
    standing = dict(logged)
    aside = sorted(set(logged) - set(standing.items()))
    assert (points(run), points(run, superseded=True)) == (standing, aside)
    assert {step: int(text) for step, text in run.media("note").items()} == standing
    hidden = run.media("note", superseded=True).items()
    assert sorted((step, int(text)) for step, texts in hidden for text in texts) == aside


@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 3)), min_size=3, max_size=7))
def test_the_later_file_stands_in_whatever_order_files_grow(tmp_path_factory, writes):
    folder, logged = tmp_path_factory.mktemp("logs"), []
    event_file(folder, 2).touch()
    run = nbmonitor.open_run(folder)
    for value, (number, step) in enumerate(writes):
        append(framed(scalar(step, value), note(step, str(value))), folder, number)
        logged.append((number, value, step))
        assert_has(run, [(step, value) for _, value, step in sorted(logged)])


@settings(max_examples=6)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.booleans()), min_size=4, max_size=9)
)
def test_the_later_time_stands_among_our_files_and_event_files(tmp_path_factory, writes):
    folder, logged = tmp_path_factory.mktemp("logs"), []
    writers = [folder_writer(folder), folder_writer(folder, "nbmonitor-process-1.h5")]
    run = nbmonitor.open_run(folder)
    for value, (which, step, looks) in enumerate(writes):
        if which == 2:
            events = [scalar(step, value), note(step, str(value))]
            events[0].wall_time = events[1].wall_time = value
            append(framed(*events), folder)
        else:
            log(writers[which], step, value, time=value)
            writers[which].flush()
        logged.append((step, value))
        if looks:
            assert_has(run, logged)
    for writer in writers:
        writer.close()
    assert_has(run, logged)


def test_a_watched_model_beside_event_files():
    append(framed(scalar(100, 1)))
    model, run = torch.nn.Linear(2, 1), nbmonitor.open_run("logs")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(name):
        options = {"every": nbmonitor.Every(tensors=1), "show": False, "config": {"lr": 0.1}}
        with nbmonitor.watch(model, optimizer, f"logs/{name}", **options) as monitor:
            for step in range(4):
                (loss := model(torch.ones(2)).square().sum()).backward()
                optimizer.step()
                monitor.step(loss, metadata=step)
                monitor.flush()
                assert run.status == "running"

    train("nbmonitor.h5")
    own = nbmonitor.open_run("logs/nbmonitor.h5")
    assert run.names == sorted([*own.names, "a"])
    assert run.to_pandas().drop(columns="a", index=100).equals(own.to_pandas())
    assert run.stats("gradients", "weight").equals(own.stats("gradients", "weight"))
    assert run.layers("gradient_norm").equals(own.layers("gradient_norm"))
    assert [run.batch_metadata(step + 1) for step in range(4)] == [0, 1, 2, 3]
    assert (run.info["config"], run.info["sessions"]) == ({"lr": 0.1}, own.info["sessions"])
    with pytest.warns(nbmonitor.MonitorWarning, match="process-1.h5 has a second training loop"):
        train("nbmonitor-process-1.h5")


@pytest.mark.parametrize("second", ["torch", "ours"])
@pytest.mark.parametrize("is_followed", [False, True])
def test_a_purge_sets_aside_what_an_earlier_event_file_has(second, is_followed):
    def write(writer, steps, value):
        with writer:
            for step in steps:
                writer.add_scalar("a", value, step)
                writer.add_text("note", str(value), step)

    write(TorchWriter("logs/train"), range(6), 1)
    write(TorchWriter("logs/val"), range(6), 1)
    before = nbmonitor.open_run("logs/train").dashboard() if is_followed else None
    kind = TorchWriter if second == "torch" else nbmonitor.SummaryWriter
    write(kind("logs/train", purge_step=2, filename_suffix="z"), [2, 3], 2)

    run = nbmonitor.open_run("logs/train")
    assert points(run) == {0: 1, 1: 1, 2: 2, 3: 2}
    assert points(run, superseded=True) == [(step, 1) for step in range(2, 6)]
    assert {step for name in run.media_names for step in run.media(name)} == {0, 1, 2, 3}
    if second == "torch":
        reference = EventAccumulator("logs/train").Reload().Scalars("a")
        assert points(run) == {event.step: event.value for event in reference}
        both = nbmonitor.open_run("logs")
        assert (len(both.series("train/a")), len(both.series("val/a"))) == (4, 6)
    if before is not None:
        before.publish(force=True)
        assert shown_series({"base": before._base, "tail": before._tail})["/a"] == points(run)


def test_a_purge_within_an_event_file():
    start = event_pb2.Event(step=1, session_log={"status": event_pb2.SessionLog.START})
    append(framed(scalar(0, 1), scalar(1, 1), scalar(2, 1), start, scalar(1, 2)))
    run = nbmonitor.open_run("logs")
    assert (points(run), points(run, superseded=True)) == ({0: 1, 1: 2}, [(1, 1), (2, 1)])


def test_a_purge_in_our_file():
    append(framed(scalar(0, 1)))
    with nbmonitor.SummaryWriter("logs") as writer:
        writer.add_scalar("a", 2, 5)
        writer.add_text("note", "gone", 5)
        writer.flush()
        run = nbmonitor.open_run("logs")
        assert points(run) == {0: 1, 5: 2}
    with nbmonitor.SummaryWriter("logs", purge_step=3) as writer:
        writer.add_scalar("a", 4, 3)
    assert (points(run), points(run, superseded=True)) == ({0: 1, 3: 4}, [(5, 2)])
    assert (len(run.media("note")), run.media("note", superseded=True)[5]) == (0, ["gone"])


@pytest.mark.parametrize("steps", [[0], [0, 1], [0, 1, 2], None], ids=str)
def test_a_file_that_is_replaced_or_deleted(steps):
    append(framed(scalar(9, 9)), number=2)
    path = append(framed(scalar(0, 1), scalar(1, 1)))
    os.utime(path, (0, 0))
    dashboard = (run := nbmonitor.open_run("logs")).dashboard()
    history = dashboard._publisher.history
    path.write_bytes(framed(*(scalar(step, 5) for step in steps))) if steps else path.unlink()
    assert points(run) == {**dict.fromkeys(steps or [], 5), 9: 9}
    assert points(run, superseded=True) == []
    dashboard.publish()
    assert dashboard._publisher.history is not history


def test_status_and_revision_and_an_untouched_folder():
    path = append(framed(scalar(0, 1)))
    run = nbmonitor.open_run("logs")
    revisions = [run._reader.revision()]
    assert (run.status, run._reader.revision()) == ("running", revisions[0])
    append(framed(scalar(1, 1)))
    revisions.append(run._reader.revision())
    os.utime(path, (0, time.time() - 600))
    assert run.status == "finished"
    assert revisions[0] != revisions[1] != run._reader.revision()
    assert os.listdir("logs") == [path.name]
    shutil.rmtree("logs")
    with pytest.raises(FileNotFoundError, match="logs"):
        run.series("a")


@pytest.fixture
def many(monkeypatch):
    """Logs that take several commits, and their points."""
    monkeypatch.setattr(cache, "BATCH_BYTES", 1)
    monkeypatch.setattr(event_source, "BATCH_BYTES", 1)
    for number in range(3):
        append(framed(*(scalar(10 * number + step, step) for step in range(10))), number=number)
    return {step: step % 10 for step in range(30)}


@pytest.mark.parametrize("commits", [0, 1, 2])
@pytest.mark.parametrize("is_committed", [False, True])
def test_an_interrupt_doubles_and_loses_nothing(many, monkeypatch, commits, is_committed):
    edit, done = RunFile.edit, []

    def interrupted(self, action):
        def failing(file):
            action(file)
            raise KeyboardInterrupt

        edit(self, action if len(done) < commits or is_committed else failing)
        done.append(action)
        if len(done) > commits:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFile, "edit", interrupted)
        with pytest.raises(KeyboardInterrupt):
            nbmonitor.open_run("logs")
    run = nbmonitor.open_run("logs")
    assert (points(run), points(run, superseded=True)) == (many, [])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_that_open_a_folder_at_once(many):
    def check():
        run = nbmonitor.open_run("logs")
        assert (points(run), points(run, superseded=True)) == (many, [])

    others = [multiprocessing.get_context("fork").Process(target=check) for _ in range(3)]
    for process in others:
        process.start()
    check()
    for process in others:
        process.join()
        assert process.exitcode == 0


@pytest.mark.parametrize("fate", ["deleted", "cut", "damaged", "held"])
def test_a_cache_that_is_of_no_use(fate, monkeypatch):
    append(framed(scalar(0, 1234.5)))
    run = nbmonitor.open_run("logs")
    path = run._reader.cache_path()
    if fate == "deleted":
        shutil.rmtree(path.parent)
    elif fate == "held":
        monkeypatch.setattr(reader, "_PATIENCE_SECONDS", 0)
        holder = LockedFile(path)
    else:
        data = path.read_bytes()
        path.write_bytes(
            data[:999] if fate == "cut" else data.replace(np.float64(1234.5).tobytes(), bytes(8))
        )
    assert points(run) == {0: 1234.5}
    append(framed(scalar(1, 2)))
    assert points(run) == points(nbmonitor.open_run("logs")) == {0: 1234.5, 1: 2}
    if fate == "held":
        holder.release()


def test_a_cache_folder_that_cannot_be_written(monkeypatch):
    path = append(framed(scalar(0, 1)))
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: path.resolve())
    assert points(nbmonitor.open_run("logs")) == {0: 1}


def test_old_caches_are_pruned(monkeypatch, tmp_path):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "cache")
    paths = []
    for name in "abcd":
        append(framed(scalar(0, 1)), name)
        paths.append(nbmonitor.open_run(name)._reader.cache_path())
    for path, days in zip(paths, [0, 1, 2, 40], strict=True):
        os.utime(path, (0, time.time() - days * 86_400))
    cache_folder.prune(paths[0].parent)
    assert [path.exists() for path in paths] == [True, True, True, False]
    monkeypatch.setattr(cache_folder, "MAX_BYTES", 2.5 * paths[0].stat().st_size)
    nbmonitor.open_run("d")
    assert [path.exists() for path in paths] == [True, True, False, True]
