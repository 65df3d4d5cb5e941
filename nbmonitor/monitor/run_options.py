"""The arguments of `watch` that every run has, checked before anything is touched."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from nbmonitor.diagnosis import RULES
from nbmonitor.errors import unknown_name, wrong_type
from nbmonitor.goal import Goal, read_watched_goal
from nbmonitor.json_values import TooLargeError, config_to_json
from nbmonitor.listener import Listener
from nbmonitor.records import MAX_CONFIG_BYTES
from nbmonitor.schedule import Every, check_interval
from nbmonitor.session.destination import Destination, read_destination

T = TypeVar("T")


@dataclass(frozen=True)
class RunOptions:
    """Where to record, and who hears of it."""

    destination: Destination
    every: Every
    config: dict[str, Any]
    listeners: tuple[Listener, ...]
    silenced: frozenset[str]
    distributed: bool
    show: bool | None
    goal: Goal | None

    @property
    def model_ids(self) -> set[int]:
        """The `id` of each watched model."""
        return set()


def read_run_options(path: Any, **given: Any) -> RunOptions:
    """Check these arguments of `watch`; an error names the argument and the fix."""
    return RunOptions(
        destination=read_destination(path, given["mode"], given["resume"]),
        every=optional("every", given["every"], Every, "an Every, as in Every(tensors=100)")
        or Every(),
        config=read_config(given["config"]),
        listeners=_listeners(given["listeners"]),
        silenced=_silenced(given["silence"]),
        distributed=bool(given["distributed"]),
        show=optional("show", given["show"], bool, "True or False"),
        goal=read_watched_goal(given["goal"]),
    )


def optional(argument: str, value: Any, kind: type[T], expected: str) -> T | None:
    if value is None or isinstance(value, kind):
        return value
    raise wrong_type(argument, value, f"{expected}, or None")


def texts(argument: str, value: Any) -> tuple[str, ...]:
    many = isinstance(value, Iterable) and not isinstance(value, str)
    items = tuple(value) if many else (value,)
    for item in items:
        if not isinstance(item, str):
            raise wrong_type(argument, item, "a string or a list of strings")
    return items


def _silenced(silence: Any) -> frozenset[str]:
    names = texts("silence", silence)
    for name in names:
        if name not in (*RULES, "all"):
            raise ValueError(f"silence: {unknown_name('rule', name, (*RULES, 'all'))}")
    return frozenset(RULES if "all" in names else names)


def read_config(config: Any) -> dict[str, Any]:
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
