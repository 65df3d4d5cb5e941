"""Who owns which series name, and how many there may be."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Literal

from nbmonitor import schema
from nbmonitor.records import MAX_NAME_LENGTH, MAX_SERIES, Entry

Chosen = Literal["logged values", "named losses and heads", "passes"]

_OWN_PREFIXES = ("system/memory/", "system/gc/", "system/rank/", "system/pass_seconds/")
_OWN_SYSTEM = (
    *("examples_per_second", "batches_per_second", "total_examples", "total_batches"),
    *("run_seconds", "epoch_seconds", "data_wait_seconds", "data_wait_fraction"),
    *("monitor_seconds", "monitor_fraction"),
)
_NOT_PASSES = ("train", "train_epoch", "loss", "learning_rate", "system", "amp", "gradient_norm")


class TooManySeriesError(ValueError):
    """A kind of its own, so that it gets its own warning."""


class SeriesNames:
    """The monitor claims a name when it first records it; until then the user may log it.

    Each kind of name that the user chooses has its own limit, so that none crowds out another.
    """

    def __init__(self, existing: Iterable[str], emit: Callable[[Entry], None]) -> None:
        self._emit = emit
        self._described: set[str] = set()
        self._known = set(existing)
        self._counts = Counter[Chosen]({"logged values": len(self._known)})
        self._own = {"loss/total", *(f"system/{name}" for name in _OWN_SYSTEM)}
        self._describe(schema.loss_series("train"))

    def claim(self, names: Iterable[str], chosen: Chosen | None = None) -> None:
        """Take names for the monitor. `chosen` says which part of them the user made up."""
        for name in names:
            if name not in self._own:
                self._admit(name, chosen)
                self._own.add(name)
                info = schema.logged_series(name, [name.partition("/")[0]])
                self._describe(info._replace(logged=False))

    def check_logged(self, name: str) -> None:
        """Raise unless the user may record this series."""
        if name in self._own or name.startswith(_OWN_PREFIXES):
            raise ValueError(f"The monitor records {name!r} itself. Log under another name.")
        self._admit(name, "logged values")
        if name not in self._described:
            self._describe(schema.logged_series(name))

    def _describe(self, info: schema.SeriesInfo) -> None:
        self._described.add(info.name)
        self._emit(Entry(0, "series", schema.to_entry([info])))

    def _admit(self, name: str, chosen: Chosen | None) -> None:
        if name in self._known:
            return
        if len(name) > MAX_NAME_LENGTH:
            raise ValueError(
                f"The series name {name[:40]!r}... has {len(name):,} characters, and the limit is "
                f"{MAX_NAME_LENGTH:,}. Use a shorter one."
            )
        if chosen is not None:
            if self._counts[chosen] >= MAX_SERIES:
                raise TooManySeriesError(
                    f"{name!r} is beyond the limit of {MAX_SERIES:,} series for {chosen}. Keep "
                    "names the same from step to step; the step is recorded with each value."
                )
            self._counts[chosen] += 1
        self._known.add(name)


def chosen_in(phase: str) -> Chosen | None:
    """The limit that the results of a pass, or of training, count against."""
    return None if phase in ("train", "validation", "test") else "passes"


def check_name(argument: str, name: object) -> str:
    """`name`, if it is a non-empty string."""
    if not isinstance(name, str):
        raise TypeError(f"{argument}: a name must be a string, not {name!r}.")
    if not name:
        raise ValueError(f"{argument}: a name must not be empty.")
    return name


def check_pass_name(name: object) -> None:
    """Raise unless a pass's series can stand under `name`."""
    if check_name("validation(name=...)", name).partition("/")[0] in _NOT_PASSES:
        raise ValueError(
            f"validation(name={name!r}) would mix with the training series. "
            'Use another name, such as "test" or "train_subset".'
        )
