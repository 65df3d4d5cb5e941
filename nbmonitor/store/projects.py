"""The search for the run that a checkpoint names, in a project that may have been moved since."""

import itertools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbmonitor.store import mirror
from nbmonitor.store.disk import open_file
from nbmonitor.store.names import settled
from nbmonitor.store.run_file import place
from nbmonitor.store.snapshot import holds_run


def resumed_path(state: Mapping[str, Any]) -> Path:
    """Where the run of a `Monitor.state_dict()` goes on: in the project that is being worked in.

    In a copy that left the runs out there is no file at that path yet. `bring_run` makes it.
    """
    saved, here = settled(state["path"]), settled(os.curdir)
    names = [Path(state["link"]).expanduser(), saved] if "link" in state else [saved]
    # As in `python copy/train.py`.
    script = settled(getattr(sys.modules.get("__main__"), "__file__", None) or "-").parent
    starts = [script, here] if here in script.parents and script not in saved.parents else [here]
    for start, name in itertools.product(starts, names):
        found = _counterpart(name, start, state["run_id"])
        if found is not None and settled(found) != saved:
            return found
    return next(name for name in names if settled(name) == saved)


def _counterpart(saved: Path, start: Path, run_id: str) -> Path | None:
    """The place of `saved` in the nearest copy of its project, at or above `start`."""
    for folder in (start, *start.parents):
        if folder in saved.parents and folder != start:
            # The run and `start` are in one project, or the search has left both.
            break
        for root in reversed(saved.parents):
            path = folder / saved.relative_to(root)
            if path == saved or (path.is_file() and holds_run(path, run_id)):
                return path
        for root in saved.parents[1:]:
            inside = saved.relative_to(root)
            if not (folder / inside).exists() and _is_copy(folder, root):
                return folder / inside
    return None


def bring_run(saved: Path, path: Path, run_id: str) -> None:
    """Copy the run from `saved` to `path`, if only `saved` has it."""
    source = mirror.newest_copy(saved)
    if path != saved and not path.exists() and holds_run(source, run_id):
        with open_file(source) as handle:
            place(handle.parts(), path).close()


def _is_copy(folder: Path, project: Path) -> bool:
    """Whether one of the two has most of the other's names, and among them a file's."""
    if folder in (project, *project.parents):
        return False
    try:
        ours, theirs = (
            {n for n in os.listdir(each) if n[0] not in "._"} for each in (folder, project)
        )
    except OSError:
        return False
    shared = ours & theirs
    is_most = 2 * len(shared) > min(len(ours), len(theirs))
    return is_most and any((folder / name).is_file() for name in shared)
