import asyncio
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from nbmonitor.goal import Goal
from nbmonitor.server import channels
from nbmonitor.server.catalog import Catalog
from nbmonitor.store.reader import RunReader
from nbmonitor.view import sweep
from nbmonitor.view.standings import Request
from nbmonitor.view.tracked_run import TrackedRun
from tests.server.helpers import Recording, Served, Viewer, finished, loss_at
from tests.tfevents.helpers import append, framed, scalar
from tests.view.frames import own, shown_series, unpack, unpack_table


def test_only_a_run_that_grew_is_sent_and_a_damaged_file_is_named():
    whole = finished("runs/done.h5").read_bytes()
    Path("runs/cut.h5").write_bytes(whole[:3000])
    Path("runs/text.h5").write_text("not a run")
    Path("runs/weights.pt").write_bytes(b"PK")
    h5py.File("runs/keras.h5", "w").close()
    append(framed(scalar(1, 5.0)), "runs/board")
    going = Recording("runs/sub/going.h5").go_to(10)
    with Served("runs") as server:
        viewer = Viewer(server)
        viewer.until(lambda: len(viewer.ids) == 3 and not viewer.pulse["unread"])
        assert viewer.ids.keys() == {"done", "board", "sub/going"}
        cut, text = viewer.pulse["problems"]
        assert cut.startswith("cut.h5 is truncated")
        assert text.startswith("text.h5 is not an nbmonitor run")

        viewer.received.clear()
        going.go_to(30).finish()
        viewer.until(lambda: unpack(viewer.frame("sub/going"))[0]["status"] == "finished")
        assert set(viewer.received) == {f"run {viewer.ids['sub/going']}"}
        curve = unpack_table(viewer.frame("sub/going"))["/loss/total"]
        assert list(curve.values()) == loss_at(np.arange(1, 31)).tolist()

        append(framed(scalar(2, 4.0)), "runs/board")
        Path("runs/cut.h5").write_bytes(whole)
        shutil.rmtree("runs/sub")
        viewer.until(lambda: viewer.ids.keys() == {"done", "board", "cut"})
        viewer.until(lambda: unpack_table(viewer.frame("board"))["/a"] == {1: 5, 2: 4})
        assert (viewer.pulse["problems"], len(viewer.pulse["serials"])) == ([text], 5)


def test_no_link_leads_out_of_the_folder():
    outside = finished("outside/run.h5", floor=7).absolute()
    events = append(framed(scalar(1, 7.0, "private")), "outside/logs", 2).absolute()
    append(framed(scalar(1, 5.0)), "runs/board/train")
    finished("runs/own.h5")
    links = {"file.h5": outside, "folder": outside.parent, "inside.h5": "own.h5"}
    links |= {f"board/train/{events.name}": events, "board/validation": events.parent}
    for name, target in links.items():
        Path("runs", name).symlink_to(target)
    with Served("runs") as server:
        viewer = Viewer(server)
        viewer.until(lambda: viewer.ids and not viewer.pulse["unread"])
        assert viewer.ids.keys() == {"board/train", "own"}
        assert ["leads out" in problem for problem in viewer.pulse["problems"]] == [True] * 4
        board, run = (Viewer(server, viewer.ids[name]) for name in ("board/train", "own"))
        board.until(lambda: True)
        assert shown_series(board.frames).keys() == {"/a"}

        run.until(lambda: True)
        Path("runs/link").symlink_to(outside)
        Path("runs/link").replace("runs/own.h5")
        run.until(lambda: "leads out" in (run.pulse["problem"] or ""))
        assert max(shown_series(run.frames)["/loss/total"].values()) < 2
        viewer.until(lambda: viewer.ids.keys() == {"board/train"})


def test_the_options_rank_and_group_the_served_runs():
    finished("runs/low.h5", floor=1)
    finished("runs/high.h5", floor=2)
    options = ("--no-browser", "--goal", "loss/total:max", "--group-by", "rate")
    with Served("runs", options) as server:
        viewer = Viewer(server)
        viewer.until(lambda: len(viewer.ids) == 2)
        standings = unpack(viewer.frames["standings"])[0]
    assert standings["order"] == [viewer.ids["high"], viewer.ids["low"]]
    assert "highest final loss/total (the given goal)" in standings["basis"]
    assert "group_by 'rate'" in standings["verdicts"]["runs"]["caveats"][0]


def test_a_tracked_run_stays_small_and_its_results_exact():
    recording = Recording("run.h5").go_to(250_000)
    recording.writer.write(own("val/loss", [1, 2], [3, 0.5]))
    recording.writer.flush()
    run = TrackedRun(RunReader("run.h5"), 300)
    assert not run.catch_up()
    run.aim_at(Goal("val/loss", "min"))
    assert run.best.value == 0.5
    # The last value is superseded, and then an earlier one.
    for last, (step, value, best) in enumerate([(2, 4, 3), (1, 9, 4), (3, np.nan, 4)], 251):
        recording.writer.write(own("val/loss", [step], [value]))
        recording.go_to(1000 * last)
        assert run.catch_up()
        assert run.best.value == best
    recording.finish()
    losses = loss_at(np.arange(1, 253_001))
    assert run.finals["loss/total"] == losses[-1]
    arrays = unpack(run.curves.pack())[1]
    assert len(arrays["steps"]) < 330
    assert arrays["weights"][slice(*arrays["ends"][1:3])].sum() == len(losses)


def test_runs_share_one_budget_and_a_zoom_has_every_point(monkeypatch):
    monkeypatch.setattr(sweep, "TOTAL_POINTS", 2_000)
    for number in range(5):
        finished(f"runs/{number}.h5", steps=3_000)
    publisher = channels.Channels(
        Catalog(Path("runs")), channels.Workers(), Request()
    ).comparison._publisher
    while publisher.news() and publisher.is_behind:
        pass
    frames = {name: frame for name, frame in publisher.frames.items() if name.startswith("run ")}
    assert len(frames) == 5
    assert sum(len(unpack(frame)[1]["steps"]) for frame in frames.values()) <= 2_000
    run = next(iter(frames)).removeprefix("run ")
    query = {"run": run, "names": ["loss/total"], "among": 8, "first": 1_001, "last": 1_200}
    _, (detail,) = publisher.reply({"id": "x", "query": query})
    curve = unpack_table(detail)["/loss/total"]
    assert list(curve.values()) == pytest.approx(loss_at(np.arange(1_001, 1_201)))


def test_the_publisher_of_a_run_that_nobody_views_is_dropped(monkeypatch):
    monkeypatch.setattr(channels, "_GRACE_SECONDS", 0)

    async def view():
        hub, first, second = channels.Channels(Catalog(Path()), channels.Workers()), 1, 2
        assert hub.join(first, "run") is hub.join(second, "run")
        for viewer, left in [(first, ["run"]), (second, [])]:
            hub.leave(viewer)
            await asyncio.sleep(0.01)
            assert list(hub.runs) == left

    asyncio.run(view())
