"""How well the default schedule covers a run, and what a sample launches on a device."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

import nbmonitor
from benchmarks.overhead import models
from benchmarks.overhead.report import line, spread
from nbmonitor.torch_utils import devices

_MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"


class _Coverage(NamedTuple):
    step_seconds: float
    samples: int
    hole: int
    own_share: float
    ends_trained: bool


def coverage(rounds: int) -> None:
    """Default samples (targets: 75 of the CNN, no hole over 60; 8 of MiniLM, for under 10%)"""
    line("", "a step", "samples", "longest hole", "own share of the time")
    works = {"CNN, 1,500 steps": (_cnn, 1500), "MiniLM, 60 steps": (_mini_lm, 60)}
    for name, (build, steps) in works.items():
        for is_known in (False, True):
            found = [_cover(*build(), steps, is_known) for _ in range(min(rounds, 3))]
            step_seconds, samples, holes, shares, ends_trained = zip(*found, strict=True)
            assert all(ends_trained)
            line(
                name + ", known" * is_known,
                f"{statistics.median(step_seconds) * 1e3:.0f} ms",
                spread(samples, ""),
                spread(holes, ""),
                spread(shares, "%", 100),
            )


def operators(rounds: int) -> None:
    """Operators added to ResNet-50, batch 2 of 64 px, views aside (targets: 1,500 and 40)"""
    line("", "a sampled step", "an ordinary step")
    for name, as_on_device in (("as on a device", True), ("the torch kernel on the CPU", False)):
        counts = (
            added_operators(as_on_device=as_on_device, sampled=each) for each in (True, False)
        )
        line(name, *(f"{count:,}" for count in counts))


def added_operators(*, as_on_device: bool, sampled: bool = True) -> int:
    """By the profiler, since a sample hides from dispatch modes."""
    work = models.resnet50(2, size=64, device="cpu")
    work.update()
    unwatched = _count_operators(work.update)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", NBMONITOR_KERNELS="torch"),
        mock.patch.object(devices, "on_host", return_value=not as_on_device),
        nbmonitor.watch(
            work.model,
            work.optimizer,
            Path(folder, "run.h5"),
            every=nbmonitor.Every(tensors=10),
            show=False,
        ) as monitor,
    ):
        # The first updates are probed for the findings.
        for _ in range(9 if sampled else 10):
            monitor.step(work.update()[0])
        count = _count_operators(lambda: monitor.step(work.update()[0]))
        assert all(len(monitor.run.stats(kind, "0")) == 2 for kind in _ACTIVATION_KINDS)
    return count - unwatched


_ACTIVATION_KINDS = ("activations", "activation_gradients")


def _count_operators(step: Callable[[], object]) -> int:
    with torch.profiler.profile() as profile:
        step()

    def count(event: Any) -> int:
        if not event.name.startswith("aten::") or event.name in _MAY_DO_NOTHING:
            return sum(map(count, event.cpu_children))
        packet = getattr(torch.ops.aten, event.name.removeprefix("aten::"))
        return not any(getattr(packet, each).is_view for each in packet.overloads())

    return sum(count(event) for event in profile.events() if event.cpu_parent is None)


_MAY_DO_NOTHING = ("aten::to", "aten::reshape", "aten::contiguous", "aten::flatten")
_Built = tuple[torch.nn.Module, torch.optim.Optimizer, Callable[[], tuple[Any, Any]], torch.Tensor]


def _cnn() -> _Built:
    work = models.cnn(16)
    return work.model, work.optimizer, work.update, work.targets


def _mini_lm() -> _Built:
    """Batches of 16 texts of 64 tokens."""
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(_MINI_LM).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    tokens, labels = torch.randint(1000, 30_000, (16, 64)), torch.randint(2, (16,))

    def update() -> tuple[Any, Any]:
        outputs = model(tokens, labels=labels)
        optimizer.zero_grad()
        outputs.loss.backward()
        optimizer.step()
        return outputs.loss, outputs.logits

    return model, optimizer, update, labels


def _cover(
    model: Any, optimizer: Any, update: Any, targets: Any, steps: int, is_known: bool
) -> _Coverage:
    with tempfile.TemporaryDirectory() as folder:
        with nbmonitor.watch(model, optimizer, Path(folder, "run.h5"), show=False) as monitor:
            batches: Iterable[int] = monitor.batches(range(steps)) if is_known else range(steps)
            began = time.perf_counter()
            for _ in batches:
                loss, logits = update()
                monitor.step(loss, outputs=logits, targets=targets)
        seconds, run = time.perf_counter() - began, monitor.run
        name, weights = next(model.named_parameters())
        sampled = run.series("gradient_norm/total").index
        last = run.stats("parameters", name).iloc[-1]
        return _Coverage(
            seconds / steps,
            len(sampled),
            int(np.diff([*sampled, steps]).max()),
            run.series("system/monitor_seconds").iloc[-1] / seconds,
            bool(np.isclose(last["l2"], weights.detach().double().norm(), rtol=1e-9)),
        )
