"""Misuse raises while nothing is at stake; later it warns, and training goes on."""

import warnings
from pathlib import Path

import pytest
import torch

import nbmonitor
from nbmonitor import Evaluation, Every, Listener, MonitorWarning
from nbmonitor.stats import reduction
from tests.monitor.helpers import assert_no_hooks, batches, classifier, train, update, watch


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"tensors": ["gradient"]}, "tensors.*'gradients'"),
        (lambda: {"evaluation": Evaluation(metrics=["acuracy"])}, "metrics.*'accuracy'"),
        (lambda: {"evaluation": Evaluation(metrics=["mae"])}, 'task="regression"'),
        (lambda: {"evaluation": Evaluation(task="multi")}, "task.*'multiclass'"),
        (lambda: {"evaluation": Evaluation(threshold=2)}, "threshold.*probability"),
        (lambda: {"evaluation": "binary"}, "evaluation must be an Evaluation"),
        (lambda: {"every": Every(loss=-1)}, "loss.*negative.*0 to turn it off"),
        (lambda: {"every": Every(tensors="often")}, 'tensors.*"auto"'),
        (lambda: {"every": Every(metrics=0.5)}, "metrics"),
        (lambda: {"every": Every(budget=5)}, "budget"),
        (lambda: {"every": 10}, "every must be an Every"),
        (lambda: {"bins": -1}, "bins.*1024"),
        (lambda: {"bins": 10**9}, "bins.*1024"),
        (lambda: {"update_ratio": "l1"}, "update_ratio.*'l2'"),
        (lambda: {"mode": "w"}, "mode.*'append'"),
        (lambda: {"resume": {"model": {}}}, "resume.*state_dict"),
        (lambda: {"resume": -1}, "resume"),
        (lambda: {"include": [3]}, "include"),
        (lambda: {"config": "config.yaml"}, "config must be a dict"),
        (lambda: {"config": {"data": "x" * 2_000_000}}, "config.*limit"),
        (lambda: {"listeners": [Listener]}, "listeners.*instance"),
        (lambda: {"scaler": 1024}, "scaler"),
        (lambda: {"silence": "platau"}, "silence"),
        (lambda: {"model": torch.nn.Linear}, "model must be a torch.nn.Module"),
        (lambda: {"optimizer": "run.h5"}, "optimizer must be a torch optimizer.*path="),
        (lambda: {"path": "logs/"}, "path is a folder.*logs/run.h5"),
        (lambda: {"path": 3}, "path"),
        (lambda: {"evry": None}, "evry"),
    ],
)
def test_a_bad_argument_is_named_and_harms_nothing(options, message):
    watch(*classifier(seed=1)).close()
    before = Path("run.h5").read_bytes()
    model, optimizer = classifier()
    with pytest.raises((TypeError, ValueError), match=message):
        nbmonitor.watch(**{"model": model, "optimizer": optimizer, "path": "run.h5", **options()})
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"run.h5": before}
    assert_no_hooks(optimizer)


def test_an_unwritable_path_is_named():
    Path("file").write_text("mine")
    model, optimizer = classifier()
    with pytest.raises(OSError, match=r"path that can be written.*run\.h5"):
        watch(model, optimizer, "file/run.h5")
    assert Path("file").read_text() == "mine"
    assert_no_hooks(optimizer)


BAD_BATCHES = [
    ({"loss": torch.ones(4)}, r"loss must be one real number.*\.mean\(\)"),
    ({"loss": "1.0"}, "loss must be a number"),
    ({"loss": {1: 2.0}}, "name must be a string"),
    ({"outputs": torch.ones(4, 3), "targets": torch.ones(5).long()}, "do not fit"),
    ({"outputs": torch.ones(4, 3), "targets": torch.full((4,), 3)}, "outside 0..2"),
    ({"outputs": torch.ones(4, 3), "targets": torch.ones(4).long(), "mask": [1, 0]}, "mask"),
    ({"batch_size": -1}, "batch_size"),
    ({"metadata": "x" * 2_000_000}, "metadata.*limit"),
]


@pytest.mark.parametrize(("batch", "message"), BAD_BATCHES)
def test_a_bad_first_batch_raises_and_can_be_corrected(batch, message):
    model, optimizer = classifier()
    with watch(model, optimizer) as monitor:
        with pytest.raises((TypeError, ValueError), match=message):
            monitor.step(**batch)
        losses = train(monitor, model, optimizer, 2)
    assert monitor.run.series("loss/total").to_dict() == dict(enumerate(losses, 1))


