"""A small real training loop, for tests that go through `watch`."""

import torch
from torch import nn

import nbmonitor


class Training:
    """`losses` has what the loop saw."""

    def __init__(self, seed=0, width=4):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.x, self.y = torch.randn(8, 3), torch.arange(8) % 2
        self.losses = []

    def watch(self, path="run.h5", **options):
        return nbmonitor.watch(self.model, self.optimizer, path, show=False, **options)

    def train(self, monitor, steps):
        for _ in range(steps):
            outputs = self.model(self.x)
            loss = nn.functional.cross_entropy(outputs, self.y)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            monitor.step(loss, outputs=outputs, targets=self.y)
            self.losses.append(loss.item())

    def session(self, steps, path="run.h5", **options):
        with self.watch(path, **options) as monitor:
            for _ in monitor.epochs(1):
                self.train(monitor, steps)
        return monitor
