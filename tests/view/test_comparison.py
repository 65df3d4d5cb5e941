from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nbmonitor
from nbmonitor.records import Entry, Points
from nbmonitor.schema import SeriesInfo, logged_series, loss_series
from nbmonitor.view.overlay import mean_and_spread
from tests.store.helpers import status
from tests.view.frames import clock, describe, scalars, unpack, unpack_page, unpack_table, write_run

STEPS = [10, 20, 30]


def make_run(path, config, entries=(), ending="finished", **series):
    Path(path).parent.mkdir(exist_ok=True)
    session = Entry(0, "session", {"config": config})
    write_run(path, [session, *entries, clock(STEPS), scalars(STEPS, **series), status(30, ending)])


def first_of(frames, *values):
    """The id after which a group's frames are named."""
    groups = unpack(frames["standings"])[0]["groups"]
    return next(group["counted"][0] for group in groups if group["values"] == list(values))


@pytest.fixture
def sweep():
    """Each run's validation loss and accuracy, by name."""
    random = np.random.default_rng(0)
    curves = {}
    for lr in (0.1, 0.01):
        for seed in range(3):
            loss, accuracy = curves[f"{lr}-{seed}"] = random.random((2, 3))
            series = {"validation/loss": loss, "validation/accuracy": accuracy, "mine": [1, 2, 3]}
            config = {"optim": {"lr": lr, "name": "sgd"}, "seed": seed}
            make_run(f"runs/{lr}-{seed}.h5", config, **series, **{"learning_rate/0": [lr] * 3})
    return curves


def test_the_table_has_what_differs_and_the_best_run_first(sweep):
    table = nbmonitor.compare("runs").to_pandas()
    assert list(table.columns) == [
        *("status", "steps", "optim.lr", "seed", "best step", "best epoch"),
        *("best validation/loss", "final validation/loss"),
        *("best validation/accuracy", "final validation/accuracy", "best mine", "final mine"),
    ]
    assert list(table.index) == sorted(sweep, key=lambda name: sweep[name][0].min())
    epochs = clock(STEPS).epochs
    for name, (loss, accuracy) in sweep.items():
        lr, seed = name.split("-")
        at = loss.argmin()
        results = [STEPS[at], epochs[at], loss[at], loss[-1], accuracy[at], accuracy[-1], at + 1, 3]
        assert table.loc[name].tolist() == ["finished", 30, float(lr), int(seed), *results]


def test_groups_have_the_mean_and_spread_that_pandas_gives(sweep):
    comparison = nbmonitor.compare("runs", group_by="optim.lr")
    grouped = comparison.to_pandas(grouped=True).sort_index()
    expected = comparison.to_pandas().groupby("optim.lr")["best validation/loss"]
    assert grouped["runs"].to_dict() == {0.01: 3, 0.1: 3}
    np.testing.assert_allclose(grouped["best validation/loss"], expected.mean())
    np.testing.assert_allclose(grouped["best validation/loss std"], expected.std())

    frames = unpack_page(comparison._repr_mimebundle_()["text/html"])[1]
    losses = pd.DataFrame([sweep[f"0.01-{seed}"][0] for seed in range(3)])
    for name, sign in [("mean", 0), ("low", -1), ("high", 1)]:
        curve = unpack_table(frames[f"{name} {first_of(frames, 0.01)}"])["/validation/loss"]
        np.testing.assert_allclose(list(curve.values()), losses.mean() + sign * losses.std())


def test_a_groups_curve_is_over_the_runs_that_reached_each_step():
    long = Points(np.array([0, 4, 8]), np.array([0.0, 4, np.nan]))
    short = Points(np.array([0, 2]), np.array([2.0, 2]))
    mean, spread = mean_and_spread([long, short])
    assert mean.steps.tolist() == [0, 2, 4, 8]
    np.testing.assert_allclose(mean.values, [1, 2, 4, np.nan])
    np.testing.assert_allclose(spread, [np.sqrt(2), 0, 0, np.nan])


def test_runs_that_diverged_or_lack_a_series_keep_their_place():
    make_run("a/run.h5", {"steps": 1}, **{"loss/total": [3, 0.1, np.nan]})
    make_run("b/run.h5", {"steps": 1.0, "amp": True}, **{"loss/total": [3, 2, 1], "x": STEPS})
    make_run("c/run.h5", {"steps": 2, "amp": 1}, **{"loss/total": [np.inf] * 3})
    comparison = nbmonitor.compare("*/run.h5")
    table = comparison.to_pandas()
    assert list(table.index) == ["b/run", "a/run", "c/run"]
    assert table["config.steps"].tolist() == [1, 1, 2]
    np.testing.assert_equal(table["best loss/total"].to_numpy(), [1, 0.1, np.nan])
    assert table["ended in NaN"].tolist() == [False, True, True]
    np.testing.assert_equal(table["final x"].to_numpy(), [30, np.nan, np.nan])
    assert "b/run" in comparison.to_html("page.html").read_text(encoding="utf-8")
    by_steps = nbmonitor.compare("*/run.h5", group_by="steps").to_pandas(grouped=True)
    assert by_steps[["runs", "without a result"]].T.to_dict("list") == {1: [1, 1], 2: [0, 1]}


