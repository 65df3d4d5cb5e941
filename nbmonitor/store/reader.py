"""The lazy reader of a run file, which may still be being written."""

import contextlib
import copy
import errno
import functools
import json
import math
import os
import re
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

import numpy as np
import psutil

from nbmonitor import schema
from nbmonitor.errors import RunFileError, unknown_name
from nbmonitor.records import (
    Clock,
    Entry,
    Finding,
    Floats,
    Ints,
    LayerNorms,
    Media,
    Points,
    Status,
    TensorStats,
    Topic,
)
from nbmonitor.schema import KINDS, Kind, SeriesInfo
from nbmonitor.store import layout, locks, mirror, promises, snapshot
from nbmonitor.store.changes import SeriesChange, SeriesCursor, own_times, read_change
from nbmonitor.store.disk import open_file
from nbmonitor.store.layout import EntryLine, Section
from nbmonitor.store.media import MediaIndex, MediaTables
from nbmonitor.store.modes import Shapes, differences_from
from nbmonitor.store.names import confined, location_hint
from nbmonitor.store.tables import File
from nbmonitor.store.tensors import Histograms
from nbmonitor.text import run_name

__all__ = [
    "Histograms",
    "MediaIndex",
    "PassLabel",
    "RunReader",
    "SeriesChange",
    "SeriesCursor",
]

T = TypeVar("T")
Part = TypeVar("Part")

_SAMPLES_PER_PART = 512
_SERIES_PER_PART = 128
# Rows of statistics in memory at once, about 20 MB.
_ROWS_PER_PART = 200_000
# A pass's entry says whose it is within this many bytes, ahead of these keys.
_LABEL_BYTES = 256
_CONTENT_START = re.compile(rb',"(?:task|class_names|counts)":')


class PassLabel(NamedTuple):
    """Whose a "confusion" or an "evaluation" entry is, and its row among those of its topic."""

    topic: Topic
    step: int
    phase: str | None
    head: str | None
    row: int


