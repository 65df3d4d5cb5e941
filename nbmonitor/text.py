"""Users' values as text that is safe to store and to open in a spreadsheet."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath

RUN_SUFFIXES = (".h5", ".hdf5")
# A `SummaryWriter`'s file in its folder, and those of other processes that write there meanwhile.
FOLDER_FILE, OTHER_FOLDER_FILES = "nbmonitor.h5", "nbmonitor-process-*.h5"

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NAMES_LISTED = 12


def spreadsheet_text(text: str) -> str:
    """`text`, behind an apostrophe where a spreadsheet would run it as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text


def printable(value: object) -> str:
    """The value's text on one line, with nothing that a terminal would act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def run_name(path: PurePath) -> str:
    """What a run is called: by its file, or by the folder that a `SummaryWriter` was given."""
    return (is_folder_file(path) and path.parent.name) or file_stem(path)


def file_stem(path: PurePath) -> str:
    """The file's name without `.h5`. The end of "lr-0.01" is no suffix."""
    return path.stem if path.suffix.lower() in RUN_SUFFIXES else path.name


def is_folder_file(path: PurePath) -> bool:
    """Whether the run is the file's folder, as it is for TensorBoard's files."""
    return matches(path.name, (FOLDER_FILE, OTHER_FOLDER_FILES))


def name_list(names: Sequence[str], count: int | None = None) -> str:
    """Names for a sentence, cut short where they are many. They may be the first of `count`."""
    shown = names[:_NAMES_LISTED]
    rest = (count or len(names)) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def counted(count: int, noun: str) -> str:
    """Such as "1 tensor" or "1,200 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether `name` is one of `patterns`, or fits one as a glob."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
