"""What a Lightning step returns is taken for a loss, or scored, only if it is what it seems."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional import r2_score
from torchmetrics.functional.classification import binary_auroc, multiclass_f1_score
from torchmetrics.functional.image import peak_signal_noise_ratio

from nbmonitor.lightning import MonitorCallback
from tests.frameworks.helpers import assert_series
from tests.frameworks.lightning_parts import Classifier, examples, loader, trainer_with

# The last batch holds one example.
COUNT = 17


def entropy(self, x, y):
    return F.cross_entropy(self.net(x), y)


def penalized(self, x, y):
    return entropy(self, x, y) + 0.1 * self.net(x).square().mean()


def written_out(self, x, y):
    return (self.net(x).sum(1) - y).square().mean()


def accuracy(self, x, y):
    return (self.net(x).argmax(1) == y).float().mean()


class Module(Classifier):
    """Its weights stay as they are."""

    def __init__(self, train, validate):
        super().__init__(rate=0.0)
        self.in_training, self.in_validation = train, validate

    def training_step(self, batch, index):
        return self.in_training(self, *batch)

    def validation_step(self, batch, index):
        return self.in_validation(self, *batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def run_of(model, data=None, **settings):
    callback, data = MonitorCallback(silence="all"), data or loader(COUNT)
    trainer = trainer_with(callback, max_epochs=1, **settings)
    trainer.fit(model, data, data)
    assert not {"training_step", "validation_step"} & vars(trainer.strategy).keys()
    return callback.run


NO_LOSSES = {
    "classes": lambda self, x, y: self.net(x).argmax(1),
    "scores": lambda self, x, y: self.net(x)[:, 0],
    "squeezed": lambda self, x, y: self.net(x)[:, :1].squeeze(),
    "accuracy": accuracy,
    "percent": lambda self, x, y: 100 * accuracy(self, x, y),
    "rounded": lambda self, x, y: (self.net(x)[:, 0].sigmoid().round() * y + 0.1).mean() / 1.7,
    "a float": lambda self, x, y: accuracy(self, x, y).item(),
    "confidence": lambda self, x, y: self.net(x).softmax(1).amax(1).mean(),
    "another function": lambda self, x, y: F.l1_loss(self.net(x)[:, 0], y.float()),
}


@pytest.mark.parametrize("case", NO_LOSSES)
def test_other_results_are_no_loss(case):
    def logging(self, x, y):
        self.log("val_loss", entropy(self, x, y))
        return NO_LOSSES[case](self, x, y)

    model = Module(entropy, logging)
    assert_series(run_of(model), "validation/loss", [entropy(model, *examples(COUNT)).item()], [3])


@pytest.mark.parametrize("case", ["classes", "scores", "squeezed", "accuracy", "percent"])
def test_predictions_and_shares_are_no_loss_even_if_none_is_logged(case):
    run = run_of(Module(entropy, NO_LOSSES[case]))
    assert "validation/loss" not in run.names
    is_number = case in ("accuracy", "percent")
    assert [gap["what"] for gap in run.gaps] == ["the loss in validation"] * is_number


class Formula(Module):
    def training_step(self, batch, index):
        return written_out(self, *batch)

    def validation_step(self, batch, index):
        return written_out(self, *batch).item()


@pytest.mark.parametrize(
    ("kind", "loss"), [(Module, entropy), (Module, penalized), (Formula, written_out)]
)
def test_a_bare_loss_is_the_loss(kind, loss):
    model = kind(loss, loss)
    run = run_of(model)
    assert_series(run, "validation/loss", [loss(model, *examples(COUNT)).item()], [3])
    assert run.gaps == []


@pytest.mark.parametrize(("name", "is_loss"), [("val_auc", False), ("val_elbo", True)])
def test_a_bare_value_is_known_by_the_name_it_is_logged_under(name, is_loss):
    def validate(self, x, y):
        self.log(name, value := penalized(self, x, y))
        return value

    assert ("validation/loss" in run_of(Module(entropy, validate)).names) == is_loss


@pytest.mark.parametrize("case", ["accuracy", "scores"])
def test_in_manual_optimization_the_backward_loss_wins(case):
    def train(self, x, y):
        self.manual_backward(entropy(self, x, y))
        self.optimizers().step()
        return NO_LOSSES[case](self, x, y)

    model = Module(train, entropy)
    model.automatic_optimization = False
    expected = [entropy(model, *batch).item() for batch in loader(COUNT)]
    assert_series(run_of(model), "loss/total", expected)


def with_logits(loss, key="logits"):
    def step(self, x, y):
        logits = self.net(x)
        return {"loss": loss(logits, x, y), key: logits}

    return step


def assert_metric(run, name, expected):
    for phase in ("train_epoch", "validation"):
        assert_series(run, f"{phase}/{name}", [float(expected.detach())], [3])
    assert run.gaps == []


@pytest.mark.parametrize("key", ["logits", "outputs"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, x, y: F.nll_loss(logits.log_softmax(1), y),
        lambda logits, x, y: F.cross_entropy(logits - 2 * F.one_hot(y, 3), y),
        lambda logits, x, y: F.multi_margin_loss(logits, y),
    ],
)
def test_the_batchs_labels_are_scored_if_the_loss_uses_them(loss, key):
    model = Module(with_logits(loss, key), with_logits(loss, key))
    assert_metric(run_of(model), "accuracy", accuracy(model, *examples(COUNT)))


def test_labels_are_found_anywhere_in_the_batch():
    def step(self, x, index, other, y):
        return with_logits(lambda logits, x, y: F.cross_entropy(logits, y))(self, x, y)

    model, (x, y) = Module(step, step), examples(COUNT)
    data = DataLoader(TensorDataset(x, torch.arange(COUNT), y.flip(0), y), 8)
    assert_metric(run_of(model, data), "accuracy", accuracy(model, x, y))


@pytest.mark.parametrize(
    ("loss", "key"),
    [
        (lambda logits, x, y: F.cross_entropy(logits, (y + 1) % 3), "logits"),
        (lambda outputs, x, y: F.mse_loss(outputs, x[:, 3:]), "outputs"),
        (lambda logits, x, y: F.mse_loss(logits, x[:, 3:]), "logits"),
    ],
)
def test_no_metric_is_invented_from_labels_that_the_loss_does_not_use(loss, key):
    run = run_of(Module(with_logits(loss, key), with_logits(loss, key)))
    assert not [name for name in run.names if "accuracy" in name]
    assert {gap["what"] for gap in run.gaps} == {"metrics"}


def test_probabilities_of_a_binary_loss():
    def step(self, x, y):
        probabilities = self.net(x)[:, 0].mul(9).sigmoid()
        loss = F.binary_cross_entropy(probabilities, y.float())
        return {"loss": loss, "outputs": probabilities.detach()}

    model, (x, y) = Module(step, step), examples(COUNT)
    run = run_of(model, DataLoader(TensorDataset(x, y % 2), 8))
    assert_metric(run, "accuracy", ((model.net(x)[:, 0] > 0) == y % 2).float().mean())


def test_the_trainer_can_be_copied_while_it_fits():
    class Copying(Classifier):
        def on_train_epoch_end(self):
            copies.append(copy.deepcopy(self.trainer))

    copies, callback = [], MonitorCallback()
    trainer_with(callback).fit(Copying(), loader())
    assert [each.global_step for each in copies] == [5, 10]
    assert len(callback.run.series("train_epoch/accuracy")) == 2


def test_mixup_is_scored_only_in_validation():
    def mixup(logits, x, y):
        return 0.3 * F.cross_entropy(logits, y) + 0.7 * F.cross_entropy(logits, y.roll(1))

    model = Module(with_logits(mixup), with_logits(lambda z, x, y: F.cross_entropy(z, y)))
    run = run_of(model)
    assert_series(run, "validation/accuracy", [accuracy(model, *examples(COUNT))], [3])
    assert "train_epoch/accuracy" not in run.names
    assert ["in train, the loss does not" in gap["reason"] for gap in run.gaps] == [True]


@pytest.mark.parametrize("returns_labels", [True, False])
def test_a_language_model_is_scored_against_the_next_token(returns_labels):
    def step(self, tokens):
        logits = self.net(tokens)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        return {"loss": loss, "logits": logits, "labels": tokens if returns_labels else None}

    model = Module(step, step)
    model.net, tokens = nn.Embedding(5, 5), torch.randint(5, (COUNT, 7))
    run = run_of(model, DataLoader(TensorDataset(tokens), 8))
    right = model.net(tokens).argmax(-1)[:, :-1] == tokens[:, 1:]
    assert_metric(run, "accuracy", right.float().mean())
    assert run.series("system/total_examples").iloc[-1] == COUNT


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("ignored", [0, 2, 255])
def test_returned_targets_that_the_loss_ignores_are_left_out(ignored, weighted):
    def step(self, x, y):
        logits, weight = self.net(x), torch.tensor([1.0, 2, 3]) if weighted else None
        loss = F.cross_entropy(logits, y, weight, ignore_index=ignored)
        return {"loss": loss, "logits": logits, "targets": y}

    # The first batches have none.
    model, (x, y) = Module(step, step), examples(80)
    y = y.masked_fill(y == ignored, 1).index_fill(0, torch.arange(60, 80, 3), ignored)
    run = run_of(model, DataLoader(TensorDataset(x, y), 8))
    expected = accuracy(model, x[y != ignored], y[y != ignored]).item()
    for phase in ("train_epoch", "validation"):
        assert_series(run, f"{phase}/accuracy", [expected], [10])


def test_each_phase_has_its_own_mask_of_nodes():
    def step(which):
        def run(self, x, y, *masks):
            logits, mask = self.net(x), masks[which]
            return {"loss": F.cross_entropy(logits[mask], y[mask]), "logits": logits}

        return run

    model, (x, y), odd = Module(step(0), step(1)), examples(40), torch.arange(40) % 2 == 1
    run = run_of(model, DataLoader(TensorDataset(x, y, odd, ~odd), 40))
    for phase, mask in (("train_epoch", odd), ("validation", ~odd)):
        assert_series(run, f"{phase}/accuracy", [accuracy(model, x[mask], y[mask]).item()], [1])


def test_values_logged_under_accumulation_give_their_mean():
    class Logging(Classifier):
        def training_step(self, batch, index):
            self.log("index", float(index))
            return self.scored(batch)

    callback = MonitorCallback()
    trainer_with(callback, max_epochs=1, accumulate_grad_batches=2).fit(Logging(), loader())
    assert_series(callback.run, "index", [0.5, 2.5, 4])


class Accumulating(Classifier):
    """Steps after every second batch, and the last. Each layer may have an optimizer."""

    def __init__(self, objective, divide, optimizers=1):
        super().__init__(rate=0.0)
        self.automatic_optimization = False
        self.objective, self.divide, self.count = objective, divide, optimizers

    def training_step(self, batch, index):
        for number, optimizer in enumerate(self.trainer.strategy._lightning_optimizers):
            self.manual_backward(self.divide(self.objective(self, *batch) + number))
            if index % 2 or self.trainer.is_last_batch:
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[at].parameters(), 0.0) for at in (0, 3)[: self.count]]


def losses_by_step(model):
    x, y = examples()
    return [entropy(model, *each).item() for each in zip(x.split(16), y.split(16), strict=True)]


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("divide", [lambda x: x / 2, lambda x: 0.5 * x, lambda x: x])
def test_a_loss_that_is_divided_for_accumulation_is_recorded_whole(divide, scales):
    callback, model = MonitorCallback(silence="all"), Accumulating(entropy, divide)
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8.0))
    plugin.forward_context = contextlib.nullcontext
    trainer_with(callback, max_epochs=1, plugins=[plugin] * scales).fit(model, loader())
    assert_series(callback.run, "loss/total", losses_by_step(model))
    assert_series(callback.run, "train_epoch/loss", [entropy(model, *examples()).item()], [3])


def test_another_factor_is_part_of_the_loss():
    callback, model = MonitorCallback(silence="all"), Accumulating(entropy, lambda x: x / 4)
    trainer_with(callback, max_epochs=1).fit(model, loader())
    assert_series(callback.run, "loss/total", [each / 4 for each in losses_by_step(model)])


def test_the_mean_of_two_like_terms_is_no_division_for_accumulation():
    def both(self, x, y):
        return (entropy(self, x, y) + entropy(self, x, y)) / 2

    class Undivided(Accumulating):
        def training_step(self, batch, index):
            self.manual_backward(both(self, *batch))
            if index % 2 or self.trainer.is_last_batch:
                self.optimizers().step()

    callback, model = MonitorCallback(silence="all"), Undivided(None, None)
    trainer_with(callback, max_epochs=1).fit(model, loader())
    assert_series(callback.run, "loss/total", losses_by_step(model))


def test_each_optimizers_loss_covers_the_batches_that_it_accumulates():
    callback, model = MonitorCallback(silence="all"), Accumulating(entropy, lambda x: x / 2, 2)
    trainer_with(callback, max_epochs=1).fit(model, loader())
    first = torch.tensor([entropy(model, *batch).item() for batch in loader()])
    for name, expected in (("SGD_0", first), ("SGD_1", first + 1), ("total", 2 * first + 1)):
        assert_series(callback.run, f"loss/{name}", expected.tolist(), [1, 2, 3, 4, 6])


def test_the_modules_setting_explains_a_first_step_of_one_batch():
    class Early(Accumulating):
        accumulation_steps = 2

        def training_step(self, batch, index):
            super().training_step(batch, index + 1)

    callback, model = MonitorCallback(silence="all"), Early(entropy, lambda x: x / 2)
    trainer_with(callback, max_epochs=1).fit(model, loader())
    assert callback.run.series("loss/total")[1] == pytest.approx(
        entropy(model, *examples(8)).item()
    )


def f1(self, x, y):
    hits = F.one_hot(predicted := self.net(x).argmax(1), 3) * F.one_hot(y, 3)
    sizes = predicted.bincount(minlength=3) + y.bincount(minlength=3)
    return (2 * hits.sum(0) / (sizes + 1e-3)).mean()


def psnr(self, x, y):
    return -10 * (self.net(x) - x[:, :3]).square().mean().log10()


def cosine(self, x, y):
    return F.cosine_similarity(self.net(x), x[:, :3]).mean()


SCORES = {
    "psnr": psnr,
    "psnr as a float": lambda self, x, y: psnr(self, x, y).item(),
    "torchmetrics' psnr": lambda self, x, y: peak_signal_noise_ratio(self.net(x), x[:, :3], 1.0),
    "r2": lambda self, x, y: r2_score(self.net(x), x[:, :3]),
    "cosine": cosine,
    "likelihood": lambda self, x, y: 1 / entropy(self, x, y).exp(),
    "f1": f1,
    "a float": lambda self, x, y: f1(self, x, y).item(),
    "torchmetrics": lambda self, x, y: multiclass_f1_score(self.net(x), y, 3),
    "auroc": lambda self, x, y: binary_auroc(self.net(x)[:, 0], y % 2),
    "scikit-learn": lambda self, x, y: f1_score(y, self.net(x).argmax(1), average="macro"),
}


@pytest.mark.parametrize("case", SCORES)
def test_an_unlogged_score_is_no_loss(case):
    data, sanity = loader(38, batch_size=19), 0 if case == "f1" else 2
    run = run_of(Module(entropy, SCORES[case]), data, num_sanity_val_steps=sanity)
    assert "validation/loss" not in run.names
    assert [gap["what"] for gap in run.gaps] == ["the loss in validation"]


@pytest.mark.parametrize("case", ["squeezed", "confidence"])
def test_the_prediction_for_a_batch_of_one_is_no_loss(case):
    run = run_of(Module(entropy, NO_LOSSES[case]), loader(3, batch_size=1))
    assert "validation/loss" not in run.names
    assert [gap["what"] for gap in run.gaps] == ["the loss in validation"]


LOSSES = {
    "entropy": entropy,
    "written out": written_out,
    "picked": lambda self, x, y: -self.net(x).log_softmax(1)[torch.arange(len(y)), y].mean(),
    "masked": lambda self, x, y: ((z := self.net(x)[:, 0]) - y).abs().mul(z < 9).mean(),
    "against a constant": lambda self, x, y: F.mse_loss(self.net(x), torch.ones(len(x), 3)),
    "decayed": lambda self, x, y: entropy(self, x, y) + self.net[0].weight.norm(),
    "branching": lambda self, x, y: torch.cond(
        x.sum() > 0, lambda loss: loss.abs(), lambda loss: loss + 0, (entropy(self, x, y),)
    ),
    "minus a score": lambda self, x, y: -psnr(self, x, y) + 1 - cosine(self, x, y),
    "alpha": lambda self, x, y: torch.add(torch.ones(()), cosine(self, x, y), alpha=-1),
    "negative pairs": lambda self, x, y: (1 - (y * 0 - 1) * cosine(self, x, y)).mean(),
    "margin": lambda self, x, y: (9.3 - torch.dist(self.net(x), x[:, :3])).clamp(min=0),
    "adversarial": lambda self, x, y: entropy(self, x, y) - 0.1 * entropy(self, x, y * 0),
    "minus a known term": lambda self, x, y: written_out(self, x, y) - 0.1 * entropy(self, x, y),
    "floats": lambda self, x, y: entropy(self, x, y).item() + written_out(self, x, y).item(),
    "compiled": lambda self, x, y: torch.compile(F.cross_entropy, backend="eager")(self.net(x), y),
}


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("case", LOSSES)
def test_a_bare_loss_is_told_from_a_score(case, batch_size):
    model, data = Module(entropy, LOSSES[case]), loader(3, batch_size=batch_size)
    run = run_of(model, data)
    with torch.no_grad():
        losses = [float(LOSSES[case](model, *batch)) for batch in data]
    assert_series(run, "validation/loss", [sum(losses) / len(losses)], [3 // batch_size])
    assert run.gaps == []


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_attention_keeps_its_fast_path():
    def validate(self, x, y):
        padding = torch.arange(3) > y[:, None]
        results.append(self.encoder(x.view(-1, 3, 2), src_key_padding_mask=padding).square().mean())
        return results[-1]

    model, results = Module(entropy, validate), []
    model.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 1)
    for callbacks in ([], [callback := MonitorCallback()]):
        trainer_with(*callbacks).validate(model, loader(8))
    assert torch.equal(*results)
    assert_series(callback.run, "validation/loss", [results[0].item()], [0])


def test_in_manual_optimization_a_returned_score_is_no_loss():
    def train(self, x, y):
        self.manual_backward(entropy(self, x, y))
        self.optimizers().step()
        return f1(self, x, y)

    model = Module(train, entropy)
    model.automatic_optimization = False
    expected = [entropy(model, *batch).item() for batch in loader(COUNT)]
    assert_series(run_of(model), "loss/total", expected)
