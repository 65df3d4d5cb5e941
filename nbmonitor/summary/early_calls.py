"""What a writer logs in the folder of a trained model, before it is known whose run that is for.

`watch` may follow and start a new run, so those calls wait in a file of their own. It is read with
the folder, and is as safe from a kill as any run.
"""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nbmonitor.errors import NbmonitorError
from nbmonitor.records import Ints
from nbmonitor.schema import SeriesInfo, own_series
from nbmonitor.session.session import Session
from nbmonitor.store.reader import RunReader
from nbmonitor.store.run_file import LockedFile
from nbmonitor.text import OTHER_FOLDER_FILES

_FILES = OTHER_FOLDER_FILES.replace("*", "waiting-*")
_MEDIA_AT_ONCE = 16


def file_beside(run: Path) -> Path | None:
    """A name for the calls' file, if `run` is a model's and its training has ended."""
    with contextlib.suppress(OSError, NbmonitorError):
        reader = RunReader(run)
        if reader.latest("model") and reader.last_loop_step() and reader.status() != "running":
            return run.with_name(_FILES.replace("*", uuid.uuid4().hex[:8]))
    return None


def left_in(folder: Path) -> Iterator[Path]:
    """The files that other processes, and writers without a `close`, have left."""
    for file in sorted(folder.glob(OTHER_FOLDER_FILES)):
        try:
            LockedFile(file).release()
        except (OSError, NbmonitorError):
            continue
        yield file


def would_replace(file: Path, run: Path) -> bool:
    """Whether both have a value of one name at one step."""
    first, second = _steps(RunReader(file)), _steps(RunReader(run))
    return any(np.isin(first[key], second[key]).any() for key in first.keys() & second.keys())


def purge_step(file: Path) -> int | None:
    """The one that the file's writer was given."""
    session = RunReader(file).latest("session")
    return session.data.get("purge_step") if session else None


def _steps(reader: RunReader) -> dict[tuple[str, str], Ints]:
    own = [name for name, info in reader.schema().items() if info.own_steps]
    series = {("series", name): reader.series(name).steps for name in own}
    return series | {("media", name): index.steps for name, index in reader.media_index().items()}


def move(file: Path, session: Session) -> None:
    """Make the calls part of this run. Their file goes only once the disk has them there."""
    if session.writer is None or not file.exists():
        return
    with session.guard("the writer's first calls"):
        reader = RunReader(file)
        if config := reader.config():
            session.add_config(config)
        for info in reader.schema().values():
            if info.own_steps:
                _copy_series(reader, info, session)
        for name in reader.media_names():
            session.series.claim_media(name)
        for row in range(reader.media_count()):
            session.emit(*reader.media([row]))
            if row % _MEDIA_AT_ONCE == 0:
                session.commit()
        for gap in reader.entries("gap"):
            session.emit(dataclasses.replace(gap, step=session.position.step))
        session.commit()
        if session.writer.is_saved:
            file.unlink(missing_ok=True)


def _copy_series(reader: RunReader, info: SeriesInfo, session: Session) -> None:
    standing, replaced = reader.series(info.name), reader.series(info.name, superseded=True)
    if (times := reader.times(info.name, standing.steps)) is None:
        return
    chart = None if info == own_series(info.name) else info.title
    name = session.series.claim_apart(info.name, own_steps=True, chart=chart)
    for steps, values in (replaced, standing):
        moments = times[np.searchsorted(standing.steps, steps)]
        for point in zip(steps.tolist(), moments.tolist(), values.tolist(), strict=True):
            session.logger.record_point(name, *point)
    session.commit()
