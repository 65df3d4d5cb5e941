"""The series that a run is judged by: the user's, or else the validation loss."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from nbmonitor.errors import unknown_name, wrong_type
from nbmonitor.schema import (
    METRICS,
    TRAIN,
    TRAIN_EPOCH,
    TRAINING_LOSS,
    VALIDATION,
    Direction,
    Schema,
    SeriesInfo,
    logged_series,
    metric_named,
)

# In the order of preference.
_VALIDATION = ("validation", "val", "valid", "dev", "eval", "evaluation", "holdout", "heldout")
_NOT_VALIDATION = re.compile(r"(train|test).*|tr|trn|tst|restored")
# These words do not change what a name measures.
_QUALIFIERS = {
    *("total", "mean", "avg", "average", "epoch", "logged"),
    *("score", "macro", "micro", "weighted"),
}
_SUFFIX = re.compile(r"dataloader|idx|top\d*|\d+")
_JOINED = re.compile(r"(v|val|valid|train|test)(loss|acc)")
_OTHER_MEASURES: dict[str, Direction] = {
    **dict.fromkeys(("loss", "mse", "error", "err", "nll", "ppl", "wer", "cer"), "min"),
    **dict.fromkeys(("acc", "acc1", "acc5", "auc", "miou", "bleu"), "max"),
}


class Goal(NamedTuple):
    """A series, and which way is better. Without a direction, the series' own holds."""

    series: str
    direction: Direction | None = None

    @property
    def counts_last(self) -> bool:
        """Whether its last value counts, and not its best: the lowest loss of a batch is luck."""
        words = _words(self.series)
        is_training = set(_essence(words)) - {TRAIN, "training", "step"} == {"loss"}
        return is_training and "epoch" not in words


def read_goal(value: object) -> Goal | None:
    """The user's argument, checked."""
    if value is None:
        return None
    pair = (value, None) if isinstance(value, str) else value
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
        expected = 'a series, as "validation/f1", or one with its direction, as ("return", "max")'
        raise wrong_type("goal", value, expected)
    series, direction = pair
    if not series:
        raise ValueError('goal must name a series, such as "validation/f1".')
    if direction not in (None, *get_args(Direction)):
        raise ValueError(f"goal: {unknown_name('direction', direction, get_args(Direction))}")
    return Goal(series, direction)


def read_watched_goal(value: object) -> Goal | None:
    """`read_goal` ahead of training. Any series may yet be logged, but it needs a direction."""
    if (goal := read_goal(value)) is None:
        return None
    if direction := goal.direction or direction_of(logged_series(goal.series)):
        return Goal(goal.series, direction)
    phases = dict.fromkeys([goal.series.rpartition("/")[0] or VALIDATION, VALIDATION, TRAIN_EPOCH])
    usual = [f"{phase}/{quantity}" for phase in phases for quantity in ("loss", *METRICS)]
    raise ValueError(
        f"{unknown_name('goal', goal.series, [*usual, TRAINING_LOSS])} "
        f"For a series that you log, say which way is better. {_with_direction(goal)}"
    )


def recorded_goal(session: Mapping[str, Any]) -> Goal | None:
    """The goal in a "session" entry, if it has one that this version can read."""
    try:
        return read_goal(session.get("goal"))
    except (TypeError, ValueError):
        return None


def resolve(goal: Goal, schema: Schema) -> Goal:
    """`goal` with its series' own name and direction. Raises `ValueError` if one is unknown."""
    if (name := series_for(goal.series, schema)) is None:
        raise ValueError(unknown_name("goal", goal.series, schema))
    if direction := goal.direction or direction_of(schema[name]):
        return Goal(name, direction)
    raise ValueError(
        f"It is not known whether a higher {goal.series!r} is better. {_with_direction(goal)}"
    )


