"""Which runs were set aside for another attempt at the same thing (see store/modes.py)."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nbmonitor.text import file_stem, is_folder_file
from nbmonitor.view.settings import differing_keys, essence, is_incidental, is_seed
from nbmonitor.view.tracked_run import TrackedRun

# A folder's only path holds a sweep once it has this many configs.
_SWEEP_CONFIGS = 3


class Replacement(NamedTuple):
    """The id of the run that stands in an attempt's place, and the keys in which the two differ."""

    heir: str
    changed: list[str]


def replacements(
    runs: Mapping[str, TrackedRun],
    configs: Mapping[str, Mapping[str, Any]],
    group_by: Sequence[str],
) -> dict[str, Replacement]:
    """By the id of each earlier attempt.

    A run that was set aside is none if it is another seed, is in another group, or is one of the
    configs of a sweep that records to one path.
    """

    def changed(one: str, other: str) -> list[str]:
        keys = differing_keys([configs[one], configs[other]])
        return [key for key in keys if not is_incidental(key)]

    def heir_among(later: Sequence[str], run_id: str) -> Replacement | None:
        options = [Replacement(other, changed(other, run_id)) for other in later]
        options = [each for each in options if not set(each.changed) & set(group_by)]
        if not options or any(all(map(is_seed, each.changed)) for each in options):
            return None
        return min(options, key=lambda each: len(each.changed))

    paths = {_place(run.reader.path): key for key, run in runs.items()}
    families: defaultdict[str, list[str]] = defaultdict(list)
    for key, run in runs.items():
        former = _former_path(run.reader.path)
        if former and (heir := paths.get(_place(former))) and _was_at(former, run, runs[heir]):
            families[heir].append(key)
    in_folder = Counter(run.reader.path.parent for run in runs.values())
    replaced = {}
    for heir, members in families.items():
        members.sort(key=lambda key: runs[key].outline.started or 0, reverse=True)
        essences = {key: essence(configs[key]) for key in (heir, *members)}
        is_alone = in_folder[runs[heir].reader.path.parent] <= len(essences)
        is_sweep = is_alone and len(set(essences.values())) >= _SWEEP_CONFIGS
        standing = {essences[heir]: heir}
        for key in members:
            if twin := standing.get(essences[key]):
                replaced[key] = Replacement(twin, [])
            elif not is_sweep and (found := heir_among(list(standing.values()), key)):
                replaced[key] = found
            else:
                standing[essences[key]] = key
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
