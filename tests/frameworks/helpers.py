import copy
import math
import threading

import numpy as np
import torch
from torch.nn.modules import module as module_internals

import nbmonitor


def assert_series(run, name, expected, steps=None, rtol=1e-5):
    series = run.series(name)
    assert series.index.tolist() == list(steps or range(1, len(expected) + 1))
    np.testing.assert_allclose(series.to_numpy(), expected, rtol=rtol)


def gradient_norm(parameters):
    gradients = [p.grad.double() for p in parameters if p.grad is not None]
    return math.sqrt(sum(float(gradient.square().sum()) for gradient in gradients))


def outcome(model):
    """What watching must not change."""
    return copy.deepcopy({**model.state_dict(), "random state": torch.get_rng_state()})


def assert_identical(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name


def assert_nothing_left(model, *optimizers):
    assert not module_internals._global_forward_hooks
    assert not module_internals._global_forward_pre_hooks
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    for optimizer in optimizers:
        assert not optimizer._optimizer_step_pre_hooks
        assert not optimizer._optimizer_step_post_hooks
    assert not [thread for thread in threading.enumerate() if "nbmonitor" in thread.name]


def epochs_of(run):
    return run.to_pandas()["epoch"].dropna().astype(int).tolist()


EVERY_STEP = nbmonitor.Every(tensors=1, metrics=1)


class Diary(nbmonitor.Listener):
    """Keeps the ends of passes and epochs, and asks to stop at one of them."""

    def __init__(self, stop_at=None):
        self.stop_at, self.events, self.results = stop_at, [], []

    def on_phase_end(self, event):
        return None if event.phase == "train" else self._note(event.phase, event)

    def on_epoch_end(self, event):
        return self._note("epoch", event)

    def _note(self, what, event):
        self.events.append((what, event.epoch, event.step))
        self.results.append(dict(event.results))
        return nbmonitor.STOP if (what, event.step) == self.stop_at else None
