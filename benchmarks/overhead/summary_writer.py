"""Our `SummaryWriter` beside torch's, given the same calls."""

import multiprocessing
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import torch

from benchmarks.overhead.report import line, spread, times_less

_NAMES = ("nbmonitor", "TensorBoard")
Call = Callable[[Any, int], None]


def _writer(name: str, folder: str) -> Any:
    if name == "nbmonitor":
        from nbmonitor.summary import SummaryWriter
    else:
        from torch.utils.tensorboard import SummaryWriter
    return SummaryWriter(folder)


def _seconds(name: str, call: Call, count: int) -> tuple[float, float]:
    """For each call: the wall time in it, and the process's CPU time until the writer is closed."""
    with tempfile.TemporaryDirectory() as folder:
        with _writer(name, folder) as writer:
            call(writer, 0)
            cpu, wall = time.process_time(), time.perf_counter()
            for step in range(1, count + 1):
                call(writer, step)
            wall = time.perf_counter() - wall
        return wall / count, (time.process_time() - cpu) / count


def _compare(label: str, call: Call, count: int, rounds: int, unit: str, scale: float) -> None:
    found = defaultdict(list)
    for turn in range(min(rounds, 5)):
        for name in _NAMES[:: 1 if turn % 2 else -1]:
            found[name].append(_seconds(name, call, count))
    ours, theirs = (list(zip(*found[name], strict=True)) for name in _NAMES)
    line(label, "wall time in the call", "CPU time of all threads")
    for name, times in zip(_NAMES, (ours, theirs), strict=True):
        line(f"  {name}", *(spread(values, unit, scale) for values in times))
    line("  less by", *map(times_less, ours, theirs))


def add_scalar(rounds: int) -> None:
    """SummaryWriter.add_scalar (target: 10x less)"""
    loss = torch.tensor(0.5)

    def flushed(writer: Any, step: int) -> None:
        writer.add_scalar("loss", 1 / (step + 1), step)
        writer.flush()

    calls: dict[str, Call] = {
        "a float": lambda writer, step: writer.add_scalar("loss", 1 / (step + 1), step),
        "a tensor": lambda writer, step: writer.add_scalar("loss", loss, step),
        "a float, then flush()": flushed,
    }
    for label, call in calls.items():
        _compare(label, call, 30_000, rounds, "µs", 1e6)


def _picture(side: int) -> torch.Tensor:
    """Smooth with a little noise, so that it compresses about as a photograph does."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(1, 3, 8, 8, generator=generator)
    smooth = torch.nn.functional.interpolate(coarse, (side, side), mode="bilinear")[0]
    return 0.97 * smooth + 0.03 * torch.rand(3, side, side, generator=generator)


def add_image(rounds: int) -> None:
    """SummaryWriter.add_image (target: no more). Back to back, calls come to wait for encoding."""
    for side, count in ((32, 2_000), (1_024, 2), (1_024, 20)):

        def call(writer: Any, step: int, image: torch.Tensor = _picture(side)) -> None:  # noqa: B008
            writer.add_image("image", image, step)

        _compare(f"{count:,} of {side} x {side}", call, count, rounds, "µs", 1e6)


def _memory(name: str, marks: tuple[int, ...]) -> list[float]:
    image, process, sizes = _picture(64), psutil.Process(), []
    with tempfile.TemporaryDirectory() as folder, _writer(name, folder) as writer:
        for count in range(1, marks[-1] + 1):
            writer.add_image("image", image, count)
            if count in marks:
                sizes.append(process.memory_info().rss)
    return [size - sizes[0] for size in sizes[1:]]


def image_memory(rounds: int) -> None:
    """Memory beyond that at the first image of 64 x 64, logged back to back (target: flat)"""
    marks = (1, 2_500, 5_000, 7_500, 10_000)
    line("after", "".join(f"{mark:>10,}" for mark in marks[1:]))
    for name in _NAMES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            sizes = pool.submit(_memory, name, marks).result()
        line(name, "".join(f"{size / 1e6:>+7.0f} MB" for size in sizes))
