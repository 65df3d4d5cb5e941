"""The options, errors and report of check_gradients, and what it leaves alone."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

from nbmonitor import check_gradients, check_model
from nbmonitor.checks import gradients
from tests.checks.helpers import faulty_mlp, fingerprint, off_at, squares


def check(fault=torch.neg, **options):
    return check_gradients(faulty_mlp(fault), squares, torch.randn(5, 3), **options)


def test_skip_takes_names_and_globs():
    report = check(skip=["2.weight", "*.bias", "input.*"])
    assert report
    assert list(report.to_pandas("tensor").index) == ["0.weight", "4.weight"]
    assert report.skipped == ["0.bias", "2.weight", "2.bias", "4.bias", "input.0"]


def test_frozen_parameters_are_not_checked():
    model = faulty_mlp(torch.neg)
    model[2].requires_grad_(False)
    assert check_gradients(model, squares, torch.randn(5, 3)).n_passed == 26 + 15


@pytest.mark.parametrize("method", ["elements", "directions"])
def test_masks_select_elements(method):
    mask = torch.zeros(4, 4, dtype=torch.bool)
    mask[1, 2] = mask[3, 3] = True
    fault = off_at((1, 2), math.pi)
    assert check(fault, masks={"2.weight": ~mask}, method=method)
    assert check(fault, masks={"2.weight": mask.numpy()}, method=method).worst[0].index == (1, 2)


def test_auto_counts_the_selected_elements():
    model, x = nn.Linear(50, 50, bias=False), torch.randn(1, 50)
    assert check_gradients(model, squares, x).method == "directions"
    report = check_gradients(model, squares, x, masks={"weight": torch.eye(50).bool()})
    assert (report.method, report.n_checked) == ("elements", 100)


def test_stop_at_first():
    report = check(stop_at_first=True)
    assert (report.n_checked, report.n_failed) == (12 + 4 + 1, 1)


def test_verbose_prints_each_element(capsys):
    check()
    assert capsys.readouterr().out == ""
    report = check(verbose=True)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == report.n_checked == 61
    assert lines[16].startswith("2.weight[0, 0]: analytic")
    assert lines[16].endswith("relative error 1.0e+00, failed")


def test_a_long_check_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(gradients, "_PROGRESS_DELAY_SECONDS", 0)
    check()
    assert "0/61" in capsys.readouterr().err


def test_validate_lists_findings():
    model = nn.Linear(3, 2)
    model.extra, model.unused = [nn.Linear(1, 1)], nn.Parameter(torch.ones(1))
    x = torch.randn(2, 3)
    report = check_gradients(model, squares, x)
    assert report
    assert report.findings == check_model(model, None, squares, x)
    assert [finding.rule for finding in report.findings] == ["hidden_layer", "not_updating"]
    assert "nn.ModuleList" in repr(report)
    assert check_gradients(model, squares, x, validate=False).findings == []


def test_verifying_nothing_is_no_pass():
    other = nn.Linear(3, 2)
    unrelated = check_gradients(nn.Linear(3, 2), lambda _: squares(other, torch.ones(3)))
    on_kinks = check_gradients(nn.Linear(3, 2), lambda _, x: x.relu(), torch.zeros(2))
    for report in (check(skip="*"), unrelated, on_kinks):
        assert (bool(report), report.failed) == (False, [])
        assert "verified NOTHING" in repr(report)
        assert "rel_error" in report.to_pandas()
    assert other.weight.grad is None


def test_the_table_holds_both_gradients():
    model, x = nn.Linear(3, 2), torch.randn(5, 3)
    table = check_gradients(model, squares, x).to_pandas().query("name == 'weight'")
    weight, bias, data = (t.detach().double().numpy() for t in (model.weight, model.bias, x))
    expected = (2 * (data @ weight.T + bias).T @ data).ravel()
    assert list(table["index"]) == list(np.ndindex(2, 3))
    np.testing.assert_allclose(table["analytic"], expected, rtol=1e-12)
    np.testing.assert_allclose(table["numerical"], expected, rtol=1e-7)
    a, n = table["analytic"], table["numerical"]
    np.testing.assert_array_equal(table["rel_error"], abs(a - n) / (abs(a) + abs(n)))


def test_the_report_reads_well_and_keeps_names_as_text():
    models = {"<img src=x>": faulty_mlp(lambda g: 2 * g)}
    report = check_gradients(models, lambda m: squares(m["<img src=x>"], torch.ones(3)))
    assert repr(report).startswith("Gradient check FAILED for 1 tensor: <img src=x>.2.weight.\n")
    assert "46 checked, 30 passed, 16 failed, 0 inconclusive" in repr(report)
    assert "2 times the numerical" in repr(report)
    assert "<img" not in report._repr_html_()
    assert "&lt;img src=x&gt;.2.weight[" in report._repr_html_()


def test_a_long_report_shows_the_failures():
    model = nn.Sequential(*(nn.PReLU(init=1.0) for _ in range(30)), nn.Linear(1, 3))
    model.append(faulty_mlp(torch.neg, width=1))
    text = repr(check_gradients(model, squares, torch.ones(1), method="directions"))
    assert any(line.split()[:2] == ["31.2.weight", "FAILED"] for line in text.splitlines())
    assert "9 more" in text


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"skip": ["2.wieght"]}, ValueError, "skip.*'2.wieght'.*from: '2.weight'"),
        ({"skip": ["head.*"]}, ValueError, "skip.*'head"),
        ({"skip": [0]}, TypeError, "names or globs"),
        ({"masks": {"2.wieght": torch.ones(4, 4) > 0}}, ValueError, "masks.*from: '2.weight'"),
        ({"masks": {"0.bias": torch.ones(4)}}, TypeError, "'0.bias'.*boolean.*float32"),
        ({"masks": {"0.bias": torch.ones(1, 4) > 0}}, ValueError, r"'0.bias'.*\(1, 4\).*\(4,\)"),
        ({"masks": torch.ones(4) > 0}, TypeError, "dict"),
        ({"method": "element"}, ValueError, "'elements'"),
        ({"eps": 0}, ValueError, "eps"),
        ({"max_rel_error": 1}, ValueError, "max_rel_error"),
        ({"min_abs_error": math.nan}, ValueError, "min_abs_error"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        check(**options)


def weighted(model, x, weight):
    return nn.functional.cross_entropy(model(x), torch.tensor([0]), weight)


@pytest.mark.parametrize(
    ("model", "loss_fn", "error", "words"),
    [
        (torch.sin, weighted, TypeError, "nn.Identity"),
        (nn.Linear(3, 2), None, TypeError, "loss_fn must be a function"),
        (nn.Linear(3, 2), lambda m, x, _: m(x).sum().item(), TypeError, "returned float"),
        (nn.Linear(3, 2), lambda m, x, _: m(x) * 1j, TypeError, "complex"),
        (nn.Linear(3, 2), weighted, RuntimeError, r"skip=\['input.1'\]"),
        (nn.Linear(4, 2), weighted, RuntimeError, "^mat1 and mat2"),
        (nn.LazyLinear(2), weighted, ValueError, "forward pass first"),
        (nn.Linear(3, 2, device="meta"), weighted, ValueError, "meta device"),
    ],
)
def test_what_cannot_be_checked(model, loss_fn, error, words):
    with pytest.raises(error, match=words):
        check_gradients(model, loss_fn, torch.ones(1, 3), torch.ones(2))


def test_the_advised_skip_works():
    assert check_gradients(nn.Linear(3, 2), weighted, torch.ones(1, 3), torch.ones(2), skip="*.1")


def test_a_loss_that_does_not_repeat():
    counter = itertools.count()
    with pytest.raises(ValueError, match="does not repeat"):
        check_gradients(nn.Linear(3, 2), lambda m: m(torch.ones(3)) + 1e-8 * next(counter))


class Restless(nn.Module):
    """Changes all that a forward pass can change."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2), nn.BatchNorm1d(2))
        self.hidden = [nn.BatchNorm1d(2)]
        self.table = nn.Embedding(2, 2, max_norm=0.1).requires_grad_(False)
        self.generator = torch.Generator()
        self.sizes = [4] * 5_000
        self.calls, self.history, self.total = 0, {"losses": []}, torch.zeros(())

    def forward(self, x):
        self.calls += 1
        self.total += 1
        self.sizes.append(len(x))
        self.cache = self.hidden[0](nn.functional.dropout(self.layers(x), 0.1))
        self.history["losses"].append(self.cache.sum())
        self.layers.eval()
        noise = torch.rand(2, generator=self.generator) + np.random.rand()
        return (self.cache * noise + self.table(torch.tensor(0))).sin() * self.calls * self.total


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("checker", ["elements", "directions", "check_model"])
def test_everything_is_left_as_it_was(checker, error):
    model, x = Restless(), torch.randn(4, 3, requires_grad=True)
    model.layers[1].weight.grad = torch.ones(2, 3)
    data, calls = torch.randn(4, 3), itertools.count(1)

    def loss_fn(model, x, data):
        loss = model(data).sum() + x.square().sum()
        if error and (checker == "check_model" or next(calls) == 20):
            raise error("from the loss")
        return loss

    def run():
        if checker == "check_model":
            return check_model(model, None, loss_fn, x, data)
        return check_gradients(model, loss_fn, x, data, method=checker)

    before = fingerprint(model, x, data)
    if error:
        with pytest.raises(error, match="from the loss"):
            run()
    else:
        assert run()
    assert fingerprint(model, x, data) == before


def test_a_check_between_forward_and_backward():
    model, x = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Tanh()), torch.randn(4, 3)
    loss = squares(model, x)
    [expected] = torch.autograd.grad(loss, model[0].weight, retain_graph=True)
    assert check_gradients(model, squares, x)
    loss.backward()
    assert torch.equal(model[0].weight.grad, expected)
