"""A run's file is deleted, moved or overwritten while the model trains."""

import os
import shutil
import struct
from pathlib import Path

import h5py
import pytest

from nbmonitor import MonitorWarning, open_run
from tests.store.helpers import wait_until
from tests.store.training import Training

pytestmark = [
    pytest.mark.usefixtures("only_explicit_flushes"),
    pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody move an open file"),
]

RUN = Path("runs/run.h5")


def train_through(accident, warning):
    """Ten steps before the accident and ten after. Returns the monitor and the losses."""
    training = Training()
    with training.watch(RUN, config={"lr": 0.05}) as monitor:
        training.train(monitor, 5)
        monitor.flush()
        shutil.copy(RUN, "at step 5.h5")
        training.train(monitor, 5)
        monitor.flush()
        accident()
        if warning:
            with pytest.warns(MonitorWarning, match=warning) as caught:
                training.train(monitor, 10), monitor.flush()
            assert len(caught) == 1
        else:
            training.train(monitor, 10)
    assert (monitor.run.status, monitor.run.info["config"]) == ("finished", {"lr": 0.05})
    return monitor, dict(enumerate(training.losses, 1))


def other_file():
    Path("other").write_text("someone else's")
    return "other"


def to_the_trash():
    Path(".local/share/Trash/files").mkdir(parents=True)
    RUN.rename(".local/share/Trash/files/run.h5")


def swap_for_a_copy():
    os.replace(shutil.copy(RUN, "copy"), RUN)


def add_a_note():
    with h5py.File(RUN, "r+", locking=False) as file:
        file.attrs["note"] = 1


@pytest.mark.parametrize(
    ("accident", "warning", "path"),
    [
        (RUN.unlink, "was deleted.*back in", RUN),
        (lambda: shutil.rmtree("runs"), "was deleted.*back in", RUN),
        (to_the_trash, "was deleted.*back in", RUN),
        (lambda: RUN.rename("runs/better.h5"), "was moved.*better.h5", "runs/better.h5"),
        (lambda: os.rename("runs", "old"), "was moved", "old/run.h5"),
        (lambda: os.replace(other_file(), RUN), "was replaced.*run.1.h5", "runs/run.1.h5"),
        (swap_for_a_copy, None, RUN),
        (add_a_note, None, RUN),
    ],
)
def test_the_whole_run_is_kept(accident, warning, path):
    monitor, losses = train_through(accident, warning)
    assert monitor.path == Path(path).resolve()
    run = open_run(path)
    assert (run.series("loss/total").to_dict(), run.gaps) == (losses, [])
    assert run.stats("gradients", "0.weight").index[0] == 1
    assert monitor.state_dict()["run_id"] == run.info["run_id"]
    if "replaced" in str(warning):
        assert RUN.read_text() == "someone else's"


def damage_the_loss():
    data = RUN.read_bytes()
    loss = open_run(RUN).series("loss/total")[2]
    with RUN.open("r+b") as file:
        file.seek(data.index(struct.pack("<qd", 2, loss)))
        file.write(b"\xff" * 16)


@pytest.mark.parametrize(
    ("accident", "path", "lost"),
    [
        (lambda: RUN.write_bytes(b""), RUN, range(1, 11)),
        (lambda: shutil.copy(other_file(), RUN), "runs/run.1.h5", range(1, 11)),
        (lambda: shutil.copy("another run.h5", RUN), "runs/run.1.h5", range(1, 11)),
        (lambda: shutil.copy("at step 5.h5", RUN), RUN, range(6, 11)),
        (damage_the_loss, "runs/run.1.h5", range(1, 11)),
    ],
)
def test_after_overwriting_the_rest_is_kept_and_the_other_file_left_alone(accident, path, lost):
    def and_remember():
        accident()
        left.append(RUN.read_bytes())

    Training(seed=1).session(30, "another run.h5")
    left = []
    monitor, losses = train_through(and_remember, "was overwritten|was damaged")
    assert monitor.path == Path(path).resolve()
    run = open_run(path)
    assert run.series("loss/total").to_dict() == {s: v for s, v in losses.items() if s not in lost}
    assert [(gap["step"], gap["last_step"]) for gap in run.gaps] == [(lost[0], lost[-1])]
    assert run.info["model"]["class"] == "Sequential"
    assert path == RUN or [RUN.read_bytes()] == left


def test_a_run_that_is_deleted_after_its_last_step_stays_deleted():
    for seed in range(2):
        training = Training(seed)
        monitor = training.watch(RUN, mode="create")
        training.train(monitor, 2)
        if not seed:
            shutil.rmtree("runs")
    monitor.close()
    assert (os.listdir("runs"), monitor.run.info["last_step"]) == (["run.h5"], 2)


def test_a_run_is_found_where_it_was_moved_while_it_rested():
    training = Training()
    with training.watch(RUN) as monitor:
        training.train(monitor, 2)
        monitor.flush()
        RUN.rename("moved.h5")
        with pytest.warns(MonitorWarning, match="was moved"):
            assert monitor.run.series("loss/total").tolist() == training.losses


@pytest.mark.filterwarnings("ignore:.*was deleted in mid-run")
@pytest.mark.parametrize("work", ["steps", "passes"])
def test_a_run_that_is_deleted_and_goes_on_comes_back_unasked(monkeypatch, work):
    def goes_on():
        if work == "steps":
            training.train(monitor, 1)
        else:
            with monitor.validation():
                monitor.observe(1.0)
        return RUN.exists()

    monkeypatch.setattr("nbmonitor.store.writer.FLUSH_SECONDS", 0.01)
    training = Training()
    with training.watch(RUN) as monitor:
        training.train(monitor, 2)
        RUN.unlink()
        wait_until(goes_on)
    assert monitor.run.series("loss/total").tolist() == training.losses
