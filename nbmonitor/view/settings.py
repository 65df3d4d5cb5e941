"""What tells one run from another in a comparison, under dotted keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nbmonitor.redaction import Redactor

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader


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
