"""What a comparison's table says: each run's settings, and its final and best values."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from nbmonitor.redaction import Redactor, without_home
from nbmonitor.text import run_name

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader

_LOWER_IS_BETTER = {"loss", "mae", "rmse", "mse", "error", "perplexity"}
_HIGHER_IS_BETTER = {"accuracy", "f1", "precision", "recall", "g_measure", "mcc", "r2"}
_NOT_RESULTS = ("system/", "learning_rate/", "gradient_norm/", "amp/")


class Measure(NamedTuple):
    """A column of the table."""

    which: Literal["best", "final"]
    series: str

    def __str__(self) -> str:
        return f"{self.which} {self.series}"


@dataclass(frozen=True, eq=False)
class Result:
    """One run's row."""

    name: str
    reader: RunReader
    status: str
    steps: int
    config: Mapping[str, Any]
    values: Mapping[Measure, float]


def direction(series: str) -> int:
    """1 if higher is better, -1 if lower is, and 0 if the name does not say."""
    parts = series.split("/")
    if "loss" in parts or parts[-1] in _LOWER_IS_BETTER:
        return -1
    return int(parts[-1] in _HIGHER_IS_BETTER)


def read_results(readers: Sequence[RunReader]) -> list[Result]:
    configs = [_config(reader) for reader in readers]
    if not any(configs):
        configs = [_set_up(reader) for reader in readers]
    names = _names([reader.path for reader in readers])
    return [
        Result(name, reader, reader.status(), reader.last_step(), config, _values(reader))
        for name, reader, config in zip(names, readers, configs, strict=True)
    ]


def measures_of(results: Sequence[Result]) -> list[Measure]:
    """The columns: validation before other passes and training, and each one's loss first."""
    measures = list(dict.fromkeys(measure for result in results for measure in result.values))
    series = list(dict.fromkeys(measure.series for measure in measures))
    passes = [name.removesuffix("/loss") for name in series if name.endswith("/loss")]
    passes = [name for name in passes if name != "train_epoch"]
    prefixes = dict.fromkeys(["validation", *passes, "train_epoch", "loss", "train"])

    def place(measure: Measure) -> tuple[int, bool, int, str]:
        name = measure.series
        found = (at for at, prefix in enumerate(prefixes) if name.startswith(f"{prefix}/"))
        is_loss = name.endswith("/loss") or name == "loss/total"
        return next(found, len(prefixes)), not is_loss, series.index(name), measure.which

    return sorted(measures, key=place)


def ranking_of(measures: Sequence[Measure]) -> Measure | None:
    """The column to sort by."""
    judged = [measure for measure in measures if direction(measure.series)]
    # The lowest loss of any one batch is luck.
    return next((each for each in judged if each != Measure("best", "loss/total")), None)


def differing_keys(results: Sequence[Result]) -> list[str]:
    keys = dict.fromkeys(key for result in results for key in result.config)
    return [key for key in keys if len({identity(result.config, key) for result in results}) > 1]


def identity(config: Mapping[str, Any], key: str) -> str:
    """Text that is equal for equal values. A missing key differs from None, and True from 1."""
    value = config.get(key)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, sort_keys=True) if key in config else ""


def _values(reader: RunReader) -> dict[Measure, float]:
    found = {}
    for name in reader.series_names():
        if name.startswith(_NOT_RESULTS) or not len(values := reader.series(name).values):
            continue
        if sign := direction(name):
            finite = sign * values[np.isfinite(values)]
            found[Measure("best", name)] = float(sign * finite.max()) if len(finite) else np.nan
        found[Measure("final", name)] = float(values[-1])
    return found


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat.update(_flat(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _config(reader: RunReader) -> dict[str, Any]:
    """The latest config that was given: a continuation need not repeat it."""
    configs = [entry.data.get("config") for entry in reader.entries("session")]
    return _flat(Redactor(configs).value(next(filter(None, reversed(configs)), {})))


def _set_up(reader: RunReader) -> dict[str, Any]:
    """What tells runs apart when they have no config: the model and optimizer as they began."""
    model = next((entry.data for entry in reader.entries("model")), {})
    counts = [parameter.get("count") or 0 for parameter in model.get("parameters", [])]
    set_up = {"model": model.get("class"), "parameters": sum(counts)} if model else {}
    for optimizer in model.get("optimizers", []):
        name, groups = optimizer.get("name") or "optimizer", optimizer.get("groups", [])
        set_up[name] = optimizer.get("type")
        for group in groups:
            prefix = f"{name}.{group.get('name')}." if len(groups) > 1 else f"{name}."
            set_up.update(_flat(Redactor().value(group.get("settings", {})), prefix))
    return set_up


def _names(paths: Sequence[Path]) -> list[str]:
    """File names without their suffix, with as much of the path as tells them apart."""
    whole = [Path(without_home(os.path.abspath(path))) for path in paths]
    for depth in range(1, max(len(path.parts) for path in whole) + 1):
        names = ["/".join(path.with_name(run_name(path)).parts[-depth:]) for path in whole]
        if len(set(names)) == len(names):
            return names
    return [str(path) for path in whole]
