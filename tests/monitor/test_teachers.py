"""Submodules that run under `no_grad` inside the model's own forward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import reference
from tests.monitor.helpers import batches, watch

((X, Y),) = batches(1, size=128)


class Model(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.student = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))
        self.teacher = copy.deepcopy(self.student)
        self.backbone, self.head = nn.Sequential(nn.Linear(6, 8), nn.ReLU()), nn.Linear(8, 3)
        self.loss, self._forward = nn.MSELoss(), forward
        # Saturated units would be a finding in a layer that is trained.
        nn.init.constant_(self.teacher[0].bias, 20)

    def forward(self, x):
        return self._forward(self, x)


def frozen(module, x):
    with torch.no_grad():
        return module(x)


def trained(model, step_ended=id, steps=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(x=X) if model.by_keyword else model(X)).backward()
        optimizer.step()
        step_ended(loss)
    return torch.cat([each.flatten() for each in model.parameters()])


TEACHERS = {
    "after": lambda m, x: m.loss(m.student(x), frozen(m.teacher, x)),
    "before": lambda m, x: m.loss(frozen(m.teacher, x), m.student(x)),
    "other views": lambda m, x: F.mse_loss(frozen(m.teacher, x + 1), m.student(x * 2)),
    "itself": lambda m, x: F.mse_loss(frozen(m.student, x + 1), m.student(x)),
}
BACKBONES = {
    "directly": lambda m, x: m.head(frozen(m.backbone, x)),
    "layer by layer": lambda m, x: m.head(frozen(m.backbone[1], frozen(m.backbone[0], x))),
    "pooled": lambda m, x: m.head(frozen(m.backbone, x).mean(0)),
    "joined": lambda m, x: m.head(torch.cat([frozen(m.backbone, x)[:, :5], m.student(x)], 1)),
    "with a teacher": lambda m, x: frozen(m.teacher, x) - m.head(frozen(m.backbone, x)),
}


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("how", TEACHERS)
def test_a_teacher_is_not_recorded_and_raises_no_finding(how, by_keyword):
    model, twin = Model(TEACHERS[how]), Model(TEACHERS[how])
    del model.backbone, model.head, twin.backbone, twin.head
    model.by_keyword = twin.by_keyword = by_keyword
    with watch(model) as monitor:
        weights = trained(model, monitor.step, 12)
    assert not [name for name in monitor.run.tensor_names("activations") if "teacher" in name]
    assert not [name for name in monitor.run.tensor_names("activations") if "#" in name]
    assert not monitor.findings
    first = twin.student(X * 2 if how == "other views" else X).detach()
    assert monitor.run.stats("activations", "student")["l2"][1] == pytest.approx(first.norm())
    assert torch.equal(weights, trained(twin, steps=12))


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("how", BACKBONES)
def test_a_frozen_backbone_is_recorded(how, by_keyword):
    model = Model(lambda m, x: BACKBONES[how](m, x).square().mean())
    model.by_keyword = by_keyword
    with watch(model) as monitor:
        trained(model, monitor.step)
    for name, output in (("backbone.0", model.backbone[0](X)), ("backbone.1", model.backbone(X))):
        reference.assert_recorded(monitor.run, "activations", name, {1: output.detach()})
    assert "teacher" not in monitor.run.tensor_names("activations")
