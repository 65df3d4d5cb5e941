"""The trainers' passes have their hardest examples and the further metrics."""

import math

import pytest
import torch
import torch.nn.functional as F

from nbmonitor import Evaluation, huggingface, lightning
from tests.frameworks import huggingface_parts, lightning_parts


def test_lightning_passes_on_a_validation_steps_metadata():
    class Named(lightning_parts.Classifier):
        def validation_step(self, batch, index):
            return {**self.scored(batch), "metadata": {"first": batch[0][:, 0]}}

    model, callback, data = Named(), lightning.MonitorCallback(), lightning_parts.loader()
    lightning_parts.trainer_with(callback).fit(model, data, data)
    x, y = lightning_parts.examples()
    worst = F.cross_entropy(model.net(x), y, reduction="none").argsort(descending=True)
    table = callback.run.hardest()
    assert table.position.tolist() == worst.tolist()
    assert table.metadata.tolist() == [{"first": value} for value in x[worst, 0].tolist()]


def test_the_trainers_language_model_has_its_perplexity_and_hardest_texts():
    model, data = huggingface_parts.llama(), huggingface_parts.continued()
    callback = huggingface.MonitorCallback(evaluation=Evaluation(metrics=["perplexity"]))
    settings = {"given": {"eval_dataset": data}, "eval_strategy": "epoch", "num_train_epochs": 1}
    huggingface_parts.trainer_with(model, data, callback, **settings).train()
    batch = huggingface_parts.stacked(data)
    with torch.no_grad():
        logits, labels = model.eval()(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    losses, counts = F.cross_entropy(logits.mT, labels, reduction="none"), (labels >= 0).sum(1)
    perplexity = callback.run.series("validation/perplexity").item()
    assert perplexity == pytest.approx(math.exp(losses.sum() / counts.sum()), rel=1e-5)
    worst = (losses.sum(1) / counts).argsort(descending=True)
    assert callback.run.hardest().position.tolist() == worst.tolist()
