"""Users' configs and metadata in JSON types, within a limit on their size."""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import itertools
import json
import math
import operator
from collections import UserString
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

# Deeper than any real config; it also ends a structure that contains itself.
_MAX_DEPTH = 16
# Sequences whose text says more than their items.
_TEXTUAL = (bytes, bytearray, range, UserString)
# An object with one of these does work or holds data: an optimizer, a data set, a tokenizer.
_NOT_SETTINGS = ("__call__", "__len__", "__getitem__", "__iter__", "state_dict")
# A plain object inside a config that takes more than this holds data too.
_MOST_OBJECT_BYTES = 50_000


class TooLargeError(ValueError):
    """A value's JSON would pass the limit."""


def to_json(value: Any, limit: float = math.inf) -> Any:
    """`value` in strict JSON types. What JSON lacks (paths, dtypes, classes, NaN) becomes text.

    Raises `TooLargeError` as soon as it is known to take more than `limit` bytes.
    """
    return _within(limit, _Converter(limit).convert(value, ()))


def setting_to_json(value: Any, limit: float) -> Any:
    """`to_json`, in which any object that holds settings becomes a dict of them."""
    return _within(limit, _SettingsConverter(limit).convert(value, ()))


def config_to_json(config: Any, limit: float) -> dict[str, Any] | None:
    """`setting_to_json` of a whole config. None if it is no kind of config."""
    converter = _SettingsConverter(limit)
    if isinstance(config, (str, int, float, PurePath, enum.Enum, *_TEXTUAL)) or _is_model_or_data(
        config
    ):
        return None
    if hasattr(type(config), "to_dict") and hasattr(type(config), "tolist"):  # A row of a table.
        converter.expect(config)
        config = config.to_dict()
    pairs = converter.pairs(config)
    if pairs is None and isinstance(config, Sequence):
        # Still a list, since redaction knows a credential by the item before it.
        pairs = [("values", config)]
    if pairs is None and not _is_array(config):
        pairs = _attributes(config).items() or None
    if pairs is None:
        return None
    return dict(_within(limit, converter.to_dict(pairs, ())))


def is_long_integer(value: Any) -> bool:
    """Whether it is an integer that a float may not hold, such as `torch.seed()`."""
    return isinstance(value, int) and abs(value) > 2**53


