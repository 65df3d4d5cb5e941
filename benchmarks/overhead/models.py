"""The work that is watched."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Work(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    inputs: Tensor
    targets: Tensor

    def update(self) -> tuple[Tensor, Tensor]:
        logits = self.model(self.inputs)
        loss = F.cross_entropy(logits, self.targets)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss, logits


def _work(build: Callable[[], list[nn.Module]], *shape: int) -> Work:
    torch.manual_seed(0)
    model = nn.Sequential(*build())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    return Work(model, optimizer, torch.randn(shape), torch.randint(10, shape[:1]))


def tiny() -> Work:
    return _work(lambda: [nn.Linear(8, 10)], 8, 8)


def deep(layers: int, width: int = 32) -> Work:
    return _work(lambda: [nn.Linear(width, width) for _ in range(layers)], 4, width)


def transformer(batch: int, length: int) -> Work:
    """8 layers and 6.3M parameters."""

    def build() -> list[nn.Module]:
        layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(8)]
        return [*layers, nn.Flatten(), nn.Linear(256 * length, 10)]

    return _work(build, batch, length, 256)


def cnn(batch: int) -> Work:
    def build() -> list[nn.Module]:
        layers: list[nn.Module] = []
        for before, after in ((3, 16), (16, 32), (32, 64)):
            convolution = nn.Conv2d(before, after, 3, padding=1)
            layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
        return [*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10)]

    return _work(build, batch, 3, 32, 32)
