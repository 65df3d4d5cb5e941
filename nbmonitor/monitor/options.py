"""The arguments of `watch`, checked before anything is touched."""

import json
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from nbmonitor.capture.evaluation import Evaluation
from nbmonitor.capture.names import Network, unwrap_optimizer
from nbmonitor.diagnosis import RULES
from nbmonitor.errors import unknown_name
from nbmonitor.listener import Listener
from nbmonitor.records import MAX_BINS, MAX_CONFIG_BYTES
from nbmonitor.schedule import Every, check_interval
from nbmonitor.schema import KINDS, Kind
from nbmonitor.store.names import settled
from nbmonitor.store.projects import resumed_path
from nbmonitor.store.writer import MODES
from nbmonitor.text import to_json

# Each kind of update ratio, and the statistic that it divides.
RATIO_STATISTICS = {"mean_magnitude": "mean_abs", "l2": "l2"}

T = TypeVar("T")


@dataclass(frozen=True)
class Destination:
    """Which file to record to, and from which step."""

    path: Path | None
    mode: str
    resume: int | None
    run_id: str | None
    # For a framework's checkpoint whose run file is gone: where a new file's count starts.
    first_step: int = 0
    # Where the checkpoint says that the run is, which may be in another copy of the project.
    saved_path: Path | None = None
    # The path as it was given, if it leads through a symbolic link.
    link: Path | None = None


@dataclass(frozen=True)
class Options:
    """What to watch, and how."""

    network: Network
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
    if isinstance(optimizer, Mapping):
        optimizer = {key: unwrap_optimizer(value) for key, value in optimizer.items()}
    optimizers = (
        {}
        if optimizer is None
        else _by_key("optimizer", unwrap_optimizer(optimizer), Optimizer, "a torch optimizer")
    )
    include = None if given["include"] is None else _texts("include", given["include"])
    evaluation = given["evaluation"]
    heads = _by_key("evaluation", evaluation or Evaluation(), Evaluation, "an Evaluation")
    if given["update_ratio"] not in (*RATIO_STATISTICS,):
        raise ValueError(unknown_name("update_ratio", given["update_ratio"], RATIO_STATISTICS))
    scaler = _optional("scaler", given["scaler"], GradScaler, "the torch.amp.GradScaler")
    return Options(
        network=Network(models, include, _texts("exclude", given["exclude"] or ())),
        optimizers=optimizers,
        destination=_destination(path, given["mode"], given["resume"]),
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


def _wrong_type(argument: str, value: object, expected: str) -> TypeError:
    found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
    return TypeError(f"{argument} must be {expected}, not {found}.")


def _optional(argument: str, value: Any, kind: type[T], expected: str) -> T | None:
    if value is None or isinstance(value, kind):
        return value
    raise _wrong_type(argument, value, f"{expected}, or None")


def _by_key(argument: str, value: Any, kind: type[T], expected: str) -> dict[str, T]:
    if isinstance(value, kind):
        return {"": value}
    if not isinstance(value, Mapping):
        raise _wrong_type(argument, value, f"{expected}, or a dict of them by name")
    for key, item in value.items():
        if not isinstance(key, str) or not key:
            raise TypeError(f"{argument} has the key {key!r}. Use names (non-empty strings).")
        if not isinstance(item, kind):
            raise _wrong_type(f"{argument}[{key!r}]", item, expected)
    return dict(value)


def _texts(argument: str, value: Any) -> tuple[str, ...]:
    many = isinstance(value, Iterable) and not isinstance(value, str)
    items = tuple(value) if many else (value,)
    for item in items:
        if not isinstance(item, str):
            raise _wrong_type(argument, item, "a string or a list of strings")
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
        raise _wrong_type("bins", bins, expected)
    if not 0 <= int(bins) <= MAX_BINS:
        raise ValueError(f"bins must be {expected}, not {bins}.")
    return int(bins)


def _destination(path: Any, mode: Any, resume: Any) -> Destination:
    if mode not in MODES:
        raise ValueError(unknown_name("mode", mode, MODES))
    run_id = saved = None
    if isinstance(resume, Mapping):
        if not {"path", "run_id", "step"} <= resume.keys():
            raise ValueError(
                "resume is a dict that monitor.state_dict() did not make. Pass that dict alone, "
                "not the whole checkpoint, or the number of the last step to keep."
            )
        saved = settled(resume["path"])
        path = resumed_path(resume) if path is None else path
        run_id, resume = resume["run_id"], resume["step"]
    if resume is not None:
        expected = "monitor.state_dict() or the number of the last step to keep"
        if isinstance(resume, bool) or not isinstance(resume, numbers.Integral):
            raise _wrong_type("resume", resume, expected)
        if int(resume) < 0:
            raise ValueError(f"resume must be {expected}, not {resume}.")
        resume = int(resume)
    if path is not None and not isinstance(path, str | os.PathLike):
        raise _wrong_type("path", path, "a str or a Path")
    if path == "":
        raise ValueError("path is empty. Name a file, or pass None for a new one under runs/.")
    if isinstance(path, str) and path.endswith(("/", os.sep)):
        raise ValueError(f"path is a folder. Name the run's file, such as {path + 'run.h5'!r}.")
    whole = None if path is None else settled(path)
    given = None if path is None else Path(os.path.abspath(os.path.expanduser(path)))
    link = None if given == whole else given
    return Destination(whole, mode, resume, run_id, saved_path=saved, link=link)


def _config(config: Any) -> dict[str, Any]:
    if callable(getattr(config, "to_dict", None)):
        config = config.to_dict()
    plain = {} if config is None else to_json(config)
    if not isinstance(plain, dict):
        raise _wrong_type("config", config, "a dict, a dataclass or a Namespace")
    if (size := len(json.dumps(plain))) > MAX_CONFIG_BYTES:
        raise ValueError(
            f"config takes {size:,} bytes as JSON, and the limit is {MAX_CONFIG_BYTES:,}. "
            "Pass hyperparameters only, without data or weights."
        )
    return plain


def _listeners(listeners: Any) -> tuple[Listener, ...]:
    items = tuple(listeners) if isinstance(listeners, Iterable) else (listeners,)
    for item in items:
        if not isinstance(item, Listener):
            raise _wrong_type("each of listeners", item, "an instance of nbmonitor.Listener")
        check_interval(f"{type(item).__name__}.tensor_stats_every", item.tensor_stats_every)
    return items
