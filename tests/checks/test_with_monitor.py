"""The checks beside a running monitor."""

import pandas as pd
import torch
from torch import nn

import nbmonitor
from tests.checks.helpers import squares


def test_watch_shows_the_set_up_findings():
    model, previous = nn.Linear(3, 2), nn.Linear(3, 2)
    optimizer = torch.optim.SGD(previous.parameters())
    with nbmonitor.watch(model, optimizer, show=False) as monitor:
        pass
    assert list(monitor.run.findings) == nbmonitor.check_model(model, optimizer) != []


def test_a_check_leaves_no_trace_in_the_run():
    def train(path, *, checked):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.1), nn.Tanh())
        optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(4, 3)
        every = nbmonitor.Every(tensors=1)
        with nbmonitor.watch(model, optimizer, path, every=every, show=False) as monitor:
            for _ in range(2):
                if checked:
                    assert nbmonitor.check_gradients(model, squares, 2 * x)
                    assert nbmonitor.check_model(model, optimizer, squares, 2 * x) == []
                loss = squares(model, x)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                monitor.step(loss)
        return monitor.run

    plain, checked = train("plain.h5", checked=False), train("checked.h5", checked=True)
    for kind in ("gradients", "activations", "activation_gradients"):
        assert checked.tensor_names(kind) == plain.tensor_names(kind) != []
        for name in plain.tensor_names(kind):
            pd.testing.assert_frame_equal(checked.stats(kind, name), plain.stats(kind, name))
