"""The errors and the warning that nbmonitor raises."""

import contextlib
import difflib
import sys
import warnings
from collections.abc import Iterable

from nbmonitor.redaction import Redactor


class NbmonitorError(Exception):
    """Base of nbmonitor's own errors."""


class RunFileError(NbmonitorError):
    """The file is not a run that this version can read or write."""


class RunLockedError(NbmonitorError):
    """Another process is writing the run."""


class ModelMismatchError(NbmonitorError):
    """The run was recorded from a model with other parameters."""


class SpreadValueError(ValueError):
    """Other ranks hold some of a number. Asking them could hang, as they may not be asking too."""


class MonitorWarning(UserWarning):
    """Something could not be recorded. Training goes on."""


def warn(message: str) -> None:
    """Issue a `MonitorWarning` that cannot stop training, even under `-W error`."""
    # Warnings are saved with the notebook.
    message = Redactor().text(message)
    try:
        warnings.warn(message, MonitorWarning, stacklevel=2)
    except MonitorWarning:
        with contextlib.suppress(OSError, ValueError):
            print(f"MonitorWarning: {message}", file=sys.stderr)


def wrong_type(argument: str, value: object, expected: str) -> TypeError:
    """The error for an argument of another type than `expected`."""
    found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
    return TypeError(f"{argument} must be {expected}, not {found}.")


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the nearest ones."""
    choices = list(known)
    if not choices:
        return f"Unknown {what} {name!r}: there are none."
    if len(choices) <= 10:
        nearest = difflib.get_close_matches(str(name), choices, n=10, cutoff=0)
        return f"Unknown {what} {name!r}. Choose from: {', '.join(map(repr, nearest))}."
    # "loss" is nearer to "validation/loss" than its letters alone would say.
    holding = [choice for choice in choices if str(name) in choice]
    nearest = difflib.get_close_matches(str(name), holding or choices, n=5, cutoff=0)
    return f"Unknown {what} {name!r}. The nearest are: {', '.join(map(repr, nearest))}."
