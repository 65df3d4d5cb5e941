"""The cost of large things: long runs, oversized values, and the most series."""

import contextlib
import tempfile
import threading
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch

import nbmonitor
from benchmarks.overhead.report import line, spread
from nbmonitor.cli import main

Work = dict[str, Callable[[], object]]

# The series that the monitor adds must fit under the limit of 2,000 too.
_LOGGED_SERIES = 1_950
# Just over the 1,024 rows of a chunk, so that the costly start of a new one counts.
_WRITER_STEPS, _STEP_SECONDS = 1_030, 0.1


def sizes(rounds: int) -> None:
    """Ten times the run, or the value (target: linear at most); CPU time"""
    cases = [
        (_long_run, "steps", 100_000),
        (_many_passes, "passes", 100),
        (_many_tensors, "tensors", 200),
        (_oversized, "images", 4),
    ]
    for case, unit, small in cases:
        for size in (small, 10 * small):
            with tempfile.TemporaryDirectory() as folder, case(Path(folder), size) as works:
                for name, work in works.items():
                    peak = _peak_bytes(work)
                    costs = [_seconds(work) for _ in range(min(rounds, 5))]
                    cells = spread(costs, "ms", 1e3), f"{peak / 1e6:.1f} MB at the peak"
                    line(f"{name}, {size:,} {unit}", *cells)


def writer(rounds: int) -> None:
    """The writer's thread, with the most series at each of ten steps a second (target: 10%)"""
    line(f"{_LOGGED_SERIES:,} logged series", f"{_writer_share(_LOGGED_SERIES):.1%} of a core")


def _seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def _peak_bytes(work: Callable[[], object]) -> int:
    work()  # For its imports.
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _watch(folder: Path, config: object = None) -> nbmonitor.Monitor:
    model, path = torch.nn.Linear(2, 2), folder / "run.h5"
    return nbmonitor.watch(model, path=path, config=config, tensors=(), show=False)


@contextlib.contextmanager
def _long_run(folder: Path, steps: int) -> Iterator[Work]:
    with _watch(folder) as monitor:
        for _ in range(steps):
            monitor.step(1.0)
    yield {"to_pandas": monitor.run.to_pandas}


@contextlib.contextmanager
def _many_passes(folder: Path, passes: int) -> Iterator[Work]:
    outputs, targets = torch.randn(64, 100), torch.randint(100, (64,))
    with _watch(folder) as monitor:
        for _ in range(passes):
            monitor.step(1.0)
            with monitor.validation():
                monitor.observe(1.0, outputs=outputs, targets=targets)
    run = monitor.run
    yield {"confusion_matrix": run.confusion_matrix, "to_html": lambda: run.to_html(folder / "p")}


@contextlib.contextmanager
def _many_tensors(folder: Path, count: int) -> Iterator[Work]:
    model, path = torch.nn.ParameterList(torch.randn(4) for _ in range(count)), folder / "run.h5"
    with nbmonitor.watch(model, path=path, tensors=["parameters"], show=False) as monitor:
        monitor.step(1.0)
    arguments = ["export", str(path), "--kind", "parameters", "-o", str(folder / "out.csv")]
    yield {"export": lambda: main(arguments)}


@contextlib.contextmanager
def _oversized(folder: Path, images: int) -> Iterator[Work]:
    value = {"images": torch.randn(images, 3, 224, 224)}

    def refuse_config() -> None:
        with contextlib.suppress(ValueError):
            _watch(folder / "refused", value)

    with _watch(folder) as monitor, warnings.catch_warnings():
        warnings.simplefilter("ignore", nbmonitor.MonitorWarning)
        monitor.step(1.0)
        yield {
            "refusing config": refuse_config,
            "refusing metadata": lambda: monitor.step(1.0, metadata=value),
        }


def _writer_share(count: int) -> float:
    """The CPU time of the writer's thread over the time that passed, once the series exist."""
    values = {f"unit/{number}": 1.0 for number in range(count)}
    with tempfile.TemporaryDirectory() as folder, _watch(Path(folder)) as monitor:
        (thread,) = (each for each in threading.enumerate() if each.name == "nbmonitor-writer")

        def spent() -> float:
            (own,) = (each for each in psutil.Process().threads() if each.id == thread.native_id)
            return float(own.user_time + own.system_time)

        monitor.log(values)
        monitor.step(1.0)
        monitor.flush()
        before, began = spent(), time.monotonic()
        for step in range(1, _WRITER_STEPS + 1):
            monitor.log(values)
            monitor.step(1.0)
            time.sleep(max(began + step * _STEP_SECONDS - time.monotonic(), 0))
        monitor.flush()
        return (spent() - before) / (time.monotonic() - began)
