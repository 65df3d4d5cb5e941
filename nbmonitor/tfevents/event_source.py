"""An event file as batches of records."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from nbmonitor import schema
from nbmonitor.json_values import TooLargeError, to_json
from nbmonitor.media import Encoded
from nbmonitor.records import (
    MAX_CONFIG_BYTES,
    MAX_NAME_LENGTH,
    MAX_SERIES,
    MAX_STEP,
    Entry,
    Media,
    Points,
)
from nbmonitor.redaction import Redactor, without_home
from nbmonitor.store.disk import Handle
from nbmonitor.tfevents import columns, values
from nbmonitor.tfevents.batch import BATCH_BYTES, Batch, Cursor, Purge, Values
from nbmonitor.tfevents.folders import LogFile
from nbmonitor.tfevents.framing import Block, Damage, read_records
from nbmonitor.tfevents.messages import Event, text

# An event of one scalar is shorter, unless its tag is very long.
_SCALAR_BYTES = 256
_MAX_DAMAGES = 1_000
_SAMPLE_BYTES = 4096
# The year 9999. No date can be made of a later time.
_LAST_TIME = 253e9
_POINT = np.dtype(
    [("offset", "i8"), ("series", "i8"), ("step", "i8"), ("value", "f8"), ("time", "f8")]
)
_REFUSED = -1
# The status of the session log that `purge_step` writes.
_START = 1


def event_stamp(path: Path) -> list[Any]:
    """Changes whenever the file does."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


