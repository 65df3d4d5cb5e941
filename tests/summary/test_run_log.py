"""Whose file a writer's calls reach, and when."""

import multiprocessing
import pickle
import shutil
from pathlib import Path

import pytest

from nbmonitor import MonitorWarning, open_run
from nbmonitor.summary.run_log import RunLog
from tests.monitor.helpers import classifier, train, watch

FILE = "logs/nbmonitor.h5"


def test_a_flush_is_done_by_the_time_that_this_process_reads():
    log = RunLog("logs")
    log.scalar("a", 1, None)
    run = open_run(FILE)
    for step in range(1, 4):
        log.scalar("a", [step], step + 0.5, time=1000 + step)
        log.media("b", lambda step=step: str(step), step)
        log.flush()
        assert run.series("a").index[-1] == step
        assert run.media("b")[step] == str(step)
    log.close()
    assert run.to_pandas()["time"].iloc[-1].timestamp() == 1003


def test_writers_of_one_folder_share_a_run_and_may_go_on_after_close():
    first, second = RunLog("logs"), RunLog("logs")
    for step in range(3):
        first.scalar("a", step, step)
        second.scalar("b", step, step)
        first.close()
        first.close()
    second.config({"lr": 0.1, "hub_token": "hf_" + "a1B2" * 9})
    second.close()
    run = open_run(FILE)
    assert run.series("a").tolist() == run.series("b").tolist() == [0, 1, 2]
    assert (run.status, len(run.info["sessions"]), run.info["config"]["lr"]) == ("finished", 1, 0.1)
    assert b"a1B2" not in Path(FILE).read_bytes()


def test_purge_step_sets_later_steps_aside():
    old = RunLog("logs")
    for step in range(5):
        old.scalar("a", step, step)
        old.media("b", lambda: "old", step)
    new = RunLog("logs", purge_step=3)
    new.scalar("a", 30, 3)
    new.close()
    run = open_run(FILE)
    assert (run.series("a").tolist(), list(run.media("b"))) == ([0, 1, 2, 30], [0, 1, 2])
    assert run.series("a", superseded=True).tolist() == [3, 4]


def test_a_deleted_folder_starts_afresh_although_its_writer_is_open():
    old = RunLog("logs")
    old.scalar("old", 1, 0)
    shutil.rmtree("logs")
    new = RunLog("logs")
    new.scalar("new", 1, 0)
    new.close()
    assert open_run(FILE).names == ["new"]


def test_a_model_watched_in_the_writers_folder_joins_its_run():
    log, (model, optimizer) = RunLog("logs"), classifier()
    log.media("args", lambda: "before", 0)
    with watch(model, optimizer, "logs") as monitor:
        losses = train(monitor, model, optimizer, 3)
        log.scalar("loss/total", 7, 100)
        log.close()
        train(monitor, model, optimizer, 1)
    log.scalar("after", 1, 0)
    log.close()
    run = open_run(FILE)
    assert [each.name for each in Path("logs").iterdir()] == ["nbmonitor.h5"]
    assert run.series("loss/total").tolist()[:3] == losses
    assert run.series("loss/total_logged").to_dict() == {100: 7}
    assert (run.media("args")[0], run.series("after").tolist()) == ("before", [1])
    assert (run.status, run.info["last_step"], "torch" in run.info) == ("finished", 4, True)


def write_elsewhere(log):
    log.scalar("child", 2, 0)


def test_another_process_gets_a_file_of_its_own():
    log = RunLog("logs")
    log.scalar("parent", 1, 0)
    child = multiprocessing.get_context("fork").Process(target=write_elsewhere, args=(log,))
    child.start()
    child.join()
    pickle.loads(pickle.dumps(log)).scalar("copy", 3, 0)
    log.close()
    (other,) = Path("logs").glob("nbmonitor-process-*.h5")
    assert (open_run(FILE).names, open_run(other).names) == (["copy", "parent"], ["child"])


def test_bad_input_raises_at_the_first_step_and_warns_after_it():
    log = RunLog("logs")
    log.scalar("a", 1, 0)
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        log.scalar("a", [1, 2], 0)
    with pytest.warns(MonitorWarning, match=r"shape \(2,\)"):
        log.scalar("a", [1, 2], 1)
    log.close()
    assert open_run(FILE).series("a").tolist() == [1]
