"""In each scenario, watching changes no bit of training, and records what really happened."""

import contextlib
import gc
import random
import weakref
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.nn.parameter import is_lazy

from nbmonitor import Every
from tests import reference
from tests.monitor import helpers
from tests.monitor.scenarios import SCENARIOS

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


class Trial:
    """Stands between a scenario and the monitor; without one, it notes the truth."""

    def __init__(self, watched):
        self.watched, self.monitor = watched, None
        self.graphs, self.pending, self.steps = [], [], 0
        self.series = defaultdict(dict)
        self.tensors = defaultdict(dict)

    def watch(self, model, optimizer, **options):
        self.models = model if isinstance(model, dict) else {"": model}
        self.optimizers = optimizer if isinstance(optimizer, dict) else {"": optimizer}
        if self.watched:
            self.monitor = helpers.watch(model, optimizer, every=Every(tensors=1), **options)

    def batches(self, loader):
        return self.monitor.batches(loader) if self.monitor else loader

    def expect(self, name, value):
        self.series[name][self.steps + 1] = float(value)

    def observe(self, loss):
        if self.monitor:
            self.monitor.observe(loss)
        self.pending.append(loss.item())

    def step(self, loss=None):
        if self.monitor:
            self.monitor.step(loss)
        if isinstance(loss, dict):
            for name, value in loss.items():
                self.expect(f"loss/{name}", value.item())
            self.expect("loss/total", sum(value.item() for value in loss.values()))
        else:
            self.expect("loss/total", np.mean(self.pending) if loss is None else loss.item())
        self.pending, self.steps = [], self.steps + 1

    @contextlib.contextmanager
    def update(self, optimizer, scale=1, gradients_later=False):
        if self.watched:
            yield lambda: None
            return
        key = next(key for key, known in self.optimizers.items() if known is optimizer)
        for index, group in enumerate(optimizer.param_groups):
            self.expect(f"learning_rate/{key}/{index}".replace("//", "/"), group["lr"])
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        named = {name: p for name, p in self.parameters().items() if id(p) in held}
        before = {name: reference.as_numpy(p) for name, p in named.items()}
        gradients = {}

        def note_gradients():
            for name, parameter in named.items():
                gradients.setdefault(name, reference.as_numpy(parameter.grad) / scale)

        if not gradients_later:
            note_gradients()
        yield note_gradients
        norm = np.linalg.norm(np.concatenate([reference.flat(g) for g in gradients.values()]))
        self.expect(f"gradient_norm/{key or 'total'}", norm)
        for name, parameter in named.items():
            change = reference.as_numpy(parameter) - before[name]
            truths = {"parameters": before[name], "gradients": gradients[name], "updates": change}
            for kind, values in truths.items():
                self.tensors[kind, name][self.steps + 1] = values

    def parameters(self):
        return {
            f"{key}.{name}".lstrip(".").removeprefix("_orig_mod."): parameter
            for key, model in self.models.items()
            for name, parameter in model.named_parameters()
            if not is_lazy(parameter)
        }

    def state(self):
        states = [value for model in self.models.values() for value in model.state_dict().values()]
        raw = [value.reshape(-1).view(torch.uint8).tolist() for value in states]
        return raw, torch.get_rng_state().tolist(), np.random.get_state()[1:3][1], random.getstate()


def play(scenario, watched):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    trial = Trial(watched)
    SCENARIOS[scenario](trial)
    if trial.monitor:
        trial.monitor.close()
    return trial, trial.state()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_training_is_unchanged_and_the_numbers_are_right(scenario):
    truth, unwatched_state = play(scenario, watched=False)
    trial, watched_state = play(scenario, watched=True)
    assert watched_state == unwatched_state
    assert trial.graphs == truth.graphs

    run = trial.monitor.run
    for name, points in truth.series.items():
        recorded = run.series(name)
        if name.startswith("learning_rate") and "fused" in scenario:
            # Only the device knows in time that a fused optimizer skips a step.
            recorded = recorded.drop(2)
        assert recorded.index.tolist() == list(points), name
        np.testing.assert_allclose(recorded, list(points.values()), rtol=1e-12, err_msg=name)
    for (kind, name), by_step in truth.tensors.items():
        if kind != "parameters":
            assert helpers.steps_of(run, kind, name) == list(by_step)
        reference.assert_recorded(run, kind, name, by_step)
    assert sorted(run.tensor_names("parameters")) == sorted(truth.parameters())

    unseen = scenario in ("torchscript", "compiled_function")
    hidden = unseen or scenario in ("compiled_before", "compiled_after")
    assert bool(run.tensor_names("activations")) != unseen
    assert bool(run.tensor_names("activation_gradients")) != unseen
    assert [gap["what"] for gap in run.gaps] == ["activations"] * hidden
    assert not [finding for finding in run.findings if finding.rule == "non_finite"]

    helpers.assert_no_hooks(*trial.optimizers.values())
    monitor, models = trial.monitor, [weakref.ref(model) for model in trial.models.values()]
    del trial
    torch.compiler.reset()
    gc.collect()
    assert [model() for model in models] == [None] * len(models), f"held by {monitor}"
