"""The layout of the clock, series and entries in a run file, as docs/file-format.md gives it."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from nbmonitor.records import MAX_SERIES
from nbmonitor.schema import KINDS, Kind
from nbmonitor.store.layer_norms import LayerNormTables
from nbmonitor.store.media import Chooser, MediaTables
from nbmonitor.store.name_table import TEXT
from nbmonitor.store.tables import File, Hdf5Table, Rows, TableType
from nbmonitor.store.tensors import STEPS, TensorTables

FORMAT = "nbmonitor"
FORMAT_VERSION = 1
REVISION = "revision"
FINDING = "finding"
_OPEN_SERIES = 128

# Uncompressed, since a compressed chunk moves whenever it grows and leaves a hole behind.
POINTS = TableType([("step", "<i8"), ("value", "<f8")], (1024,))
CLOCK = TableType([("step", "<i8"), ("time", "<f8"), ("epoch", "<i8")], (1024,))
_INDEX = TableType([("step", "<i8"), ("end", "<i8")], (256,))

# These can come at every step, so they are kept in step order and found by bisection. The other
# topics stay in the order in which they were written.
_SORTED_TOPICS = ("batch", "confusion", "evaluation", "profile", "evidence")


class EntryLine(NamedTuple):
    """An entry's step, and its data as one line of JSON."""

    step: int
    text: bytes


def escape(name: str) -> str:
    """A name that HDF5 accepts, and that `unescape` turns back."""
    return {"": "%", ".": "%2E"}.get(name) or quote(name, safe="", errors="surrogatepass")


def unescape(name: str) -> str:
    return "" if name == "%" else unquote(name, errors="surrogatepass")


def create(file: File, run_id: str) -> None:
    """Fill in a new file. Its attributes, and the place of its revision, never change."""
    file.root.attrs["format"] = np.bytes_(FORMAT)
    file.root.attrs["format_version"] = np.int64(FORMAT_VERSION)
    file.root.attrs["run_id"] = np.bytes_(run_id)
    file.root.create_dataset(REVISION, data=np.zeros(1, "<u8"))
    for group in ("series", "tensors", "entries", "superseded"):
        file.root.create_group(group)
    Section(file).clock().create()
    resumes(file).create()


def resumes(file: File) -> Hdf5Table:
    """The step kept by each resume. Resume n, from 1, moved its rows to `superseded/<n>`."""
    return Hdf5Table(file, "resumes", STEPS)


class Section:
    """The run's tables, or those of one group under `superseded`."""

    def __init__(self, file: File, superseded: int | None = None) -> None:
        self.file = file
        self._prefix = "" if superseded is None else f"superseded/{superseded}/"

    def clock(self) -> Hdf5Table:
        return Hdf5Table(self.file, f"{self._prefix}clock", CLOCK)

    def last_step(self) -> int:
        return int(self.clock().last()["step"].max(initial=0))

    def series_names(self) -> list[str]:
        return sorted(map(unescape, self.file.names(f"{self._prefix}series")))

    def series(self, name: str) -> Hdf5Table:
        return Hdf5Table(self.file, self._prefix + _path("series", name), POINTS)

    def times(self, name: str) -> Hdf5Table:
        """The Unix time of each point that a series has at a step of the user's own."""
        return Hdf5Table(self.file, self._prefix + _path("times", name), POINTS)

    def tensors(self, kind: Kind) -> TensorTables:
        return TensorTables(self.file, f"{self._prefix}tensors/{kind}", kind)

    def layer_norms(self) -> LayerNormTables:
        return LayerNormTables(self.file, f"{self._prefix}layers/gradient_norm")

    def topics(self) -> list[str]:
        return self.file.names(f"{self._prefix}entries")

    def entries(self, topic: str) -> "EntryTables":
        return EntryTables(self.file, f"{self._prefix}entries/{topic}", topic)


def superseded_sections(file: File) -> list[Section]:
    """What each resume set aside, oldest first, and then the values replaced at their own step."""
    return [Section(file, number) for number in (*range(1, len(resumes(file)) + 1), 0)]


@functools.lru_cache(maxsize=8 * MAX_SERIES)
def _path(group: str, name: str) -> str:
    return f"{group}/{escape(name)}"


def add_points(file: File, points: Mapping[str, bytearray], group: str = "series") -> None:
    """Add to each table of "series" or "times" its rows of `POINTS`, at least one."""
    done = file.append([_path(group, name) for name in points], list(points.values()))
    others = [name for name, is_done in zip(points, done, strict=True) if not is_done]
    # Few at a time, since HDF5 needs memory for each table that is open.
    for start in range(0, len(others), _OPEN_SERIES):
        names = others[start : start + _OPEN_SERIES]
        tables = {name: Hdf5Table(file, _path(group, name), POINTS) for name in names}
        # Made together, their headers share blocks, so each later commit has fewer to check.
        for series in tables.values():
            if not series.exists:
                series.create()
        for name, series in tables.items():
            replaced = series.merge(np.frombuffer(points[name], POINTS.dtype))
            series.note_end()
            if len(replaced) and group == "series":
                table = Section(file, 0).series(name)
                table.replace_tail(len(table), replaced)


def supersede_after(file: File, step: int, *, resuming: bool) -> None:
    """Move the rows after `step` to a new section. Sessions stay: they did take place.

    Unless `resuming`, these are the measurements of a step that never finished and will be run
    again. Findings and gaps then stay too, since they may be what tells why it did not finish.
    What has steps of its own goes only if it was logged after a step that goes had ended.
    """
    history = resumes(file)
    run, aside = Section(file), Section(file, len(history) + 1)
    moved = _move_rows(run.clock(), aside.clock(), step)
    since = aside.clock().read(range(1))["time"][0] if moved else np.inf
    moved |= _set_aside(file, lambda steps, times, own: np.where(own, times > since, steps > step))
    for kind in KINDS:
        moved |= run.tensors(kind).move_after(step, aside.tensors(kind))
    moved |= run.layer_norms().move_after(step, aside.layer_norms())
    for topic in run.topics():
        if topic in _SORTED_TOPICS or (resuming and topic != "session"):
            moved |= run.entries(topic).move_after(step, aside.entries(topic))
    if moved:
        history.replace_tail(len(history), np.array([step]))


