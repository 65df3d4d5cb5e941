"""Writing and reading, beside TensorBoard and W&B."""

import contextlib
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import psutil

import nbmonitor
from benchmarks.overhead import models, tools
from benchmarks.overhead.report import line, spread, times_less


def _cpu_seconds() -> float:
    """Of every thread, and of child processes such as W&B's service."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def _block(work: models.Work, tool: tools.Calls, steps: range) -> tuple[float, float]:
    """Wall and CPU seconds a step, up to the end of a flush."""
    record, flush = tool
    cpu, wall = _cpu_seconds(), time.perf_counter()
    for step in steps:
        record(step, work.update()[0])
    flush()
    return (time.perf_counter() - wall) / len(steps), (_cpu_seconds() - cpu) / len(steps)


def _compare(build: Callable[[], models.Work], steps: int, histograms: bool, rounds: int) -> None:
    wall, cpu = defaultdict(list), defaultdict(list)
    names = list(tools.TOOLS)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        opened = {}
        for name, tool in tools.TOOLS.items():
            work = build()
            opened[name] = work, stack.enter_context(tool(work, folder, histograms))
            _block(*opened[name], range(3))
        for turn in range(rounds):
            # Each round starts with another tool, and is compared with its own unwatched block.
            order = names[turn % 4 :] + names[: turn % 4]
            block = range(3 + turn * steps, 3 + (turn + 1) * steps)
            found = {name: _block(*opened[name], block) for name in order}
            for name, (wall_seconds, cpu_seconds) in found.items():
                base_wall, base_cpu = (0, 0) if name == "unwatched" else found["unwatched"]
                wall[name].append(wall_seconds - base_wall)
                cpu[name].append(cpu_seconds - base_cpu)
    unit, scale = ("ms", 1e3) if histograms else ("µs", 1e6)
    line("a step", "wall time", "CPU time")
    for name in names:
        label = name if name == "unwatched" else f"{name} adds"
        line(label, spread(wall[name], unit, scale), spread(cpu[name], unit, scale))
    ratios = [
        times_less(
            times["nbmonitor"], min(times["TensorBoard"], times["W&B"], key=statistics.median)
        )
        for times in (wall, cpu)
    ]
    line("less than the faster peer", *ratios)


def scalars(rounds: int) -> None:
    """Loss and learning rate at every step of a tiny model (target: 10x less)"""
    _compare(models.tiny, 4_000, histograms=False, rounds=rounds)


def histograms(rounds: int) -> None:
    """Histograms of 6.3M parameters and their gradients at every step (target: 7x less)"""
    _compare(lambda: models.transformer(1, 4), 4, histograms=True, rounds=rounds)


def reading(rounds: int) -> None:
    """Open a run and read one series (target: 100x faster, and 1M points under 0.1 s)"""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with SummaryWriter(folder / "events", max_queue=10_000) as writer:
            for step in range(100_000):
                writer.add_scalar("loss", 1 / (step + 1), step)
        for count in (100_000, 1_000_000):
            path = folder / f"{count}.h5"
            with nbmonitor.watch(models.tiny().model, path=path, tensors=(), show=False) as monitor:
                for step in range(count):
                    monitor.step(1 / (step + 1))

        def ours(count: int) -> int:
            return len(nbmonitor.open_run(folder / f"{count}.h5").series("loss/total"))

        def theirs(count: int) -> int:
            events = EventAccumulator(str(folder / "events"), size_guidance={"scalars": 0})
            return len(events.Reload().Scalars("loss"))

        readers = {
            "nbmonitor, 100,000 points": (ours, 100_000),
            "TensorBoard, 100,000 points": (theirs, 100_000),
            "nbmonitor, 1,000,000 points": (ours, 1_000_000),
        }
        seconds = defaultdict(list)
        ours(100_000)
        for _ in range(min(rounds, 5)):
            for label, (read, count) in readers.items():
                began = time.perf_counter()
                assert read(count) == count
                seconds[label].append(time.perf_counter() - began)
    for label, values in seconds.items():
        line(label, spread(values, "ms", 1e3))
    line("faster by", times_less(*list(seconds.values())[:2]))
