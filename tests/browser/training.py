"""What the browser tests' cells and scripts run: a small, real training loop."""

import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import nbmonitor


class Job:
    """A classifier and its loop. `losses` holds what the loop saw."""

    def __init__(self, name="run", layer="hidden", class_names=None):
        torch.manual_seed(0)
        self.name = name
        self.model = nn.Sequential()
        for label, module in [(layer, nn.Linear(8, 16)), ("relu", nn.ReLU())]:
            self.model.add_module(label, module)
        self.model.add_module("head", nn.Linear(16, 3))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.evaluation = nbmonitor.Evaluation(class_names=class_names)
        self.losses = []

    def watch(self, **options):
        # A fixed interval, because the default one depends on how busy the machine is.
        defaults = {"every": nbmonitor.Every(tensors=10), "evaluation": self.evaluation}
        path = f"{self.name}.h5"
        return nbmonitor.watch(self.model, self.optimizer, path, **{**defaults, **options})

    def train(self, monitor, steps=10, **options):
        """One epoch, and a validation pass."""
        for _ in monitor.epochs(1):
            for _ in monitor.batches(range(steps)):
                loss, logits, targets = self._forward()
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                monitor.step(loss, outputs=logits, targets=targets, **options)
                self.losses.append(loss.item())
            with monitor.validation(), torch.no_grad():
                loss, logits, targets = self._forward()
                monitor.observe(loss, outputs=logits, targets=targets)

    def _forward(self):
        inputs = torch.randn(32, 8)
        logits, targets = self.model(inputs), inputs[:, :3].argmax(dim=1)
        return F.cross_entropy(logits, targets), logits, targets


def until_released():
    """Goes round until the test makes the file "release", leaving time for the browser to draw."""
    release = Path("release")
    yield
    while not release.exists():
        time.sleep(0.25)
        yield
    release.unlink()
