"""A run file as batches of records, to be merged with the other files of its folder."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import numpy as np

from nbmonitor.errors import RunFileError
from nbmonitor.records import Entry, Floats, Ints, Points, Record, Topic
from nbmonitor.redaction import without_home
from nbmonitor.schema import KINDS
from nbmonitor.store import layout, mirror, promises
from nbmonitor.store.changes import SeriesCursor, read_change
from nbmonitor.store.layout import Section
from nbmonitor.store.names import settled
from nbmonitor.store.reader import RunReader
from nbmonitor.store.tables import File
from nbmonitor.tfevents.batch import BATCH_BYTES, Batch, Cursor, Purge, Values

# The cache puts the files' configs together, and the latest progress is all that a file has.
_TOPICS: list[Topic] = [topic for topic in get_args(Topic) if topic not in ("config", "progress")]
_TOPICS_WITHOUT_LOOP: list[Topic] = ["session", "status", "series", "gap", "label"]
_SERIES_AT_ONCE, _SAMPLES_AT_ONCE = 128, 16


def run_stamp(path: Path) -> list[Any]:
    """Changes with each commit."""
    promises.keep(path := settled(path))
    return [mirror.stamp(mirror.newest_copy(path))]


class _Reader(RunReader):
    def commits(self) -> int:
        """Fewer than before if an earlier copy has been put in the file's place."""
        return self._read(lambda file: int(file.root[layout.REVISION][0]))

    def has_loop(self) -> bool:
        """Whether a monitor has recorded a model or steps."""
        return bool(self.latest("model") or self._read(lambda file: len(Section(file).clock())))

    def series_batch(
        self, names: list[str], cursors: dict[str, list[int]], known: Callable[[str], Ints]
    ) -> tuple[Batch, dict[str, list[int]]]:
        """The new points of the first few `names`, and a cursor for each of those."""

        def read(file: File) -> tuple[Batch, dict[str, list[int]]]:
            batch, moved = Batch(), {}
            for name in names[:_SERIES_AT_ONCE]:
                moved[name] = _add_series(batch, file, name, cursors.get(name), known)
                if batch.size >= BATCH_BYTES:
                    break
            return batch, moved

        return self._read(read)


