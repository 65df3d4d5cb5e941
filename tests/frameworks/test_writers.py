"""Real frameworks log through our writer what they would through TensorBoard's."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning
import torch
from accelerate import Accelerator
from lightning.pytorch import loggers
from lightning.pytorch.callbacks import LearningRateMonitor
from stable_baselines3 import PPO
from stable_baselines3.common import logger as sb3
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter as TorchWriter
from transformers.integrations import TensorBoardCallback

import nbmonitor
from nbmonitor import huggingface, lightning, open_run, stable_baselines3
from nbmonitor.accelerate import TensorBoardTracker
from tests.frameworks import huggingface_parts as hf
from tests.frameworks.lightning_parts import Classifier, loader, trainer_with


def assert_same_scalars(ours, theirs, but=()):
    events = EventAccumulator(str(theirs), {"scalars": 0}).Reload()
    expected = {
        tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]
    }
    run = open_run(ours)
    assert set(run.names) == expected.keys() - set(but)
    for name in run.names:
        assert run.series(name).to_dict() == pytest.approx(expected[name], rel=1e-6), name


def run_files():
    return sorted(path.as_posix() for path in Path().rglob("*.h5"))


class Drawing(Classifier):
    def training_step(self, batch, index):
        result = self.scored(batch)
        self.log("train_loss", result["loss"], on_epoch=True)
        return result

    def validation_step(self, batch, index):
        result = self.scored(batch)
        self.log("val_loss", result["loss"])
        if index == 0 and isinstance(self.logger, loggers.TensorBoardLogger):
            picture = torch.full((1, 4, 4), self.global_step, dtype=torch.uint8)
            self.logger.experiment.add_image("sample", picture, self.global_step)
        return result


def test_lightnings_logger_records_what_the_original_does():
    both = [lightning.TensorBoardLogger("ours"), loggers.TensorBoardLogger("theirs")]
    trainer = trainer_with(LearningRateMonitor(), logger=both, log_every_n_steps=2)
    trainer.fit(Drawing(), loader(), loader(seed=1))
    assert trainer.log_dir == "ours/lightning_logs/version_0"
    assert_same_scalars(both[0].log_dir, both[1].log_dir, but=["hp_metric"])
    run = open_run(trainer.log_dir)
    assert (run.status, run.info["config"]) == ("finished", {"rate": 0.1, "dropout": 0.0})
    assert {k: np.asarray(v).max() for k, v in run.media("sample").items()} == {0: 0, 5: 5, 10: 10}
    assert pickle.loads(pickle.dumps(both[0])).log_dir == trainer.log_dir


@pytest.mark.parametrize("path", [None, "mine.h5"])
def test_lightnings_logger_and_callback_make_one_run(path):
    callback, model = lightning.MonitorCallback(path, show=False), Drawing()
    logger = lightning.TensorBoardLogger("logs", name="")
    trainer = trainer_with(callback, LearningRateMonitor(), logger=logger, log_every_n_steps=2)
    trainer.fit(model, loader(), loader(seed=1))
    trainer.test(model, loader(seed=2), verbose=False)
    logger.experiment.add_text("verdict", "good")
    logger.experiment.close()

    assert run_files() == [path or "logs/version_0/nbmonitor.h5"]
    run = open_run(path or logger.log_dir)
    assert run.series("train_loss_step").index.tolist() == list(range(1, 11))
    assert {"validation/f1", "test/loss", "lr-SGD"} <= set(run.names)
    assert not [name for name in run.names if name.endswith("_logged")]
    assert (list(run.media("sample")), run.media("verdict")[0]) == ([0, 5, 10], "good")
    assert run.tensor_names("gradients")
    assert (run.status, run.info["last_step"], run.gaps) == ("finished", 10, [])


def test_a_second_fit_in_the_same_folder_leaves_the_first_run_as_it_was():
    for rate in (0.1, 0.2):
        logger = lightning.TensorBoardLogger("logs", name="", version="same")
        trainer = trainer_with(lightning.MonitorCallback(show=False), logger=logger, max_epochs=1)
        trainer.fit(Drawing(rate), loader(), loader(seed=1))
    first, second = open_run("logs/same/nbmonitor.1.h5"), open_run("logs/same")
    assert (first.info["config"]["rate"], second.info["config"]["rate"]) == (0.1, 0.2)
    assert not first.media("sample", superseded=True)
    assert list(first.media("sample")) == list(second.media("sample")) == [0, 5]


def test_the_logger_serves_lightnings_other_name():
    class Other(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(6, 1)

        def training_step(self, batch, index):
            self.log("index", float(index))
            return self.layer(batch[0]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    logger, kind = lightning.TensorBoardLogger("logs"), pytorch_lightning.Trainer
    trainer_with(kind=kind, logger=logger, max_epochs=1, log_every_n_steps=1).fit(Other(), loader())
    assert open_run(logger.log_dir).series("index").tolist() == [0, 1, 2, 3, 4]


def test_lightnings_logger_needs_no_tensorboard():
    code = (
        "import sys\n"
        "sys.modules.update(tensorboard=None, tensorboardX=None)\n"
        "from lightning.fabric.loggers import tensorboard as theirs\n"
        "theirs._TENSORBOARD_AVAILABLE = theirs._TENSORBOARDX_AVAILABLE = False\n"
        "from nbmonitor.lightning import TensorBoardLogger\n"
        "logger = TensorBoardLogger('logs', name='')\n"
        "logger.log_hyperparams({'lr': 0.5}), logger.log_metrics({'a': 2}, 7)\n"
        "logger.finalize('success')\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)
    run = open_run("logs/version_0")
    assert (run.series("a").to_dict(), run.info["config"]) == ({7: 2}, {"lr": 0.5})


EVALUATING = {"eval_strategy": "epoch", "given": {"eval_dataset": hf.classified(13, seed=1)}}


def test_the_trainer_takes_our_writer():
    class Theirs(TensorBoardCallback):
        pass

    both = TensorBoardCallback(nbmonitor.SummaryWriter("ours")), Theirs(TorchWriter("theirs"))
    hf.trainer_with(hf.bert(), hf.classified(), *both, **EVALUATING).train()
    assert_same_scalars("ours", "theirs")
    assert open_run("ours").media_names == ["args", "model_config"]


@pytest.mark.parametrize("writer_first", [True, False])
def test_the_trainers_writer_and_callback_make_one_run(writer_first):
    writer = nbmonitor.SummaryWriter("logs")
    both = [TensorBoardCallback(writer), huggingface.MonitorCallback(show=False)]
    ordered = both if writer_first else both[::-1]
    trainer = hf.trainer_with(hf.bert(), hf.classified(), *ordered, **EVALUATING)
    trainer.train()
    writer.add_scalar("mine", 1, 99)
    writer.close()

    assert run_files() == ["logs/nbmonitor.h5"]
    run = open_run("logs")
    assert run.series("loss/total").tolist() == pytest.approx(hf.logged(trainer, "loss"), abs=1e-4)
    assert run.series("validation/loss").tolist() == pytest.approx(hf.logged(trainer, "eval_loss"))
    assert (run.media_names, run.series("mine").to_dict()) == (["args", "model_config"], {99: 1})
    assert not {"train/loss", "eval/loss"} & set(run.names)
    assert (run.status, run.info["last_step"], run.gaps) == ("finished", 10, [])


def test_accelerates_tracker_records_what_the_original_does():
    ours = TensorBoardTracker("job", "ours")
    accelerator = Accelerator(cpu=True, log_with=[ours, "tensorboard"], project_dir="theirs")
    accelerator.init_trackers("job", config={"lr": 0.1})
    model = accelerator.prepare(torch.nn.Linear(6, 1))
    for step, (x, _) in enumerate(accelerator.prepare(loader())):
        loss = model(x).square().mean()
        accelerator.backward(loss)
        accelerator.log({"loss": loss.detach(), "n": len(x), "all": x[0], "say": "hi"}, step * 8)
    assert accelerator.get_tracker("tensorboard", unwrap=True) is ours.writer
    ours.log_images({"batch": np.ones((2, 3, 4, 4))}, step=3)
    ours.log({"one": nbmonitor.Image(np.eye(3))}, step=4)
    accelerator.end_training()
    assert_same_scalars("ours/job", "theirs/job")
    run = open_run("ours/job")
    assert (run.media_names, run.info["config"]) == (["batch", "one", "say"], {"lr": 0.1})


def test_stable_baselines_logs_through_our_format():
    logger = stable_baselines3.configure("ours")
    logger.output_formats.append(sb3.TensorBoardOutputFormat("theirs"))
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, seed=0, device="cpu")
    model.set_logger(logger)
    model.learn(192)
    logger.record("frame", sb3.Image(np.ones((4, 5, 3)), "HWC"))
    logger.record("actions", np.arange(10.0))
    logger.record("hparams", sb3.HParam({"gamma": 0.99}, {"rollout/ep_rew_mean": 0}))
    logger.dump(192)
    logger.close()
    assert_same_scalars("ours", "theirs")
    run = open_run("ours")
    assert run.series("rollout/ep_rew_mean").index.tolist() == [64, 128, 192]
    assert np.asarray(run.media("frame")[192]).shape == (4, 5, 3)
    assert (run.media("actions")[192].counts.sum(), run.info["config"]) == (10, {"gamma": 0.99})
