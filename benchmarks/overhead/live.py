"""Default settings with the dashboard live, in a real kernel whose messages are read."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import nbmonitor
from benchmarks.overhead import models
from benchmarks.overhead.report import line, spread

MODELS = {
    "CNN, batch 10": lambda: models.cnn(10),
    "CNN, batch 20": lambda: models.cnn(20),
    "Transformer": lambda: models.transformer(4, 16),
}
GPU_MODELS = {
    "ResNet-50, batch 128": lambda: models.resnet50(128),
    "GPT-2 small, 16 x 1,024 tokens": lambda: models.gpt(16),
}
_BLOCKS, _BLOCK_SECONDS = 30, 2.0
# On a shared machine, one minute cannot tell 2% from 4%.
_MINUTES = 5


def dashboard(rounds: int) -> None:
    """A minute at default settings, dashboard live (targets: 4.5% at 10 ms steps, 2.5% at 75 ms)"""
    _report(MODELS, rounds)


def gpu(rounds: int) -> None:
    """The same on a CUDA device, in bfloat16"""
    if torch.cuda.is_available():
        line(torch.cuda.get_device_name())
        _report(GPU_MODELS, rounds)
    else:
        line("There is none.")


def _report(names: Iterable[str], rounds: int) -> None:
    line("", "unwatched step", "slower by (± standard error)", "by its own clocks")
    for name in names:
        minutes = [_minute(name) for _ in range(min(rounds, _MINUTES))]
        watched, plain = (np.concatenate([m[key] for m in minutes]) for key in ("watched", "plain"))
        # Blocks are of one length, so their steps a second add up.
        slower = 100 * ((1 / plain).sum() / (1 / watched).sum() - 1)
        error = 100 * np.std(watched / plain, ddof=1) / np.sqrt(len(plain))
        own = spread([m["own"] for m in minutes], "%", 100)
        line(name, spread(plain, "ms", 1e3), f"{slower:.1f} % ± {error:.1f}", own)
        samples, start, close = (
            statistics.median(m[key] for m in minutes) for key in ("samples", "start", "close")
        )
        line("", f"{samples:.0f} samples; watch and step 1: {start:.2f} s; close: {close:.2f} s")


def _minute(name: str) -> dict[str, Any]:
    from jupyter_client.manager import run_kernel

    with tempfile.TemporaryDirectory() as folder, run_kernel() as kernel:
        code = f"from benchmarks.overhead.live import train; train({name!r}, {folder!r})"
        updates = []
        reply = kernel.execute_interactive(
            code, output_hook=lambda message: updates.append(message["msg_type"])
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        assert updates.count("comm_msg") > _BLOCKS, "the dashboard was not live"
        return json.loads(Path(folder, "times.json").read_text())


def train(name: str, folder: str) -> None:
    """In the kernel: a watched model and an unwatched twin take turns, to share the noise."""
    build = (MODELS | GPU_MODELS)[name]
    work, twin = build(), build()
    for _ in range(20):
        work.update()
        twin.update()

    def watched_step() -> None:
        loss, logits = work.update()
        monitor.step(loss, outputs=logits, targets=work.targets)

    began = time.perf_counter()
    monitor = nbmonitor.watch(work.model, work.optimizer, Path(folder, "run.h5"))
    watched_step()
    start, watched, plain = time.perf_counter() - began, [], []
    for _ in range(_BLOCKS):
        watched.append(_block(watched_step))
        # A pass keeps the twin's time out of the sampling budget. The flush, which is not timed,
        # keeps the writer out of the twin's block.
        with monitor.validation("twin"):
            monitor.flush()
            plain.append(_block(twin.update))
    began = time.perf_counter()
    monitor.close()
    close, run = time.perf_counter() - began, monitor.run
    own = run.series("system/monitor_seconds")
    found = {
        "watched": watched,
        "plain": plain,
        "start": start,
        "close": close,
        "own": (own.iloc[-1] - own.iloc[1]) / (_BLOCKS * _BLOCK_SECONDS),
        "samples": len(run.series("gradient_norm/total")),
    }
    Path(folder, "times.json").write_text(json.dumps(found))


def _block(step: Callable[[], object]) -> float:
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < _BLOCK_SECONDS:
        step()
        count += 1
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / count
