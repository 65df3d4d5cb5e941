"""Names for new run files, and for the earlier runs that `mode="auto"` sets aside."""

import itertools
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from nbmonitor.store.snapshot import holds_run
from nbmonitor.text import run_name

_LONGEST_STEM = 60


def fresh_path(folder: Path, stem: str) -> Path:
    """An unused name. Its random end keeps apart the jobs of a sweep that start together."""
    stem = re.sub(r"[^\w.-]+", "_", stem)[:_LONGEST_STEM].strip("._") or "run"
    while True:
        path = folder / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.h5"
        if not path.exists():
            return path


def numbered_paths(path: Path) -> Iterator[Path]:
    """name.1.h5, name.2.h5 and so on."""
    name = run_name(path)
    return (path.with_name(f"{name}.{n}{path.name[len(name) :]}") for n in itertools.count(1))


def whereabouts(path: Path, run_id: str) -> str:
    """A sentence that says where the run once at `path` was set aside, or nothing."""
    earlier = list(itertools.takewhile(Path.exists, numbered_paths(path.resolve())))
    moved = next((other for other in reversed(earlier) if holds_run(other, run_id)), None)
    return "" if moved is None else f" That run is now in {moved}."
