"""Tensors inside dicts, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any


def map_leaves(value: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    """A copy of the containers in `value`, with `change(name, leaf)` for whatever else it holds."""

    def inside(key: object, item: Any) -> Any:
        return map_leaves(item, f"{name}.{key}", change)

    if isinstance(value, Mapping):
        items = {key: inside(key, item) for key, item in value.items()}
        if not isinstance(value, dict | UserDict):
            return items
        mapping = copy.copy(value)
        for key, item in items.items():
            mapping[key] = item
        return mapping
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(inside, value._fields, value))
    if isinstance(value, list | tuple):
        return type(value)([inside(index, item) for index, item in enumerate(value)])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value)]
    elif isinstance(value, SimpleNamespace):
        fields = list(vars(value))
    else:
        return change(name, value)
    record = copy.copy(value)
    for field in fields:
        object.__setattr__(record, field, inside(field, getattr(value, field)))
    return record


def named_leaves(value: Any, name: str) -> dict[str, Any]:
    """Whatever `value` holds inside its containers, by dotted names that start with `name`."""
    leaves: dict[str, Any] = {}
    map_leaves(value, name, leaves.setdefault)
    return leaves