class EventSource:
    """`names` has the run's names of "series", "media" and "results", and gets the new ones."""

    def __init__(self, file: LogFile, cursor: Cursor, names: dict[str, set[str]]) -> None:
        self._file, self._cursor, self._names = file, cursor, names
        self._position = cursor.position
        # A tag's plugin may be named only with its first value.
        self._plugins: dict[str, str] = self._position.setdefault("plugins", {})
        self._redactor = Redactor(cursor.config)
        self._begin_batch()

    def continues(self, stamp: list[Any]) -> bool:
        if "sample" not in self._position:
            return not self._cursor.problems
        size = self._cursor.stamp[0]
        # What has changed without growing was rewritten.
        with contextlib.suppress(OSError), Handle(self._file.path) as handle:
            return bool(stamp[0] > size and self._sample(handle, size) == self._position["sample"])
        return False

    def batches(self) -> Iterator[Batch]:
        size, position = self._cursor.stamp[0], self._position
        try:
            with Handle(self._file.path) as handle:
                for part in read_records(handle, position.setdefault("offset", 0), size):
                    if position.setdefault("damages", 0) >= _MAX_DAMAGES:
                        break
                    self._add_block(part) if isinstance(part, Block) else self._add_damage(part)
                    position["offset"] = part.end
                    if self._batch.size >= BATCH_BYTES:
                        position["sample"] = self._sample(handle, size)
                        yield self._end_batch()
                position["sample"] = self._sample(handle, size)
        except FileNotFoundError:
            pass
        except OSError as error:
            position.pop("sample", None)
            self._report("file", "events", position.get("offset", 0), f"{error.strerror}.")
        yield self._end_batch()

    def _sample(self, handle: Handle, size: int) -> int:
        """A checksum of the file's start, and of the place up to which it has been read."""
        offset = self._position["offset"]
        start = max(offset - _SAMPLE_BYTES, 0)
        # Beyond it too: what passed for damage there may be bytes that had not yet arrived.
        stop = min(offset + _SAMPLE_BYTES, size)
        return zlib.crc32(
            handle.read(0, min(_SAMPLE_BYTES, size)) + handle.read(start, stop - start)
        )

    def _begin_batch(self) -> None:
        self._batch = Batch()
        self._numbers: dict[str, int] = {}
        self._parts: list[np.ndarray[Any, Any]] = []
        self._rows: list[tuple[int, int, int, float, float]] = []
        self._purge_offsets: list[int] = []

    def _end_batch(self) -> Batch:
        batch = self._batch
        points = np.concatenate([*self._parts, np.array(self._rows, _POINT)])
        order = np.lexsort((points["offset"], points["series"]))
        bounds = np.searchsorted(points["series"][order], np.arange(len(self._numbers) + 1))
        steps, numbers, times = (points[key][order] for key in ("step", "value", "time"))
        times[~(np.abs(times) < _LAST_TIME)] = np.nan
        is_purged = np.zeros(len(steps), bool)
        for offset, purge in zip(self._purge_offsets, batch.purges, strict=True):
            is_purged |= (points["offset"][order] < offset) & (steps >= purge.first)
        for name, (a, b) in zip(self._numbers, itertools.pairwise(bounds.tolist()), strict=True):
            if a < b:
                batch.series[name] = found = Values(steps[a:b], numbers[a:b], times[a:b])
                if (purged := is_purged[a:b]).any():
                    batch.series[name] = found.at(~purged)
                    batch.superseded[name] = Points(*found.at(purged)[:2])
        self._begin_batch()
        return batch

    def _add_block(self, block: Block) -> None:
        sizes = np.diff(block.offsets, append=block.end)
        is_left = np.ones(len(sizes), bool)
        if len(short := np.flatnonzero(sizes <= _SCALAR_BYTES)):
            every = len(short) == len(sizes)
            events = block.records if every else [block.records[at] for at in short.tolist()]
            with contextlib.suppress(columns.IrregularEventsError):
                is_left[short] = ~self._add_scalars(events, block.offsets[short])
        for at in np.flatnonzero(is_left).tolist():
            self._add_event(block.records[at], int(block.offsets[at]))
        self._batch.size += int(sizes.sum())
        self._parts.append(np.array(self._rows, _POINT))
        self._rows.clear()

    def _add_scalars(self, events: list[bytes], offsets: Any) -> columns.Mask:
        """Add, all at once, the events that hold one scalar. Returns which those are."""
        tags, tag, steps, times, numbers, is_scalar = columns.simple_values(events)
        others = np.flatnonzero(~is_scalar & (tag != 0))
        for which, first in zip(*np.unique(tag[others], return_index=True), strict=True):
            if text(tags[which]) not in self._plugins:
                with contextlib.suppress(DecodeError):
                    for value in Event.FromString(events[others[first]]).summary.value:
                        self._plugin(value, values.tag_of(value))
        has_scalars = np.array([self._plugins.get(text(each)) == values.SCALARS for each in tags])
        if len(others := others[has_scalars[tag[others]]]):
            chosen = [events[at] for at in others.tolist()]
            numbers[others], is_scalar[others] = columns.tensor_values(chosen)
        is_scalar &= (steps >= -MAX_STEP) & (steps <= MAX_STEP)
        rows = np.flatnonzero(is_scalar)
        series = np.full(len(tags), _REFUSED)
        for which, first in zip(*np.unique(tag[rows], return_index=True), strict=True):
            series[which] = self._number(text(tags[which]), int(offsets[rows[first]]))
        points = np.empty(len(rows), _POINT)
        each_column = (offsets, series[tag], steps, numbers, times)
        for key, column in zip(_POINT.names or (), each_column, strict=True):
            points[key] = column[rows]
        self._parts.append(points)
        return is_scalar

    def _add_event(self, record: bytes, offset: int) -> None:
        try:
            event = Event.FromString(record)
        except DecodeError:
            self._report(offset, "events", offset, "The record is not an event.")
            return
        step, time, mesh = event.step, event.wall_time, {}
        if abs(step) > MAX_STEP:
            self._report(offset, "events", offset, f"The step is beyond the limit of {MAX_STEP:,}.")
            return
        if event.session_log.status == _START:
            self._add_purge(step, offset)
        for value in event.summary.value:
            tag = values.tag_of(value)
            plugin = self._plugin(value, tag)
            try:
                if plugin == values.HPARAMS:
                    self._add_config(values.hyperparameters(value))
                elif plugin == values.MESH:
                    mesh[tag] = value
                else:
                    for name, content in values.contents(value, tag, plugin):
                        self._add_content(name, content, step, time, offset)
            except (ValueError, DecodeError) as error:
                self._refuse(tag, error, step, offset)
        try:
            for name, content in values.meshes(mesh) if mesh else ():
                self._add_content(name, content, step, time, offset)
        except ValueError as error:
            self._refuse(next(iter(mesh)), error, step, offset)

    def _add_purge(self, first: int, offset: int) -> None:
        batch = self._batch
        batch.purges.append(Purge(first, self._file.prefix))
        self._purge_offsets.append(offset)
        batch.hidden += [item for item in batch.media if item.step >= first]
        batch.media = [item for item in batch.media if item.step < first]

    def _add_content(
        self, tag: str, content: float | Encoded, step: int, time: float, offset: int
    ) -> None:
        if not isinstance(content, Encoded):
            self._rows.append((offset, self._number(tag, offset), step, content, time))
        elif self._admits("media", name := self._name(tag), offset):
            time = time if abs(time) < _LAST_TIME else math.nan
            item = Media(name, step, time, *content, own_steps=True)
            self._batch.media.append(self._redactor.record(item))
            self._batch.size += len(content.data)

    def _add_config(self, config: dict[str, Any]) -> None:
        try:
            self._cursor.config = to_json(self._cursor.config | config, MAX_CONFIG_BYTES)
        except TooLargeError:
            raise ValueError(f"The limit of a config is {MAX_CONFIG_BYTES:,} bytes.") from None

    def _add_damage(self, damage: Damage) -> None:
        reason = f"{damage.reason}."
        if damage.end > damage.offset:
            reason += f" Reading goes on at byte {damage.end:,}."
            self._position["damages"] += 1
        self._report(damage.offset, "events", damage.offset, reason)
        if self._position["damages"] == _MAX_DAMAGES:
            reason = f"The rest is not read, after {_MAX_DAMAGES:,} damaged places."
            message = f"{without_home(self._file.path)}, at byte {damage.end:,}: {reason}"
            self._batch.others.append(Entry(0, "gap", {"what": "events", "reason": message}))

    def _plugin(self, value: Any, tag: str) -> str:
        if not (plugin := values.plugin_of(value)):
            return self._plugins.get(tag, "")
        if len(self._plugins) < 4 * MAX_SERIES and len(tag) <= MAX_NAME_LENGTH:
            self._plugins.setdefault(tag, plugin)
        return plugin

    def _name(self, tag: str) -> str:
        name, line = f"{self._file.prefix}{tag}", self._file.line
        return name if line is None else f"{name}/{line}"

    def _number(self, tag: str, offset: int) -> int:
        """Of the tag's series within this batch."""
        name, results = self._name(tag), self._names["results"]
        # A result must not replace a point of the curve that has its name.
        if self._file.has_results and name in self._names["series"] and name not in results:
            name = self._name(f"hparam/{tag}")
        if name not in self._numbers:
            is_new = name not in self._names["series"]
            if not self._admits("series", name, offset):
                return _REFUSED
            if is_new and self._file.has_results:
                results.add(name)
                self._position.setdefault("results", []).append(name)
            if is_new:
                self._describe(schema.own_series(name, None if self._file.line is None else tag))
            self._numbers[name] = len(self._numbers)
        return self._numbers[name]

    def _describe(self, info: schema.SeriesInfo) -> None:
        self._batch.others.append(Entry(0, "series", schema.to_entry([info])))

    def _admits(self, kind: str, name: str, offset: int) -> bool:
        names = self._names[kind]
        if len(name) > MAX_NAME_LENGTH:
            reason = f"Names of over {MAX_NAME_LENGTH:,} characters are left out"
            self._report("long", kind, offset, f"{reason}, such as {name[:40]!r}...")
        elif name not in names and len(names) >= MAX_SERIES:
            reason = f"Names beyond the limit of {MAX_SERIES:,} for {kind} are left out"
            self._report(kind, kind, offset, f"{reason}, such as {name!r}.")
        else:
            names.add(name)
        return name in names

    def _refuse(self, tag: str, error: Exception, step: int, offset: int) -> None:
        name = self._name(tag)[:MAX_NAME_LENGTH]
        reason = f"{name!r} at step {step:,} is left out. {str(error)[:500]}"
        self._report(f"{offset} {name}", name, offset, reason, step)

    def _report(self, key: object, what: str, offset: int, reason: str, step: int = 0) -> None:
        message = f"{without_home(self._file.path)}, at byte {offset:,}: {reason}"
        self._cursor.report(self._batch, key, what, message, step)
