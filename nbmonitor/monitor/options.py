"""The arguments of `watch`, checked before anything is touched."""

import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from nbmonitor.diagnosis import RULES
from nbmonitor.errors import unknown_name, wrong_type
from nbmonitor.json_values import TooLargeError, config_to_json
from nbmonitor.listener import Listener
from nbmonitor.metrics.evaluation import Evaluation
from nbmonitor.records import MAX_BINS, MAX_CONFIG_BYTES
from nbmonitor.schedule import Every, check_interval
from nbmonitor.schema import KINDS, Kind
from nbmonitor.session.destination import Destination, read_destination
from nbmonitor.torch_utils.models import WatchedModels, unwrap_optimizer

# Each kind of update ratio, and the statistic that it divides.
RATIO_STATISTICS = {"mean_magnitude": "mean_abs", "l2": "l2"}

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    """What to watch, and how."""

    models: WatchedModels
    # The `OptimizerTracker` keeps this up to date.
    optimizers: dict[str, Optimizer]
    destination: Destination
    every: Every
    kinds: frozenset[Kind]
    kinds_were_chosen: bool
    bins: int
    update_ratio: str
    evaluation: Evaluation | Mapping[str, Evaluation]
    scaler: GradScaler | None
    config: dict[str, Any]
    listeners: tuple[Listener, ...]
    silenced: frozenset[str]
    distributed: bool
    show: bool | None


def read_options(model: Any, optimizer: Any, path: Any, **given: Any) -> Options:
    """Check every argument of `watch`; an error names the argument and the fix."""
    models = _by_key("model", model, nn.Module, "a torch.nn.Module")
    if not models:
        raise ValueError("model is an empty dict. Pass a torch.nn.Module, or a dict of them.")
    if isinstance(optimizer, str | os.PathLike):
        raise TypeError(
            f"optimizer must be a torch optimizer, not a path. Pass it as path={optimizer!r}."
        )
    optimizers = _optimizers(optimizer)
    include = None if given["include"] is None else _texts("include", given["include"])
    evaluation = given["evaluation"]
    heads = _by_key("evaluation", evaluation or Evaluation(), Evaluation, "an Evaluation")
    if given["update_ratio"] not in (*RATIO_STATISTICS,):
        raise ValueError(unknown_name("update_ratio", given["update_ratio"], RATIO_STATISTICS))
    scaler = _optional("scaler", given["scaler"], GradScaler, "the torch.amp.GradScaler")
    return Options(
        models=WatchedModels(models, include, _texts("exclude", given["exclude"] or ())),
        optimizers=optimizers,
        destination=read_destination(path, given["mode"], given["resume"]),
        every=_optional("every", given["every"], Every, "an Every, as in Every(tensors=100)")
        or Every(),
        kinds=_kinds(given["tensors"]),
        kinds_were_chosen=given["tensors"] is not KINDS,
        bins=_bins(given["bins"]),
        update_ratio=given["update_ratio"],
        evaluation=heads.get("", heads),
        scaler=scaler if scaler is not None and scaler.is_enabled() else None,
        config=_config(given["config"]),
        listeners=_listeners(given["listeners"]),
        silenced=_silenced(given["silence"]),
        distributed=bool(given["distributed"]),
        show=_optional("show", given["show"], bool, "True or False"),
    )


def _optional(argument: str, value: Any, kind: type[T], expected: str) -> T | None:
    if value is None or isinstance(value, kind):
        return value
    raise wrong_type(argument, value, f"{expected}, or None")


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


def _texts(argument: str, value: Any) -> tuple[str, ...]:
    many = isinstance(value, Iterable) and not isinstance(value, str)
    items = tuple(value) if many else (value,)
    for item in items:
        if not isinstance(item, str):
            raise wrong_type(argument, item, "a string or a list of strings")
    return items


def _kinds(tensors: Any) -> frozenset[Kind]:
    names = _texts("tensors", tensors)
    for name in names:
        if name not in KINDS:
            raise ValueError(f"tensors: {unknown_name('kind', name, KINDS)}")
    return frozenset(kind for kind in KINDS if kind in names)


def _silenced(silence: Any) -> frozenset[str]:
    names = _texts("silence", silence)
    for name in names:
        if name not in (*RULES, "all"):
            raise ValueError(f"silence: {unknown_name('rule', name, (*RULES, 'all'))}")
    return frozenset(RULES if "all" in names else names)


def _bins(bins: Any) -> int:
    expected = f"a whole number from 0 (no histograms) to {MAX_BINS}"
    if isinstance(bins, bool) or not isinstance(bins, numbers.Integral):
        raise wrong_type("bins", bins, expected)
    if not 0 <= int(bins) <= MAX_BINS:
        raise ValueError(f"bins must be {expected}, not {bins}.")
    return int(bins)


def _config(config: Any) -> dict[str, Any]:
    try:
        plain = {} if config is None else config_to_json(config, MAX_CONFIG_BYTES)
    except TooLargeError:
        raise ValueError(
            f"config is too large as JSON: the limit is {MAX_CONFIG_BYTES:,} bytes. "
            "Pass hyperparameters only, without data or weights."
        ) from None
    if plain is None:
        raise wrong_type(
            "config", config, "a dict, a list, or an object with settings as attributes"
        )
    return plain


def _listeners(listeners: Any) -> tuple[Listener, ...]:
    items = tuple(listeners) if isinstance(listeners, Iterable) else (listeners,)
    for item in items:
        if not isinstance(item, Listener):
            raise wrong_type("each of listeners", item, "an instance of nbmonitor.Listener")
        check_interval(f"{type(item).__name__}.tensor_stats_every", item.tensor_stats_every)
    return items
