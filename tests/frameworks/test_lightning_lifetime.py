"""How the Lightning callback begins, continues and ends a run."""

import copy
import pickle
import signal
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import SIGTERMException

import nbmonitor
from nbmonitor.lightning import MonitorCallback
from nbmonitor.store.reader import RunReader
from tests.frameworks.helpers import Diary, assert_nothing_left, assert_series, epochs_of
from tests.frameworks.lightning_parts import Classifier, loader, trainer_with


def fit_with_checkpoints(*callbacks):
    """Two epochs of 5 steps, saved after each step as saved/step=N.ckpt."""
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer, model = trainer_with(*callbacks, saver, enable_checkpointing=True), Classifier()
    trainer.fit(model, loader(), loader(seed=1))
    return trainer, model


@pytest.mark.parametrize(("path", "step"), [("run.h5", 5), (None, 7)])
def test_a_checkpoint_continues_the_run_from_its_step(path, step):
    first = MonitorCallback(path)
    fit_with_checkpoints(first)
    before = first.run.series("loss/total")
    checkpoint = f"saved/step={step}.ckpt"
    assert torch.load(checkpoint, weights_only=True)["callbacks"]["MonitorCallback"]["step"] == step

    second = MonitorCallback(path)
    trainer = trainer_with(second, max_epochs=3)
    trainer.fit(Classifier(), loader(), loader(seed=1), ckpt_path=checkpoint)

    run = second.run
    assert run.path == first.run.path
    assert run.series("loss/total").index.tolist() == list(range(1, 16))
    assert run.series("loss/total").loc[:step].equals(before.loc[:step])
    assert run.series("loss/total", superseded=True).loc[step + 1 :].equals(before.loc[step + 1 :])
    assert epochs_of(run) == [0] * 5 + [1] * 5 + [2] * 5
    assert run.series("learning_rate/0")[15] == pytest.approx(0.1 * 0.9**14)
    assert run.series("validation/loss").index.tolist() == [5, 10, 15]
    assert any("resumed" in label["text"] for label in run.labels) == (step == 7)
    assert not run.gaps


@pytest.mark.parametrize("saved_by", ["default", "an earlier callback"])
def test_other_moments_of_saving(saved_by):
    class Saving(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint("early.ckpt")

    first = trainer_with(Saving(), MonitorCallback("run.h5"), enable_checkpointing=True)
    first.fit(Classifier(), loader())
    saved = first.checkpoint_callback.best_model_path if saved_by == "default" else "early.ckpt"
    callback = MonitorCallback("run.h5")
    trainer_with(callback, max_epochs=3).fit(Classifier(), loader(), ckpt_path=saved)
    assert epochs_of(callback.run) == [0] * 5 + [1] * 5 + [2] * 5
    assert callback.run.series("train_epoch/loss").index.tolist() == [5, 10, 15]
    assert RunReader("run.h5").latest("progress").data["fraction"] == 1


@pytest.mark.parametrize("lost", ["deleted", "replaced", "never made"])
def test_steps_line_up_without_the_checkpoints_run(lost):
    fit_with_checkpoints(*[] if lost == "never made" else [MonitorCallback("run.h5")])
    Path("run.h5").unlink(missing_ok=True)
    if lost == "replaced":
        trainer_with(MonitorCallback("run.h5"), max_steps=2).fit(Classifier(), loader())

    callback = MonitorCallback("run.h5")
    trainer_with(callback).fit(Classifier(), loader(), ckpt_path="saved/step=7.ckpt")
    assert callback.run.series("loss/total").index.tolist() == [8, 9, 10]
    assert len(list(Path().glob("*.h5"))) == 1 + (lost == "replaced")


@pytest.mark.parametrize("new_callback", [False, True])
def test_testing_an_earlier_checkpoint_supersedes_nothing(new_callback):
    callback = MonitorCallback("run.h5", mode="auto" if new_callback else "create")
    trainer, model = fit_with_checkpoints(callback)
    described = callback.run.info["model"]
    if new_callback:
        callback, model = MonitorCallback("run.h5"), Classifier()
        trainer = trainer_with(callback)
    trainer.test(model, loader(seed=2), ckpt_path="saved/step=3.ckpt", verbose=False)
    trainer.predict(model, loader(seed=2))

    run = callback.run
    assert len(run.series("loss/total")) == 10
    assert run.series("test/accuracy").index.tolist() == [10]
    assert run.series("system/pass_seconds/predict").index.tolist() == [10]
    assert any("weights of step 3" in label["text"] for label in run.labels)
    assert (run.status, run.info["model"]) == ("finished", described)
    assert_nothing_left(model)


def test_validation_before_fit_and_further_fits_make_one_run():
    callback, model = MonitorCallback(), Classifier()
    trainer = trainer_with(callback, max_epochs=1)
    trainer.validate(model, loader(seed=1), verbose=False)
    trainer.fit(model, loader(), loader(seed=1))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader(), loader(seed=1))
    assert not any("global_step" in label["text"] for label in callback.run.labels)
    trainer_with(callback, max_epochs=1).fit(model, loader(), loader(seed=1))

    run = callback.run
    assert list(Path("runs").glob("*.h5")) == [run.path.relative_to(Path.cwd())]
    assert run.series("validation/loss").index.tolist() == [0, 5, 10, 15]
    assert epochs_of(run) == [0] * 5 + [1] * 5 + [2] * 5
    assert any("global_step is the step - 10" in label["text"] for label in run.labels)


def test_a_new_model_gets_a_new_run():
    callback = MonitorCallback("run.h5")
    for _ in range(2):
        trainer_with(callback, max_epochs=1).fit(Classifier(), loader())
    assert [nbmonitor.open_run(path).info["last_step"] for path in Path().glob("*.h5")] == [5, 5]


