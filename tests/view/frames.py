"""Reads frames as the browser does, and makes records whose values numpy can check."""

import base64
import json
import re
import zlib

import numpy as np

from nbmonitor.media import capture
from nbmonitor.records import Clock, Entry, LayerNorms, Media, Points, Scalars, TensorStats
from nbmonitor.schema import STATISTICS, logged_series, to_entry
from nbmonitor.store.reader import RunReader
from tests.store.helpers import writer_at


def unpack(frame):
    """A frame's data and arrays."""
    frame = bytes(frame)
    start = 4 + int.from_bytes(frame[:4], "little")
    header = json.loads(frame[4:start])
    arrays = {
        name: np.frombuffer(frame, dtype, length, start + offset)
        for name, (dtype, offset, length) in header["arrays"].items()
    }
    return header["data"], arrays


def unpack_table(frame):
    """Each series of a table as {step: value}."""
    data, arrays = unpack(frame)
    steps, values = (np.split(arrays[key], arrays["ends"][:-1]) for key in ("steps", "values"))
    pairs = zip(data["names"], steps, values, strict=False)
    return {name: dict(zip(at.tolist(), got.tolist(), strict=True)) for name, at, got in pairs}


def unpack_page(html):
    """The data and frames inside a saved copy."""
    return unpack(zlib.decompress(base64.b64decode(re.search(r'"([^"]+)"\);\n</script>', html)[1])))


def shown_series(frames):
    """What a view holds, given the latest base and tail."""
    table = unpack_table(frames["base"])
    for name, points in unpack_table(frames["tail"]).items():
        table[name] = table.get(name, {}) | points
    return table


def scalars(steps, **series):
    steps = np.asarray(steps, np.int64)
    return Scalars({name: Points(steps, np.array(got, float)) for name, got in series.items()})


def describe(*series):
    return Entry(0, "series", to_entry(series))


def described(records):
    """The records as a monitor gives them: each series is described before its first point."""
    known = set()
    for record in records:
        if isinstance(record, Scalars) and (new := [n for n in record.series if n not in known]):
            known.update(new)
            yield describe(*map(logged_series, new))
        yield record


def clock(steps, epoch_length=100):
    """A step takes half a second."""
    steps = np.asarray(steps, np.int64)
    return Clock(steps, 1e9 + steps / 2, (steps - 1) // epoch_length)


def tensor_stats(step, kind, tensors, bins=16, **extra):
    """The record of `tensors`, which maps names to arrays. `extra` gives a kind's own columns."""
    rows, counts = [], []
    for position, values in enumerate(tensors.values()):
        finite = values[np.isfinite(values)]
        row = {"count": values.size, "non_finite": values.size - finite.size}
        if finite.size:
            row |= {"mean": finite.mean(), "std": finite.std(), "mean_abs": np.abs(finite).mean()}
            row |= {"min": finite.min(), "max": finite.max(), "l2": np.linalg.norm(finite)}
            row |= {"zero_fraction": (finite == 0).mean()}
        row |= {name: column[position] for name, column in extra.items()}
        rows.append([row.get(name, np.nan) for name in STATISTICS[kind]])
        counts.append(np.histogram(finite, bins)[0] if bins else np.empty(0, np.int64))
    return TensorStats(step, kind, tuple(tensors), np.array(rows, float), np.array(counts))


def write_run(path, records):
    writer = writer_at(path)
    for record in records:
        writer.write(record)
    writer.close()
    return RunReader(path)


def layer_norms(steps, names, values):
    return LayerNorms(np.asarray(steps, np.int64), tuple(names), np.asarray(values, np.float32))


def incident(step, kind="gradient_spike", subject=None, evidence=(), **fields):
    data = {"step": step, "kind": kind, "subject": subject, "message": f"Trouble at {step}."}
    return Entry(step, "incident", data | fields | {"evidence": dict(evidence)})


def unpack_norms(*frames):
    """The names, first steps, last steps and norms of a base and its tail."""
    names, parts = [], []
    for data, arrays in map(unpack, frames):
        names += data["names"]
        values = arrays.get("values")
        if values is None:
            codes = arrays["high_bytes"].astype(np.uint32) << 8 | arrays["low_bytes"]
            values = np.where(codes > 0xFFF0, codes - 65_536.0, (codes << 15).view(np.float32))
        parts.append((arrays["firsts"], arrays["lasts"], values.reshape(-1, len(names))))
    firsts, lasts, values = zip(*parts, strict=True)
    wide = [np.pad(v, [(0, 0), (0, len(names) - v.shape[1])], constant_values=-3) for v in values]
    return names, *(np.concatenate(each).astype(int) for each in (firsts, lasts)), np.vstack(wide)


def own(name, steps, values, times=None):
    """A series at its own steps."""
    points = Points(np.array(steps, np.int64), np.array(values, float))
    return Scalars({name: points}, {name: np.array(times or [1e9] * len(steps), float)})


def logged(name, step, value, time=1e9, own_steps=False):
    return Media(name, step, time, *capture(value).encode(), own_steps)


def shown_media(frames):
    """What a view holds, as {name: {step: (about, bytes)}}, given its latest frames."""
    previews = {}
    for abouts, arrays in (unpack(frames[name]) for name in frames if name.startswith("shelf")):
        previews |= {int(key): (about, arrays[key].tobytes()) for key, about in abouts.items()}
    return {
        track["name"]: {step: previews[key] for step, _, key in track["items"]}
        for track in unpack(frames["media"])[0]
    }


def shown_passes(frames):
    """The parts that a view with these frames has, by topic, phase and head, and then by step."""
    parts = {}
    for name in frames:
        if name.startswith("passes_"):
            parts |= unpack(frames[name])[1]
    return {
        (track["topic"], track["phase"], track["head"]): {
            step: json.loads(parts[str(key)].tobytes()) for step, key in track["parts"]
        }
        for track in unpack(frames["passes"])[0]
    }
