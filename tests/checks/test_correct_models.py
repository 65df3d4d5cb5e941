"""Correct float32 models pass as they are."""

import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

from nbmonitor import check_gradients
from tests.checks.helpers import squares

METHODS = ["elements", "directions"]


def assert_verified(report, model):
    assert report, report
    assert report.unverified == []
    assert report.findings == []
    assert report.largest_error <= 1e-5
    assert {name for name, _ in model.named_parameters()} <= set(report.to_pandas()["name"])


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def cnn(channels):
    return nn.Sequential(
        nn.Conv2d(1, channels, 3, padding=1),
        nn.BatchNorm2d(channels),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Dropout(0.3),
        nn.Conv2d(channels, channels, 3),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(channels, 3),
    )


@pytest.mark.parametrize("method", METHODS)
def test_mlp(method):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    report = check_gradients(model, classify, torch.randn(5, 4), torch.arange(5) % 3, method=method)
    assert_verified(report, model)
    assert report.method == method
    assert report.n_checked == {"elements": 67 + 20, "directions": 3 * 5}[method]


@pytest.mark.parametrize(("method", "channels", "size"), [("elements", 2, 6), ("auto", 16, 24)])
def test_cnn(method, channels, size):
    model, x = cnn(channels), torch.randn(3, 1, size, size)
    assert_verified(check_gradients(model, classify, x, torch.arange(3), method=method), model)


@pytest.mark.parametrize("method", METHODS)
def test_lstm_on_packed_sequences(method):
    model = nn.LSTM(2, 2, num_layers=2, dropout=0.2)
    packed = rnn.pack_sequence([torch.randn(3, 2), torch.randn(2, 2)])
    report = check_gradients(model, lambda m, x: m(x)[0].data.square(), packed, method=method)
    assert_verified(report, model)
    assert "input.0.data" in set(report.to_pandas()["name"])


@pytest.mark.parametrize("training", [True, False])
def test_transformer(training):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).train(training)
    mask, target = model.generate_square_subsequent_mask(3), torch.randn(2, 3, 8)

    def loss_fn(model, source, shifted):
        return F.mse_loss(model(source, shifted, tgt_mask=mask), target)

    inputs = torch.randn(2, 4, 8), torch.randn(2, 3, 8)
    assert_verified(check_gradients(model, loss_fn, *inputs, method="directions"), model)


def test_llama_which_casts_to_float32():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        attn_implementation="eager",
    )
    model, tokens = LlamaForCausalLM(config), torch.randint(32, (2, 6))
    batch = {"input_ids": tokens, "labels": tokens}
    report = check_gradients(model, lambda m, batch: m(**batch).loss, batch)
    assert_verified(report, model)
    assert report.method == "directions"


@pytest.mark.parametrize(
    "cast",
    [
        torch.Tensor.float,
        torch.Tensor.half,
        lambda x: x.to(torch.bfloat16),
        lambda x: x.type(torch.FloatTensor),
        lambda x: x.type("torch.FloatTensor"),
        lambda x: x.softmax(-1, dtype=torch.float32),
        lambda x: torch.zeros(x.shape).copy_(x),
        lambda x: torch.FloatTensor(*x.shape).copy_(x),
        lambda x: x @ torch.from_numpy(np.eye(2, dtype=np.float32)),
    ],
)
def test_casts_inside_the_loss(cast):
    model = nn.Linear(3, 2)
    report = check_gradients(model, lambda m, x: cast(m(x)).square(), torch.randn(2, 3))
    assert report.n_passed == report.n_checked == 14


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
def test_other_dtypes(dtype):
    model = nn.Linear(3, 2, dtype=dtype)
    report = check_gradients(model, lambda m, x: m(x).abs().square(), torch.randn(2, 3).to(dtype))
    assert_verified(report, model)
    assert report.n_passed == 14 * (1 + dtype.is_complex)


def test_autocast_inside_and_no_grad_outside():
    def loss_fn(model, x):
        with torch.autocast("cpu"):
            return squares(model, x)

    model = nn.Linear(3, 2)
    for outside in (torch.no_grad, torch.inference_mode):
        with outside():
            assert_verified(check_gradients(model, loss_fn, torch.randn(2, 3)), model)


def test_a_backward_that_casts_to_float32():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.float() ** 2

        @staticmethod
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0].float() * gradient.float()

    x = torch.randn(5, dtype=torch.float64)
    assert check_gradients(nn.Identity(), lambda _, x: Square.apply(x), x).largest_error < 1e-9


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 2))
    outside, weight = torch.randn(2, 2), torch.ones((), dtype=torch.float64, requires_grad=True)

    def loss_fn(model, x):
        out = checkpoint(lambda x: model(x).float() @ outside, x, use_reentrant=reentrant)
        return weight * out.square()

    assert_verified(check_gradients(model, loss_fn, torch.randn(2, 3)), model)
    assert weight.grad is None


