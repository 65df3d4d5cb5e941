"""What the Lightning callback records, against plain loops and scikit-learn."""

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from sklearn.metrics import accuracy_score, f1_score, mean_absolute_error
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nbmonitor
from nbmonitor.lightning import MonitorCallback
from tests.frameworks.helpers import (
    EVERY_STEP,
    assert_identical,
    assert_nothing_left,
    assert_series,
    epochs_of,
    gradient_norm,
    outcome,
)
from tests.frameworks.lightning_parts import Classifier, examples, loader, trainer_with


def plain_loop(accumulate, clip, dtype):
    """Each update's loss, learning rate and gradient norm, with no Lightning."""
    model, rows = Classifier(), []
    (optimizer,), (schedule,) = model.configure_optimizers()
    for _ in range(2):
        batches = list(loader())
        for first in range(0, len(batches), accumulate):
            optimizer.zero_grad()
            losses, sizes = [], []
            for batch in batches[first : first + accumulate]:
                with torch.autocast("cpu", dtype, enabled=dtype is not None):
                    loss = model.scored(batch)["loss"]
                (loss / accumulate).backward()
                losses.append(loss.item())
                sizes.append(len(batch[0]))
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            rate = optimizer.param_groups[0]["lr"]
            norm = gradient_norm(model.parameters())
            rows.append((np.average(losses, weights=sizes), rate, norm))
            optimizer.step()
            schedule["scheduler"].step()
    return zip(*rows, strict=True)


def scaling(initial=256.0):
    scaler = torch.amp.GradScaler("cpu", init_scale=initial)
    return {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}


PRECISIONS = {
    None: dict,
    torch.bfloat16: lambda: {"precision": "bf16-mixed"},
    torch.float16: scaling,
}


