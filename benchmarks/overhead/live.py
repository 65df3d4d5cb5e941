"""Default settings with the dashboard live, in a real kernel whose messages are read."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import nbmonitor
from benchmarks.overhead import models
from benchmarks.overhead.report import line, spread

MODELS = {"CNN": models.cnn, "Transformer": lambda: models.transformer(4, 16)}
_BLOCKS, _BLOCK_SECONDS = 30, 2.0


def dashboard(rounds: int) -> None:
    """Default settings, dashboard live, for a minute (target: at most 3% slower)"""
    from jupyter_client.manager import run_kernel

    line("", "unwatched step", "slower by (blocks)", "over the minute")
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder, run_kernel() as kernel:
            code = f"from benchmarks.overhead.live import train; train({name!r}, {folder!r})"
            updates = []
            reply = kernel.execute_interactive(
                code, output_hook=lambda message, seen=updates: seen.append(message["msg_type"])
            )
            assert reply["content"]["status"] == "ok", reply["content"]
            assert updates.count("comm_msg") > _BLOCKS, "the dashboard was not live"
            found = json.loads(Path(folder, "times.json").read_text())
        watched, plain = found["watched"], found["plain"]
        slower = [100 * (a / b - 1) for a, b in zip(watched, plain, strict=True)]
        overall = 100 * (statistics.harmonic_mean(watched) / statistics.harmonic_mean(plain) - 1)
        line(name, spread(plain, "ms", 1e3), spread(slower, "%"), f"{overall:.1f}%")
        line(
            "",
            f"{found['samples']} tensor samples",
            f"by its own clocks: {100 * found['own']:.1f}%",
            f"watch and step 1: {found['start']:.2f} s; close: {found['close']:.2f} s",
        )


def train(name: str, folder: str) -> None:
    """In the kernel: a watched model and an unwatched twin take turns, to share the noise."""
    work, twin = MODELS[name](), MODELS[name]()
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
    return (time.perf_counter() - began) / count
