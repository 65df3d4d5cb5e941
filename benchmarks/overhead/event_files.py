"""Opening TensorBoard's logs, beside TensorBoard's own reader."""

import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import nbmonitor
from benchmarks.overhead.report import line, spread, times_less

_SERIES, _STEPS = 10, 100_000


def event_files(rounds: int) -> None:
    """Open a million scalars in an event file, and read every series (target: 5x, then 100x)"""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def ours(logs: Path) -> int:
        run = nbmonitor.open_run(logs)
        return sum(len(run.series(name)) for name in run.names)

    def theirs(logs: Path) -> int:
        events = EventAccumulator(str(logs), size_guidance={"scalars": 0}).Reload()
        return sum(len(events.Scalars(tag)) for tag in events.Tags()["scalars"])

    readers = {"TensorBoard": theirs, "nbmonitor, first time": ours, "nbmonitor, again": ours}
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write(folder / "logs", _STEPS)
        _write(folder / "warm-up", 1)
        for number in range(min(rounds, 3)):
            with mock.patch("platformdirs.user_cache_path", return_value=folder / str(number)):
                # Imports are not counted, on either side.
                assert ours(folder / "warm-up") == theirs(folder / "warm-up") == _SERIES
                for label, read in readers.items():
                    began = time.perf_counter()
                    assert read(folder / "logs") == _SERIES * _STEPS
                    seconds[label].append(time.perf_counter() - began)
    for label, values in seconds.items():
        ratio = "" if label == "TensorBoard" else times_less(values, seconds["TensorBoard"])
        line(label, spread(values, "ms", 1e3), ratio)


def _write(folder: Path, steps: int) -> None:
    """The records of `add_scalar`, without its thread, which would take minutes."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    folder.mkdir()
    writer = RecordWriter(str(folder / "events.out.tfevents.1.host"))
    writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
    for step in range(steps):
        for series in range(_SERIES):
            event = Event(wall_time=time.time(), step=step)
            event.summary.value.add(tag=f"train/metric_{series}", simple_value=1 / (step + 1))
            writer.write(event.SerializeToString())
    writer.close()
