"""Helpers that bqplot figures and matplotlib plots share: series, colours and digits."""

import fnmatch
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nbmonitor.errors import unknown_name
from nbmonitor.records import Floats
from nbmonitor.schema import TRAINING_LOSS, VALIDATION, Schema, loss_series

# The dashboard's colour-blind-safe lines, from js/src/ui/theme.ts.
PALETTE = (
    *("#0b6bcb", "#e07b00", "#009e73", "#cc5fa0", "#4db3e6"),
    *("#5b3fa8", "#a39200", "#882255", "#3a4454", "#9c6644"),
)

_LOSSES = (TRAINING_LOSS, loss_series(VALIDATION).name)


def check_names(names: Sequence[object]) -> None:
    """Raise unless every name is a string."""
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                f"A series name must be a string, not {type(name).__name__}. "
                'Give each name as an argument of its own: ("loss/total", "validation/loss").'
            )


def choose(names: Sequence[str], known: Schema) -> list[str]:
    """`names`, with glob patterns replaced by the `known` names that they match.

    No names means the losses. A name that is not known stays, since it may be recorded later.
    """
    if not names:
        return _usual(known) or [_LOSSES[0]]
    chosen: list[str] = []
    for name in names:
        if name in known or not set(name) & set("*?"):
            chosen.append(name)
        else:
            chosen += sorted(other for other in known if fnmatch.fnmatchcase(other, name))
    return list(dict.fromkeys(chosen))


def choose_recorded(names: Sequence[str], known: Schema) -> list[str]:
    """As `choose`, but a name or pattern that matches nothing raises a `KeyError`."""
    check_names(names)
    for name in names or choose((), known):
        if not set(choose([name], known)) & set(known):
            raise KeyError(unknown_name("series", name, known))
    return choose(names, known)


def _usual(known: Schema) -> list[str]:
    """The losses, or else the first logged series: those of them that count the same steps."""
    logged = [info for info in known.values() if info.logged and info.role != "system"]
    totals = [known[name] for name in _LOSSES if name in known]
    if TRAINING_LOSS not in known:
        totals += [info for info in logged if info.is_total_loss and info not in totals]
    chosen = totals or [info for info in logged if "loss" in info.name.lower()] or logged[:1]
    same = [info.name for info in chosen if info.own_steps == chosen[0].own_steps]
    return same[: len(PALETTE)]


def axis_title(names: Sequence[str]) -> str:
    """The parts that all the names share, such as "accuracy", or nothing if there are none."""
    if len(names) == 1:
        return names[0]
    shared = set.intersection(*(set(name.split("/")) for name in names)) if names else set()
    return "/".join(part for part in names[0].split("/") if part in shared) if shared else ""


def digits_apart(low: float, high: float) -> int:
    """The significant digits that tell about ten ticks from `low` to `high` apart."""
    half_span, size = float(high) / 2 - float(low) / 2, max(abs(low), abs(high))
    return min(math.ceil(math.log10(size / half_span)) + 2, 15) if half_span > 0 else 1


def lone_points(values: Floats) -> NDArray[np.bool_]:
    """Marks the finite values without a finite neighbour, which a line alone would not show."""
    finite = np.pad(np.isfinite(values), 1)
    return np.asarray(finite[1:-1] & ~finite[:-2] & ~finite[2:])
