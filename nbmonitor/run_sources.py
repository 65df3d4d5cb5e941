"""Finding runs: in run files, in log folders and event files, and in trees of those."""

import os
from pathlib import Path

from nbmonitor import signals
from nbmonitor.errors import RunFileError
from nbmonitor.store.reader import RunReader
from nbmonitor.store.snapshot import NotARunError
from nbmonitor.text import RUN_SUFFIXES, name_list
from nbmonitor.tfevents.names import is_event_file


class SeveralRunsError(RunFileError):
    """A folder was taken for one run, and only holds several."""


def open_reader(path: str | os.PathLike[str]) -> RunReader:
    """The run in a file or a log folder, or the only one below a folder."""
    root = Path(path).expanduser()
    if not root.is_dir():
        return reader_of(root)
    found, others = scan(root)
    if root in found:
        return reader_of(found[root])
    names = {folder.relative_to(root).as_posix(): at for folder, at in found.items()}
    names |= {file.relative_to(root).as_posix(): file for file in others if _is_run_file(file)}
    if len(names) > 1:
        raise SeveralRunsError(
            f"{root} holds {len(names):,} runs: {name_list(sorted(names))}. Open one of them, or "
            f"see them together with compare({str(root)!r})."
        )
    if not names:
        raise RunFileError(f"{root} is a folder with no run files or event files in or below it.")
    return reader_of(*names.values())


def scan(root: Path, within: Path | None = None) -> tuple[dict[Path, Path], list[Path]]:
    """What to open for each folder that is a run, and the files that are no part of one."""
    with signals.deferred():
        from nbmonitor.tfevents import folders

    runs, others, _ = folders.scan(root, within)
    # A `SummaryWriter`'s file that is alone in its folder needs no cache.
    lone = {at: file.path for at, (file, *more) in runs.items() if not (more or file.has_events)}
    return {at: lone.get(at, at) for at in runs}, others


def reader_of(path: Path, within: Path | None = None) -> RunReader:
    """The run in a file, or in the very folder. No link is followed out of `within`."""
    if not (path.is_dir() or (is_event_file(path.name) and path.is_file())):
        return RunReader(path, within)
    # Reading a run file does not load protobuf.
    with signals.deferred():
        from nbmonitor.tfevents.reader import FolderReader

    return FolderReader(path, within)


def _is_run_file(path: Path) -> bool:
    try:
        RunReader(path)
    except (OSError, RunFileError) as error:
        return not isinstance(error, NotARunError) and path.suffix.lower() in RUN_SUFFIXES
    return True
