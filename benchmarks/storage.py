"""Measure run files: flushes, sizes, reads, memory, and what a kill loses.

Milliseconds are the median CPU time of all threads, with the file in the page cache.

Usage: python benchmarks/storage.py [--folder DIR] [--quick]
"""

import argparse
import multiprocessing
import platform
import statistics
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import psutil

import nbmonitor
from nbmonitor.records import Clock, Entry, Points, Scalars, TensorStats
from nbmonitor.schema import STATISTICS
from nbmonitor.store.reader import RunReader
from nbmonitor.store.writer import open_writer

BINS = 64
RANDOM = np.random.default_rng(0)


def new_writer(path):
    return open_writer(path, mode="create", resume=None, run_id=None, shapes={}, fingerprint=str)


def write_steps(writer, first, count, series):
    steps = np.arange(first, first + count)
    values = {f"series/{index}": Points(steps, RANDOM.random(count)) for index in range(series)}
    writer.write(Scalars(values))
    writer.write(Clock(steps, time.time() + steps / 100, steps // 1000))


def milliseconds(action, repeats=7):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        action()
        times.append(time.process_time() - start)
    return f"{statistics.median(times) * 1000:.2f} ms"


def flushes(folder, series):
    writer = new_writer(folder / f"flush-{series}.h5")
    firsts = iter(range(1, 1_000_000, 100))

    def flush():
        write_steps(writer, next(firsts), 100, series)
        writer.flush()

    flush()
    yield f"Flush {series} series", milliseconds(flush, 50)
    writer.close()


def scalars(folder, steps):
    path, series, block = folder / "scalars.h5", 10, 1000
    writer = new_writer(path)
    for first in range(1, steps, block):
        write_steps(writer, first, block, series)
        writer.flush()
    writer.close()
    per_point = (path.stat().st_size / steps - 24) / series
    yield "Bytes per scalar, beside 24 per step for the clock", f"{per_point:.2f}"
    reader = RunReader(path)
    yield f"Read {steps:,} points", milliseconds(lambda: reader.series("series/3"))
    yield (
        f"Open, and read {steps // 10:,} of them",
        milliseconds(lambda: RunReader(path).series("series/3", first=1, last=steps // 10)),
    )
    yield "Read the last 100", milliseconds(lambda: reader.series("series/3", first=steps - 99))
    yield "Look for a new commit", milliseconds(reader.revision)


def batches(folder, steps):
    writer = new_writer(folder / "batches.h5")
    for step in range(1, steps + 1):
        writer.write(Entry(step, "batch", {"metadata": [[step, step + 1]]}))
    writer.close()
    reader, middle = RunReader(writer.path), steps // 2
    yield (
        f"Find one step's metadata among {steps:,}",
        milliseconds(lambda: reader.entries("batch", first=middle, last=middle)),
    )


def tensors(folder, count, samples):
    writer = new_writer(folder / "tensors.h5")
    names = tuple(f"layers.{index}.weight" for index in range(count))
    bell = np.exp(-(np.linspace(-4, 4, BINS) ** 2) / 2)
    steps = iter(range(10, 10 * samples + 1, 10))
    counts = RANDOM.poisson(bell / bell.sum() * 100_000, (count, BINS))

    def flush():
        values = RANDOM.random((count, len(STATISTICS["gradients"])))
        writer.write(TensorStats(next(steps), "gradients", names, values, counts))
        writer.flush()

    yield f"Flush {count:,} tensors", milliseconds(flush, samples)
    writer.close()
    size = writer.path.stat().st_size
    yield f"{count:,} tensors x {samples:,} samples", f"{size / 1e6:.0f} MB"
    reader, name = RunReader(writer.path), names[count // 2]
    yield (
        "Read one tensor's statistics",
        milliseconds(lambda: reader.tensor_stats("gradients", name)),
    )
    yield "Read one tensor's histograms", milliseconds(lambda: reader.histograms("gradients", name))
    yield "Read one sample of every tensor", milliseconds(lambda: reader.samples("gradients", [10]))


def watch(path):
    import torch

    return nbmonitor.watch(torch.nn.Linear(2, 2), path=path, tensors=(), show=False)


def recorder_memory(folder, steps):
    with watch(folder / "memory.h5") as monitor:
        for step in range(1, steps + 1):
            monitor.step(1 / step)
            if step in (steps // 10, steps):
                monitor.flush()
                megabytes = psutil.Process().memory_info().rss / 1e6
                yield f"Memory of a watched loop at {step:,} steps", f"{megabytes:.1f} MB"


def train_for_ever(path, started):
    """Never sleeps, which is the hardest case for a thread that needs the GIL to commit."""
    monitor = watch(path)
    started.set()
    while True:
        sum(range(50_000))
        monitor.step(1.0)


def kills(folder, count):
    context, losses = multiprocessing.get_context("spawn"), []
    for index in range(count):
        path, started = folder / f"killed-{index}.h5", context.Event()
        child = context.Process(target=train_for_ever, args=(path, started))
        child.start()
        started.wait()
        time.sleep(3 + index / count)
        child.kill()
        killed = time.time()
        child.join()
        losses.append(killed - RunReader(path).clock().times[-1])
    yield f"Training lost to a kill, the most of {count}", f"{max(losses):.2f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="a folder on the disk to measure (default: temporary)")
    parser.add_argument("--quick", action="store_true", help="a tenth of the sizes")
    arguments = parser.parse_args()
    scale = 10 if arguments.quick else 1
    print(f"{platform.platform()}, Python {platform.python_version()}, h5py {h5py.__version__}")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        for measurements in (
            flushes(folder, 10),
            flushes(folder, 100),
            scalars(folder, 1_000_000 // scale),
            batches(folder, 100_000 // scale),
            tensors(folder, 1000, 2000 // scale),
            recorder_memory(folder, 1_000_000 // scale),
            kills(folder, 10 // scale),
        ):
            for what, value in measurements:
                print(f"{what:<55}{value:>12}", flush=True)


if __name__ == "__main__":
    main()