def supersede_own_from(file: File, first: int, prefix: str = "", before: float = np.inf) -> None:
    """Move what was logged at the user's own steps, from `first` on, to a new section.

    That is only what has a name with the `prefix`, and was logged `before` that time.
    """
    if _set_aside(file, lambda steps, at, own: own & (steps >= first) & ~(at > before), prefix):
        history = resumes(file)
        history.replace_tail(len(history), np.array([first - 1]))


def _set_aside(file: File, choose: Chooser, prefix: str = "") -> bool:
    """Move the chosen points and media to the next section. Returns whether there were any."""
    number = len(resumes(file)) + 1
    run, aside = Section(file), Section(file, number)
    moved = MediaTables(file).set_aside(choose, number, prefix)
    for name in (name for name in run.series_names() if name.startswith(prefix)):
        series, times = run.series(name), run.times(name)
        rows, own = series.read(), times.read()
        is_own = np.isin(rows["step"], own["step"], assume_unique=True)
        when = np.full(len(rows), np.nan)
        when[is_own] = own["value"]
        if (chosen := choose(rows["step"], when, is_own)).any():
            moved = True
            aside.series(name).replace_tail(0, rows[chosen])
            _drop_rows(series, rows, chosen)
            _drop_rows(times, own, chosen[is_own])
    return moved


def _drop_rows(table: Hdf5Table, rows: Rows, dropped: Rows) -> None:
    for first in np.flatnonzero(dropped)[:1].tolist():
        table.replace_tail(first, rows[first:][~dropped[first:]])


def _move_rows(source: Hdf5Table, target: Hdf5Table, step: int) -> bool:
    start = source.find(step + 1)
    target.replace_tail(0, source.tail(start))
    source.shorten(start)
    return bool(len(target))


class EntryTables:
    """One topic: lines of JSON in `text`, and each one's step and end in `index`."""

    def __init__(self, file: File, path: str, topic: str) -> None:
        self._topic = topic
        self._index = Hdf5Table(file, f"{path}/index", _INDEX)
        self._text = Hdf5Table(file, f"{path}/text", TEXT)

    def __len__(self) -> int:
        return len(self._index)

    def line(self, row: int) -> EntryLine:
        return self._lines(range(row, row + 1))[0]

    def beginnings(self, first: int | None, length: int) -> Iterator[tuple[int, EntryLine]]:
        """In a sorted topic, each row from step `first` on, with its line cut to `length` bytes."""
        rows = self._index.between(first, None)
        start = self._text_start(rows.start)
        for row, (step, end) in zip(rows, self._index.read(rows).tolist(), strict=True):
            text = self._text.read(range(start, min(start + length, end)))
            yield row, EntryLine(step, text.tobytes())
            start = end

    def between(self, first: int | None = None, last: int | None = None) -> list[EntryLine]:
        if self._topic in _SORTED_TOPICS:
            return self._lines(self._index.between(first, last))
        return [
            line
            for line in self._tail(0)
            if (first is None or line.step >= first) and (last is None or line.step <= last)
        ]

    def steps(self) -> Rows:
        return self._index.read()["step"].copy()

    def latest(self) -> EntryLine | None:
        return next(iter(self._tail(max(len(self._index) - 1, 0))), None)

    def add(self, lines: Sequence[EntryLine]) -> None:
        start = len(self._index)
        if self._topic == "progress":
            start, lines = 0, lines[-1:]
        elif self._topic in _SORTED_TOPICS:
            start = self._index.find(min(line.step for line in lines) + 1)
            lines = sorted([*self._tail(start), *lines], key=lambda line: line.step)
        self._replace_tail(start, lines)

    def move_after(self, step: int, target: "EntryTables") -> bool:
        later = np.flatnonzero(self.steps() > step)
        if not len(later):
            return False
        lines = self._tail(int(later[0]))
        target.add([line for line in lines if line.step > step])
        self._replace_tail(int(later[0]), [line for line in lines if line.step <= step])
        return True

    def _text_start(self, row: int) -> int:
        return int(self._index.read(range(row - 1, row))["end"][0]) if row else 0

    def _tail(self, start: int) -> list[EntryLine]:
        return self._lines(range(start, len(self._index)))

    def _lines(self, rows: range) -> list[EntryLine]:
        if not rows:
            return []
        index = self._index.read(rows)
        text = self._text.read(range(self._text_start(rows.start), int(index["end"][-1])))
        pairs = zip(index["step"].tolist(), text.tobytes().splitlines(keepends=True), strict=True)
        return [EntryLine(*pair) for pair in pairs]

    def _replace_tail(self, row: int, lines: Sequence[EntryLine]) -> None:
        start = self._text_start(row)
        index = np.empty(len(lines), _INDEX.dtype)
        index["step"] = [line.step for line in lines]
        index["end"] = start + np.cumsum([len(line.text) for line in lines], dtype=np.int64)
        self._text.replace_tail(start, np.frombuffer(b"".join(line.text for line in lines), "u1"))
        self._index.replace_tail(row, index)


def encode_line(step: int, data: object) -> EntryLine:
    text = json.dumps(data, allow_nan=False, separators=(",", ":"))
    return EntryLine(int(step), f"{text}\n".encode("ascii"))