def test_tied_and_sparse_embeddings():
    tied = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4))
    tied[1].weight = tied[0].weight
    for model in (tied, nn.Embedding(4, 3, sparse=True)):
        assert_verified(check_gradients(model, squares, torch.tensor([0, 2, 2])), model)


def test_the_padding_row_of_an_embedding_is_left_out():
    model = nn.Sequential(nn.Embedding(4, 3, padding_idx=-1), nn.Linear(3, 2))
    report = check_gradients(model, squares, torch.tensor([0, 2, 3]))
    assert_verified(report, model)
    assert report.n_checked == 9 + 8


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        nn.utils.weight_norm,
        lambda layer: parametrizations.spectral_norm(layer).eval(),
    ],
)
def test_reparametrised_weights(wrap):
    model = wrap(nn.Linear(3, 2))
    assert_verified(check_gradients(model, squares, torch.randn(2, 3)), model)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 1)

    def forward(self, x):
        return self.lstm(x)[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript():
    model = torch.jit.script(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Tanh()))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert_verified(check_gradients(model, squares, torch.randn(4, 3)), model)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    lstm = torch.jit.script(Recurrent())
    assert_verified(check_gradients(lstm, squares, torch.randn(2, 1, 1)), lstm)


def test_a_compiled_model_is_not_compiled_again():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    model = nn.Sequential(torch.compile(nn.Linear(3, 2), backend=backend))
    report = check_gradients(torch.compile(model, backend=backend), squares, torch.randn(2, 3))
    assert report
    assert list(report.to_pandas("tensor").index) == ["0.weight", "0.bias", "input.0"]
    assert graphs == []


def test_a_loss_that_differentiates():
    def penalty(model, x):
        x.requires_grad = True
        [slope] = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        return slope.square()

    model = nn.Linear(3, 2)
    assert_verified(check_gradients(model, penalty, torch.randn(2, 3)), model)


def test_a_loss_that_closes_over_the_model_and_a_weighted_criterion():
    model, criterion = nn.Linear(3, 2), nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0]))
    x, y = torch.randn(2, 3), torch.arange(2)
    assert_verified(check_gradients(model, lambda _: criterion(model(x), y)), model)


def test_features_collected_by_a_hook():
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    model.features = features = []
    model[0].register_forward_hook(lambda _module, _inputs, output: features.append(output))
    report = check_gradients(model, lambda m, x: [m(x), m.features], torch.randn(2, 3))
    assert_verified(report, model)
    assert features == []


def test_randomness_from_python_and_numpy():
    def loss_fn(model, x):
        return squares(model, x) * random.uniform(1, 2) * np.random.uniform(1, 2)

    model = nn.Linear(3, 2)
    assert_verified(check_gradients(model, loss_fn, torch.randn(2, 3)), model)


def test_several_models_and_losses():
    def losses(models, x):
        code = models["encoder"](x)
        return {"code": code.square(), "more": [models["decoder"](code).sin(), None]}

    models = {"encoder": nn.Linear(3, 2), "decoder": nn.Linear(2, 3)}
    x = torch.randn(2, 3)
    table = check_gradients(models, losses, x).to_pandas()
    expected = torch.autograd.grad(
        losses(models, x)["code"].sum() + losses(models, x)["more"][0].sum(), models["encoder"].bias
    )
    assert set(table["outcome"]) == {"passed"}
    found = table[table["name"] == "encoder.bias"]["numerical"]
    np.testing.assert_allclose(found, expected[0], rtol=1e-5)


def test_inputs_are_named_by_their_place():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        image: torch.Tensor

    def loss_fn(_model, plain, nested, batch, user_dict, scale):
        return scale * (plain * nested["a"] * nested["b"][1] * batch.image * user_dict["k"])

    x = torch.randn(2)
    nested = {"a": x, "b": [torch.arange(2), x], "text": "hello"}
    report = check_gradients(
        nn.Identity(), loss_fn, x, nested, Batch(x), collections.UserDict(k=x), 2
    )
    assert report
    assert list(report.to_pandas("tensor").index) == [
        "input.0",
        "input.1.a",
        "input.1.b.1",
        "input.2.image",
        "input.3.k",
    ]


def test_targets_at_the_edge_of_their_domain_are_inconclusive():
    def loss_fn(model, x, y):
        return F.binary_cross_entropy(model(x).sigmoid(), y)

    report = check_gradients(nn.Linear(3, 1), loss_fn, torch.randn(2, 3), torch.eye(2, 1))
    assert report
    assert report.unverified == ["input.1"]


def test_a_sparse_input_is_listed_as_not_checked():
    model, adjacency = nn.Linear(3, 2), torch.eye(2).to_sparse()
    report = check_gradients(model, lambda m, a, x: (a @ m(x)).sin(), adjacency, torch.randn(2, 3))
    assert_verified(report, model)
    assert report.skipped == ["input.0"]
