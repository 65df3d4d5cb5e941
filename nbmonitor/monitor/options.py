"""The arguments of `watch` with a model, checked before anything is touched."""

import contextlib
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from nbmonitor.errors import unknown_name, wrong_type
from nbmonitor.goal import Goal
from nbmonitor.metrics.evaluation import Evaluation
from nbmonitor.monitor.run_options import RunOptions, optional, read_run_options, texts
from nbmonitor.records import MAX_BINS
from nbmonitor.schema import KINDS, Kind
from nbmonitor.torch_utils.models import WatchedModels, unwrap_optimizer

# Each kind of update ratio, and the statistic that it divides.
RATIO_STATISTICS = {"mean_magnitude": "mean_abs", "l2": "l2"}

T = TypeVar("T")


@dataclass(frozen=True)
class Options(RunOptions):
    """What to watch, and how."""

    models: WatchedModels
    # The `OptimizerTracker` keeps this up to date.
    optimizers: dict[str, Optimizer]
    kinds: frozenset[Kind]
    kinds_were_chosen: bool
    bins: int
    update_ratio: str
    evaluation: Evaluation | Mapping[str, Evaluation]
    scaler: GradScaler | None

    @property
    def model_ids(self) -> set[int]:
        return set(map(id, self.models.roots.values()))

    def aiming_at(self, goal: Goal | None) -> "Options":
        """With this goal, and with its metric among the computed ones where that fits the task."""
        place, _, metric = goal.series.rpartition("/") if goal else ("", "", "")
        evaluation = self.evaluation
        if isinstance(evaluation, Mapping):
            evaluation = {
                head: _with_metric(each, metric) if place.endswith(f"/{head}") else each
                for head, each in evaluation.items()
            }
        elif place:
            evaluation = _with_metric(evaluation, metric)
        return replace(self, goal=goal, evaluation=evaluation)


def read_options(model: Any, optimizer: Any, path: Any, **given: Any) -> Options:
    """Check every argument of `watch`; an error names the argument and the fix."""
    if isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a torch.nn.Module, not a path. Pass it as path={model!r}.")
    models = _by_key("model", model, nn.Module, "a torch.nn.Module")
    if not models:
        raise ValueError("model is an empty dict. Pass a torch.nn.Module, or a dict of them.")
    if isinstance(optimizer, str | os.PathLike):
        raise TypeError(
            f"optimizer must be a torch optimizer, not a path. Pass it as path={optimizer!r}."
        )
    optimizers = _optimizers(optimizer)
    include = None if given["include"] is None else texts("include", given["include"])
    evaluation = given["evaluation"]
    heads = _by_key("evaluation", evaluation or Evaluation(), Evaluation, "an Evaluation")
    if given["update_ratio"] not in (*RATIO_STATISTICS,):
        raise ValueError(unknown_name("update_ratio", given["update_ratio"], RATIO_STATISTICS))
    scaler = optional("scaler", given["scaler"], GradScaler, "the torch.amp.GradScaler")
    return Options(
        models=WatchedModels(models, include, texts("exclude", given["exclude"] or ())),
        optimizers=optimizers,
        kinds=_kinds(given["tensors"]),
        kinds_were_chosen=given["tensors"] is not KINDS,
        bins=_bins(given["bins"]),
        update_ratio=given["update_ratio"],
        evaluation=heads.get("", heads),
        scaler=scaler if scaler is not None and scaler.is_enabled() else None,
        **vars(read_run_options(path, **given)),
    )


def _with_metric(evaluation: Evaluation, metric: str) -> Evaluation:
    if metric not in evaluation.metric_names:
        # What is no metric of the task may be a name that the user logs.
        with contextlib.suppress(ValueError):
            return replace(evaluation, metrics=(*evaluation.metric_names, metric))
    return evaluation


def _by_key(argument: str, value: Any, kind: type[T], expected: str) -> dict[str, T]:
    if isinstance(value, kind):
        return {"": value}
    if not isinstance(value, Mapping):
        raise wrong_type(argument, value, f"{expected}, or a dict of them by name")
    for key, item in value.items():
        if not isinstance(key, str) or not key:
            raise TypeError(f"{argument} has the key {key!r}. Use names (non-empty strings).")
        if not isinstance(item, kind):
            raise wrong_type(f"{argument}[{key!r}]", item, expected)
    return dict(value)


def _optimizers(given: Any) -> dict[str, Optimizer]:
    """A wrapper that hides its optimizer is left out. That one is found when it steps."""

    def is_opaque(each: Any) -> bool:
        return callable(getattr(each, "step", None)) and not isinstance(each, Optimizer | type)

    if isinstance(given, Mapping):
        inner = {key: unwrap_optimizer(value) for key, value in given.items()}
        given = {key: value for key, value in inner.items() if not is_opaque(value)}
    elif given is None or is_opaque(given := unwrap_optimizer(given)):
        given = {}
    return _by_key("optimizer", given, Optimizer, "a torch optimizer")


def _kinds(tensors: Any) -> frozenset[Kind]:
    names = texts("tensors", tensors)
    for name in names:
        if name not in KINDS:
            raise ValueError(f"tensors: {unknown_name('kind', name, KINDS)}")
    return frozenset(kind for kind in KINDS if kind in names)


def _bins(bins: Any) -> int:
    expected = f"a whole number from 0 (no histograms) to {MAX_BINS}"
    if isinstance(bins, bool) or not isinstance(bins, numbers.Integral):
        raise wrong_type("bins", bins, expected)
    if not 0 <= int(bins) <= MAX_BINS:
        raise ValueError(f"bins must be {expected}, not {bins}.")
    return int(bins)
