"""A language model's targets are the user's text, which a run file must not give away."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.metrics.passes import entry_of
from tests.monitor.helpers import watch

TEXT = torch.randint(30, (4, 9), generator=torch.Generator().manual_seed(0))
VECTORS = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
MODELS = {
    "embedding": (lambda: nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30)), lambda x: x),
    "a start token": (lambda: nn.Sequential(nn.Embedding(31, 8), nn.Linear(8, 30)), lambda x: x),
    "one-hot": (lambda: nn.Linear(30, 30), lambda x: F.one_hot(x, 30).float()),
    "speech": (lambda: nn.Linear(1, 30), lambda x: x[..., None].float()),
}


def validated(model, x, y, *, flattens, trains=False):
    with watch(model) as monitor:
        if trains:
            (loss := F.cross_entropy(outputs := model(x), y)).backward()
            monitor.step(loss, outputs=outputs, targets=y)
        with monitor.validation(), torch.no_grad():
            for inputs, targets in monitor.batches([(x, y)]):
                outputs = model(inputs)
                if flattens:
                    outputs, targets = outputs.flatten(0, 1), targets.flatten()
                monitor.observe(outputs=outputs, targets=targets)
    losses = F.cross_entropy(outputs.movedim(-1, 1), targets, reduction="none")
    return monitor.run, losses.reshape(len(losses), -1).mean(1)


@pytest.mark.parametrize(
    ("name", "form"),
    [*((name, "flattened") for name in MODELS), ("embedding", "texts"), ("embedding", "tokens")],
)
def test_tokens_have_their_positions_and_losses_only(name, form):
    torch.manual_seed(0)
    (build, encode), x, y = MODELS[name], TEXT[:, :-1], TEXT[:, 1:]
    if form == "tokens":
        x, y = x.flatten(), y.flatten()
    run, losses = validated(build(), encode(x), y, flattens=form == "flattened")
    table, stored = run.hardest(), entry_of(run)["hardest"]["columns"]
    assert {*stored["target"], *stored["prediction"]} == {None}
    assert table.loss.tolist() == pytest.approx(losses[table.position].tolist(), rel=1e-5)
    assert len(table) == len(losses)
    assert ["may be your data" in label["text"] for label in run.labels].count(True) == 1


class Table(nn.Module):
    def __init__(self, rows, columns):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(rows, columns))

    def forward(self, x):
        return (
            F.linear(x, self.weight) if x.is_floating_point() else self.weight[x.long()].flatten(1)
        )


class LastState(nn.GRU):
    def forward(self, x):
        return super().forward(x)[1][0]


class OneHot(nn.Module):
    def forward(self, x):
        return F.one_hot(x.long(), 30).flatten(1).float()


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(90, 30)

    def forward(self, batch):
        return self.head(OneHot()(batch["ids"]))


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.i2o = nn.Linear(30 + 8, 30)

    def forward(self, x):
        return self.i2o(torch.cat([x, torch.zeros(len(x), 8)], 1))


class WithPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Linear(30, 8), nn.Embedding(3, 8)
        self.head = nn.Linear(8, 30)

    def forward(self, x):
        tokens = self.tokens(F.one_hot(x, 30).float())
        return self.head((tokens + self.positions(torch.arange(3))).sum(1))


WINDOWS = {
    "special tokens": (
        lambda: nn.Sequential(nn.Embedding(34, 2), nn.Flatten(), nn.Linear(6, 30)),
        lambda x: x,
    ),
    "one-hot channels": (
        lambda: nn.Sequential(nn.Conv1d(30, 8, 3), nn.Flatten(), nn.Linear(8, 30)),
        lambda x: F.one_hot(x, 30).float().mT,
    ),
    "encoded inside": (lambda: nn.Sequential(OneHot(), nn.Linear(90, 30)), lambda x: x),
    "a bare table": (lambda: nn.Sequential(Table(30, 2), nn.Linear(6, 30)), lambda x: x),
    "bytes": (lambda: nn.Sequential(Table(30, 2), nn.Linear(6, 30)), torch.Tensor.byte),
    "a bigram table": (lambda: Table(30, 30), lambda x: x[:, -1:]),
    "one-hot windows": (lambda: nn.Linear(90, 30), OneHot()),
    "encoded bytes": (lambda: nn.Sequential(OneHot(), nn.Linear(90, 30)), torch.Tensor.byte),
    "a dict": (ByKeyword, lambda x: {"ids": x}),
    "beside a state": (Cell, lambda x: OneHot()(x[:, -1:])),
    "with positions": (WithPositions, lambda x: x),
    "a padded head": (
        lambda: nn.Sequential(nn.Embedding(30, 2), nn.Flatten(), nn.Linear(6, 64)),
        lambda x: x,
    ),
    "ids over their number": (lambda: nn.Linear(3, 30), lambda x: x / 30),
    "ids as floats": (lambda: nn.Linear(3, 30), torch.Tensor.float),
    "standardised ids": (lambda: nn.Linear(3, 30), lambda x: (x - 14.2) / 8.3),
    "bytes over 255": (lambda: nn.Linear(3, 256), lambda x: x / 255),
    "word vectors": (lambda: nn.Linear(12, 2000), lambda x: VECTORS[x].flatten(1)),
    "scripted": (lambda: torch.jit.script(nn.Linear(90, 30)), OneHot()),
    "traced": (lambda: torch.jit.trace(nn.Linear(90, 30), torch.zeros(1, 90)), OneHot()),
    "padded with zeros": (lambda: nn.Linear(90, 30), lambda x: OneHot()(x) * (x[:, :1] > 20)),
    "scaled ids": (
        lambda: nn.Sequential(LastState(1, 8, batch_first=True), nn.Linear(8, 30)),
        lambda x: x[..., None] / 30,
    ),
}


@pytest.mark.parametrize("trains", [True, False], ids=["after a step", "before any"])
@pytest.mark.parametrize("name", WINDOWS)
def test_the_tokens_after_sliding_windows_are_not_stored(name, trains):
    (build, encode), windows = WINDOWS[name], TEXT.flatten().unfold(0, 4, 1)
    x, y = encode(windows[:, :3]), windows[:, 3]
    run, losses = validated(build(), x, y, flattens=False, trains=trains)
    stored = entry_of(run)["hardest"]["columns"]
    assert {*stored["target"], *stored["prediction"]} == {None}
    assert len(stored["position"]) == len(losses)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(5, 8), Table(30, 8)),
        lambda: nn.Sequential(nn.Linear(5, 30), nn.ReLU(), nn.Linear(30, 30)),
        lambda: nn.Sequential(nn.LazyBatchNorm1d(), nn.Linear(5, 30)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 30)),
        lambda: nn.Linear(5, 1000),
    ],
    ids=["own last layer", "as many features as classes", "a lazy layer", "weight norm", "a probe"],
)
def test_a_classifier_of_features_keeps_its_labels(build):
    run, _ = validated(build(), torch.randn(4, 5), TEXT[:, 0], flattens=False, trains=True)
    table = run.hardest()
    assert table.target.tolist() == TEXT[table.position, 0].tolist()


@pytest.mark.parametrize(
    "encode",
    [lambda x: (x < 9).float(), lambda x: x % 6 / 5, lambda x: x * x / 900, lambda x: x % 16.0],
    ids=["flags", "ratings", "areas", "counts"],
)
def test_a_classifier_of_discrete_features_keeps_its_labels(encode):
    run, _ = validated(nn.Linear(9, 30), encode(TEXT), TEXT[:, 0], flattens=False, trains=True)
    table = run.hardest()
    assert table.target.tolist() == TEXT[table.position, 0].tolist()


@pytest.mark.parametrize("sizes", [(90,), (10, 20, 60)], ids=["a letter", "three categories"])
def test_a_classifier_of_other_one_hot_features_keeps_its_labels(sizes):
    torch.manual_seed(0)
    x = torch.cat([F.one_hot(torch.randint(size, (36,)), size) for size in sizes], 1).float()
    run, _ = validated(nn.Linear(90, 30), x, TEXT.flatten(), flattens=False, trains=True)
    table = run.hardest()
    assert table.target.tolist() == TEXT.flatten()[table.position].tolist()


def test_an_encoding_is_seen_in_a_large_batch_whose_step_has_only_a_loss():
    windows = torch.randint(30, (5000,), generator=torch.Generator().manual_seed(0)).unfold(0, 9, 1)
    model, x, y = nn.Linear(240, 30), OneHot()(windows[:, :8]), windows[:, 8]
    with watch(model) as monitor:
        (loss := F.cross_entropy(model(x), y)).backward()
        monitor.step(loss)
        with monitor.validation(), torch.no_grad():
            monitor.observe(outputs=model(x), targets=y)
    assert {*entry_of(monitor.run)["hardest"]["columns"]["target"]} == {None}


def compiled(function):
    return torch.compile(function, backend="eager")


CALLS = {
    "compiled, by keyword": lambda model, x: compiled(model)(input=x),
    "in a compiled function": lambda model, x: compiled(lambda it: model(it) + 0)(x),
    "after a trial": lambda model, x: [model(torch.zeros_like(x)), model(x)][1],
}


@pytest.mark.filterwarnings("ignore::nbmonitor.MonitorWarning")
@pytest.mark.parametrize("name", CALLS)
def test_tokens_are_not_stored_however_the_model_is_called(name):
    windows = TEXT.flatten().unfold(0, 4, 1)
    model = nn.Sequential(nn.Linear(90, 8), nn.ReLU(), nn.Linear(8, 8), nn.Linear(8, 30))
    with watch(model) as monitor, monitor.validation(), torch.no_grad():
        outputs = CALLS[name](model, OneHot()(windows[:, :3]))
        monitor.observe(outputs=outputs, targets=windows[:, 3])
    assert {*entry_of(monitor.run)["hardest"]["columns"]["target"]} == {None}


def test_a_classifier_of_integer_pixels_keeps_its_labels():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2, 30))
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] / 255)
    run, _ = validated(model, TEXT.view(4, 1, 3, 3), TEXT[:, 0], flattens=False, trains=True)
    table = run.hardest()
    assert table.target.tolist() == TEXT[table.position, 0].tolist()


@pytest.mark.parametrize(
    ("classes", "convert"),
    [(30, nn.Sequential), (2000, nn.Sequential), (30, torch.jit.script)],
    ids=["as many features as classes", "many classes", "scripted"],
)
def test_an_image_classifier_keeps_its_labels(classes, convert):
    model = convert(nn.Sequential(nn.Conv2d(1, 30, 3), nn.Flatten(), nn.Linear(30, classes)))
    table = validated(model, torch.randn(4, 1, 3, 3), TEXT[:, 0], flattens=False)[0].hardest()
    assert table.target.tolist() == TEXT[table.position, 0].tolist()


@pytest.mark.parametrize(("vocabulary", "classes"), [(100, 30), (2, 2)])
def test_a_text_classifier_keeps_its_labels(vocabulary, classes):
    model = nn.Sequential(nn.EmbeddingBag(vocabulary, 8), nn.Linear(8, classes))
    labels = TEXT[:, 0] % classes
    table = validated(model, TEXT % vocabulary, labels, flattens=False)[0].hardest()
    assert table.target.tolist() == labels[table.position].tolist()
