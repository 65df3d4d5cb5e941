"""A hand-written loop with accelerate needs only `watch`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nbmonitor
from tests.frameworks.helpers import (
    EVERY_STEP,
    assert_identical,
    assert_nothing_left,
    assert_series,
    gradient_norm,
    outcome,
)


@pytest.fixture(autouse=True)
def _own_accelerator_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def train(precision, *, watched):
    """Returns the outcome, and each update's loss, rate and gradient norm."""
    mixed = "bf16" if precision == "bf16" else "no"
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, mixed_precision=mixed)
    if precision == "scaled":
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    torch.manual_seed(0)
    x = torch.randn(38, 6)
    loader = DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size=8, shuffle=True)
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

    monitor = nbmonitor.watch(model, optimizer, "run.h5", every=EVERY_STEP) if watched else None
    rows, losses, sizes = [], [], []
    for _ in monitor.epochs(2) if monitor else range(2):
        for x, y in monitor.batches(loader) if monitor else loader:
            with accelerator.accumulate(model):
                logits = model(x)
                loss = F.cross_entropy(logits, y)
                accelerator.backward(loss)
                losses.append(loss.item())
                sizes.append(len(y))
                if accelerator.sync_gradients:
                    if accelerator.scaler:
                        accelerator.scaler.unscale_(optimizer.optimizer)
                    accelerator.clip_grad_norm_(model.parameters(), 0.3)
                    rate, norm = optimizer.param_groups[0]["lr"], gradient_norm(model.parameters())
                    rows.append((np.average(losses, weights=sizes), rate, norm))
                    losses, sizes = [], []
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            if monitor:
                monitor.observe(loss, outputs=logits, targets=y)
                if accelerator.sync_gradients:
                    monitor.step()
    if monitor:
        monitor.close()
    assert_nothing_left(model, optimizer.optimizer)
    return outcome(model), rows


@pytest.mark.parametrize("precision", ["float32", "bf16", "scaled"])
def test_a_loop_with_accelerate(precision):
    plain, rows = train(precision, watched=False)
    assert_identical(plain, train(precision, watched=True)[0])

    run = nbmonitor.open_run("run.h5")
    names = "loss/total", "learning_rate/0", "gradient_norm/total"
    for name, expected in zip(names, zip(*rows, strict=True), strict=True):
        assert_series(run, name, expected)
    assert len(rows) == len(run.stats("updates", "0.weight")) == 4
    assert len(run.stats("activations", "1")) == 4
    assert ("amp/loss_scale" in run.names) == (precision == "scaled")
    assert (run.gaps, run.findings) == ([], [])