@pytest.mark.parametrize(("batch", "message"), BAD_BATCHES)
def test_a_later_bad_batch_warns_once_and_leaves_a_gap(batch, message):
    model, optimizer = classifier()
    with watch(model, optimizer) as monitor:
        train(monitor, model, optimizer, 1)
        with pytest.warns(MonitorWarning, match=message) as caught:  # noqa: PT031
            for _ in range(30):
                monitor.step(**{"loss": 7, **batch})
        train(monitor, model, optimizer, 1)
    run = monitor.run
    assert len(caught) == 1
    assert len(run.series("loss/total")) == (2 if "loss" in batch else 32)
    covered = [step for gap in run.gaps for step in range(gap["step"], gap["last_step"] + 1)]
    assert covered == list(range(2, 32))


def test_a_fault_of_ours_never_stops_training_even_if_warnings_are_errors(monkeypatch, capsys):
    def broken(*_):
        raise RuntimeError("no luck")

    monkeypatch.setattr(reduction.Reducer, "rows", broken)
    model, optimizer = classifier()
    with warnings.catch_warnings(), watch(model, optimizer, every=Every(tensors=1)) as monitor:
        warnings.simplefilter("error")
        losses = train(monitor, model, optimizer, 3)
    assert monitor.run.series("loss/total").tolist() == losses
    assert {gap["what"] for gap in monitor.run.gaps} >= {"parameters", "gradients", "activations"}
    assert capsys.readouterr().err.count("could not record gradients: no luck") == 1


@pytest.mark.parametrize("observes", [False, True])
def test_training_without_step_is_warned_of(observes):
    model, optimizer = classifier()
    monitor = watch(model, None if observes else optimizer)
    for x, y in batches(3):
        loss, _ = update(model, optimizer, x, y)
        if observes:
            monitor.observe(loss)
    with pytest.warns(MonitorWarning, match=r"No step was recorded. Call monitor.step\(\)"):
        monitor.close()


def test_an_include_that_matches_nothing_is_warned_of():
    with pytest.warns(MonitorWarning, match="include= matches nothing.*'0.weight'"):
        monitor = watch(*classifier(), include="0.wieght")
    monitor.close()
    assert [gap["what"] for gap in monitor.run.gaps] == ["tensors"]
    for include in ("1#2", "*:1", ["encoder.*", "*.bias"], "(model)"):
        with watch(*classifier(), "fine.h5", include=include) as monitor:
            assert not monitor.run.gaps


def test_a_run_may_have_any_name():
    for seed, name in enumerate(["lr-0.01", "lr-0.1", "lr-0.1", "base.h5"]):
        with watch(*classifier(seed), f"runs/{name}") as monitor:
            monitor.step(seed)
    Path("runs/notes.txt").write_text("mine")
    names = nbmonitor.compare("runs").to_pandas().index.tolist()
    assert names == ["lr-0.01", "lr-0.1", "base", "lr-0.1.1"]
    with pytest.raises(KeyError, match="nearest are: 'loss/total'\\."):
        monitor.run.series("loss")


def test_step_inside_a_pass_and_a_pass_named_train():
    with watch(classifier()[0]) as monitor:
        with pytest.raises(ValueError, match="another name"):
            monitor.validation("train")
        with monitor.validation(), pytest.raises(ValueError, match="observe"):
            monitor.step(1)
        monitor.step(1)
        with monitor.validation(), pytest.warns(MonitorWarning, match="observe"):
            monitor.step(5)
    assert monitor.run.series("loss/total").to_dict() == {1: 1}
    assert monitor.run.series("validation/loss").to_dict() == {1: 5}


def test_a_pass_without_with_warns():
    with watch(classifier()[0]) as monitor:
        monitor.step(1)
        with pytest.warns(MonitorWarning, match=r"Write `with monitor.validation\(\):`"):
            monitor.validation()


def test_a_pass_can_be_entered_again_even_after_the_run():
    with watch(classifier()[0]) as monitor:
        validation = monitor.validation()
        for loss in (5, 3):
            monitor.step(1)
            with validation:
                monitor.observe(loss)
    with validation:
        pass
    assert monitor.run.series("validation/loss").to_dict() == {1: 5, 2: 3}
