"""The number of examples is right, or missing with a reason."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nbmonitor import Evaluation
from tests.monitor.helpers import watch

SIZES = [4, 4, 1]


class Tagger(nn.Module):
    def __init__(self, layer, transposes=False):
        super().__init__()
        self.embedding, self.layer, self.head = nn.Embedding(5, 4), layer, nn.Linear(4, 5)
        self.transposes = transposes

    def forward(self, tokens):
        x = self.embedding(tokens.T if self.transposes else tokens)
        x = torch.stack([*map(self.layer, x)]) if type(self.layer) is nn.GRUCell else self.layer(x)
        logits = self.head(x[0] if isinstance(x, tuple) else x)
        return logits.transpose(0, 1) if self.transposes else logits


# Each model, and whether its batches are time-first.
MODELS = {
    "lstm": (lambda: Tagger(nn.LSTM(4, 4)), True),
    "attention": (lambda: Tagger(nn.TransformerEncoderLayer(4, 1, 4)), True),
    "cell": (lambda: Tagger(nn.GRUCell(4, 4)), True),
    "transposing": (lambda: Tagger(nn.LSTM(4, 4), transposes=True), False),
    "batch-first": (lambda: Tagger(nn.LSTM(4, 4, batch_first=True)), False),
    "plain": (lambda: Tagger(nn.Identity()), False),
}


def examples(name, form, *, loaded, length=7, hooks=True, **options):
    build, is_time_first = MODELS[name]
    model = build()
    if not hooks:
        model = torch.compile(model, backend="eager")
    tokens = [torch.randint(5, (size, length)) for size in SIZES]
    loader = [(each.T, each.T) if is_time_first else (each, each) for each in tokens]
    with watch(model, evaluation=Evaluation(**options), silence="all") as monitor:
        for x, y in monitor.batches(loader) if loaded else loader:
            logits = model(x)
            flat = {"outputs": logits.reshape(-1, 5), "targets": y.reshape(-1)}
            (loss := F.cross_entropy(*flat.values())).backward()
            given = {"flat": flat, "whole": {"outputs": logits, "targets": y}, "loss": {}}
            monitor.step(loss, **given[form])
    run = monitor.run
    if "system/total_examples" in run.names:
        return run.series("system/total_examples").iloc[-1]
    assert "system/examples_per_second" not in run.names
    assert "system/total_examples" in [gap["what"] for gap in run.gaps]
    return None


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("form", ["whole", "flat", "loss", "whole, not loaded"])
def test_the_model_shows_which_axis_is_time(name, form):
    assert examples(name, form.partition(",")[0], loaded="," not in form) == sum(SIZES)


@pytest.mark.parametrize("name", ["lstm", "plain"])
@pytest.mark.parametrize("hooks", [True, False])
@pytest.mark.parametrize("batch_dim", [None, 1])
def test_flattened_tokens_alone_are_not_counted(name, hooks, batch_dim):
    assert examples(name, "flat", loaded=False, hooks=hooks, batch_dim=batch_dim) is None


@pytest.mark.parametrize("doubt", [{"hooks": False}, {"length": SIZES[0]}])
def test_where_the_model_shows_nothing_only_batch_dim_gives_a_count(doubt):
    assert examples("lstm", "whole", loaded=True, **doubt) in (None, SIZES[0], sum(SIZES))
    assert examples("lstm", "whole", loaded=True, batch_dim=1, **doubt) == sum(SIZES)


def test_a_layer_that_lacks_batch_first_does_not_hide_the_loaders_examples():
    model = Tagger(nn.LSTM(4, 4))
    loader = [(torch.randint(5, (size, 7)), torch.randint(5, (size,))) for size in SIZES]
    with watch(model, silence="all") as monitor:
        for x, y in monitor.batches(loader):
            (loss := F.cross_entropy(logits := model(x)[:, -1], y)).backward()
            monitor.step(loss, outputs=logits, targets=y)
    assert monitor.run.series("system/total_examples").iloc[-1] == sum(SIZES)


class Graphs:
    """As PyTorch Geometric batches them."""

    def __init__(self, size):
        self.x, self.ptr = torch.ones(5 * size, 3), torch.arange(size + 1) * 5

    @property
    def num_graphs(self):
        return len(self.ptr) - 1


BATCHES = {
    "graphs": Graphs,
    "ragged": lambda size: {"x": [torch.ones(5 + n, 4) for n in range(size)]},
    "molecules": lambda n: {"smiles": ["C"] * n, "x": torch.ones(5 * n, 3), "y": torch.ones(n, 2)},
}


@pytest.mark.parametrize("kind", BATCHES)
def test_batches_without_an_axis_of_examples(kind):
    with watch(nn.Linear(1, 1)) as monitor:
        for _ in monitor.epochs(1):
            for _, size in zip(monitor.batches(map(BATCHES[kind], SIZES)), SIZES, strict=True):
                monitor.step(size)
    assert monitor.run.series("system/total_examples").iloc[-1] == sum(SIZES)
    assert monitor.run.series("train_epoch/loss").item() == np.average(SIZES, weights=SIZES)