@pytest.mark.parametrize(
    ("accumulate", "clip", "dtype"),
    [(1, None, None), (3, 0.3, None), (2, 0.3, torch.bfloat16), (2, 0.3, torch.float16)],
)
def test_loss_rate_and_gradient_norm_are_those_of_a_plain_loop(accumulate, clip, dtype):
    callback = MonitorCallback("run.h5", every=EVERY_STEP)
    settings = {"accumulate_grad_batches": accumulate, "gradient_clip_val": clip}
    trainer = trainer_with(callback, **settings, **PRECISIONS[dtype]())
    trainer.fit(Classifier(), loader())

    run, (losses, rates, norms) = callback.run, plain_loop(accumulate, clip, dtype)
    tolerance = 2e-3 if dtype is torch.float16 else 1e-5
    assert len(losses) == trainer.global_step
    assert_series(run, "loss/total", losses, rtol=tolerance)
    assert_series(run, "learning_rate/0", rates)
    assert_series(run, "gradient_norm/total", norms, rtol=tolerance)
    assert epochs_of(run) == sorted([0, 1] * (len(losses) // 2))
    assert run.series("system/total_examples").iloc[-1] == 76
    assert "system/data_wait_seconds" in run.names
    for kind in ("activations", "activation_gradients"):
        assert len(run.stats(kind, "net.1")) == len(losses)
    assert (run.status, run.gaps, run.findings) == ("finished", [], [])


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_watching_changes_nothing(dtype):
    outcomes = []
    for callbacks in ([], [MonitorCallback(every=EVERY_STEP)]):
        model = Classifier(dropout=0.3)
        shuffled = DataLoader(loader().dataset, batch_size=8, shuffle=True)
        settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
        trainer = trainer_with(*callbacks, **settings, **PRECISIONS[dtype]())
        trainer.fit(model, shuffled, loader(seed=1))
        trainer.test(model, loader(seed=2), verbose=False)
        outcomes.append(outcome(model))
    assert_identical(*outcomes)
    assert_nothing_left(model, *trainer.optimizers)
    assert not {"start", "stop"} & vars(trainer.profiler).keys()


def test_an_overflow_is_a_skipped_step():
    callback = MonitorCallback(every=EVERY_STEP)
    trainer = trainer_with(callback, **scaling(2.0**21))
    trainer.fit(Classifier(), loader())

    run = callback.run
    skipped = run.series("amp/skipped")
    assert len(skipped) == trainer.global_step
    assert 2.0 ** (21 - skipped.sum()) == trainer.precision_plugin.scaler.get_scale()
    assert 0 < skipped.sum() < len(skipped)
    assert run.series("gradient_norm/total").index.equals(skipped.index[skipped == 0])
    assert run.series("loss/total").max() < 2


def assert_scores(run, phase, model, count, seed):
    x, y = examples(count, seed)
    logits = model.eval().net(x).detach()
    expected = {
        "loss": F.cross_entropy(logits, y).item(),
        "accuracy": accuracy_score(y, logits.argmax(1)),
        "f1": f1_score(y, logits.argmax(1), average="macro"),
    }
    assert {name: run.series(f"{phase}/{name}").iloc[-1] for name in expected} == pytest.approx(
        expected, rel=1e-5
    )


def test_the_sanity_check_is_no_validation_point():
    callback, model = MonitorCallback(), Classifier()
    trainer_with(callback, val_check_interval=2).fit(model, loader(32), loader(21, seed=1))
    assert callback.run.series("validation/loss").index.tolist() == [2, 4, 6, 8]
    assert_scores(callback.run, "validation", model, 21, 1)


@pytest.mark.parametrize("names", [(0, 1), ("near", "far")])
def test_each_validation_loader_is_a_pass_with_its_own_logged_values(names):
    class Logging(Classifier):
        def validation_step(self, batch, index, dataloader_idx=0):
            self.log("val/mean_x", batch[0].mean())
            return self.scored(batch)

        def on_validation_epoch_end(self):
            self.log("overall", 7.0)

    loaders = [loader(21, seed=1), loader(13, seed=2)]
    callback, model = MonitorCallback(), Logging()
    given = loaders if names == (0, 1) else dict(zip(names, loaders, strict=True))
    trainer_with(callback).fit(model, loader(), given)

    run = callback.run
    for name, count, seed in zip(names, (21, 13), (1, 2), strict=True):
        assert_scores(run, f"validation_{name}", model, count, seed)
        mean = examples(count, seed)[0].mean().item()
        assert_series(run, f"validation_{name}/mean_x", [mean] * 2, [5, 10])
    assert_series(run, "validation/overall", [7, 7], [5, 10])


def test_logged_values_stand_at_their_own_steps():
    class Logging(Classifier):
        def training_step(self, batch, index):
            self.log("index", float(index), on_epoch=True, batch_size=1)
            self.log("train/accuracy", 2.0)
            self.log("hidden", 1.0, logger=False)
            if index == 1:
                self.log("rare", float(self.current_epoch))
            return self.scored(batch)

        def on_train_batch_end(self, *_):
            self.log("late", float(self.global_step))

        def on_train_epoch_end(self):
            self.log("epochs_done", self.current_epoch + 1.0)

        def validation_step(self, batch, index):
            self.log("val_loss", self.scored(batch)["loss"], on_step=True, on_epoch=True)

    callback, model = MonitorCallback(), Logging()
    trainer = trainer_with(callback)
    trainer.fit(model, loader(), loader(21, seed=1))

    run = callback.run
    assert_series(run, "index_step", [0, 1, 2, 3, 4] * 2)
    assert_series(run, "index_epoch", [2, 2], [5, 10])
    assert_series(run, "rare", [0, 1], [2, 7])
    assert_series(run, "late", range(1, 11))
    assert_series(run, "epochs_done", [1, 2], [5, 10])
    assert_series(run, "train/accuracy_logged", [2] * 10)
    assert run.series("train/accuracy").max() <= 1
    assert "hidden" not in run.names
    validation = {name for name in run.names if name.startswith("validation/")}
    assert validation == {"validation/loss", "validation/val_loss_epoch"}
    assert run.series("validation/loss")[10] == trainer.callback_metrics["val_loss"].item()


def test_targets_are_found_in_the_batch():
    class LogitsOnly(Classifier):
        def validation_step(self, batch, index):
            return {name: self.scored(batch)[name] for name in ("loss", "logits")}

    callback, model = MonitorCallback(), LogitsOnly()
    trainer_with(callback).validate(model, loader(21, seed=1), verbose=False)
    assert_scores(callback.run, "validation", model, 21, 1)


class Regressor(Classifier):
    def scored(self, batch):
        x, y = batch
        return {"loss": F.mse_loss(self.net(x), y), "outputs": self.net(x), "targets": y}


def test_float_targets_need_a_task_but_do_not_stop_training():
    x = examples()[0]
    data, model = DataLoader(TensorDataset(x, x[:, :3]), batch_size=8), Regressor()
    callback = MonitorCallback()
    with pytest.warns(nbmonitor.MonitorWarning, match="task=.*to MonitorCallback"):
        trainer_with(callback).fit(model, data)
    assert len(callback.run.series("loss/total")) == 10

    callback = MonitorCallback(evaluation=nbmonitor.Evaluation("regression"))
    trainer_with(callback).test(model, data, verbose=False)
    expected = mean_absolute_error(x[:, :3], model.net(x).detach())
    assert callback.run.series("test/mae").iloc[-1] == pytest.approx(expected)

    with pytest.raises(ValueError, match="do not fit"):
        trainer_with(
            MonitorCallback(evaluation=nbmonitor.Evaluation(class_dim=0, task="binary"))
        ).fit(Classifier(), loader())


class Gan(lightning.LightningModule):
    """Keeps, by the global step at the end of each batch, what should be recorded there."""

    def __init__(self, generator_every=1):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(6, 6), nn.Linear(6, 1)
        self.generator_every, self.truth = generator_every, {}

    def training_step(self, batch, index):
        for_critic, for_generator = self.optimizers()
        real, fake = batch[0], self.generator(torch.randn_like(batch[0]))
        loss = F.softplus(self.critic(fake.detach()) - self.critic(real)).mean()
        truth = self.update(for_critic, self.critic, loss, "SGD")
        if index % self.generator_every == 0:
            loss = F.softplus(-self.critic(fake)).mean()
            truth |= self.update(for_generator, self.generator, loss, "Adam")
        self.truth[self.global_step] = truth

    def update(self, optimizer, network, loss, name):
        optimizer.zero_grad()
        self.manual_backward(loss)
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        norm = gradient_norm(network.parameters()) / (scaler.get_scale() if scaler else 1)
        optimizer.step()
        return {f"loss/{name}": loss.item(), f"gradient_norm/{name}": norm}

    def configure_optimizers(self):
        return [
            torch.optim.SGD(self.critic.parameters(), 0.05),
            torch.optim.Adam(self.generator.parameters(), 0.01),
        ]


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_two_optimizers_in_manual_optimization(dtype):
    callback, model = MonitorCallback(every=nbmonitor.Every(tensors=4)), Gan()
    trainer = trainer_with(callback, **PRECISIONS[dtype]())
    trainer.fit(model, loader())
    watched, unwatched = outcome(model), Gan()
    trainer_with(**PRECISIONS[dtype]()).fit(unwatched, loader())
    assert_identical(watched, outcome(unwatched))

    run, steps = callback.run, list(model.truth)
    assert run.info["last_step"] == trainer.global_step == 20
    assert run.series("system/total_examples").iloc[-1] == 76
    for name in ("loss/SGD", "loss/Adam"):
        assert_series(run, name, [model.truth[step][name] for step in steps], steps)
    totals = [truth["loss/SGD"] + truth["loss/Adam"] for truth in model.truth.values()]
    assert_series(run, "loss/total", totals, steps)
    for name in ("gradient_norm/SGD", "gradient_norm/Adam"):
        expected = [model.truth[step][name] for step in (2, 6, 8, 12, 16, 20)]
        assert_series(run, name, expected, [1, 6, 8, 12, 16, 20])
    assert run.stats("activations", "generator").index.tolist()[-4:] == [8, 12, 16, 20]
    assert set(run.series("learning_rate/SGD/0")) == {0.05}
    assert set(run.series("learning_rate/Adam/0")) == {0.01}
    # The critic's bias cancels out of its loss.
    assert not [finding for finding in run.findings if "critic.bias" not in str(finding)]


def test_steps_follow_global_step_when_the_updates_of_a_batch_vary():
    callback, model = MonitorCallback(), Gan(generator_every=3)
    trainer = trainer_with(callback)
    trainer.fit(model, loader())

    run = callback.run
    assert run.info["last_step"] == trainer.global_step == 14
    assert run.series("train_epoch/loss").index.tolist() == [7, 14]
    totals = {
        step: sum(value for name, value in truth.items() if name.startswith("loss"))
        for step, truth in model.truth.items()
    }
    assert run.series("loss/total").to_dict() == pytest.approx(totals)


@pytest.mark.parametrize("wrapped", [True, False])
def test_manual_accumulation_with_named_losses(wrapped):
    class Manual(Classifier):
        def training_step(self, batch, index):
            fit, size = self.scored(batch)["loss"], self.net[0].weight.square().mean()
            self.manual_backward((fit + size) / 2)
            fits.append(fit.item())
            if index % 2:
                self.optimizers(use_pl_optimizer=wrapped).step()
                self.zero_grad()
            return {"losses": {"fit": fit, "size": size}}

    callback, model, fits = MonitorCallback(), Manual(), []
    model.automatic_optimization = False
    trainer_with(callback).fit(model, loader(32))
    run = callback.run
    assert_series(run, "loss/fit", np.reshape(fits, (-1, 2)).mean(1))
    assert_series(run, "loss/total", run.series("loss/fit") + run.series("loss/size"))
