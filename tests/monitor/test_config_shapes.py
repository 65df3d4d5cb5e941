"""Configs as users have them, and configs and metadata that are too large."""

import collections
import json
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import nbmonitor
from nbmonitor.frameworks.settings import plain_settings
from nbmonitor.records import MAX_CONFIG_BYTES

SECRET = "correct-horse-battery"
GIVEN = {"lr": 0.1, "password": SECRET}
STORED = {"lr": 0.1, "password": "<redacted>"}


def watch(config=None):
    return nbmonitor.watch(nn.Linear(1, 1), path="run.h5", config=config, show=False)


def stored(config):
    with watch(config) as monitor:
        pass
    assert SECRET.encode() not in monitor.path.read_bytes()
    return monitor.run.info["config"]


class KeysAsAttributes(dict):
    __getattr__ = dict.__getitem__


class AnyAttribute(dict):
    def __getattr__(self, name):
        return self.setdefault(name, AnyAttribute())


class Lazy(Mapping):
    """As OmegaConf's, it raises for a value that is missing."""

    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        if self._items[key] == "???":
            raise LookupError(key)
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Base:
    lr = 0.1
    password = "overridden"
    _private = 1

    def method(self): ...

    @property
    def costly(self):
        raise AssertionError("a property was run")


class Derived(Base):
    password = SECRET


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slots:
    __slots__ = ("lr", "password")

    def __init__(self):
        self.lr, self.password = 0.1, SECRET


class Guarded:
    def __init__(self):
        self._lr, self.password = 0.1, SECRET

    lr = property(lambda self: self._lr)


class LikeAttrs(Plain):
    __attrs_attrs__: ClassVar = [Plain(name=n, repr=n != "hidden") for n in (*GIVEN, "hidden")]


class LikePydantic(Plain):
    model_fields: ClassVar = {n: Plain(repr=True, exclude=n == "hidden") for n in ("lr", "hidden")}
    model_extra: ClassVar = {"password": SECRET}


class WithToDict:
    def to_dict(self):
        return GIVEN


SHAPES = [
    KeysAsAttributes(GIVEN),
    AnyAttribute(GIVEN),
    Lazy(**GIVEN),
    Derived(),
    Plain(**GIVEN, _private=1),
    Slots(),
    Guarded(),
    LikeAttrs(**GIVEN, hidden=1),
    LikePydantic(**GIVEN, hidden=1),
    WithToDict(),
    collections.namedtuple("Named", GIVEN)(**GIVEN),
]


@pytest.mark.parametrize("config", SHAPES, ids=lambda config: type(config).__name__)
def test_each_shape_works_whole_and_inside_another(config):
    assert stored(config) == STORED
    assert stored({"inner": [config]}) == {"inner": [STORED]}
    assert plain_settings({"inner": config}) == {"inner": GIVEN}


def test_a_class_a_module_and_a_row():
    class Config(Derived):
        layer = nn.ReLU

        class Data:
            size = 3

    extra = {"layer": "torch.nn.modules.activation.ReLU", "Data": {"size": 3}}
    assert stored(Config) == STORED | extra
    module = types.ModuleType("config")
    vars(module).update(GIVEN, np=np, Path=Path, stored=stored)
    assert stored(module) == stored(pd.Series(GIVEN)) == STORED


def test_a_sequence_keeps_what_shows_its_credentials():
    arguments = collections.UserList(["--lr", 0.1, "--password", SECRET])
    assert stored(arguments) == {"values": ["--lr", 0.1, "--password", "<redacted>"]}


def test_a_value_that_cannot_be_resolved_costs_no_other():
    config, expected = Lazy(lr=0.1, data="???"), {"lr": 0.1, "data": "<LookupError>"}
    assert stored(config) == plain_settings(config) == expected


def test_models_and_data_are_not_looked_into():
    class Examples(torch.utils.data.Dataset, Sequence):
        def __getitem__(self, index):
            raise AssertionError("an example was fetched")

        def __len__(self):
            return 3

    model = nn.ModuleDict({"a": nn.Linear(900, 900)})
    opaque = {"model": model, "sgd": torch.optim.SGD(model.parameters()), "data": Examples()}
    config = Plain(**opaque, weights=torch.ones(2), words=Plain(all=["word"] * 1_000_000))
    config.outer = Plain(again=config.words)
    assert stored(config) == {
        **{name: str(value) for name, value in opaque.items()},
        "weights": [1.0, 1.0],
        "words": "<Plain>",
        "outer": {"again": "<Plain>"},
    }


@pytest.mark.parametrize("config", [3, Path("a.yaml"), nn.Linear(1, 1), torch.ones(2), object()])
def test_what_is_no_config_is_refused(config):
    with pytest.raises(TypeError, match="config must be a dict"):
        watch(config)


class Endless(Mapping):
    def __getitem__(self, key):
        return "x" * 1_000

    def __iter__(self):
        yield from range(2_000)
        raise AssertionError("read far beyond the limit")

    def __len__(self):
        return 10**9


def oversized():
    """Converting any of these in full would fail, or never end."""
    shared = [0.5] * 10
    for _ in range(12):
        shared = [shared] * 10
    arrays = [torch.empty(10**6, 10**6, device="meta"), np.broadcast_to(0.0, (10**6, 10**6))]
    return [*arrays, torch.empty(10**12, 0), Endless(), shared]


@pytest.mark.parametrize("number", range(len(oversized())))
def test_too_much_is_refused_at_the_limit(number):
    value = {"data": oversized()[number]}
    with pytest.raises(ValueError, match=r"config is too large.*1,000,000"):
        watch(value)
    with watch() as monitor:
        monitor.step(1.0)
        with pytest.warns(nbmonitor.MonitorWarning, match="metadata is too large"):
            monitor.step(1.0, metadata=value)
    assert monitor.run.batch_metadata(2) is None
    assert plain_settings(value) == {"data": f"<{type(value['data']).__name__}>"}


def test_the_limit_is_exact():
    config = {"numbers": [0, 0.5, None, True, [], {}] * 1_000, "é": ""}
    config["é"] = " " * (MAX_CONFIG_BYTES - len(json.dumps(config)))
    assert stored(config) == config
    config["é"] += " "
    with pytest.raises(ValueError, match="config is too large"):
        watch(config)
