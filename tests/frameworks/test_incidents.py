"""The origin of a NaN, and the norms before clipping, under Lightning and the Trainer."""

import math

import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from nbmonitor import huggingface, open_run
from nbmonitor.lightning import MonitorCallback
from tests.frameworks import huggingface_parts, lightning_parts
from tests.monitor.planted import (
    STEP,
    SUBJECTS,
    Branches,
    assert_origin,
    batch_of,
    loss_with,
    ruin_at,
)

BATCHES = 2 * (STEP + 2)


class Module(Branches, lightning.LightningModule):
    def training_step(self, batch, index):
        return loss_with(self.planted if index == 2 * STEP - 1 else None, self, self, *batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        if self.planted == "update":
            ruin_at(STEP, optimizer, self.right.weight)
        return optimizer


@pytest.mark.parametrize("fault", SUBJECTS)
def test_lightning(fault):
    model = Module()
    model.planted = fault
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "precision": "bf16-mixed"}
    trainer = lightning_parts.trainer_with(MonitorCallback("run.h5"), max_epochs=1, **settings)
    trainer.fit(model, DataLoader([*map(batch_of, range(BATCHES))], batch_size=None))
    run = open_run("run.h5")
    assert assert_origin(run, fault).micro_batch == 1 or fault == "update"
    before, after = (run.series(f"gradient_norm/{name}") for name in ("before_clipping", "total"))
    assert before[10] > 1.1 * after[10] == pytest.approx(1.1 * 0.5, rel=1e-4)


class WithLoss(Branches):
    """It returns its loss, as the Trainer's models do."""

    def forward(self, x, labels, number):
        is_due = number[0] == 2 * STEP - 1 and self.planted != "input"
        logits = []

        def call(x):
            logits.append(Branches.forward(self, x))
            return logits[0]

        loss = loss_with(self.planted if is_due else None, self, call, x, labels)
        return {"loss": loss, "logits": logits[0]}


class Examples(torch.utils.data.IterableDataset):
    def __init__(self, fault):
        self.fault = fault

    def __iter__(self):
        for number in range(BATCHES):
            x, y = batch_of(number)
            if (self.fault, number) == ("input", 2 * STEP - 1):
                x[5, 2] = math.nan
            yield from ({"x": a, "labels": b, "number": number} for a, b in zip(x, y, strict=True))


@pytest.mark.parametrize("fault", SUBJECTS)
def test_the_trainer(fault):
    model = WithLoss()
    model.planted, optimizer = fault, torch.optim.SGD(model.parameters(), 0.01)
    if fault == "update":
        ruin_at(STEP, optimizer, model.right.weight)
    callback = huggingface.MonitorCallback("run.h5")
    settings = {"gradient_accumulation_steps": 2, "max_steps": STEP + 2}
    given = {"optimizers": (optimizer, None)}
    trainer = huggingface_parts.trainer_with(
        model, Examples(fault), callback, given=given, **settings
    )
    trainer.train()
    run = open_run("run.h5")
    incident = assert_origin(run, fault)
    assert incident.micro_batch == 1 or fault == "update"
    if fault == "input":
        assert (incident.evidence["argument"], incident.evidence["example"]) == ("x", 5)
    logged = huggingface_parts.logged(trainer, "grad_norm")
    np.testing.assert_array_equal(run.series("gradient_norm/before_clipping"), logged)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_language_models_layer(checkpoints):
    model, data = huggingface_parts.llama(), huggingface_parts.continued(8 * (STEP + 1))
    norm = model.model.layers[0].post_attention_layernorm

    class Spoil(huggingface_parts.transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            norm.variance_epsilon = -1e9 if state.global_step == STEP - 1 else 1e-6

    callbacks = Spoil(), huggingface.MonitorCallback("run.h5")
    settings = {"num_train_epochs": 1, "gradient_checkpointing": checkpoints}
    huggingface_parts.trainer_with(model, data, *callbacks, **settings).train()
    [incident] = [each for each in open_run("run.h5").incidents if each.kind == "non_finite"]
    assert (incident.step, incident.subject) == (STEP, "model.layers.0.post_attention_layernorm")