class RunReader:
    """Each call sees the latest commit, whole, and leaves nothing open.

    With `superseded=True` a method gives only the rows that were superseded, in which a step may
    repeat. An unknown series, kind or tensor raises `KeyError`. No link may lead out of `within`.
    """

    def __init__(self, path: str | os.PathLike[str], within: Path | None = None) -> None:
        self.path = Path(os.path.abspath(Path(path).expanduser()))
        self.name = run_name(self.path)
        self._file, self._within = confined(path, within), within
        self._source = mirror.newest_copy(self._file)
        self._identity = self._with_source(snapshot.identify_file)
        self.run_id = self._identity.run_id

    def reopened(self) -> "RunReader":
        """The run that is at this path now."""
        reader = type(self)(self.path, self._within)
        reader.name = self.name
        return reader

    def at_once(self, action: Callable[["RunReader"], T]) -> T:
        """`action` on a reader of one commit, which opens the file once. It may be run again."""
        return self._read(lambda file: action(self._held_at(file)))

    def shapes_match(self, shapes: Shapes) -> bool:
        """Whether the run was recorded from a model with these parameters."""
        return not self._read(lambda file: differences_from(file, shapes, None))

    def revision(self) -> object:
        """A value that changes with each commit, and when the writer or the file goes away."""
        try:
            with self._with_source(open_file) as handle:
                stat = handle.stat()
                number = handle.read(self._identity.revision_offset, snapshot.REVISION_SIZE)
                return stat.st_ino, stat.st_size, number, locks.is_held(handle, locks.WRITER)
        except (OSError, RunFileError):
            return None

    def status(self) -> Status:
        # The writer commits its last status before it unlocks, and locks before it commits its
        # first. So the run was killed only if it says "running" between two looks at a free lock.
        with self._with_source(open_file) as handle:
            was_live = locks.is_held(handle, locks.WRITER)
        entry = self.latest("status")
        status: Status = entry.data.get("status", "running") if entry else "running"
        if status not in get_args(Status):
            raise RunFileError(f"{self.path} is damaged: its status is {status!r}.")
        return "killed" if status == "running" and not (was_live or self._has_writer()) else status

    def last_loop_step(self) -> int:
        return self._read(lambda file: Section(file).last_step())

    def last_step(self) -> int:
        """The loop's, or in a run without one the highest of the user's own."""

        def highest_own(file: File) -> int:
            run, media = Section(file), MediaTables(file)
            ends = [run.times(name).last()["step"] for name in run.series_names()]
            if not any(map(len, ends)):
                ends = [each.steps[-1:] for each in media.index(0, superseded=False).values()]
            return max((int(end[0]) for end in ends if len(end)), default=0)

        return self._read(lambda file: Section(file).last_step() or highest_own(file))

    def series_names(self) -> list[str]:
        return self._read(lambda file: Section(file).series_names())

    def schema(self) -> dict[str, SeriesInfo]:
        """What each series is, in the order of `series_names`."""
        # Names first: a series is never committed before its description.
        return schema.completed(self.series_names(), self.stored_schema())

    def stored_schema(self) -> dict[str, SeriesInfo]:
        """The descriptions in the file, those of series that have no point yet included."""
        stored: dict[str, SeriesInfo] = {}
        for entry in self.entries("series"):
            stored |= schema.from_entry(entry.data)
        return stored

    def series(
        self,
        name: str,
        *,
        first: int | None = None,
        last: int | None = None,
        superseded: bool = False,
    ) -> Points:
        """The points from step `first` to step `last`, inclusive."""
        first, last = _whole_steps(first, last)

        def read(file: File) -> Points | None:
            table = Section(file).series(name)
            if not table.exists:
                return None
            if superseded:
                sections = layout.superseded_sections(file)
                rows = np.concatenate([section.series(name).read() for section in sections])
                rows = rows[rows["step"] >= first] if first is not None else rows
                rows = rows[rows["step"] <= last] if last is not None else rows
            else:
                rows = table.read(table.between(first, last))
            return Points(rows["step"].copy(), rows["value"].copy())

        points = self._read(read) if isinstance(name, str) else None
        if points is None:
            raise KeyError(unknown_name("series", name, self.series_names()))
        return points

    def times(self, name: str, steps: Ints) -> Floats | None:
        """When these steps of a series were logged, as in `Scalars.times`. None for the loop's."""
        return self._read(lambda file: own_times(file, name, steps))

    def changes(
        self, cursors: Mapping[str, SeriesCursor], among: Sequence[str] | None = None
    ) -> Iterator[SeriesChange]:
        """The series that have changed since their `cursors`, which hold until the next resume."""
        names = list(self.series_names() if among is None else among)[::-1]

        def read(file: File) -> tuple[int, list[SeriesChange]]:
            count, rows, found = 0, 0, []
            while count < min(len(names), _SERIES_PER_PART) and rows < _ROWS_PER_PART:
                count += 1
                if change := read_change(file, names[-count], cursors.get(names[-count])):
                    found.append(change)
                    rows += len(change.points.steps)
            return count, found

        while names:
            count, found = self._read(read)
            del names[-count:]
            yield from found

    def media_names(self) -> list[str]:
        return sorted(self._read(lambda file: MediaTables(file).names))

    def media_count(self) -> int:
        """How many items have been written, which is the row of the next."""
        return self._read(lambda file: len(MediaTables(file)))

    def media_index(self, first_row: int = 0, *, superseded: bool = False) -> dict[str, MediaIndex]:
        """By name, where the items are that were written from `first_row` on, in step order."""
        return self._read(lambda file: MediaTables(file).index(first_row, superseded=superseded))

    def media(self, rows: Iterable[int]) -> list[Media]:
        """The items at these rows of a `MediaIndex`."""
        return self._read_parts([int(row) for row in rows], lambda file: MediaTables(file).item)

    def config(self) -> dict[str, Any]:
        """The last config that a session had, with the settings that were logged."""
        # A session that continues or evaluates the run need not repeat the config.
        given = [
            entry.data["config"] for entry in self.entries("session") if entry.data.get("config")
        ]
        config = dict(given[-1]) if given else {}
        for entry in self.entries("config"):
            config.update(entry.data.get("config") or {})
        return config

    def clock(self, *, first: int | None = None, last: int | None = None) -> Clock:
        first, last = _whole_steps(first, last)

        def read(file: File) -> Clock:
            table = Section(file).clock()
            rows = table.read(table.between(first, last))
            return Clock(rows["step"].copy(), rows["time"].copy(), rows["epoch"].copy())

        return self._read(read)

    def tensor_names(self, kind: Kind) -> list[str]:
        """In the order of their first appearance."""
        _check_kind(kind)
        return list(self._read(lambda file: Section(file).tensors(kind).names))

    def tensor_steps(self, kind: Kind) -> Ints:
        _check_kind(kind)
        return self._read(lambda file: Section(file).tensors(kind).steps.read())

    def samples(
        self, kind: Kind, steps: Iterable[int], *, histograms: bool = True
    ) -> list[TensorStats]:
        """All tensors at those of `steps` that were sampled.

        A step has one record, unless its tensors differ in their number of bins.
        """
        _check_kind(kind)

        def reader(file: File) -> Callable[[int], list[TensorStats]]:
            tables = Section(file).tensors(kind)
            rows = {step: row for row, step in enumerate(tables.steps.read().tolist())}
            return lambda step: (
                tables.sample(rows[step], histograms=histograms) if step in rows else []
            )

        parts = self._read_parts([int(step) for step in steps], reader)
        return [record for part in parts for record in part]

    def tensor_stats(
        self, kind: Kind, name: str, *, superseded: bool = False
    ) -> tuple[Ints, Floats]:
        """The steps at which the tensor was sampled, and a row of `STATISTICS[kind]` for each."""
        self._check_tensor(kind, name)
        return self._tensor_stats(kind, [name], superseded)[0]

    def each_tensor_stats(
        self, kind: Kind, names: Sequence[str], *, superseded: bool = False
    ) -> Iterator[tuple[Ints, Floats]]:
        """`tensor_stats` of each of `names`, many to a read. An unknown one has no rows."""
        _check_kind(kind)
        samples = sum(self._read_sections(superseded, lambda at: len(at.tensors(kind).steps)))
        count = max(_ROWS_PER_PART // max(samples, 1), 1)
        for start in range(0, len(names), count):
            yield from self._tensor_stats(kind, names[start : start + count], superseded)

    def histograms(self, kind: Kind, name: str, *, superseded: bool = False) -> Histograms:
        self._check_tensor(kind, name)
        if superseded:
            return Histograms.join(
                self._read_sections(True, lambda at: at.tensors(kind).histograms(name, None, None))
            )
        starts = self.tensor_steps(kind)[_SAMPLES_PER_PART::_SAMPLES_PER_PART].tolist()
        spans = list(zip([None, *starts], [*(step - 1 for step in starts), None], strict=True))

        def reader(file: File) -> Callable[[tuple[int | None, int | None]], Histograms]:
            tables = Section(file).tensors(kind)
            return lambda span: tables.histograms(name, *span)

        return Histograms.join(self._read_parts(spans, reader))

    def layer_names(self) -> list[str]:
        """The parameters that have a column of layer norms, in the order of their appearance."""
        return list(self._read(lambda file: Section(file).layer_norms().names))

    def layer_norms(
        self, first: int | None = None, last: int | None = None, *, superseded: bool = False
    ) -> Iterator[LayerNorms]:
        """From step `first` to step `last`, in blocks of about 4 MB that are each a read.

        A block has every name so far, with `UNMEASURED` at the steps that lacked one.
        """
        first, last = _whole_steps(first, last)

        def read(section: int | None, start: int | None, file: File) -> LayerNorms | None:
            return Section(file, section).layer_norms().block(start, last)

        for section in range(1, len(self.resumes()) + 1) if superseded else [None]:
            start = first
            while block := self._read(functools.partial(read, section, start)):
                yield block
                start = int(block.steps[-1]) + 1

    def entries(
        self,
        topic: Topic,
        *,
        first: int | None = None,
        last: int | None = None,
        superseded: bool = False,
    ) -> list[Entry]:
        lines = self._lines(layout.escape(topic), *_whole_steps(first, last), superseded)
        return [Entry(line.step, topic, self._decode(line)) for line in lines]

    def entry_steps(self, topic: Topic) -> Ints:
        """The step of each of a topic's entries, without reading the entries."""
        return self._read(lambda file: Section(file).entries(layout.escape(topic)).steps())

    def latest(self, topic: Topic) -> Entry | None:
        line = self._read(lambda file: Section(file).entries(layout.escape(topic)).latest())
        return None if line is None else Entry(line.step, topic, self._decode(line))

    def pass_labels(self, topic: Topic, *, first: int | None = None) -> list[PassLabel]:
        """Of each of a topic's entries from step `first` on, without reading their content."""

        def read(file: File) -> list[PassLabel]:
            tables, labels = Section(file).entries(topic), []
            for row, line in tables.beginnings(first, _LABEL_BYTES):
                content = _CONTENT_START.search(line.text)
                data = json.loads(line.text[: content.start()] + b"}") if content else {}
                if not data.keys() >= {"phase", "head"}:
                    data = self._decode(tables.line(row))
                labels.append(PassLabel(topic, line.step, data.get("phase"), data.get("head"), row))
            return labels

        return self._read(read)

    def pass_entries(self, labels: Sequence[PassLabel]) -> list[Entry]:
        """The entries with these labels, but for any that a resume has moved meanwhile."""

        def read(file: File) -> list[Entry]:
            topics = {topic: Section(file).entries(topic) for topic in {at.topic for at in labels}}
            entries = []
            for topic, step, phase, head, row in labels:
                if row < len(topics[topic]):
                    data = self._decode(line := topics[topic].line(row))
                    if (line.step, data.get("phase"), data.get("head")) == (step, phase, head):
                        entries.append(Entry(step, topic, data))
            return entries

        return self._read(read)

    def findings(self, *, superseded: bool = False) -> list[Finding]:
        """In the order in which they were made."""
        blank = {"rule": "", "severity": "note", "subject": None, "message": "", "advice": ""}
        found = []
        for line in self._lines(layout.FINDING, None, None, superseded):
            data = {**blank, **self._decode(line)}
            found.append(Finding(step=line.step, **{key: data[key] for key in blank}))
        return found

    def resumes(self) -> list[int]:
        """The step kept by each resume that superseded rows."""
        return self._read(lambda file: [int(step) for step in layout.resumes(file).read()])

    def _tensor_stats(
        self, kind: Kind, names: Sequence[str], superseded: bool
    ) -> list[tuple[Ints, Floats]]:
        sections = self._read_sections(superseded, lambda at: at.tensors(kind).statistics(names))
        return [
            (np.concatenate([steps for steps, _ in parts]), np.concatenate([v for _, v in parts]))
            for parts in zip(*sections, strict=True)
        ]

    def _lines(
        self, topic: str, first: int | None, last: int | None, superseded: bool
    ) -> list[EntryLine]:
        parts = self._read_sections(superseded, lambda at: at.entries(topic).between(first, last))
        return [line for part in parts for line in part]

    def _decode(self, line: EntryLine) -> dict[str, Any]:
        try:
            data = json.loads(line.text)
        except (ValueError, RecursionError):
            data = None
        if not isinstance(data, dict):
            raise RunFileError(f"{self.path} is damaged: an entry is not a JSON object.")
        return data

    def _check_tensor(self, kind: Kind, name: str) -> None:
        if name not in (names := self.tensor_names(kind)):
            raise KeyError(unknown_name(f"name among the {kind}", name, names))

    def _has_writer(self) -> bool:
        with self._with_source(open_file) as handle:
            held, changed = locks.is_held(handle, locks.WRITER), handle.stat().st_mtime
        is_copy = not held and mirror.is_object_store(self._source)
        if held is not None and not is_copy:
            return held
        # Without locks, only a process on this host can be known to have died.
        session = self.latest("session")
        if session is None or session.data.get("host") != socket.gethostname():
            return not is_copy or time.time() - changed < 1.5 * mirror.LONGEST_SECONDS
        return psutil.pid_exists(session.data.get("process_id", os.getpid()))

    def _with_source(self, action: Callable[[Path], T]) -> T:
        """`action` on the file that has the latest commit. A working copy goes at the end."""
        promises.keep(self._file)
        if self._source != self._file:
            with contextlib.suppress(FileNotFoundError):
                return action(self._source)
            self._source = self._file
        try:
            return action(self._file)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such run file", str(self.path)) from None

    def _read(self, action: Callable[[File], T]) -> T:
        def checked(file: File) -> T:
            if snapshot.identity_of(file, self.path) != self._identity:
                raise RunFileError(
                    f"{self.path} was replaced after this run was opened."
                    f"{location_hint(self._file, self.run_id)} Use open_run again."
                )
            return action(file)

        return self._with_source(lambda path: snapshot.read_file(path, self._identity, checked))

    def _held_at(self, file: File) -> Any:
        held: Any = copy.copy(self)
        held._read = lambda action: action(file)
        return held

    def _read_sections(self, superseded: bool, action: Callable[[Section], T]) -> list[T]:
        def read(file: File) -> list[T]:
            sections = layout.superseded_sections(file) if superseded else [Section(file)]
            return [action(section) for section in sections]

        return self._read(read)

    def _read_parts(
        self, parts: Sequence[Part], reader: Callable[[File], Callable[[Part], T]]
    ) -> list[T]:
        """A long read that a commit interrupts goes on where it was, unless that was a resume."""
        done: dict[int, list[T]] = {}

        def read(file: File) -> list[T]:
            results, read_part = done.setdefault(len(layout.resumes(file)), []), reader(file)
            for part in parts[len(results) :]:
                results.append(read_part(part))
            return results

        return self._read(read)


def _whole_steps(first: int | None, last: int | None) -> tuple[int | None, int | None]:
    """Raises for what is not a number, which inside a read would pass for damage to the file."""
    return None if first is None else math.ceil(first), None if last is None else math.floor(last)


def _check_kind(kind: Kind) -> None:
    if kind not in KINDS:
        raise KeyError(unknown_name("kind", kind, KINDS))
