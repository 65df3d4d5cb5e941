"""The rows of a comparison's table: each run's settings, and its final and best values."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nbmonitor.redaction import without_home
from nbmonitor.schema import (
    CLIPPED,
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

_RESULT_ROLES = ("loss", "metric", "other")


class Measure(NamedTuple):
    """A column of the table."""

    which: Literal["best", "final"]
    series: str

    def __str__(self) -> str:
        return f"{self.which} {self.series}"


@dataclass(frozen=True, eq=False)
class RunResult:
    """One run's row."""

    name: str
    reader: RunReader
    status: str
    steps: int
    config: Mapping[str, Any]
    values: Mapping[Measure, float]


def direction(info: SeriesInfo) -> int:
    """1 if higher is better, -1 if lower is, and 0 if neither is known to be."""
    return {"max": 1, "min": -1, None: 0}[info.direction]


def joint_schema(runs: Iterable[TrackedRun]) -> dict[str, SeriesInfo]:
    """What the runs' series are. Where runs disagree, the first one holds."""
    joint: dict[str, SeriesInfo] = {}
    for run in runs:
        joint |= {name: info for name, info in run.outline.schema.items() if name not in joint}
    return joint


def results_of(runs: Sequence[TrackedRun], names: Sequence[str], schema: Schema) -> list[RunResult]:
    has_configs = any(run.outline.config for run in runs)
    return [
        RunResult(
            name,
            run.reader,
            run.status,
            run.steps,
            run.outline.config if has_configs else run.outline.set_up,
            values_of(run, schema),
        )
        for name, run in zip(names, runs, strict=True)
    ]


def measures_of(results: Sequence[RunResult], schema: Schema) -> list[Measure]:
    """The columns: validation before other passes and training, and each one's loss first."""
    passes = [info.phase for info in schema.values() if info.is_pass and info.is_total_loss]
    ordered = dict.fromkeys([VALIDATION, *passes, TRAIN_EPOCH, TRAIN])
    phases = {phase: at for at, phase in enumerate(ordered)}
    positions = {name: at for at, name in enumerate(schema)}

    def place(measure: Measure) -> tuple[int, bool, bool, int, str]:
        info = schema[measure.series]
        is_training = info.phase == TRAIN
        is_first = info.name == TRAINING_LOSS if is_training else info.is_total_loss
        is_second = is_training and info.role == "loss"
        phase = phases.get(info.phase, len(phases))
        return phase, not is_first, not is_second, positions[info.name], measure.which

    return sorted({measure for result in results for measure in result.values}, key=place)


def ranking_of(measures: Sequence[Measure], schema: Schema) -> Measure | None:
    """The column to sort by."""
    judged = [measure for measure in measures if schema[measure.series].direction]
    # The lowest loss of any one batch is luck.
    return next((each for each in judged if each != Measure("best", TRAINING_LOSS)), None)


def differing_keys(results: Sequence[RunResult]) -> list[str]:
    keys = dict.fromkeys(key for result in results for key in result.config)
    # `repr` is quicker, and rules out most keys.
    unlike = [key for key in keys if len({repr(each.config.get(key, ...)) for each in results}) > 1]
    return [key for key in unlike if len({identity(result.config, key) for result in results}) > 1]


def identity(config: Mapping[str, Any], key: str) -> str:
    """Text that is equal for equal values. A missing key differs from None, and True from 1."""
    value = config.get(key)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, sort_keys=True) if key in config else ""


def values_of(run: TrackedRun, schema: Schema) -> dict[Measure, float]:
    found = {}
    for name, extremes in run.extremes.items():
        if schema[name].role not in _RESULT_ROLES or name == CLIPPED:
            continue
        if sign := direction(schema[name]):
            found[Measure("best", name)] = extremes.best(sign)
        found[Measure("final", name)] = extremes.final
    return found


def names_of(readers: Sequence[RunReader]) -> list[str]:
    """The runs' own names, with as much of the path as tells them apart."""
    whole = [Path(without_home(reader.path)) for reader in readers]
    places = [path.parent if is_folder_file(path) else path for path in whole]
    own = [reader.name.split("/") for reader in readers]
    parts = [(*at.parts[: -len(name)], *name) for at, name in zip(places, own, strict=True)]
    for depth in range(1, max(map(len, parts)) + 1):
        pairs = zip(parts, own, strict=True)
        names = ["/".join(path[-max(depth, len(name)) :]) for path, name in pairs]
        if len(set(names)) == len(names):
            return names
    return [str(path) for path in whole]