def items_of(container: Any, keys: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each key and its item. OmegaConf raises for one that is missing or cannot be resolved."""
    for key in keys:
        try:
            item = container[key]
        except Exception as error:
            item = f"<{type(error).__name__}>"
        yield key, item


def _within(limit: float, plain: Any) -> Any:
    if limit < math.inf and len(json.dumps(plain)) > limit:
        raise TooLargeError
    return plain


class _Converter:
    """Counts the bytes of JSON as it goes, never too many, and stops at the limit.

    It asks a value's type what the value can do, since some objects answer to any attribute.
    """

    def __init__(self, limit: float) -> None:
        self._left = limit

    def convert(self, value: Any, parents: tuple[int, ...]) -> Any:
        if isinstance(value, enum.Enum):
            return self._text(str(value))
        if isinstance(value, str):
            return self._text(value)
        if value is None or isinstance(value, int):
            self._spend(1)
            return value
        if isinstance(value, float):
            self._spend(len(float.__repr__(value)))
            return float(value) if math.isfinite(value) else str(value)
        if isinstance(value, type):
            return self._text(f"{value.__module__}.{value.__qualname__}")
        if id(value) in parents or len(parents) >= _MAX_DEPTH:
            return self._text("...")
        parents = (*parents, id(value))
        if _is_model_or_data(value):
            return self._text(str(value))
        if (pairs := self.pairs(value)) is not None:
            return self.to_dict(pairs, parents)
        self.expect(value)
        if isinstance(value, list | tuple):
            return self._to_list(value, parents)
        if isinstance(value, set | frozenset):
            return sorted(self._to_list(value, parents), key=str)
        if hasattr(type(value), "tolist"):
            return self.convert(value.tolist(), parents)
        if isinstance(value, Sequence) and not isinstance(value, _TEXTUAL):
            return self._to_list((item for _, item in items_of(value, range(len(value)))), parents)
        return self._other(value, parents)

    def pairs(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        """The names and values of something that becomes a dict."""
        if dataclasses.is_dataclass(type(value)):
            return _named(value, (field.name for field in dataclasses.fields(value)))
        if isinstance(value, argparse.Namespace | SimpleNamespace):
            return vars(value).items()
        if isinstance(value, dict):
            return value.items()
        return items_of(value, value) if isinstance(value, Mapping) else None

    def to_dict(self, pairs: Iterable[tuple[Any, Any]], parents: tuple[int, ...]) -> dict[str, Any]:
        return {self._text(str(key)): self.convert(item, parents) for key, item in pairs}

    def expect(self, value: Any) -> None:
        """Refuse by its size alone what cannot fit, before it is copied or leaves its device."""
        size = 0
        if hasattr(type(value), "tolist") and isinstance(
            shape := getattr(value, "shape", 0), tuple
        ):
            # An item takes at least a digit, a comma and a space.
            size = 3 * max(itertools.accumulate(shape, operator.mul), default=0)
        elif isinstance(value, Sequence) and not isinstance(value, range):
            size = len(value)
        if size > self._left:
            raise TooLargeError

    def _other(self, value: Any, parents: tuple[int, ...]) -> Any:
        return self._text(str(value))

    def _to_list(self, items: Iterable[Any], parents: tuple[int, ...]) -> list[Any]:
        plain = []
        for item in items:
            self._spend(2)
            plain.append(self.convert(item, parents))
        return plain

    def _text(self, text: str) -> str:
        self._spend(len(text) + 2)
        return text

    def _spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise TooLargeError


class _SettingsConverter(_Converter):
    """Also knows the ways in which libraries and plain classes hold settings."""

    def pairs(self, value: Any) -> Iterable[tuple[Any, Any]] | None:
        kind = type(value)
        if isinstance(value, Mapping):
            return super().pairs(value)
        if _is_array(value):
            return None
        # First, since an object's own `to_dict` may hide its credentials.
        with contextlib.suppress(Exception):
            if hasattr(kind, "to_dict") and isinstance(own := value.to_dict(), Mapping):
                return super().pairs(own)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return zip(kind._fields, value, strict=True)
        # In attrs and pydantic, `repr=False` and `exclude=True` mark what must not be shown.
        if hasattr(kind, "__attrs_attrs__"):
            return _named(value, (field.name for field in kind.__attrs_attrs__ if field.repr))
        if isinstance(fields := getattr(kind, "model_fields", None), Mapping):
            shown = (name for name, field in fields.items() if field.repr and not field.exclude)
            return _named(value, (*shown, *(value.model_extra or ())))
        if isinstance(fields := getattr(kind, "__fields__", None), Mapping):  # Pydantic 1.
            infos = {name: getattr(field, "field_info", None) for name, field in fields.items()}
            return _named(value, (name for name in infos if getattr(infos[name], "repr", True)))
        if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
            return items_of(value, value.keys())
        return super().pairs(value)

    def _other(self, value: Any, parents: tuple[int, ...]) -> Any:
        kind: Any = type(value)
        has_own_text = (kind.__repr__, kind.__str__) != (object.__repr__, object.__str__)
        # By `dir`, as every class itself can be called.
        if has_own_text or not set(dir(kind)).isdisjoint(_NOT_SETTINGS):
            return self._text(str(value))
        allowed = min(self._left, _MOST_OBJECT_BYTES)
        inner = _SettingsConverter(allowed)
        try:
            plain = inner.to_dict(_attributes(value).items(), parents)
        except TooLargeError:
            plain = None
        # A failed try counts too, which bounds the time.
        self._spend(int(allowed - max(inner._left, 0)))
        return plain or self._text(f"<{kind.__name__}>")


def _is_model_or_data(value: Any) -> bool:
    """These are never looked into. Fetching an example could even move the random state."""
    return any(
        kind.__name__ in ("Module", "Dataset") and kind.__module__.startswith("torch.")
        for kind in type(value).__mro__
    )


def _is_array(value: Any) -> bool:
    """Or a table, which has `keys` and `to_dict` as a config does."""
    return hasattr(type(value), "shape") and hasattr(type(value), "__len__")


def _named(value: Any, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    return ((name, getattr(value, name, None)) for name in names)


def _attributes(owner: Any) -> dict[str, Any]:
    """The public data of an instance, class or module, inherited too. No property is run."""
    is_class = isinstance(owner, type)
    classes = (owner if is_class else type(owner)).__mro__[::-1]
    own = {} if is_class else getattr(owner, "__dict__", {})
    found = {}
    for holder in (*classes, None):
        for name, item in (own if holder is None else vars(holder)).items():
            if not isinstance(name, str) or name.startswith("_") or isinstance(item, ModuleType):
                continue
            if holder is None:
                # A module's functions and classes are its code and its imports.
                if not (isinstance(owner, ModuleType) and _is_code(item)):
                    found[name] = item
            elif isinstance(item, type) and item.__qualname__ == f"{holder.__qualname__}.{name}":
                found[name] = _attributes(item)
            elif isinstance(item, MemberDescriptorType) and not is_class:
                found[name] = getattr(owner, name, None)
            elif isinstance(item, property) and f"_{name}" in own:
                found[name] = own[f"_{name}"]
            elif not hasattr(type(item), "__get__"):
                found[name] = item
    return found


def _is_code(value: Any) -> bool:
    return isinstance(value, type) or inspect.isroutine(value)
