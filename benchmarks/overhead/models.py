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
        if self.inputs.is_cuda:
            with torch.autocast("cuda", torch.bfloat16):
                logits = self.model(self.inputs).flatten(0, -2)
                loss = F.cross_entropy(logits, self.targets)
        else:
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


def _on(device: str, model: nn.Module, inputs: Tensor, targets: Tensor) -> Work:
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-4, fused=True)
    return Work(model, optimizer, inputs.to(device), targets.to(device))


def _convolution(before: int, after: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)]


class _Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(*_convolution(before, width, 1), nn.ReLU(True)),
            *(*_convolution(width, width, 3, stride), nn.ReLU(True)),
            *_convolution(width, 4 * width, 1),
        )
        projection = _convolution(before, 4 * width, 1, stride) if before != 4 * width else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x))


def resnet50(batch: int, size: int = 224, device: str = "cuda") -> Work:
    torch.manual_seed(0)
    layers, before = [*_convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(_Bottleneck(before, width, 2 if width > 64 and not block else 1))
            before = 4 * width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1000))
    return _on(device, model, torch.randn(batch, 3, size, size), torch.randint(1000, (batch,)))


class _Gpt(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int = 768) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        block = nn.TransformerEncoderLayer(
            width, 12, 4 * width, 0, "gelu", batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(block, 12, nn.LayerNorm(width), False)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight
        return self.head(self.blocks(x, self.mask, is_causal=True))


def gpt(batch: int, length: int = 1024, vocabulary: int = 50_304) -> Work:
    """On the GPU, with the sizes of the smallest GPT-2."""
    torch.manual_seed(0)
    tokens = torch.randint(vocabulary, (batch, length + 1))
    return _on("cuda", _Gpt(vocabulary, length), tokens[:, :-1], tokens[:, 1:].flatten())