def direction_of(info: SeriesInfo) -> Direction | None:
    """The described one, or that of a usual name such as "val_loss" or "Accuracy/test"."""
    if info.direction or info.role != "other":
        return info.direction
    words = [word for word in _essence(_words(info.name)) if not _is_place(word)]
    measure = next((word for word in reversed(words) if not _SUFFIX.fullmatch(word)), "")
    metric = metric_named(measure)
    return metric.direction if metric else _OTHER_MEASURES.get(measure)


def default_goal(schema: Schema) -> Goal | None:
    """The validation loss, or a validation metric if there is none, or the training loss."""
    ranked = [(rank, info.name) for info in schema.values() if (rank := _rank(info))]
    return resolve(Goal(min(ranked)[1]), schema) if ranked else None


def series_for(name: str, schema: Schema) -> str | None:
    """The series that a goal means. A name that says no place may have been logged in a pass."""
    if name in schema:
        return name
    if any(map(_is_place, _words(name))):
        return synonym(name, schema)
    return synonym(f"{VALIDATION}/{name}", {at: info for at, info in schema.items() if info.logged})


def synonym(name: str, schema: Schema) -> str | None:
    """The series with the same meaning, as "val_loss" is "validation/loss". A logged one first."""
    wanted = _meaning(name)
    found = [info for info in schema.values() if _meaning(info.name) == wanted]
    ranked = sorted(found, key=lambda info: (not info.logged, info.phase == TRAIN, len(info.name)))
    return ranked[0].name if ranked else None


@functools.lru_cache(maxsize=4096)
def _meaning(name: str) -> tuple[frozenset[str], bool]:
    same = {**dict.fromkeys(_VALIDATION, VALIDATION), "acc": "accuracy"}
    words = {same.get(word, word) for word in _words(name)}
    words -= {"total", "epoch", "logged", "dataloader", "idx"}
    if words - {TRAIN, "training", "step"} == {"loss"}:
        words = {TRAIN, "loss"}
    return frozenset(words), Goal(name).counts_last


def _rank(info: SeriesInfo) -> tuple[int, ...] | None:
    """How fit a series is to be the default goal, the lowest being the best. None if it is not."""
    if not (info.is_total_loss or info.role == "metric" or info.logged) or not direction_of(info):
        return None
    own = _essence(_words(info.quantity if info.is_pass and not info.logged else info.name))
    in_pass = _words(info.phase or "") if info.is_pass else []
    places = in_pass + [word for word in own if _is_place(word)]
    measure = [word for word in own if word not in places]
    is_loss = measure == ["loss"]
    if places and not any(map(_NOT_VALIDATION.fullmatch, places)):
        usual = [_VALIDATION.index(word) for word in places if word in _VALIDATION]
        metrics = [*METRICS, "_".join(measure)]
        return (
            0 if is_loss else 1,
            len(set(places) - set(_VALIDATION)) if usual else len(_VALIDATION),
            min(usual, default=0),
            metrics.index(metrics[-1]),
            info.logged,
            len(info.name),
        )
    if not info.is_pass and set(own) - {TRAIN, "training", "step"} == {"loss"}:
        return 2, Goal(info.name).counts_last, info.logged, len(info.name)
    return None


def _with_direction(goal: Goal) -> str:
    return f"Pass goal={(goal.series, 'max')} or goal={(goal.series, 'min')}."


def _words(name: str) -> list[str]:
    chart, _, line = name.rpartition("/")
    if line and "vs" in (title := _words(chart) if chart else []):
        # As in "Training vs. Validation Loss/Validation", only the line says which it is.
        return [word for word in title if word != "vs" and not _is_place(word)] + _words(line)
    words = []
    for word in re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower()):
        joined = _JOINED.fullmatch(word)
        words += ["val" if joined[1] == "v" else joined[1], joined[2]] if joined else [word]
    return words


def _essence(words: list[str]) -> list[str]:
    return [word for word in words if word not in _QUALIFIERS]


def _is_place(word: str) -> bool:
    """Whether it says on which data a value was measured."""
    return word in _VALIDATION or bool(_NOT_VALIDATION.fullmatch(word))