@pytest.mark.parametrize(
    ("error", "where", "status"),
    [
        (RuntimeError("broken"), "training", "failed"),
        (RuntimeError("broken"), "validation", "failed"),
        (KeyboardInterrupt(), "training", "interrupted"),
        (SIGTERMException(), "training", "interrupted"),
    ],
)
def test_an_error_closes_the_run(error, where, status):
    class Failing(Classifier):
        def scored(self, batch):
            if self.global_step == 5 and self.training == (where == "training"):
                raise error
            return super().scored(batch)

    callback, model = MonitorCallback(every=nbmonitor.Every(tensors=1)), Failing()
    trainer, handler = trainer_with(callback), signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises((type(error), SystemExit)):
            trainer.fit(model, loader(), loader(seed=1))
    finally:
        # After an interrupt, Lightning ignores the next.
        signal.signal(signal.SIGINT, handler)

    assert_nothing_left(model, *trainer.optimizers)
    assert (callback.run.status, len(callback.run.series("loss/total"))) == (status, 5)
    assert ("validation/loss" in callback.run.names) == (where == "training")
    trainer_with(callback).test(Classifier(), loader(seed=2), verbose=False)
    assert (callback.run.status, len(callback.run.series("test/loss"))) == (status, 1)


@pytest.mark.parametrize(("stop_at", "last"), [(("epoch", 5), 5), (("validation", 7), 7)])
def test_a_listener_stops_the_trainer(stop_at, last):
    diary = Diary(stop_at)
    callback = MonitorCallback(listeners=iter([diary]))
    trainer = trainer_with(callback, max_epochs=9, val_check_interval=2)
    trainer.fit(Classifier(), loader(), loader(seed=1))
    assert trainer.global_step == callback.run.info["last_step"] == last
    assert diary.events[:3] == [("validation", 0, 2), ("validation", 0, 4), ("epoch", 0, 5)]


def test_everything_still_pickles_in_the_midst_of_training():
    class Copying(lightning.Callback):
        def on_before_backward(self, trainer, module, loss):
            copies.append(pickle.loads(pickle.dumps((callback, trainer.profiler, module))))
            copy.deepcopy(callback)

    callback, copies = MonitorCallback(), []
    trainer_with(callback, Copying(), max_steps=2).fit(Classifier(), loader())
    assert copies[-1][0].monitor is None
    assert copies[-1][0].run.path == callback.run.path
    assert len(callback.run.series("loss/total")) == 2


def test_the_tuners_trial_steps_are_not_recorded():
    callback, model = MonitorCallback(), Classifier()
    trainer = trainer_with(callback)
    Tuner(trainer).lr_find(model, loader(), num_training=12, update_attr=False)
    trainer.fit(model, loader())
    assert callback.run.info["last_step"] == trainer.global_step == 10


@pytest.mark.parametrize("logged", [False, True])
def test_hyperparameters_that_are_not_for_loggers_stay_out(logged):
    class Data(lightning.LightningDataModule):
        def __init__(self, source, hf_token):
            super().__init__()
            self.save_hyperparameters(logger=logged)

        def train_dataloader(self):
            return loader()

    class Private(Classifier):
        def __init__(self, rate=0.1, dropout=0.0):
            super().__init__(rate, dropout)
            self.save_hyperparameters(logger=logged)

    callback = MonitorCallback()
    trainer_with(callback, max_epochs=1, limit_val_batches=0).fit(Private(), Data("here", "FAKE-1"))
    config = callback.run.info["config"]
    del config["trainer"]
    given = {"source": "here", "hf_token": "<redacted>", "rate": 0.1, "dropout": 0.0}
    assert config == (given if logged else {})


def test_hyperparameters_are_the_config():
    callback, model = MonitorCallback(config={"note": "mine", "dropout": "none"}), Classifier(0.2)
    model.hparams["table"] = torch.zeros(1000, 1000)
    trainer_with(callback, max_steps=1, accumulate_grad_batches=2).fit(model, loader())
    config = callback.run.info["config"]
    assert config.pop("trainer")["accumulate_grad_batches"] == 2
    assert config == {"rate": 0.2, "dropout": "none", "table": "<Tensor>", "note": "mine"}


@pytest.mark.parametrize("settings", [{"max_epochs": 2}, {"max_epochs": None, "max_steps": 10}])
def test_progress_is_the_share_of_the_planned_steps(settings):
    class Stopping(Classifier):
        def training_step(self, batch, index):
            if self.global_step == 7:
                callback.monitor.close()
            return self.scored(batch)

    callback = MonitorCallback()
    trainer = trainer_with(callback, **settings)
    trainer.fit(Stopping(), loader())
    assert trainer.global_step == 10
    assert RunReader(callback.run.path).latest("progress").data["fraction"] in (0.7, 0.8)


@pytest.mark.parametrize("their_bar", [True, False])
def test_only_one_progress_display_but_always_the_findings(their_bar, capsys):
    model = Classifier()
    model.hidden = [torch.nn.Linear(2, 2)]
    trainer_with(MonitorCallback("run.h5"), enable_progress_bar=their_bar).fit(model, loader())
    printed = capsys.readouterr().err
    assert ("epoch 1/2" in printed) != their_bar
    assert "run.h5" in printed
    assert str(nbmonitor.open_run("run.h5").findings[0]) in printed


def test_the_pytorch_lightning_package_works_too():
    class Old(pytorch_lightning.LightningModule):
        def training_step(self, batch, index):
            return self.layer(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.25)

    callback, model = MonitorCallback(), Old()
    model.layer = torch.nn.Linear(6, 1)
    trainer_with(callback, kind=pytorch_lightning.Trainer).fit(model, loader())
    assert_series(callback.run, "learning_rate/0", [0.25] * 10)
