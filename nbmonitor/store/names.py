"""Names for new run files, and for those that have to make way for another."""

import itertools
import os
import re
import secrets
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from nbmonitor.errors import RunFileError
from nbmonitor.store.snapshot import holds_run
from nbmonitor.text import file_stem

_LONGEST_STEM = 60


def settled(path: str | os.PathLike[str]) -> Path:
    """The file that `path` leads to now, whatever later happens to links or the working folder."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def confined(path: str | os.PathLike[str], within: Path | None) -> Path:
    """`settled`, which refuses a path that leads out of the settled path `within`."""
    real = settled(path)
    if within is not None and not real.is_relative_to(within):
        raise RunFileError(f"{path} is a link that leads out of {within}, and is not followed.")
    return real


def fresh_path(folder: Path, stem: str) -> Path:
    """An unused name. Its random end keeps apart the jobs of a sweep that start together."""
    stem = re.sub(r"[^\w.-]+", "_", stem)[:_LONGEST_STEM].strip("._") or "run"
    while True:
        path = folder / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.h5"
        if not path.exists():
            return path


def numbered_paths(path: Path) -> Iterator[Path]:
    """name.1.h5, name.2.h5 and so on."""
    name = file_stem(path)
    return (path.with_name(f"{name}.{n}{path.name[len(name) :]}") for n in itertools.count(1))


def free_path(path: Path) -> Path:
    """The first of `numbered_paths` that nothing has."""
    return next(other for other in numbered_paths(path) if not os.path.lexists(other))


def temporary_beside(path: Path) -> Path:
    """A new name, hidden from comparisons."""
    return path.with_name(f".nbmonitor-{uuid.uuid4().hex}.tmp")


def moved_to(path: Path, run_id: str) -> Path | None:
    """Where the run once at `path` was set aside, if it was."""
    earlier = list(itertools.takewhile(Path.exists, numbered_paths(path.resolve())))
    return next((other for other in reversed(earlier) if holds_run(other, run_id)), None)


def location_hint(path: Path, run_id: str) -> str:
    """The same in a sentence, or nothing."""
    moved = moved_to(path, run_id)
    return "" if moved is None else f" That run is now in {moved}."
