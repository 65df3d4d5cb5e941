"""What a Lightning step returns is taken for a loss, or scored, only if it is what it seems."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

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


def run_of(model, data=None):
    callback, data = MonitorCallback(silence="all"), data or loader(COUNT)
    trainer = trainer_with(callback, max_epochs=1)
    trainer.fit(model, data, data)
    assert not {"training_step", "validation_step"} & vars(trainer.strategy).keys()
    return callback.run


NO_LOSSES = {
    "classes": lambda self, x, y: self.net(x).argmax(1),
    "scores": lambda self, x, y: self.net(x)[:, 0],
    "squeezed": lambda self, x, y: self.net(x)[:, :1].squeeze(),
    "accuracy": accuracy,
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

    run = run_of(Module(entropy, NO_LOSSES[case]))
    assert "validation/loss" not in run.names
    is_number = case not in ("classes", "scores", "squeezed")
    assert [gap["what"] for gap in run.gaps] == ["validation/loss"] * is_number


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


def test_a_metric_beside_a_loss_of_several_terms_or_a_formula():
    def both(self, x, y):
        return (penalized(self, x, y), accuracy(self, x, y))[1]

    for train, validate in ((penalized, both), (written_out, NO_LOSSES["confidence"])):
        assert "validation/loss" not in run_of(Module(train, validate)).names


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


@pytest.mark.parametrize(
    ("loss", "offset"),
    [
        (lambda logits, x, y: F.cross_entropy(logits, (y + 1) % 3), 1),
        (lambda logits, x, y: F.nll_loss(logits.log_softmax(1), (y + 2) % 3), 2),
        (lambda logits, x, y: -logits.log_softmax(1).gather(1, y[:, None]).mean(), 0),
    ],
)
def test_targets_are_those_that_the_loss_used(loss, offset):
    model, (x, y) = Module(with_logits(loss), with_logits(loss)), examples(COUNT)
    assert_metric(run_of(model), "accuracy", accuracy(model, x, (y + offset) % 3))


def test_an_autoencoder_is_scored_against_its_input():
    step = with_logits(lambda outputs, x, y: F.mse_loss(outputs, x), "outputs")
    model, x = Module(step, step), examples(COUNT)[0]
    model.net[3] = nn.Linear(8, 6)
    run = run_of(model)
    assert_metric(run, "mae", (model.net(x) - x).abs().mean())
    assert "validation/accuracy" not in run.names

    model = Module(step, lambda self, x, y: {"logits": self.net(x)})
    model.net[3] = nn.Linear(8, 6)
    run = run_of(model)
    assert not {"validation/accuracy", "validation/mae"} & {*run.names}
    assert [gap["what"] for gap in run.gaps] == ["metrics"]


def test_probabilities_of_a_binary_loss():
    def step(self, x, y):
        probabilities = self.net(x)[:, 0].mul(9).sigmoid()
        loss = F.binary_cross_entropy(probabilities, (y > 0).float())
        return {"loss": loss, "outputs": probabilities}

    model, (x, y) = Module(step, step), examples(COUNT)
    assert_metric(run_of(model), "accuracy", ((model.net(x)[:, 0] > 0) == (y > 0)).float().mean())


def test_mixup_is_scored_only_in_validation():
    def mixup(logits, x, y):
        return 0.3 * F.cross_entropy(logits, y) + 0.7 * F.cross_entropy(logits, y.roll(1))

    model = Module(with_logits(mixup), lambda self, x, y: {"logits": self.net(x)})
    run = run_of(model)
    assert_series(run, "validation/accuracy", [accuracy(model, *examples(COUNT))], [3])
    assert "train_epoch/accuracy" not in run.names
    assert ["several sets of labels" in gap["reason"] for gap in run.gaps] == [True]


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
