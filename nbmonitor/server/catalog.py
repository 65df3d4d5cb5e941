"""The places below the served path that may hold a run. Requests know them only by their ids."""

import contextlib
import hashlib
import os
from collections import Counter
from pathlib import Path

from nbmonitor.redaction import without_home
from nbmonitor.run_sources import reader_of, scan
from nbmonitor.store.disk import open_file
from nbmonitor.store.names import confined, settled
from nbmonitor.store.reader import RunReader
from nbmonitor.store.snapshot import SIGNATURE, NotARunError
from nbmonitor.text import RUN_SUFFIXES, file_stem, run_name
from nbmonitor.tfevents.names import is_event_file
from nbmonitor.view.sweep import Place


class Catalog:
    def __init__(self, path: Path) -> None:
        self.root = settled(path)
        self._is_folder = self.root.is_dir()
        self._found: object = None
        self._places: dict[str, Place] = {}

    def search(self) -> dict[str, Place]:
        """By id, the expected first."""
        if (found := self._search()) != self._found:
            self._found, self._places = found, self._list(*found)
        return self._places

    def open(self, place: Place) -> RunReader:
        reader = reader_of(place.path, self.root)
        reader.name = place.name
        return reader

    def complaint(self, place: Place, error: Exception) -> str | None:
        """What to say of a place that cannot be read. Checkpoints often lie among the runs."""
        if not place.expected or isinstance(error, FileNotFoundError):
            return None
        if isinstance(error, NotARunError):
            with contextlib.suppress(Exception), open_file(confined(place.path, self.root)) as file:
                if file.read(0, len(SIGNATURE)) in (b"", SIGNATURE):
                    return None
        text = str(error) if str(place.path) in str(error) else f"{place.path}: {error}"
        return without_home(text.replace(f"{self.root}{os.sep}", ""))

    def _search(self) -> tuple[dict[Path, Path], list[Path]]:
        if not self._is_folder:
            return {self.root: self.root}, []
        try:
            return scan(self.root, self.root)
        except OSError:
            # A script may remove its folder, and make it again.
            return {}, []

    def _list(self, runs: dict[Path, Path], others: list[Path]) -> dict[str, Place]:
        names = {at: self._name(at, is_folder=at in runs) for at in sorted([*runs, *others])}
        expected = {at for at in names if at in runs or _looks_like_run(at)}
        counts = Counter(names[at] for at in expected)
        places = {}
        for at in sorted(names, key=lambda at: at not in expected):
            relative = at.relative_to(self.root).as_posix()
            name = names[at] if counts[names[at]] == (at in expected) else relative
            place_id = hashlib.sha256(os.fsencode(relative)).hexdigest()[:12]
            places[place_id] = Place(name, runs.get(at, at), at in expected)
        return places

    def _name(self, at: Path, *, is_folder: bool) -> str:
        if at == self.root:
            return at.name if self._is_folder else run_name(at)
        named = at if is_folder else at.with_name(file_stem(at))
        return named.relative_to(self.root).as_posix()


def _looks_like_run(path: Path) -> bool:
    """A folder is among the other files only if it is a link that leads out."""
    return path.suffix.lower() in RUN_SUFFIXES or is_event_file(path.name) or os.path.isdir(path)
