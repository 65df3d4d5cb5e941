"""The rows of a comparison's table: each run's results at its best step and at its end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nbmonitor.best import Best, is_result
from nbmonitor.goal import Goal
from nbmonitor.redaction import without_home
from nbmonitor.schema import (
    TRAIN,
    TRAIN_EPOCH,
    TRAINING_LOSS,
    VALIDATION,
    Schema,
    SeriesInfo,
)
from nbmonitor.text import is_folder_file

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader
    from nbmonitor.view.tracked_run import TrackedRun


class Measure(NamedTuple):
    """A column of the table."""

    # "best" or "final".
    which: str
    series: str

    def __str__(self) -> str:
        return f"{self.which} {self.series}"


@dataclass(frozen=True, eq=False)
class RunResult:
    """One run's row. An earlier attempt has the name of the run that it was `replaced_by`."""

    id: str
    name: str
    tracked: TrackedRun
    status: str
    steps: int
    config: Mapping[str, Any]
    best: Best | None
    values: Mapping[Measure, float]
    has_result: bool
    ended_in_nan: bool
    replaced_by: str | None

    @property
    def flaw(self) -> str | None:
        """Why no mean should count it, if so."""
        if self.status != "finished":
            return self.status if self.status in ("failed", "killed") else "unfinished"
        return None if self.has_result else "without a result"


def joint_schema(runs: Iterable[TrackedRun]) -> dict[str, SeriesInfo]:
    """What the runs' series are. Where runs disagree, the first one holds."""
    joint: dict[str, SeriesInfo] = {}
    for run in runs:
        joint |= {name: info for name, info in run.outline.schema.items() if name not in joint}
    return joint


def measures_of(results: Sequence[RunResult], schema: Schema, goal: Goal | None) -> list[Measure]:
    """The columns: the goal, then validation before other passes and training, losses first."""
    passes = [info.phase for info in schema.values() if info.is_pass and info.is_total_loss]
    ordered = dict.fromkeys([VALIDATION, *passes, TRAIN_EPOCH, TRAIN])
    phases = {phase: at for at, phase in enumerate(ordered)}
    positions = {name: at for at, name in enumerate(schema)}

    def place(measure: Measure) -> tuple[bool, int, bool, bool, int, str]:
        info = schema[measure.series]
        is_training = info.phase == TRAIN
        is_first = info.name == TRAINING_LOSS if is_training else info.is_total_loss
        is_second = is_training and info.role == "loss"
        phase = phases.get(info.phase, len(phases))
        is_goal = goal is not None and goal.series == info.name
        return not is_goal, phase, not is_first, not is_second, positions[info.name], measure.which

    measures = {measure for result in results for measure in result.values}
    # A series that can be good or bad has both columns, even if it has no point at a best step.
    measures |= {Measure("best", name) for _, name in measures if schema[name].direction}
    return sorted(measures, key=place)


def values_of(run: TrackedRun, schema: Schema, goal: Goal | None) -> dict[Measure, float]:
    """A run that has its own name for the `goal` also fills the goal's columns."""
    own = run.goal and run.goal.series
    finals = {name: it for name, it in run.finals.items() if is_result(schema[name]) or name == own}
    found: dict[Measure, float] = {}
    for which, values in (("best", run.best.results if run.best else {}), ("final", finals)):
        # The best step may have been read from a later commit than the schema.
        found |= {Measure(which, name): it for name, it in values.items() if name in schema}
        if goal and own and own in values:
            found[Measure(which, goal.series)] = values[own]
    return found


def names_of(readers: Sequence[RunReader]) -> list[str]:
    """The runs' own names, with as much of the path as tells them apart."""
    whole = [Path(without_home(reader.path)) for reader in readers]
    places = [path.parent if is_folder_file(path) else path for path in whole]
    own = [reader.name.split("/") for reader in readers]
    parts = [(*at.parts[: -len(name)], *name) for at, name in zip(places, own, strict=True)]
    for depth in range(1, max(map(len, parts), default=0) + 1):
        pairs = zip(parts, own, strict=True)
        names = ["/".join(path[-max(depth, len(name)) :]) for path, name in pairs]
        if len(set(names)) == len(names):
            return names
    return [str(path) for path in whole]
