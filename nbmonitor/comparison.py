"""The public API for comparing runs."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from nbmonitor.run import PathArgument, Run
from nbmonitor.run_sources import readers_at
from nbmonitor.store.reader import RunReader
from nbmonitor.view.comparison import Comparison

RunSource = Run | PathArgument


def compare(*runs: RunSource | Iterable[RunSource], group_by: str | None = None) -> Comparison:
    """Several runs side by side. Each argument is a `Run`, a path, a glob pattern or a folder.

    `group_by` names a config key: runs that share its value are drawn as one group.
    """
    if not runs:
        raise ValueError('compare needs runs, as in compare("runs/") or compare("a.h5", "b.h5").')
    readers = {os.path.realpath(reader.path): reader for reader in _readers(runs)}
    return Comparison(list(readers.values()), group_by=group_by)


def _readers(source: object) -> Iterator[RunReader]:
    if isinstance(source, Run):
        yield source._reader
    elif isinstance(source, str | os.PathLike):
        yield from readers_at(Path(source).expanduser())
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        for item in source:
            yield from _readers(item)
    else:
        raise TypeError(
            f"compare takes Runs, paths, glob patterns and folders, not {type(source).__name__}."
        )
