"""Who owns which series name, and how many there may be."""

from collections.abc import Iterable

from nbmonitor.capture import loss_scale
from nbmonitor.records import MAX_NAME_LENGTH, MAX_SERIES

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
    """The monitor claims a name when it first records it; until then the user may log it."""

    def __init__(self, existing: Iterable[str]) -> None:
        self._known = set(existing)
        self._own = {"loss/total", *(f"system/{name}" for name in _OWN_SYSTEM)}

    def claim(self, names: Iterable[str]) -> None:
        """Take names for the monitor."""
        for name in names:
            if name not in self._own:
                self._admit(name)
                self._own.add(name)

    def claim_loss_scale(self) -> None:
        """Take the names that come with a GradScaler."""
        self._own.update(loss_scale.SERIES)

    def check_logged(self, name: str) -> None:
        """Raise unless the user may record this series."""
        if name in self._own or name.startswith(_OWN_PREFIXES):
            raise ValueError(f"The monitor records {name!r} itself. Log under another name.")
        self._admit(name)

    def _admit(self, name: str) -> None:
        if name in self._known:
            return
        if len(name) > MAX_NAME_LENGTH:
            raise ValueError(
                f"The series name {name[:40]!r}... has {len(name):,} characters, and the limit is "
                f"{MAX_NAME_LENGTH:,}. Use a shorter one."
            )
        if len(self._known) >= MAX_SERIES:
            raise TooManySeriesError(
                f"{name!r} is beyond the limit of {MAX_SERIES:,} series. Keep names the same from "
                "step to step; the step is recorded with each value."
            )
        self._known.add(name)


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
