"""What scoring an evaluation pass costs, in time and memory."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

import nbmonitor
from benchmarks.overhead import models
from benchmarks.overhead.report import line, spread
from nbmonitor.torch_utils.memory import memory_values

_RANKING = ("auroc", "average_precision")


class _Pass(NamedTuple):
    batches: int
    targets: tuple[int, ...]
    classes: int
    metrics: tuple[str, ...] | None = None


_PASSES = {
    "360 x 10 classes": _Pass(6, (60,), 10),
    "10,000 x 10": _Pass(100, (100,), 10),
    "10,000 x 100": _Pass(100, (100,), 100),
    "50,000 x 1,000": _Pass(200, (250,), 1000),
    "4,096 tokens x 32,000": _Pass(8, (2, 256), 32_000),
    "the same, perplexity and top_5": _Pass(8, (2, 256), 32_000, ("perplexity", "top_5")),
    "1,000,000 binary, ranking": _Pass(250, (4000,), 1, _RANKING),
    "10,000,000 binary, ranking": _Pass(2500, (4000,), 1, _RANKING),
    "50,000 x 1,000, ranking": _Pass(200, (250,), 1000, _RANKING),
}


def _cost(work: _Pass, rounds: int) -> tuple[list[float], float, list[str]]:
    """The seconds of each pass, the memory that they added at their peak, and the labels."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    outputs, seconds = torch.randn(*work.targets, work.classes), []
    options = {"evaluation": nbmonitor.Evaluation(metrics=work.metrics), "tensors": ()}
    with (
        tempfile.TemporaryDirectory() as folder,
        nbmonitor.watch(
            models.tiny().model, path=Path(folder, "run.h5"), show=False, **options
        ) as monitor,
    ):
        monitor.step(1.0)
        before = memory_values(())["system/memory/process_peak_bytes"]
        for _ in range(rounds):
            monitor.step(1.0)
            began, drawing = time.thread_time(), 0.0
            with monitor.validation():
                for _ in range(work.batches):
                    drawing -= time.thread_time()
                    targets = torch.randint(max(work.classes, 2), work.targets)
                    outputs.normal_()
                    drawing += time.thread_time()
                    monitor.observe(1.0, outputs=outputs, targets=targets)
            seconds.append(time.thread_time() - began - drawing)
        added = memory_values(())["system/memory/process_peak_bytes"] - before
        return seconds, added, [label["text"].split(",")[0] for label in monitor.run.labels]


def _forward_seconds() -> float:
    work = models.cnn(100)
    with torch.no_grad():
        began = time.thread_time()
        for _ in range(100):
            work.model.eval()(work.inputs)
    return time.thread_time() - began


def evaluation(rounds: int) -> None:
    """Scoring a pass of random outputs (target: bounded memory); CPU time of the loop's thread"""
    line("", "a pass", "peak memory")
    for name, work in _PASSES.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, added, labels = pool.submit(_cost, work, min(rounds, 3)).result()
        line(name, spread(seconds, "ms", 1e3), f"{added / 1e6:+.0f} MB", ", ".join(labels))
    line("the CNN on 10,000 images", f"{_forward_seconds() * 1e3:,.0f} ms")
