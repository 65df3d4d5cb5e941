"""Logs written with TensorBoard's own classes, and read with its reader."""

import io
from pathlib import Path

from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_ndarray


def framed(*events):
    """The bytes of a file that has these events, or these bytes as its records."""
    writer = RecordWriter(buffer := io.BytesIO())
    for each in events:
        writer.write(each if isinstance(each, bytes) else each.SerializeToString())
    return buffer.getvalue()


def scalar(step, value, tag="a", time=1000.0):
    summary = {"value": [{"tag": tag, "simple_value": value}]}
    return Event(step=step, wall_time=time, summary=summary)


def event(summary, step=0):
    return Event(step=step, wall_time=1000.0, summary=summary)


def event_file(folder="logs", number=1):
    Path(folder).mkdir(parents=True, exist_ok=True)
    return Path(folder, f"events.out.tfevents.{number}.host")


def append(data, folder="logs", number=1):
    with (path := event_file(folder, number)).open("ab") as file:
        file.write(data)
    return path


def reference(folder="logs"):
    """By tag, each (step, time, array) that TensorBoard reads."""
    events = plugin_event_accumulator.EventAccumulator(
        str(folder), size_guidance={"tensors": 0}, purge_orphaned_data=False
    ).Reload()
    return {
        tag: [(e.step, e.wall_time, make_ndarray(e.tensor_proto)) for e in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def points(run, name="a", superseded=False):
    pairs = run.series(name, superseded=superseded).items()
    return sorted(pairs) if superseded else dict(pairs)
