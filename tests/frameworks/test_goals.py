"""A callback's goal may have the framework's name, and its best step is the framework's."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from nbmonitor import huggingface, lightning
from tests.frameworks import huggingface_parts, lightning_parts


class Logging(lightning_parts.Classifier):
    def validation_step(self, batch, index):
        self.log("val_loss", self.scored(batch)["loss"])
        self.log("val_acc", [0.25, 0.75, 0.5][self.current_epoch])


def test_lightning_names_the_epoch_that_its_checkpoint_kept():
    ours = lightning.MonitorCallback("run.h5", goal="val_acc", show=False)
    theirs = ModelCheckpoint("kept", monitor="val_acc", mode="max")
    trainer = lightning_parts.trainer_with(ours, theirs, max_epochs=3, enable_checkpointing=True)
    trainer.fit(Logging(), lightning_parts.loader(), lightning_parts.loader(13, seed=1))
    best, kept = ours.run.best, torch.load(theirs.best_model_path, weights_only=False)
    assert (best.step, best.epoch, best.value) == (kept["global_step"], kept["epoch"], 0.75)
    assert {"validation/loss", "train_epoch/loss"} <= best.results.keys()


def test_the_trainers_best_step():
    ours, data = (
        huggingface.MonitorCallback("run.h5", goal="eval_loss"),
        huggingface_parts.classified(),
    )
    model, given = huggingface_parts.bert(), {"eval_dataset": data}
    trainer = huggingface_parts.trainer_with(model, data, ours, given=given, eval_strategy="epoch")
    trainer.train()
    passes = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    assert ours.run.best.step == min(passes, key=lambda entry: entry["eval_loss"])["step"]
    assert {"validation/accuracy", "train_epoch/loss"} <= ours.run.best.results.keys()


@pytest.mark.parametrize("goal", ["eval_f1", "f1"])
def test_the_trainers_name_means_its_own_value_where_the_monitor_has_one_too(goal):
    ours, data = huggingface.MonitorCallback("run.h5", goal=goal), huggingface_parts.classified()
    values = iter([7.0, 9.0, 8.0])
    given = {"eval_dataset": data, "compute_metrics": lambda _: {"f1": next(values)}}
    settings = {"given": given, "eval_strategy": "epoch", "num_train_epochs": 3}
    huggingface_parts.trainer_with(huggingface_parts.bert(), data, ours, **settings).train()
    assert (ours.run.best.step, ours.run.best.value) == (10, 9)