class RunSource:
    """`known` gives the steps of a series that have been read from this file.

    A run has one loop, so a file's clock and tensors are left out unless it `may_have_loop`.
    """

    def __init__(
        self, path: Path, cursor: Cursor, known: Callable[[str], Ints], *, may_have_loop: bool
    ) -> None:
        self._path, self._cursor, self._known = path, cursor, known
        self._position = cursor.position
        self._may_have_loop = may_have_loop

    @functools.cached_property
    def _reader(self) -> _Reader:
        return _Reader(self._path)

    def continues(self, stamp: list[Any]) -> bool:
        try:
            reader, position = self._reader, self._position
            now = [reader.run_id, len(reader.resumes())]
            is_same = "file" not in self._cursor.problems and position.get("identity", now) == now
            return is_same and reader.commits() >= position.get("commits", 0)
        except (OSError, RunFileError):
            return False

    def batches(self) -> Iterator[Batch]:
        try:
            yield from self.all_batches()
        except (OSError, RunFileError) as error:
            batch = Batch()
            self._cursor.report(batch, "file", "records", without_home(str(error)))
            yield batch

    def all_batches(self) -> Iterator[Batch]:
        """`batches`, which raises if the file cannot be read."""
        reader = self._reader
        self._position.setdefault("identity", [reader.run_id, len(reader.resumes())])
        self._position["commits"] = reader.commits()
        # Names first: a series is never committed before its description.
        names = reader.series_names()
        yield self._entries()
        cursors = self._position.setdefault("series", {})
        while names:
            batch, moved = reader.series_batch(names, cursors, self._known)
            cursors.update(moved)
            del names[: len(moved)]
            yield batch
        yield from self._media()
        if self._position.get("has_loop"):
            yield from (Batch(others=records, size=size) for records, size in self._loop())

    def _entries(self) -> Batch:
        reader, batch, counts = self._reader, Batch(), dict(self._position.get("entries", {}))
        has_loop = reader.has_loop()
        if has_loop and not self._may_have_loop:
            path = without_home(self._path)
            reason = (
                f"{path} has a second training loop, of which only the series and media are "
                "shown here. Open that file itself to see its tensors and findings."
            )
            self._cursor.report(batch, "loop", "tensors", reason)
        self._position["has_loop"] = has_loop = has_loop and self._may_have_loop
        for topic in _TOPICS if has_loop else _TOPICS_WITHOUT_LOOP:
            steps, seen = reader.entry_steps(topic), counts.get(topic, 0)
            if len(steps) > seen:
                first = int(steps[seen:].min())
                skipped = int(np.count_nonzero(steps[:seen] >= first))
                new = reader.entries(topic, first=first)[skipped:][: len(steps) - seen]
                batch.others += new
                counts[topic] = seen + len(new)
        sessions = [it.data for it in batch.others if type(it) is Entry and it.topic == "session"]
        batch.purges = [
            Purge(it["purge_step"], before=it["started"]) for it in sessions if "purge_step" in it
        ]
        if has_loop:
            findings = reader.findings()
            batch.others += findings[counts.get(layout.FINDING, 0) :]
            batch.others += filter(None, [reader.latest("progress")])
            counts[layout.FINDING] = len(findings)
        self._cursor.config, self._position["entries"] = reader.config(), counts
        return batch

    def _media(self) -> Iterator[Batch]:
        reader, first = self._reader, self._position.get("media", 0)
        stop = reader.media_count()
        # One that a later item hides is given as it was written, so only a resume's are hidden.
        standing, others = (reader.media_index(first, superseded=each) for each in (False, True))
        hidden, sizes = set(), np.zeros(stop - first, np.int64)
        for name, index in others.items():
            later = dict(zip(*_columns(standing.get(name), "steps", "rows"), strict=True))
            pairs = zip(index.steps.tolist(), index.rows.tolist(), strict=True)
            hidden |= {row for step, row in pairs if later.get(step, -1) < row}
        for index in (*standing.values(), *others.values()):
            sizes[index.rows[index.rows < stop] - first] = index.sizes[index.rows < stop]
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // BATCH_BYTES)) + 1
        for rows in np.split(np.arange(first, stop), cuts) if stop > first else ():
            batch = Batch(size=int(sizes[rows - first].sum()))
            for row, item in zip(rows.tolist(), reader.media(rows), strict=True):
                (batch.hidden if row in hidden else batch.media).append(item)
            self._position["media"] = int(rows[-1]) + 1
            yield batch

    def _loop(self) -> Iterator[tuple[list[Record], int]]:
        """A watched model's clock, layer norms and tensors, and about how large each part is."""
        reader, lasts = self._reader, self._position.setdefault("last_steps", {})
        if len((clock := reader.clock(first=lasts.get("clock", -1) + 1)).steps):
            lasts["clock"] = int(clock.steps[-1])
            yield [clock], 3 * clock.steps.nbytes
        for block in reader.layer_norms(lasts.get("layers", -1) + 1):
            lasts["layers"] = int(block.steps[-1])
            yield [block], block.values.nbytes
        for kind in KINDS:
            steps = reader.tensor_steps(kind)
            steps = steps[steps > lasts.get(kind, -1)]
            for start in range(0, len(steps), _SAMPLES_AT_ONCE):
                samples = reader.samples(kind, part := steps[start : start + _SAMPLES_AT_ONCE])
                lasts[kind] = int(part[-1])
                yield (
                    list(samples),
                    sum(each.values.nbytes + each.counts.nbytes for each in samples),
                )


def _columns(index: Any, *keys: str) -> list[list[int]]:
    return [[] if index is None else getattr(index, key).tolist() for key in keys]


def _add_series(
    batch: Batch, file: File, name: str, before: list[int] | None, known: Callable[[str], Ints]
) -> list[int]:
    """Add each value that the series has gained, once, and return its cursor."""
    cursor = SeriesCursor(*before or ())
    aside = [section.series(name) for section in layout.superseded_sections(file)]
    change = read_change(file, name, cursor if before else None)
    if before is None:
        replaced = np.concatenate([table.read() for table in aside])
    elif change is None:
        return before
    else:
        replaced = aside[-1].tail(cursor.replaced)
    if change is None:
        batch.superseded[name] = Points(replaced["step"], replaced["value"])
        return list(cursor._replace(replaced=len(aside[-1])))
    steps, values = change.points
    is_new = np.ones(len(steps), bool)
    if before and cursor.length:
        seen = known(name) if change.whole else np.array([cursor.last_step])
        is_new = ~np.isin(steps, seen) | np.isin(steps, replaced["step"])
        # At a step that was read, the first value to be replaced is the one that was read.
        at, firsts = np.unique(replaced["step"], return_index=True)
        replaced = np.delete(replaced, firsts[np.isin(at, seen)])
    times = _loop_times(file, steps) if change.times is None else change.times
    batch.series[name] = Values(steps, values, times, change.times is not None).at(is_new)
    batch.superseded[name] = Points(replaced["step"], replaced["value"])
    batch.size += 32 * (len(steps) + len(replaced))
    return list(change.cursor)


def _loop_times(file: File, steps: Ints) -> Floats:
    clock = Section(file).clock()
    if not len(rows := clock.read(clock.between(int(steps[0]), None))):
        return np.full(len(steps), np.nan)
    return np.asarray(np.interp(steps, rows["step"], rows["time"]))
