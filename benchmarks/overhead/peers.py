"""Writing and reading, beside TensorBoard and W&B."""

import contextlib
import functools
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

import nbmonitor
from benchmarks.overhead import models, tools
from benchmarks.overhead.report import line, spread, times_less


def _cpu_seconds() -> float:
    """Of every thread, and of child processes such as W&B's service."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


class _Plan(NamedTuple):
    """A block is some slices of watched steps, each followed by steps of an unwatched twin."""

    build: Callable[[], models.Work]
    histograms: bool
    slices: int
    watched: int
    unwatched: int


def _block(
    plan: _Plan, work: models.Work, twin: models.Work, tool: tools.Calls, steps: Iterator[int]
) -> tuple[float, float, float]:
    """The seconds of a bare step, and the wall and CPU seconds that the tool adds to one.

    A shared machine's speed drifts within a second, so the twin runs in between. Only its own
    thread's time is taken off: whatever the tool does meanwhile in the background still counts.
    """
    record, flush = tool
    cpu, wall, bare = _cpu_seconds(), time.perf_counter(), 0.0
    for _ in range(plan.slices):
        for step in itertools.islice(steps, plan.watched):
            record(step, work.update()[0])
        began = time.thread_time()
        for _ in range(plan.unwatched):
            twin.update()
        bare += time.thread_time() - began
    flush()
    wall, cpu = time.perf_counter() - wall, _cpu_seconds() - cpu
    training, count = bare * (1 + plan.watched / plan.unwatched), plan.slices * plan.watched
    return (
        bare / (plan.slices * plan.unwatched),
        (wall - training) / count,
        (cpu - training) / count,
    )


def _compare(plan: _Plan, rounds: int) -> None:
    names, found = list(tools.TOOLS), defaultdict(list)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        blocks, twin = {}, plan.build()
        for name, tool in tools.TOOLS.items():
            work = plan.build()
            calls = stack.enter_context(tool(work, folder, plan.histograms))
            blocks[name] = functools.partial(_block, plan, work, twin, calls, itertools.count())
            blocks[name]()
        for turn in range(rounds):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                found[name].append(blocks[name]())
    unit, scale = ("ms", 1e3) if plan.histograms else ("µs", 1e6)
    bare, wall, cpu = ({name: [row[i] for row in found[name]] for name in names} for i in range(3))
    line("an unwatched step", spread(bare["nothing"], unit, scale))
    line("added to it by", "wall time", "CPU time")
    for name in names:
        line(name, spread(wall[name], unit, scale), spread(cpu[name], unit, scale))
    ratios = [
        times_less(
            times["nbmonitor"], min(times["TensorBoard"], times["W&B"], key=statistics.median)
        )
        for times in (wall, cpu)
    ]
    line("less than the faster peer", *ratios)


def scalars(rounds: int) -> None:
    """Loss and learning rate at every step of a tiny model (target: 12x less)"""
    _compare(_Plan(models.tiny, histograms=False, slices=40, watched=200, unwatched=50), rounds)


def histograms(rounds: int) -> None:
    """Histograms of 6.3M parameters and their gradients at every step (target: 25x less)"""
    build = functools.partial(models.transformer, 1, 4)
    _compare(_Plan(build, histograms=True, slices=1, watched=4, unwatched=4), rounds)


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
