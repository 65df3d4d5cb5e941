"""Which runs were set aside for another attempt at the same thing (see store/modes.py)."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nbmonitor.text import file_stem, is_folder_file
from nbmonitor.view.settings import identity, is_incidental, is_seed
from nbmonitor.view.tracked_run import TrackedRun


def replacements(
    runs: Mapping[str, TrackedRun],
    configs: Mapping[str, Mapping[str, Any]],
    group_by: Sequence[str],
) -> dict[str, str]:
    """By the id of each earlier attempt, that of the run which stands in its place.

    A sweep that records to one path sets its runs aside too, but their settings differ. Within a
    group only the seed tells them apart, or a run would be averaged with its corrected version.
    """

    def essence(run_id: str) -> frozenset[tuple[str, str]]:
        config = configs[run_id]
        if group_by:
            keys = [key for key in config if key in group_by or is_seed(key)]
        else:
            keys = [key for key in config if not is_incidental(key)]
        return frozenset((key, identity(config, key)) for key in keys)

    paths = {_place(run.reader.path): key for key, run in runs.items()}
    families: defaultdict[str, list[str]] = defaultdict(list)
    for key, run in runs.items():
        former = _former_path(run.reader.path)
        if former and (heir := paths.get(_place(former))) and _was_at(former, run, runs[heir]):
            families[heir].append(key)
    replaced = {}
    for heir, members in families.items():
        members.sort(key=lambda key: runs[key].outline.started or 0, reverse=True)
        latest = {essence(heir): heir}
        for key in members:
            if (other := latest.setdefault(essence(key), key)) != key:
                replaced[key] = other
    return replaced


def _place(path: Path) -> Path:
    return path.parent if is_folder_file(path) else path


def _former_path(path: Path) -> Path | None:
    """name.h5 for name.1.h5."""
    stem = file_stem(path)
    found = re.fullmatch(r"(.+)\.[1-9][0-9]*", stem)
    return path.with_name(found[1] + path.name[len(stem) :]) if found else None


def _was_at(former: Path, run: TrackedRun, heir: TrackedRun) -> bool:
    """Users number their own files too, as in lr0.1.h5 and seed.1.h5."""
    if run.outline.file_name in (former.name, run.reader.path.name):
        return run.outline.file_name == former.name
    # The file does not say what it was called. Numbers are given out in turn, from 1.
    stem = file_stem(former)
    first = former.with_name(f"{stem}.1{former.name[len(stem) :]}")
    is_older = (run.outline.started or 0) <= (heir.outline.started or math.inf)
    return is_older and (not stem[-1].isdigit() or first.exists())
