"""The writing of text files made from runs, never over a run."""

import contextlib
import errno
import io
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TextIO

from nbmonitor.store.disk import Handle
from nbmonitor.store.names import temporary_beside
from nbmonitor.store.snapshot import SIGNATURE

STANDARD_OUTPUT = Path("-")


def destination(given: str | os.PathLike[str], name: str) -> Path:
    """The file that an output argument means. In a folder, new or not, it is called `name`."""
    text, path = os.fspath(given), Path(given).expanduser()
    if text == str(STANDARD_OUTPUT):
        return STANDARD_OUTPUT
    # `Path` drops a trailing slash or dot, and the "./" that makes "-" a file.
    if os.path.basename(text) in ("", ".", "..") or path.is_dir():
        return path / name.replace("/", "-")
    return path.absolute() if path == STANDARD_OUTPUT else path


@contextlib.contextmanager
def exporting(target: Path) -> Iterator[TextIO]:
    """A UTF-8 stream that replaces a `destination` once it is complete, unless that is HDF5."""
    if target == STANDARD_OUTPUT:
        with _standard_output() as stream:
            yield stream
        return
    if target.exists() and not target.is_file():
        # A pipe or a device is written as it is, and a folder raises.
        with _open_text(target, "w") as stream:
            yield stream
        return
    target = Path(os.path.realpath(target))
    _refuse_hdf5(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_beside(target)
    try:
        with _open_text(temporary, "x") as stream:
            if target.exists():
                shutil.copymode(target, temporary)
            yield stream
        _refuse_hdf5(target)
        temporary.replace(target)
    except OSError as error:
        if error.filename == str(temporary):
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def _standard_output() -> Iterator[TextIO]:
    stream = sys.stdout
    with contextlib.ExitStack() as restore:
        if isinstance(stream, io.TextIOWrapper):
            restore.callback(stream.reconfigure, encoding=stream.encoding, errors=stream.errors)
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        yield stream


def _open_text(path: Path, mode: Literal["w", "x"]) -> TextIO:
    return path.open(mode, encoding="utf-8", errors="backslashreplace", newline="")


def _refuse_hdf5(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError), Handle(path) as handle:
        if handle.read(0, len(SIGNATURE)) == SIGNATURE:
            advice = "An export never overwrites a run or other HDF5 file. Choose another name than"
            raise FileExistsError(errno.EEXIST, advice, str(path))
