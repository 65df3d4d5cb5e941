"""What check_model adds to the set-up findings."""

import math

import pytest
import torch
from torch import nn

from nbmonitor import check_model
from tests.checks.helpers import FaultyLinear, faulty_mlp, off_at, squares


def verdicts(model, x=None):
    findings = check_model(model, None, squares, torch.ones(2, 3) if x is None else x)
    return [(finding.rule, finding.severity, finding.subject) for finding in findings]


def test_optimizers_come_alone_in_a_list_or_in_a_dict():
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    first, second = (torch.optim.Adam(layer.parameters()) for layer in model)
    assert check_model(model, [first, second], squares, torch.ones(3)) == []
    assert check_model({"net": model}, {"a": first, "b": second}) == []
    assert [finding.subject for finding in check_model(model, first)] == ["1.weight"]


def test_parameters_that_the_loss_does_not_reach():
    model = nn.Linear(3, 2)
    model.spare, model.frozen = nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False)
    [finding] = check_model(model, None, squares, torch.ones(3))
    assert finding.rule == "not_updating"
    assert finding.message.endswith("2 trainable parameters: spare.weight, spare.bias.")


def test_a_gradient_of_zero_is_reached():
    assert verdicts(nn.Linear(3, 2), torch.zeros(3)) == []


def test_every_gradient_of_the_wrong_shape_is_named():
    model = nn.Sequential(FaultyLinear(3, 4, torch.t), FaultyLinear(4, 2, torch.t))
    [finding] = check_model(model, None, squares, torch.ones(3))
    assert (finding.rule, finding.severity) == ("gradient_shape", "error")
    assert "0.weight, 1.weight" in finding.message
    assert "got [3, 4] but expected shape compatible with [4, 3]" in finding.message


def test_a_stored_gradient_of_the_wrong_shape():
    model = nn.Linear(3, 2, bias=False)
    squares(model, torch.ones(3)).backward()
    model.weight.data = torch.ones(5, 3)
    assert verdicts(model) == [("gradient_shape", "warning", "weight")]


def test_non_finite_values_are_blamed_on_their_first_cause():
    model = faulty_mlp(off_at((0, 0), math.nan))
    assert verdicts(model) == [("non_finite", "error", "2.weight")]
    assert verdicts(model, torch.full((3,), math.nan)) == [("non_finite", "error", "loss/total")]
    model[0].bias.data[0] = math.nan
    assert verdicts(model) == [("non_finite", "error", "0.bias")]


def test_the_loss_runs_in_the_models_own_precision():
    x = torch.full((3,), 1e4, dtype=torch.float16)
    assert verdicts(nn.Linear(3, 2).half(), x) == [("non_finite", "error", "loss/total")]


def test_a_lazy_model_stays_lazy():
    model = nn.LazyLinear(2)
    assert verdicts(model) == [("loss_not_checked", "note", None)]
    assert model.has_uninitialized_params()


def test_arguments_in_the_wrong_place():
    with pytest.raises(TypeError, match=r"check_model\(model, None, loss_fn"):
        check_model(nn.Linear(3, 2), squares, torch.ones(3))
    with pytest.raises(TypeError, match="need a loss_fn"):
        check_model(nn.Linear(3, 2), None, None, torch.ones(3))