def test_runs_are_ranked_by_what_their_series_are():
    cost = SeriesInfo("cost", "system", "cost", "Cost")
    score = SeriesInfo("score", "other", "score", "Score", direction="max")
    entry = describe(logged_series("aux/loss"), loss_series("held_out"), cost, score)
    for name, subset, aux in [("a", 2, 1), ("b", 1, 2)]:
        series = {"aux/loss": [aux] * 3, "held_out/loss": [subset] * 3, "score": [1, 3, 2]}
        make_run(f"{name}.h5", {}, [entry], **series, cost=STEPS)
    comparison = nbmonitor.compare("a.h5", "b.h5")
    table = comparison.to_pandas()
    assert list(table.index) == ["b", "a"]
    assert table.loc["a"].drop(["best step", "best epoch"]).to_dict() == {
        "status": "finished",
        "steps": 30,
    } | {
        f"{which} {name}": value
        for name, values in [("held_out/loss", (2, 2)), ("aux/loss", (1, 1)), ("score", (1, 2))]
        for which, value in zip(("best", "final"), values, strict=True)
    }
    frames = unpack_page(comparison._repr_mimebundle_()["text/html"])[1]
    assert "/cost" not in unpack_table(next(frames[name] for name in frames if "run " in name))


def test_nested_config_keys_keep_their_order_and_an_empty_mapping_is_a_value():
    make_run("a.h5", {"optim": {"lr": 1}, "augment": {}, "seed": 0}, mine=STEPS)
    make_run("b.h5", {"optim": {"lr": 2}, "seed": 1}, mine=STEPS)
    table = nbmonitor.compare("a.h5", "b.h5").to_pandas()
    assert list(table.columns[2:5]) == ["optim.lr", "augment", "seed"]
    assert table["augment"].tolist() == [{}, None]


@pytest.mark.parametrize("warms_up", [False, True])
def test_without_configs_the_optimizers_tell_runs_apart(warms_up):
    for name, lr in [("slow", 0.01), ("fast", 0.1)]:
        rates = {"lr": 0, "initial_lr": lr} if warms_up else {"lr": lr}
        groups = [{"name": "0", "settings": {**rates, "momentum": 0}}]
        model = {"class": "Net", "optimizers": [{"name": "", "type": "SGD", "groups": groups}]}
        make_run(f"{name}.h5", {}, [Entry(0, "model", model)], mine=STEPS)
    table = nbmonitor.compare("slow.h5", "fast.h5").to_pandas()
    assert list(table.columns) == ["status", "steps", "optimizer.lr", "final mine"]
    assert table["optimizer.lr"].to_dict() == {"slow": 0.01, "fast": 0.1}


def test_mistakes_name_the_fix(sweep, tmp_path):
    with pytest.raises(KeyError, match=r"group_by 'lr'.*'optim\.lr'"):
        nbmonitor.compare("runs", group_by="lr")
    with pytest.raises(TypeError, match="config key"):
        nbmonitor.compare("runs", group_by=3)
    with pytest.raises(KeyError, match=r"group_by 'sed'.*'seed'"):
        nbmonitor.compare("runs", group_by=["optim.lr", "sed"])
    with pytest.raises(ValueError, match=r"goal 'validation/acuracy'.*'validation/accuracy'"):
        nbmonitor.compare("runs", goal="validation/acuracy")
    with pytest.raises(ValueError, match="whether a higher 'mine' is better"):
        nbmonitor.compare("runs", goal="mine")
    with pytest.raises(KeyError, match=r"run '0.1-'.*'0.1-"):
        nbmonitor.compare("runs")["0.1-"]
    with pytest.raises(KeyError, match="tensor for layers 'head'"):
        nbmonitor.compare("runs", layers="head")
    with pytest.raises(ValueError, match="group_by="):
        nbmonitor.compare("runs").to_pandas(grouped=True)
    before = (tmp_path / "runs/0.1-0.h5").read_bytes()
    with pytest.raises(FileExistsError):
        nbmonitor.compare("runs").to_html("runs/0.1-0.h5")
    assert (tmp_path / "runs/0.1-0.h5").read_bytes() == before
