"""A model that is built anew gets a run of its own, and models that take turns do not."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import nbmonitor
from nbmonitor import MonitorWarning
from tests.monitor.helpers import assert_no_hooks, batches, classifier, update, watch

((X, Y),) = batches(1)

SCRIPT = """
def build(width):
    model = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 1))
    return model, torch.optim.SGD(model.parameters(), 0.01)

def train(model, optimizer):
    for _ in {loop}:
        optimizer.zero_grad()
        (loss := model(torch.ones(3)).square().sum()).backward()
        optimizer.step()
        monitor.step(loss)
        yield loss.item()

{first} = build(2)
monitor = nbmonitor.watch({first}, "run.h5", show=False)
old = list(train({first}))
{second} = build({width})
new = list(train({second}))
monitor.close()
"""


@pytest.mark.parametrize(
    ("loop", "second", "width"),
    [
        ("range(12)", "model, optimizer", 4),
        ("monitor.epochs(12)", "model, optimizer", 4),
        ("range(12)", "model, its_optimizer", 2),
    ],
)
def test_a_rebuilt_model_gets_a_run_of_its_own(loop, second, width):
    scope = {"nn": nn, "torch": torch, "nbmonitor": nbmonitor}
    with pytest.warns(MonitorWarning, match="built anew after step 12 of run.h5"):
        exec(SCRIPT.format(loop=loop, first="model, optimizer", second=second, width=width), scope)
    old, new = nbmonitor.open_run("run.h5"), scope["monitor"].run
    assert (old.status, new.status) == ("finished", "finished")
    assert old.series("loss/total").tolist() == scope["old"]
    assert new.series("loss/total").tolist() == scope["new"]
    assert new.stats("updates", "0.bias")["count"].iloc[0] == width
    assert new.path.name in old.gaps[0]["reason"]
    assert_no_hooks()


def test_another_model_that_trains_beside_the_watched_one_changes_nothing():
    (model, optimizer), (twin, its_optimizer) = classifier(), classifier()
    with watch(model, optimizer) as monitor:
        for step, (x, y) in enumerate(batches(20)):
            its_turn = step > 14 and step % 2
            monitor.step(
                update(*((twin, its_optimizer) if its_turn else (model, optimizer)), x, y)[0]
            )
    assert monitor.run.series("learning_rate/0").index.tolist() == [*range(1, 16), 17, 19]


class Trainer:
    def __init__(self):
        self.model, self.optimizer = classifier()
        self.monitor = watch(self.model, self.optimizer)


def fit(monitor, model, optimizer, in_epochs=False):
    losses = []
    for _ in monitor.epochs(3) if in_epochs else range(3):
        losses.append(update(model, optimizer, X, Y)[0].item())
        monitor.step(losses[-1])
    return losses


def in_locals(in_epochs):
    model, optimizer = classifier()
    with watch(model, optimizer) as monitor:
        old = fit(monitor, model, optimizer, in_epochs)
        model, optimizer = classifier(1)
        return monitor, old, fit(monitor, model, optimizer, in_epochs)


def in_an_attribute(in_epochs):
    with (trainer := Trainer()).monitor as monitor:
        old = fit(monitor, trainer.model, trainer.optimizer, in_epochs)
        trainer.model, trainer.optimizer = classifier(1)
        return monitor, old, fit(monitor, trainer.model, trainer.optimizer, in_epochs)


def in_a_dict(in_epochs):
    state = dict(zip(("model", "optimizer"), classifier(), strict=True))
    with watch(**state) as monitor:
        old = fit(monitor, **state, in_epochs=in_epochs)
        state["model"], state["optimizer"] = classifier(1)
        return monitor, old, fit(monitor, **state, in_epochs=in_epochs)


def with_a_list_of_folds(in_epochs):
    model, optimizer = classifier()
    with watch(model, optimizer) as monitor:
        old, folds = fit(monitor, model, optimizer, in_epochs), [model]
        model, optimizer = classifier(len(folds))
        return monitor, old, fit(monitor, model, optimizer, in_epochs)


@pytest.mark.parametrize("in_epochs", [False, True])
@pytest.mark.parametrize("program", [in_locals, in_an_attribute, in_a_dict, with_a_list_of_folds])
def test_wherever_the_model_is_kept(program, in_epochs):
    with pytest.warns(MonitorWarning, match="built anew after step 3 of run.h5"):
        monitor, old, new = program(in_epochs)
    assert nbmonitor.open_run("run.h5").series("loss/total").tolist() == old
    assert monitor.run.series("loss/total").tolist() == new
    model, optimizer = classifier(1)
    assert new == [update(model, optimizer, X, Y)[0].item() for _ in new]


@pytest.mark.parametrize("in_epochs", [False, True])
@pytest.mark.parametrize("keeper", ["variable", "attribute", "far away"])
def test_federated_averaging_stays_one_run(keeper, in_epochs):
    model, _ = classifier()
    server = model if keeper == "variable" else SimpleNamespace(model=model)
    server = [[server]] if keeper == "far away" else server
    start = copy.deepcopy(model)
    with watch(model) as monitor:
        for _ in range(3):
            model = copy.deepcopy(start)
            fit(monitor, model, torch.optim.SGD(model.parameters(), 0.1), in_epochs)
    assert (monitor.path.name, monitor.run.info["last_step"]) == ("run.h5", 9)


@pytest.mark.parametrize("in_epochs", [False, True])
@pytest.mark.parametrize("container", [list, tuple, dict])
def test_actor_and_critic_that_share_a_variable_stay_one_run(container, in_epochs):
    turns = [classifier(0), classifier(1)]
    turns = dict(turns).items() if container is dict else container(turns)
    model, optimizer = next(iter(turns))
    with watch(model, optimizer) as monitor:
        for _ in range(2):
            for model, optimizer in turns:
                fit(monitor, model, optimizer, in_epochs)
    assert (monitor.path.name, monitor.run.info["last_step"]) == ("run.h5", 12)


def test_looking_at_variables_keeps_none_alive_and_changes_no_locals():
    def program(keeps_locals):
        (model, _), checkpoint = classifier(), torch.ones(1)
        alive, shown = weakref.ref(checkpoint), locals() if keeps_locals else None
        with watch(model):
            del checkpoint
            return "model" in shown if keeps_locals else alive() is None

    assert program(True)
    assert program(False)
