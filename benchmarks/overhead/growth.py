"""Extra memory, and how the cost grows with the steps and the tensors."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

import nbmonitor
from benchmarks.overhead import models
from benchmarks.overhead.report import line, spread
from nbmonitor.torch_utils.memory import memory_values

_LAYERS, _WIDTH = 8, 3072


def _peak_and_resting(tensors: int | None) -> tuple[float, float]:
    work = models.deep(_LAYERS, _WIDTH)
    with tempfile.TemporaryDirectory() as folder:
        monitor = None
        if tensors is not None:
            every, path = nbmonitor.Every(tensors=tensors), Path(folder, "run.h5")
            monitor = nbmonitor.watch(work.model, work.optimizer, path, every=every, show=False)
        for _ in range(5):
            loss, _ = work.update()
            if monitor:
                monitor.step(loss)
        peak = memory_values(())["system/memory/process_peak_bytes"]
        resting = psutil.Process().memory_info().rss
        if monitor:
            monitor.close()
    return peak, resting


def memory(rounds: int) -> None:
    """Extra memory (target: one copy of the parameters on sampled steps, and bounded scratch)"""
    context = multiprocessing.get_context("spawn")
    found = []
    for tensors in (None, 0, 2):
        with ProcessPoolExecutor(1, context) as pool:
            found.append(pool.submit(_peak_and_resting, tensors).result())
    line("the parameters", f"{_LAYERS * _WIDTH * (_WIDTH + 1) * 4 / 1e6:.0f} MB")
    line("", "at the peak", "between samples")
    for label, sizes in zip(("without tensors", "all five kinds"), found[1:], strict=True):
        line(label, *(f"{(a - b) / 1e6:+.0f} MB" for a, b in zip(sizes, found[0], strict=True)))


def scaling(rounds: int) -> None:
    """Ten times the steps, or the tensors (target: flat, and linear); CPU time of all threads"""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.h5")
        for steps in (100_000, 1_000_000):
            costs = [_scalar_cost(path, steps) for _ in range(min(rounds, 3))]
            line(f"a step, over {steps:,} steps", spread(costs, "µs", 1e6))
        for layers in (50, 500):
            costs = [_sample_cost(path, layers) for _ in range(min(rounds, 3))]
            line(f"a sample of {2 * layers:,} parameters", spread(costs, "ms", 1e3))


def _scalar_cost(path: Path, steps: int) -> float:
    with nbmonitor.watch(models.tiny().model, path=path, tensors=(), show=False) as monitor:
        began = time.process_time()
        for step in range(steps):
            monitor.step(1 / (step + 1))
    cost = (time.process_time() - began) / steps
    path.unlink()
    return cost


def _sample_cost(path: Path, layers: int) -> float:
    costs = []
    for interval in (0, 1):
        work, every = models.deep(layers), nbmonitor.Every(tensors=interval)
        with nbmonitor.watch(work.model, work.optimizer, path, every=every, show=False) as monitor:
            monitor.step(work.update()[0])
            monitor.flush()
            began = time.process_time()
            for _ in range(5):
                monitor.step(work.update()[0])
            monitor.flush()
            costs.append((time.process_time() - began) / 5)
        path.unlink()
    return costs[1] - costs[0]
