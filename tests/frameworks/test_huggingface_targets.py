"""Whatever computes the Trainer's loss, what it compared is scored, or else nothing is."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import cross_entropy
from transformers import Trainer

from nbmonitor.frameworks import huggingface_scoring
from nbmonitor.huggingface import MonitorCallback
from tests.frameworks.helpers import assert_identical, assert_nothing_left, outcome
from tests.frameworks.huggingface_parts import (
    LENGTH,
    VOCABULARY,
    bert,
    classified,
    continued,
    llama,
    stacked,
    texts,
    trainer_with,
)

COUNT = 17
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def classifier():
    return bert(num_labels=3, **NO_DROPOUT)


def with_loss(loss):
    """The settings for a Trainer whose `compute_loss` is `loss(model, tokens, labels)`."""

    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            value = loss(model, inputs["input_ids"], inputs["labels"])
            return (value, {}) if return_outputs else value

    return {"kind": Own}


def run_of(model, data, *, trains=True, **settings):
    """With a learning rate of 0, so that every batch meets the final weights."""
    callback = MonitorCallback(silence="all")
    trainer = trainer_with(model, data, callback, num_train_epochs=1, learning_rate=0.0, **settings)
    if trains:
        trainer.train()
    trainer.evaluate(data)
    return callback.run


def accuracy(logits, labels):
    return (logits.argmax(-1) == labels)[labels != -100].double().mean().item()


def assert_accuracy(run, expected, name="accuracy"):
    phases = ["validation", *["train_epoch"] * ("loss/total" in run.names)]
    found = [run.series(f"{phase}/{name}").iloc[-1] for phase in phases]
    assert found == pytest.approx([expected] * len(phases))
    assert not [gap for gap in run.gaps if gap["what"] == "metrics"]


def assert_no_metrics(run):
    assert not [name for name in run.names if "accuracy" in name or "mae" in name]
    assert "metrics" in [gap["what"] for gap in run.gaps]
    assert "validation/loss" in run.names


def teacher(tokens):
    return tokens[:, 1:4].float()


def r_drop(model, x, y):
    first, second = model(x).logits, model(x).logits
    gap = F.kl_div(first.log_softmax(1), second.softmax(1), reduction="batchmean")
    return cross_entropy(first, y) + cross_entropy(second, y) + gap


def distilled(model, x, y):
    with torch.no_grad():
        reference = model(x.flip(1)).logits
    cross_entropy(teacher(x), y)
    own = model(x, labels=y)
    soft = cross_entropy(own.logits / 2, teacher(x).softmax(1))
    return own.loss + soft + F.mse_loss(own.logits, reference)


def relabelled(model, x, y):
    return 2 * cross_entropy(model(x, labels=y).logits, (y + 1) % 3)


def focal(model, x, y):
    each = cross_entropy(model(x).logits, y, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


def written_out_focal(model, x, y):
    right = model(x).logits.softmax(1).gather(1, y[:, None])
    return -((1 - right) ** 2 * right.log()).mean()


def smoothed(model, x, y):
    return cross_entropy(model(x).logits, F.one_hot(y, 3) * 0.7 + 0.1)


def same(labels):
    return labels


LOSSES = {
    "R-Drop": (r_drop, same),
    "distilled": (distilled, same),
    "weighted": (lambda m, x, y: cross_entropy(m(x).logits, y, torch.tensor([1.0, 2, 9])), same),
    "margin": (lambda m, x, y: cross_entropy(m(x).logits - 2 * F.one_hot(y, 3), y), same),
    "one against all": (lambda m, x, y: bce(m(x).logits, F.one_hot(y, 3).float()), same),
    "focal": (focal, same),
    "smoothed": (smoothed, same),
    "log-softmax": (lambda m, x, y: F.nll_loss(m(x).logits.log_softmax(1), y), same),
    "ignoring a class": (
        lambda m, x, y: cross_entropy(m(x).logits, y, ignore_index=0),
        lambda y: y.masked_fill(y == 0, -100),
    ),
}


@pytest.mark.parametrize(
    ("case", "trains"),
    [*((case, True) for case in LOSSES), ("focal", False), ("ignoring a class", False)],
)
def test_an_overridden_compute_loss(case, trains):
    (loss, used), model, data = LOSSES[case], classifier(), classified(COUNT + 4)
    run, batch = run_of(model, data, trains=trains, **with_loss(loss)), stacked(data)
    labels = used(batch["labels"])
    assert_accuracy(run, accuracy(model(batch["input_ids"]).logits, labels))
    assert run.confusion_matrix().to_numpy().sum() == (labels != -100).sum()


def test_a_loss_that_is_written_out_is_known_by_its_gradient():
    model, data = classifier(), classified(COUNT)
    callback, batch = MonitorCallback(silence="all"), stacked(data)
    settings = {"eval_strategy": "epoch", "learning_rate": 0.0, **with_loss(written_out_focal)}
    trainer = trainer_with(model, data, callback, given={"eval_dataset": data}, **settings)
    trainer.train()
    trainer.evaluate()
    assert_accuracy(callback.run, accuracy(model(batch["input_ids"]).logits, batch["labels"]))


def mixup(model, x, y):
    logits = model(x).logits
    return 0.4 * cross_entropy(logits, y) + 0.6 * cross_entropy(logits, y.roll(1))


def soft_mixup(model, x, y):
    hot = F.one_hot(y, 3)
    return cross_entropy(model(x).logits, 0.4 * hot + 0.6 * hot.roll(1, 0))


def contrastive(model, x, y):
    return cross_entropy(model(x).logits @ model(x.flip(1)).logits.T, torch.arange(len(x)))


@pytest.mark.parametrize(
    "loss",
    [
        mixup,
        relabelled,
        soft_mixup,
        contrastive,
        lambda m, x, y: F.mse_loss(m(x).logits, teacher(x)),
        lambda m, x, y: written_out_focal(m, x, (y + 1) % 3),
        lambda m, x, y: -F.logsigmoid(m(x).logits - m(x.flip(1)).logits).mean(),
    ],
)
def test_a_loss_without_one_set_of_labels_gives_no_metrics(loss):
    assert_no_metrics(run_of(classifier(), classified(COUNT), **with_loss(loss)))


def token_losses(model, x, y):
    return cross_entropy(model(x).logits[:, :-1].transpose(1, 2), y[:, 1:], reduction="none")


def dpo(model, x, y):
    chosen, rejected = token_losses(model, torch.cat([x, x.flip(1)]), torch.cat([y, y])).chunk(2)
    return -F.logsigmoid(rejected.sum(1) - chosen.sum(1)).mean()


@pytest.mark.parametrize(
    "loss",
    [
        dpo,
        lambda m, x, y: token_losses(m, x, y)[:, -3:].mean(),
        lambda m, x, y: cross_entropy(m(x).logits[:, :-2].mT, y[:, 2:]),
    ],
)
def test_preferences_hidden_masks_and_other_shifts_give_no_metrics(loss):
    assert_no_metrics(run_of(llama(), continued(COUNT), **with_loss(loss)))


def unshifted(outputs, labels, num_items_in_batch=None):
    return cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())


def written_out(outputs, labels, num_items_in_batch=None):
    scores = outputs.logits.log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])
    return -scores[labels != -100].mean()


def chunked(model, x, y):
    logits, labels = model(x).logits[:, :-1].flatten(0, 1), y[:, 1:].flatten()
    chunks = zip(logits.chunk(3), labels.chunk(3), strict=True)
    return sum(cross_entropy(*chunk, reduction="sum") for chunk in chunks) / len(labels)


@pytest.mark.parametrize(
    ("settings", "shift"),
    [
        ({"given": {"compute_loss_func": unshifted}}, 0),
        ({"given": {"compute_loss_func": written_out}}, 0),
        ({"label_smoothing_factor": 0.1}, 1),
        (with_loss(chunked), 1),
        (with_loss(lambda m, x, y: token_losses(m, x, y).sum() / (y[:, 1:] >= 0).sum()), 1),
        (with_loss(lambda m, x, y: (token_losses(m, x, y) * torch.arange(1, LENGTH)).mean()), 1),
    ],
)
def test_the_shift_is_the_losses_own(settings, shift):
    model, data = llama(), continued(COUNT)
    run, batch = run_of(model, data, **settings), stacked(data)
    logits = model(batch["input_ids"]).logits
    assert_accuracy(run, accuracy(logits[:, : LENGTH - shift], batch["labels"][:, shift:]))


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("by", ["loss_mask", "padding"])
def test_positions_that_the_loss_leaves_out(by, power):
    class Masking(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            each = token_losses(model, inputs["input_ids"], inputs["labels"])
            loss = (each[kept(inputs)] ** power).mean()
            return (loss, {}) if return_outputs else loss

    def kept(batch):
        return (batch["loss_mask"] if by == "loss_mask" else batch["labels"])[:, 1:] != 0

    model = llama()
    data = [{"input_ids": x, "labels": x, "loss_mask": x.roll(3) % 2} for x in texts(16)]
    run, batch = run_of(model, data, kind=Masking, remove_unused_columns=False), stacked(data)
    labels = batch["labels"][:, 1:].masked_fill(~kept(batch), -100)
    assert_accuracy(run, accuracy(model(batch["input_ids"]).logits[:, :-1], labels))


def test_large_logits_are_not_kept_through_backward(monkeypatch):
    alive = []

    def loss(model, x, y):
        logits = model(x).logits
        seen, value = weakref.ref(logits), written_out(SimpleNamespace(logits=logits), y)
        if value.requires_grad:
            value.register_hook(lambda _: alive.append(seen() is not None))
        return value

    monkeypatch.setattr(huggingface_scoring, "_MOST_HELD", 0)
    model, data = llama(), continued(COUNT)
    run, batch = run_of(model, data, **with_loss(loss)), stacked(data)
    assert alive == [False] * 3
    expected = accuracy(model(batch["input_ids"]).logits, batch["labels"])
    assert run.series("validation/accuracy").iloc[-1] == pytest.approx(expected)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bag = nn.EmbeddingBag(VOCABULARY, 4)

    def forward(self, input_ids, kind, size=None):
        kinds, sizes = self.bag(input_ids).split(3, 1)
        if size is None:
            return cross_entropy(kinds, kind), kinds
        loss = F.mse_loss(size, sizes.squeeze(1)) + cross_entropy(kinds, kind)
        return {"loss": loss, "kind_logits": kinds, "size_logits": sizes}


def test_labels_under_their_own_names():
    model, data = TwoHeads(), [{"input_ids": x, "kind": x[0] % 3} for x in texts(COUNT)]
    batch = stacked(data)
    scores = model.bag(batch["input_ids"])
    expected = accuracy(scores[:, :3], batch["kind"])
    assert_accuracy(run_of(model, data, label_names=["kind"]), expected)

    data = [row | {"size": row["input_ids"][1] / 2} for row in data]
    assert_no_metrics(run_of(TwoHeads(), data, label_names=["kind", "size"]))


def in_place(model):
    torch.compiler.reset()
    model.compile(backend="aot_eager")
    return model


@pytest.mark.parametrize("prepare", [same, in_place])
def test_question_answering(prepare):
    model = bert(transformers.BertForQuestionAnswering, **NO_DROPOUT)
    data, right = [], []
    for index, text in enumerate(texts(16)):
        # The second batch is longer, and some answers lie outside their text.
        text = text[: 8 if index < 8 else 11]
        outputs = model(text[None])
        best = outputs.start_logits.argmax(), outputs.end_logits.argmax()
        start, end = (best[0] + (index % 3 == 0)) % 8, (best[1] + (index % 4 == 0)) % 8
        end = torch.tensor(99) if index == 5 else end
        data.append({"input_ids": text, "start_positions": start, "end_positions": end})
        right.append([start == best[0], np.nan if index == 5 else end == best[1]])
    run, right = run_of(prepare(model), data, trains=False), np.array(right, float)
    expected = [*np.nanmean(right, 0), np.nanmean(right.prod(1))]
    for head, value in zip(("start", "end", "span"), expected, strict=True):
        assert_accuracy(run, value, f"{head}/accuracy")
    assert not [name for name in run.names if "f1" in name]


class Bigram(nn.Module):
    def __init__(self, shift):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.shift = nn.Embedding(VOCABULARY, VOCABULARY), shift

    def forward(self, input_ids, labels):
        logits = self.table(input_ids)
        loss = cross_entropy(logits[:, : LENGTH - self.shift].mT, labels[:, self.shift :])
        return {"loss": loss, "logits": logits}


@pytest.mark.parametrize("shift", [0, 1])
def test_a_model_compiled_in_place_keeps_its_graphs_and_is_scored(shift):
    graphs, counts, outcomes, data = [], [], [], continued(16)

    def backend(graph, inputs):
        graphs.append(graph)
        # As from a real compiler, no loss function is called.
        return torch.fx.experimental.proxy_tensor.make_fx(graph)(*inputs)

    callback = MonitorCallback(silence="all")
    for callbacks in ([], [callback]):
        torch.compiler.reset()
        model = Bigram(shift)
        model.compile(backend=backend, fullgraph=True)
        before, trainer = dict(vars(model)), trainer_with(model, data, *callbacks)
        trainer.train()
        trainer.evaluate(data)
        counts.append(len(graphs))
        outcomes.append(outcome(model))
    assert counts[1] == 2 * counts[0]
    assert_identical(*outcomes)
    assert_nothing_left(model)
    assert model._compiled_call_impl is before["_compiled_call_impl"]
    batch = stacked(data)
    logits = model.table(batch["input_ids"])[:, : LENGTH - shift]
    expected = accuracy(logits, batch["labels"][:, shift:])
    assert callback.run.series("validation/accuracy").iloc[-1] == pytest.approx(expected)
    assert len(callback.run.series("train_epoch/accuracy")) == 2
