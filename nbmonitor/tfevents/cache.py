"""The run file that holds what has been read of a folder's logs.

Each commit has records together with the cursors just past them, so that nothing is read twice or
missed, whoever is killed or comes next. Logs that changed other than by growing get a new file.
"""

import functools
import json
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbmonitor.errors import RunFileError
from nbmonitor.records import Entry, Ints
from nbmonitor.store import disk, snapshot
from nbmonitor.store.layout import Section
from nbmonitor.store.media import MediaTables
from nbmonitor.store.name_table import TEXT
from nbmonitor.store.run_file import LockedFile, RunFile, empty_run, new_file_beside
from nbmonitor.store.snapshot import Identity
from nbmonitor.store.tables import File, Hdf5Table
from nbmonitor.tfevents import merging
from nbmonitor.tfevents.batch import BATCH_BYTES, Batch, Cursor, Source
from nbmonitor.tfevents.event_source import EventSource, event_stamp
from nbmonitor.tfevents.folders import LogFile
from nbmonitor.tfevents.merging import Rival
from nbmonitor.tfevents.run_source import RunSource, run_stamp

# The files of a run, in the order of reading, each with its stamp.
Listing = dict[LogFile, list[Any]]

_CURSORS = "sources/cursors"


class Contents(NamedTuple):
    """Which run the cache is, and how far it has each file."""

    identity: Identity
    cursors: dict[LogFile, Cursor]

    def covers(self, listing: Listing) -> bool:
        return listing == {
            file: cursor.stamp if cursor.is_done else None for file, cursor in self.cursors.items()
        }


def stamped(files: list[LogFile]) -> Listing:
    """Without those that have just been deleted."""
    listing: Listing = {}
    for file in files:
        try:
            listing[file] = (event_stamp if file.has_events else run_stamp)(file.path)
        except FileNotFoundError:
            pass
        except (OSError, RunFileError):
            listing[file] = [0]
    return listing


def read_contents(path: Path) -> Contents | None:
    """None if there is no sound cache. This takes no lock."""
    try:
        return snapshot.read_file(path, None, lambda file: _contents(file, path))
    except (OSError, RunFileError):
        return None


def update(path: Path, look: Callable[[], Listing], *, anew: bool = False) -> tuple[Contents, int]:
    """Read what the files have gained. Also returns how many series that added to.

    Raises `RunLockedError` if another process is at it.
    """
    cache = _Cache(path)
    try:
        # Only now: the last holder of the lock may have seen more than our caller.
        return cache.update(look(), anew=anew)
    finally:
        cache.close()


def _contents(file: File, path: Path) -> Contents:
    stored = json.loads(Hdf5Table(file, _CURSORS, TEXT).read().tobytes() or b"[]")
    cursors = {LogFile(Path(at), *naming): Cursor(**cursor) for (at, *naming), cursor in stored}
    return Contents(snapshot.identity_of(file, path), cursors)


class _Cache:
    """The cache, locked for one update."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._locked = LockedFile(path, os.O_RDWR | os.O_CREAT)
        self._run: RunFile | None = None
        self._cursors: dict[LogFile, Cursor] = {}
        self._names: dict[str, set[str]] = {"series": set(), "media": set()}

    def close(self) -> None:
        if self._run is not None:
            self._run.close()
        self._locked.release()

    def update(self, listing: Listing, *, anew: bool) -> tuple[Contents, int]:
        if not self._locked.is_locked:
            raise OSError("its file system has no locks")
        run = None if anew else self._continued(listing)
        run = run or self._emptied()
        config, pending, changed = self._config(), [], set[str]()
        for item in self._batches(listing):
            pending.append(item)
            changed.update(item[0].series)
            if sum(batch.size for batch, *_ in pending) >= BATCH_BYTES:
                config = self._commit(run, pending, config)
                pending = []
        self._commit(run, pending, config)
        return Contents(run.identity, self._cursors), len(changed)

    def _continued(self, listing: Listing) -> RunFile | None:
        """None unless the cache is sound, and the logs still have all that is in it."""
        try:
            self._run = run = RunFile(self._locked)
            self._cursors = run.read(lambda file: _contents(file, self._path)).cursors
            self._names["series"] = set(run.read(lambda file: Section(file).series_names()))
            self._names["media"] = set(run.read(lambda file: MediaTables(file).names))
        except RunFileError:
            return None
        for file, cursor in self._cursors.items():
            stamp = listing.get(file)
            if stamp != cursor.stamp and not (stamp and self._source(file).continues(stamp)):
                return None
        return run

    def _emptied(self) -> RunFile:
        old = self._locked
        with new_file_beside(self._path, empty_run(uuid.uuid4().hex)) as new:
            if not disk.CAN_MOVE_OPEN_FILES:
                old.release()
            new.move(self._path, os.replace)
            self._locked = new
            old.release()
            self._run = RunFile(new)
        self._cursors, self._names = {}, {"series": set(), "media": set()}
        return self._run

    def _source(self, file: LogFile) -> Source:
        cursor = self._cursors[file]
        if file.has_events:
            return EventSource(file, cursor, self._names)
        others = (each for each in self._cursors.values() if each is not cursor)
        is_taken = any(each.position.get("has_loop") for each in others)
        known = functools.partial(self._known_steps, cursor.number)
        return RunSource(file.path, cursor, known, may_have_loop=not is_taken)

    def _known_steps(self, number: int, name: str) -> Ints:
        assert self._run is not None
        return self._run.read(lambda file: merging.known_steps(file, number, name))

    def _batches(self, listing: Listing) -> Iterator[tuple[Batch, int, list[Rival]]]:
        for file, stamp in listing.items():
            cursor = self._cursors.setdefault(file, Cursor(len(self._cursors)))
            if cursor.is_done and cursor.stamp == stamp:
                continue
            # Between event files the later name stands, as in TensorBoard. Otherwise time decides.
            rivals = [
                Rival(its.number, if_later=not (file.has_events and other.has_events))
                for other, its in self._cursors.items()
                if other != file
                and (other.rank > file.rank or not (file.has_events and other.has_events))
            ]
            cursor.stamp, cursor.is_done = stamp, False
            for batch in self._source(file).batches():
                yield batch, cursor.number, rivals
            cursor.is_done = True

    def _config(self) -> dict[str, Any]:
        files = sorted(self._cursors, key=lambda file: file.rank)
        return {key: item for file in files for key, item in self._cursors[file].config.items()}

    def _commit(
        self, run: RunFile, pending: list[tuple[Batch, int, list[Rival]]], config: dict[str, Any]
    ) -> dict[str, Any]:
        """`config` is the one that the cache has, before and after."""
        cursors = [
            [[str(file.path), *file[1:]], vars(cursor)] for file, cursor in self._cursors.items()
        ]
        text, new_config = json.dumps(cursors).encode(), self._config()

        def edit(file: File) -> None:
            for item in pending:
                merging.merge(file, *item)
            if new_config != config:
                merging.write(file, Batch(others=[Entry(0, "config", {"config": new_config})]))
            Hdf5Table(file, _CURSORS, TEXT).replace_tail(0, np.frombuffer(text, "u1"))

        run.edit(edit)
        return new_config
