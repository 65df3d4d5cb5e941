"""What tells one run from another in a comparison, under dotted keys."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbmonitor.redaction import Redactor

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader


_SEED = re.compile(
    r"(.*[._/-])?((random|manual)?seeds?|random_state|rep(eat|etition|licate)?|trial|fold)"
    r"|run(_?(idx|index|number))?",
    re.I,
)
_LABEL = re.compile(r"((exp|experiment)_?)?(name|id|tag|label|comment)", re.I)
_INCIDENTAL = re.compile(
    r"(.*[._/-])?((out|output|log|logging|save|run|checkpoint|ckpt|results?|work|root)_?dir"
    r"|(run|job)_?(name|id)|timestamp|date|(start|started|created)_(time|at)|started|hostname|pid)",
    re.I,
)


def is_seed(key: str) -> bool:
    """Whether runs that differ in only this are repeats of one experiment."""
    return bool(_SEED.fullmatch(key))


def is_incidental(key: str) -> bool:
    """Whether it only says where or when a run took place, and so differs in every run."""
    return bool(_INCIDENTAL.fullmatch(key))


def essence(config: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """Equal for two recordings of one experiment with one seed."""
    return frozenset((key, identity(config, key)) for key in config if not is_incidental(key))


def experiment_keys(configs: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> list[str]:
    """Of the `keys` that differ, those that are settings: no seed, place or name of a run."""
    seeds = list(filter(is_seed, keys))

    def is_unique_text(key: str) -> bool:
        texts = {value for config in configs if isinstance(value := config.get(key), str)}
        return len(texts) == len(configs)

    def spells_seed(key: str) -> bool:
        return any(all(str(it.get(seed)) in it[key] for it in configs) for seed in seeds)

    found = [key for key in keys if not (is_seed(key) or is_incidental(key))]
    found = [key for key in found if not (is_unique_text(key) and spells_seed(key))]
    # Where nothing else differs, the name is the setting.
    return [key for key in found if not (_LABEL.fullmatch(key) and is_unique_text(key))] or found


def identity(config: Mapping[str, Any], key: str) -> str:
    """Text that is equal for equal values. A missing key differs from None, and True from 1."""
    return json.dumps(_plain(config[key]), sort_keys=True) if key in config else ""


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if not isinstance(value, float):
        return value
    if value.is_integer():
        return int(value)
    # A float32's 0.1 is recorded as 0.10000000149011612.
    return float(str(single)) if float(single := np.float32(value)) == value else value


def differing_keys(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    # `repr` is quicker, and rules out most keys.
    unlike = [key for key in keys if len({repr(config.get(key, ...)) for config in configs}) > 1]
    return [key for key in unlike if len({identity(config, key) for config in configs}) > 1]


def config_of(reader: RunReader) -> dict[str, Any]:
    configs = [entry.data.get("config") for entry in reader.entries("session")]
    return _flat(Redactor(configs).value(reader.config()))


def set_up_of(reader: RunReader) -> dict[str, Any]:
    """What tells runs apart when they have no config: the model and optimizer as they began."""
    model = next((entry.data for entry in reader.entries("model")), {})
    counts = [parameter.get("count") or 0 for parameter in model.get("parameters", [])]
    set_up = {"model": model.get("class"), "parameters": sum(counts)} if model else {}
    for optimizer in model.get("optimizers", []):
        name, groups = optimizer.get("name") or "optimizer", optimizer.get("groups", [])
        set_up[name] = optimizer.get("type")
        for group in groups:
            prefix = f"{name}.{group.get('name')}." if len(groups) > 1 else f"{name}."
            settings = dict(Redactor().value(group.get("settings", {})))
            # Under a scheduler, "lr" is only where the schedule stood.
            if "initial_lr" in settings:
                settings["lr"] = settings.pop("initial_lr")
            set_up.update(_flat(settings, prefix))
    return set_up


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys. pandas.json_normalize would reorder them, and drop an empty mapping."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat.update(_flat(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
