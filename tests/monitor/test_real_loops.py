"""Loops as people write them: several values at a step, restored weights, copied monitors."""

import copy
import pickle
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nbmonitor
from nbmonitor import Every, MonitorWarning
from nbmonitor.stats.parameters import ParameterReader
from tests.monitor.helpers import batches, classifier, update, watch

((X, Y),) = batches(1)


def test_values_logged_at_one_step_give_their_mean_and_each_stays_readable():
    returns = [np.random.default_rng(step).normal(size=step % 4) for step in range(1, 13)]
    with watch(classifier()[0]) as monitor:
        for episodes in returns:
            monitor.step(1.0)
            for value in episodes:
                monitor.log({"return": torch.tensor(value)})
    means = {step: each.mean() for step, each in enumerate(returns, 1) if len(each)}
    assert monitor.run.series("return").to_dict() == pytest.approx(means)
    several = np.concatenate([each for each in returns if len(each) > 1])
    assert monitor.run.series("return", superseded=True).tolist() == several.tolist()


def test_the_mean_covers_values_before_and_after_a_flush_and_the_steps_end():
    with watch(classifier()[0]) as monitor:
        for _ in monitor.batches([0]):
            monitor.log({"x": 1})
            monitor.log({"x": 2})
            assert monitor.run.series("x").to_dict() == {1: 1.5}
            monitor.step(1.0)
            monitor.log({"x": 6})
    assert monitor.run.series("x").to_dict() == {1: 3}


def test_values_logged_in_a_pass_give_their_mean():
    with watch(classifier()[0]) as monitor:
        monitor.step(1.0)
        with monitor.validation():
            for score in (0.9, 0.8, 0.1):
                monitor.observe(1.0)
                monitor.log({"dice": score})
    assert monitor.run.series("validation/dice").to_dict() == {1: pytest.approx(0.6)}
    assert monitor.run.series("validation/dice", superseded=True).tolist() == [0.9, 0.8, 0.1]


def validate(monitor, model, name="validation"):
    with monitor.validation(name), torch.no_grad():
        logits = model(X)
        monitor.observe(loss := F.cross_entropy(logits, Y), outputs=logits, targets=Y)
    return loss.item()


def train_keeping_checkpoints(monitor, model, optimizer, steps):
    curve, checkpoints = {}, {}
    for step, (x, y) in enumerate(batches(steps), 1):
        monitor.step(update(model, optimizer, x, y)[0])
        if step % 3 == 0:
            curve[step] = validate(monitor, model)
            checkpoints[step] = copy.deepcopy(model.state_dict())
    return curve, checkpoints


@pytest.mark.parametrize("steps", [9, 10])
def test_a_pass_on_restored_weights_is_a_result_of_its_own(steps):
    model, optimizer = classifier()
    with watch(model, optimizer) as monitor:
        curve, checkpoints = train_keeping_checkpoints(monitor, model, optimizer, steps)
        for step in (3, 6, 3):
            model.load_state_dict(checkpoints[step])
            validate(monitor, model)
        validate(monitor, model, "test")
    run = monitor.run
    assert run.series("validation/loss").to_dict() == curve
    assert run.series("validation_restored/loss").to_dict() == {steps: curve[3]}
    assert run.series("validation_restored_2/loss").to_dict() == {steps: curve[6]}
    assert run.series("test/loss").to_dict() == {steps: curve[3]}
    labels = {label["about"]: label["text"] for label in run.labels}
    assert labels["validation_restored"] == f"at step {steps}: the weights of step 3"


@pytest.mark.parametrize("mode", ["auto", "append"])
def test_so_is_one_in_a_later_watch(mode):
    model, optimizer = classifier()
    with watch(model, optimizer) as monitor:
        curve, checkpoints = train_keeping_checkpoints(monitor, model, optimizer, 9)
    matrix = monitor.run.confusion_matrix()
    model.load_state_dict(checkpoints[3])
    with watch(model, mode=mode) as monitor:
        validate(monitor, model)
    assert monitor.run.series("validation/loss").to_dict() == curve
    assert monitor.run.series("validation_restored/loss").to_dict() == {9: curve[3]}
    assert monitor.run.confusion_matrix().equals(matrix)


def test_a_model_that_never_moves_keeps_one_curve():
    model, _ = classifier()
    with watch(model) as monitor:
        for _ in range(3):
            monitor.step(1.0)
            validate(monitor, model), validate(monitor, model)
    assert monitor.run.series("validation/loss").index.tolist() == [1, 2, 3]
    assert not [name for name in monitor.run.names if "restored" in name]


def test_a_model_that_holds_its_monitor_can_be_copied_and_pickled():
    model, optimizer = classifier()
    with watch(model, optimizer) as model.monitor:
        for x, y in batches(3):
            model.monitor.step(update(model, optimizer, x, y)[0])
            best, pickled = copy.deepcopy(model), pickle.dumps(model)
        loaded = pickle.loads(pickled)
        with pytest.warns(MonitorWarning, match="is closed"):
            loaded.monitor.step(1.0)
        loaded.monitor.close()
        model.monitor.step(1.0)
    assert torch.equal(best(X), loaded(X))
    assert best.monitor is model.monitor
    assert len(loaded.monitor.run.series("loss/total")) == 4


def test_what_only_warned_before_a_checkpoint_only_warns_after_resuming():
    model, _ = classifier()
    with watch(model) as monitor:
        monitor.step(1.0)
        state = monitor.state_dict()
    with nbmonitor.watch(model, resume=state, show=False) as monitor:
        with pytest.warns(MonitorWarning, match="logged values"):
            monitor.log({"odd": object()})
        monitor.step(1.0)
    assert monitor.run.info["last_step"] == 2


def test_a_profile_leaves_out_our_work_inside_the_optimizers_step(monkeypatch):
    read, pause = ParameterReader.gradients, 0.5
    monkeypatch.setattr(ParameterReader, "gradients", lambda *a: time.sleep(pause) or read(*a))
    model, optimizer = classifier()
    with watch(model, optimizer, every=Every(tensors=1, profile=1)) as monitor:
        monitor.step(update(model, optimizer, X, Y)[0])
    (profile,) = monitor.run.profiles.values()
    step = profile.filter(like=".step", axis=0)
    assert 0 < step["cpu_seconds"].item() < pause
