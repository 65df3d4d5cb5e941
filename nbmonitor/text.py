"""Users' values as text that is safe to store and to open in a spreadsheet."""

import argparse
import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

RUN_SUFFIXES = (".h5", ".hdf5")

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# Deeper than any real config; it also ends a structure that contains itself.
_MAX_DEPTH = 16
_NAMES_LISTED = 12


def spreadsheet_text(text: str) -> str:
    """`text`, behind an apostrophe where a spreadsheet would run it as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text


def printable(value: object) -> str:
    """The value's text on one line, with nothing that a terminal would act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def run_name(path: PurePath) -> str:
    """The file's name without `.h5`. The end of "lr-0.01" is no suffix."""
    return path.stem if path.suffix.lower() in RUN_SUFFIXES else path.name


def name_list(names: Sequence[str], count: int | None = None) -> str:
    """Names for a sentence, cut short where they are many. They may be the first of `count`."""
    shown = names[:_NAMES_LISTED]
    rest = (count or len(names)) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def counted(count: int, noun: str) -> str:
    """Such as "1 tensor" or "1,200 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def to_json(value: Any, _parents: tuple[int, ...] = ()) -> Any:
    """`value` in strict JSON types. What JSON lacks (paths, dtypes, classes, NaN) becomes text."""
    if isinstance(value, enum.Enum):
        return str(value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if id(value) in _parents or len(_parents) >= _MAX_DEPTH:
        return "..."
    parents = (*_parents, id(value))
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, argparse.Namespace) or type(value).__name__ == "SimpleNamespace":
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): to_json(item, parents) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item, parents) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((to_json(item, parents) for item in value), key=str)
    if hasattr(value, "tolist"):
        return to_json(value.tolist(), parents)
    return str(value)


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether `name` is one of `patterns`, or fits one as a glob."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
