"""Finds the run that a checkpoint names, in a project that may have been copied or moved since."""

import os
from pathlib import Path

from nbmonitor.store import mirror
from nbmonitor.store.disk import open_file
from nbmonitor.store.names import settled
from nbmonitor.store.run_file import place
from nbmonitor.store.snapshot import holds_run


def resumed_path(saved: Path, run_id: str) -> Path:
    """Where the run that was at `saved` goes on: in the project that the working folder is in.

    In a copy that left the runs out there is no file at that path yet. `bring_run` makes it.
    """
    here = settled(os.curdir)
    for folder in (here, *here.parents):
        if folder in saved.parents and folder != here:
            # The run and the working folder are in one project, or the search has left both.
            break
        for root in reversed(saved.parents):
            path = folder / saved.relative_to(root)
            if path == saved or (path.is_file() and holds_run(path, run_id)):
                return settled(path)
        for root in saved.parents[1:]:
            inside = saved.relative_to(root)
            if not (folder / inside).exists() and _is_copy(folder, root, inside.parts[0]):
                return settled(folder / inside)
    return saved


def bring_run(saved: Path, path: Path, run_id: str) -> None:
    """Copy the run from `saved` to `path`, if only `saved` has it."""
    source = mirror.newest_copy(saved)
    if path != saved and not path.exists() and holds_run(source, run_id):
        with open_file(source) as handle:
            place(handle.parts(), path).close()


def _is_copy(folder: Path, project: Path, runs: str) -> bool:
    """Whether `folder` has most of the names that `project` has, apart from its `runs`."""
    if folder in project.parents or project in (folder, *folder.parents):
        return False
    try:
        theirs = {name for name in os.listdir(project) if name != runs and name[0] not in "._"}
        return 2 * len(theirs.intersection(os.listdir(folder))) > len(theirs)
    except OSError:
        return False
