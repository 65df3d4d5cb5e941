"""Listening to the loss functions changes nothing about them."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from nbmonitor.frameworks.loss_calls import recording
from nbmonitor.torch_utils import internals


def every_loss(x, y):
    hot, p = F.one_hot(y, 3).float(), x.sigmoid()
    distances = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
    binary = F.binary_cross_entropy(p, hot) + F.binary_cross_entropy_with_logits(x, hot)
    return F.cross_entropy(x, y) + F.nll_loss(x, y) + binary + sum(f(x, hot) for f in distances)


def operators():
    return [getattr(owner, name) for name, owner in internals.LOSS_OPERATORS.items()]


def test_the_operators_are_put_back_after_an_error():
    before, outer, inner = operators(), [], []
    with contextlib.suppress(ValueError), recording(outer):
        with recording(inner):
            every_loss(torch.zeros(2, 3), torch.tensor([0, 1]))
        F.cross_entropy(torch.zeros(2, 3), torch.zeros(7))
    assert operators() == before
    assert len(outer) == len(inner) == len(before)


def test_torchscript_still_knows_the_functions():
    def loss(x: torch.Tensor) -> torch.Tensor:
        return F.huber_loss(x, x + 1) + F.binary_cross_entropy_with_logits(x, x)

    with recording([]), pytest.warns(DeprecationWarning, match="torch.jit"):
        assert torch.jit.script(loss)(torch.zeros(2)) == loss(torch.zeros(2))


@pytest.mark.parametrize("falls_back", [False, True])
def test_the_compiler_makes_the_same_graphs(falls_back):
    graphs, counts = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    function = torch.compiler.disable(every_loss, recursive=False) if falls_back else every_loss
    for contexts in ([False], [True, False, True]):
        torch.compiler.reset()
        compiled = torch.compile(lambda x, y: function(x, y), backend=backend)
        for listens in contexts:
            with recording([]) if listens else contextlib.nullcontext():
                compiled(torch.zeros(2, 3), torch.tensor([0, 1]))
        counts.append(len(graphs))
    assert counts[1] == 2 * counts[0]
