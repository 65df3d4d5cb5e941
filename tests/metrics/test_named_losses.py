"""The total of named losses, and terms that come and go."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nbmonitor import Evaluation
from tests.monitor.helpers import watch


@pytest.mark.parametrize(
    ("losses", "recorded"),
    [
        ({"kl": 10, "loss": 3}, {"total": 3, "kl": 10}),
        ({"total_loss": 3, "kl": 10}, {"total": 3, "kl": 10}),
        ({"loss": 2, "total_loss": 3}, {"total": 3, "loss": 2}),
        ({"loss": 2, "total": 3}, {"total": 3, "loss": 2}),
    ],
)
def test_a_dicts_own_total(losses, recorded):
    with watch(nn.Linear(1, 1)) as monitor:
        monitor.step(losses)
    run = monitor.run
    assert {n[5:]: run.series(n).item() for n in run.names if n.startswith("loss/")} == recorded


@pytest.mark.parametrize("own_total", ["never", "sometimes", "always"])
@pytest.mark.parametrize("sized", [False, True])
def test_terms_that_come_and_go_add_up(own_total, sized):
    generator = np.random.default_rng(0)
    terms, sizes = generator.random((12, 3)), generator.integers(1, 9, 12)
    terms[np.arange(12) % 4 != 2, 1] = terms[5:, 2] = 0
    batches = []
    for index, (row, size) in enumerate(zip(terms, sizes, strict=True)):
        losses = {name: value for name, value in zip("abc", row, strict=True) if value}
        if own_total == "always" or (own_total == "sometimes" and index % 2):
            losses["loss"] = row.sum()
        batches.append({"loss": losses, "batch_size": size if sized else None})
    with watch(nn.Linear(1, 1)) as monitor:
        for _ in monitor.epochs(1):
            for batch in batches:
                monitor.step(**batch)
                monitor.flush()
        with monitor.validation():
            for batch in batches:
                monitor.observe(**batch)
        for batch in batches:
            monitor.observe(**batch)
        monitor.step()
    run, means = monitor.run, np.average(terms, 0, sizes if sized else None)
    for prefix in ("train_epoch/loss", "validation/loss", "loss"):
        total = "loss/total" if prefix == "loss" else prefix
        assert run.series(total).iloc[-1] == pytest.approx(means.sum())
        assert [run.series(f"{prefix}/{n}").iloc[-1] for n in "abc"] == pytest.approx(means)


def test_a_heads_loss_is_weighted_by_its_own_targets():
    torch.manual_seed(0)
    logits, kinds, (guessed, sizes) = (
        torch.randn(20, 3),
        torch.randint(3, (20,)),
        torch.randn(2, 20),
    )
    sizes[3:16] = torch.nan

    def losses(rows):
        error = (guessed[rows] - sizes[rows]).square().nanmean()
        return {"kind": F.cross_entropy(logits[rows], kinds[rows]), "size_loss": error}

    heads = {"kind": Evaluation(), "size": Evaluation("regression")}
    with watch(nn.Linear(1, 1), evaluation=heads) as monitor, monitor.validation():
        for rows in torch.arange(20).split(8):
            outputs = {"kind": logits[rows], "size": guessed[rows]}
            targets = {"kind": kinds[rows], "size": sizes[rows]}
            monitor.observe(losses(rows), outputs=outputs, targets=targets)
    truth = {name: value.item() for name, value in losses(slice(None)).items()}
    for name, value in truth.items():
        assert monitor.run.series(f"validation/loss/{name}").item() == pytest.approx(value)
    assert monitor.run.series("validation/loss").item() == pytest.approx(sum(truth.values()))
