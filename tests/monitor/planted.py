"""A model with two branches, in which a fault can be planted at any step."""

import math

import torch
import torch.nn.functional as F
from torch import nn

STEP = 37


class Root(nn.Module):
    """Sound, unless it is told to take the root of a negative number, or of 0."""

    def __init__(self):
        super().__init__()
        self.inner, self.fault = nn.Linear(8, 8), None

    def forward(self, x):
        square = self.inner(x).square()
        if self.fault == "forward":
            return (-1 - square).sqrt()
        return (square * 0).sqrt() if self.fault == "backward" else (square + 1).sqrt()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.left, self.right, self.head = Root(), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x, shift=None):
        hidden = self.stem(x if shift is None else x + shift)
        return self.head(self.left(hidden) + self.right(hidden))


def batch_of(step, micro_batch=0):
    x = torch.randn(8, 6, generator=torch.Generator().manual_seed(100 * step + micro_batch))
    return x, x[:, :3].argmax(1)


def loss_with(fault, net, call, x, y):
    """`call` runs `net`, perhaps through a wrapper."""
    net.left.fault = fault
    if fault == "input":
        x = x.clone()
        x[5, 2] = math.nan
    logits = call(x).float()
    loss = F.cross_entropy(logits, y)
    if fault == "loss":
        loss = loss + (-1 - logits.square()).log().mean()
    if fault == "loss_backward":
        loss = loss + (logits * 0).sqrt().sum()
    return loss


def ruin_at(step, optimizer, parameter):
    """As an optimizer whose own arithmetic fails."""
    updates = []

    def ruin(*_):
        updates.append(None)
        if len(updates) == step:
            parameter.data[0] = math.inf

    optimizer.register_step_post_hook(ruin)


SUBJECTS = {
    "input": "input",
    "forward": "left",
    "backward": "left",
    "loss": "loss",
    "loss_backward": "loss",
    "update": "right.weight",
}


def assert_origin(run, fault):
    """Returns the incident."""
    [finding] = [each for each in run.findings if each.rule == "non_finite"]
    [incident] = [each for each in run.incidents if each.kind == "non_finite"]
    expected = STEP, SUBJECTS[fault]
    assert (finding.step, finding.subject) == (incident.step, incident.subject) == expected
    return incident
