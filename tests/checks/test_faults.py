"""Planted faults are named, and awkward but correct losses are not blamed."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nbmonitor import check_gradients
from tests.checks.helpers import Tamper, faulty_mlp, off_at, squares

both_methods = pytest.mark.parametrize("method", ["elements", "directions"])

FAULTS = {
    "one percent": lambda g: g * 1.01,
    "flipped sign": torch.neg,
    "transposed": torch.t,
    "no gradient": lambda g: None,
    "one element": off_at((2, 1), 1e-3),
}


def check_function(function, x, **options):
    x = torch.as_tensor(x, dtype=torch.float64)
    return check_gradients(nn.Identity(), lambda _, x: function(x), x, **options)


@both_methods
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_faulty_tensor_is_named(fault, method):
    report = check_gradients(faulty_mlp(fault), squares, torch.randn(5, 3), method=method)
    assert not report
    assert report.failed == ["2.weight"]
    assert report.worst[0].name == "2.weight"


@both_methods
def test_one_wrong_element_is_located(method):
    model = faulty_mlp(off_at((2, 1), 1e-3))
    [worst, *_] = check_gradients(model, squares, torch.randn(5, 3), method=method).worst
    assert worst.index == (2, 1)
    assert worst.analytic - worst.numerical == pytest.approx(1e-3, rel=1e-5)


@both_methods
def test_a_stray_detach(method):
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2))
    report = check_gradients(
        model, lambda m, x: m[1](m[0](x).detach()).square(), torch.randn(2, 3), method=method
    )
    assert report.failed == ["0.weight", "0.bias", "input.0"]
    assert "detach" in report.worst[0].reason
    assert [(f.rule, f.subject) for f in report.findings] == [("not_updating", "0.weight")]


def test_a_loss_detached_as_a_whole():
    report = check_gradients(nn.Linear(3, 2), lambda m, x: m(x).detach(), torch.randn(2, 3))
    assert report.failed == ["weight", "bias", "input.0"]


def test_a_gradient_of_the_wrong_shape_fails_its_tensor_only():
    model = faulty_mlp(lambda g: g[:, :3])
    report = check_gradients(model, squares, torch.randn(5, 3))
    assert report.failed == ["2.weight"]
    assert "[4, 3]" in report.worst[0].reason
    assert [(f.rule, f.subject) for f in report.findings] == [("gradient_shape", "2.weight")]
    assert report.n_passed == 46 - 16 + 15
    assert check_gradients(model, squares, torch.randn(5, 3), skip="2.weight")


def test_a_million_parameters_need_few_evaluations():
    calls = []

    def loss_fn(model, x):
        calls.append(None)
        return squares(model, x)

    model = faulty_mlp(off_at((700, 123), 0.01), width=1000, activation=nn.ReLU)
    report = check_gradients(model, loss_fn, torch.randn(4, 3))
    assert (report.method, report.failed, report.unverified) == ("directions", ["2.weight"], [])
    assert report.worst[0].index == (700, 123)
    assert len(calls) < 150


@both_methods
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_gradient_names_its_position(value, method):
    model = faulty_mlp(off_at((3, 0), value))
    report = check_gradients(model, squares, torch.randn(5, 3), method=method)
    assert (report.failed, report.n_failed, report.largest_error) == (["2.weight"], 1, math.inf)
    assert "2.weight[3, 0]" in repr(report)


@both_methods
def test_a_non_finite_quotient_names_its_position(method):
    report = check_function(torch.sqrt, [1.0, 2.0, 1e-12, 3.0, 4.0], method=method)
    assert report.failed == ["input.0"]
    assert report.worst[0].index == (2,)
    assert math.isnan(report.worst[0].numerical)


def test_a_nan_loss_fails():
    report = check_function(torch.sin, [1.0, math.nan])
    assert report.n_failed == 2
    assert [finding.rule for finding in report.findings] == ["non_finite"]


@both_methods
@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1, 1e9])
def test_the_size_of_the_loss_changes_no_verdict(scale, method):
    def loss_fn(model, x):
        return scale * squares(model, x)

    x = torch.randn(5, 3)
    wrong = check_gradients(faulty_mlp(lambda g: g * 1.01), loss_fn, x, method=method)
    assert wrong.failed == ["2.weight"]
    assert check_gradients(faulty_mlp(lambda g: g), loss_fn, x, method=method)


def test_both_tolerances_must_be_exceeded():
    def off_by(amount, **options):
        def function(x):
            return 5 + Tamper.apply(x, lambda g: g + amount) * 1e-3

        return check_function(function, [1.0], **options)

    assert off_by(0.9e-6)
    assert off_by(1.1e-6).n_failed == 1
    assert off_by(1.1e-6).largest_error == pytest.approx(1.1e-6 / (2e-3 + 1.1e-6), rel=1e-3)
    assert off_by(1.1e-6, max_rel_error=6e-4)
    assert off_by(0.9e-6, min_abs_error=1e-7).n_failed == 1


def test_kinks_are_inconclusive():
    report = check_function(torch.relu, [0.0, 1e-9, -3e-6, 5e-6, 2e-5, 1.0, -1.0])
    assert report
    assert list(report.to_pandas()["outcome"]) == ["inconclusive"] * 4 + ["passed"] * 3


@both_methods
def test_only_kinks_are_no_pass(method):
    report = check_function(torch.relu, [0.0, 0.0], method=method)
    assert (report.passed, report.failed, report.unverified) == (False, [], ["input.0"])


def test_kinks_hide_no_fault_elsewhere():
    report = check_function(lambda x: Tamper.apply(x, lambda g: g * 1.01).relu(), [0.0, 1.0])
    assert (report.n_inconclusive, report.n_failed) == (1, 1)


def test_many_kinks_at_one_point():
    model = nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.ReLU(), nn.MaxPool2d(2))
    blank, weights = torch.zeros(1, 1, 12, 12), torch.randn(4, 5, 5)
    report = check_gradients(model, lambda m, x: m(x) * weights, blank)
    assert report.failed == []
    assert report.n_inconclusive > 100


@both_methods
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: (3000 * x).sin(), [0.1, 0.2]),
        (lambda x: x**3, [0.0]),
        (lambda x: (x.exp() - 1).square(), [0.0, 0.0]),
        (lambda x: x.softmax(0).sum() - 1, [0.3, -1.2, 2.0]),
        (lambda x: nn.functional.layer_norm(x, [3]), [0.3, -1.2, 2.0]),
        (lambda x: (1e4 + x.sin()) - 1e4, [0.3, 0.0, -0.3]),
    ],
    ids=["curved", "flat", "minimum", "constant", "cancelling", "rounded"],
)
def test_awkward_smooth_losses_pass(function, x, method):
    report = check_function(function, x, method=method)
    assert report, report


def test_a_loss_too_large_to_resolve_is_not_blamed():
    report = check_function(lambda x: 1e14 + x.sin(), [0.3, 0.7])
    assert (report.passed, report.n_failed) == (False, 0)


SMOOTH = [torch.sin, torch.tanh, torch.sigmoid, nn.functional.softplus, lambda x: x.cumsum(0)]


@settings(max_examples=40)
@given(
    layers=st.lists(st.sampled_from(SMOOTH), min_size=1, max_size=3),
    factor=st.sampled_from([1.0, 1.0, -1.0, 0.0, 1.05, 2.0]),
    values=st.lists(st.floats(-1, 1), min_size=1, max_size=4),
    method=st.sampled_from(["elements", "directions"]),
)
def test_verdicts_agree_with_gradcheck(layers, factor, values, method):
    def function(x):
        x = Tamper.apply(x, lambda g: g * factor)
        for layer in layers:
            x = layer(x)
        return x.sum()

    x = torch.tensor(values, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.gradcheck(
        function, x, raise_exception=False, check_undefined_grad=False
    )
    assert check_function(function, x, method=method).passed == expected
