"""Real run files with known numbers, written without training."""

from pathlib import Path

import numpy as np

from nbmonitor.records import NO_EPOCH, Clock, Points, Scalars, TensorStats
from nbmonitor.schema import STATISTICS
from tests.store.helpers import status, writer_at


def points(values, steps=None):
    steps = np.arange(1, len(values) + 1) if steps is None else steps
    return Points(np.asarray(steps, np.int64), np.asarray(values, np.float64))


def clock(first, last):
    steps = np.arange(first, last + 1)
    return Clock(steps, 1.7e9 + steps / 100, np.full(len(steps), NO_EPOCH))


def sample(step, name, values, *, kind="parameters", bins=8):
    """One tensor's record, with the range and the histogram of `values`."""
    known = {"count": len(values), "min": min(values), "max": max(values), "log_ratio": -3}
    row = [known.get(statistic, 0) for statistic in STATISTICS[kind]]
    counts = np.histogram(values, bins)[0] if bins else []
    return TensorStats(step, kind, (name,), np.array([row], float), np.array([counts], np.int64))


def start_run(path="run.h5"):
    writer = writer_at(Path(path).absolute(), "create")
    writer.start(lambda: None)
    return writer


def write_run(series, *records, path="run.h5"):
    """A finished run of the `series` (points by name), and further records."""
    last = max((int(recorded.steps[-1]) for recorded in series.values()), default=1)
    writer = start_run(path)
    for record in (clock(1, last), Scalars(series), *records):
        writer.write(record)
    writer.write(status(last))
    writer.close()
    return writer.path
