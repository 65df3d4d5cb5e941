"""Series at the user's own steps, and runs without a model, as the views get them."""

import numpy as np
import pytest

import nbmonitor
from nbmonitor.records import MAX_STEP, Points
from nbmonitor.view.feed import Feed
from nbmonitor.view.history import History
from nbmonitor.view.thinning import tabulate, thin
from tests.store.helpers import writer_at
from tests.view.frames import clock, own, scalars, shown_series, unpack


def test_points_in_any_order_reach_a_live_view_and_a_follower_alike(tmp_path):
    history, expected, frames = History("run"), {}, {}
    feed, writer = Feed(history), writer_at(tmp_path / "run.h5")
    writer.flush()
    follower = nbmonitor.open_run(writer.path).dashboard()
    for number, steps in enumerate([[10, 20], [5], [-MAX_STEP, -1, 10], [MAX_STEP], [5, 21]]):
        for record in (own("a", steps, [number] * len(steps)), scalars([number + 1], b=[7])):
            history.add(record)
            writer.write(record)
        writer.flush()
        expected |= dict.fromkeys(steps, number)
        frames |= feed.frames(force=True)
        follower.publish(force=True)
        for held in (frames, {"base": follower._base, "tail": follower._tail}):
            assert shown_series(held) == {
                "/a": expected,
                "/b": dict.fromkeys(range(1, number + 2), 7),
            }
    writer.close()
    follower.close()


def test_a_long_series_that_is_logged_again_leaves_none_of_its_old_values():
    history, steps = History("run"), np.arange(-40_000, 40_000) * 10**10
    history.add(own("a", steps, 5 + np.random.default_rng(0).random(len(steps))))
    history.add(own("a", steps, np.sin(steps / 1e13)))
    kept = history.points("a")
    assert (kept.steps[[0, -1]] == steps[[0, -1]]).all()
    assert (kept.values == np.sin(kept.steps / 1e13)).all()


def test_own_points_keep_their_times_and_leave_the_loop_its_step():
    history = History("run")
    history.add(own("frames", [5_000, 9_000], [1, 2], times=[1e9 + 7, 1e9 + 3]))
    assert history.summary()["step"] == 9_000
    history.add(clock([1, 2]))
    data, arrays = unpack(Feed(history).frames(force=True)["base"])
    assert (data["origin"] + arrays["times"][-2:].astype(float)).tolist() == [1e9 + 7, 1e9 + 3]
    assert history.summary()["step"] == 2


def test_thinning_never_makes_a_series_that_falls_look_as_if_it_ascended():
    steps = np.arange(100_000)
    values = np.where(steps == 54_321, steps - 1.5, steps)
    assert (np.diff(thin(tabulate([(0, Points(steps, values))]), 500).values) < 0).sum() == 1


@pytest.mark.parametrize(
    ("names", "drawn", "said"),
    [
        (["lr", "loss", "val/loss"], ["loss", "val/loss"], "loss 3  val loss 3"),
        (["reward", "losses/value"], ["losses/value"], "reward 3  losses/value 3"),
    ],
)
def test_a_run_without_a_model_has_a_bar_and_default_curves(names, drawn, said, capsys):
    with nbmonitor.watch(path="run.h5") as monitor:
        figure = monitor.figure()
        for step in (100, 300, 200):
            monitor.log(dict.fromkeys(names, step / 100), step=step)
    ending = capsys.readouterr().err.splitlines()[-1]
    assert "at step 300 " in ending
    assert ending.endswith(said)
    assert [mark.labels[0] for mark in figure.marks] == drawn
    lines = nbmonitor.open_run("run.h5").plot().axes[0].lines
    assert {line.get_label(): list(line.get_ydata()) for line in lines} == {
        n: [1, 2, 3] for n in drawn
    }
