"""The schema of a run: the kinds of tensor, their statistics, the metrics and the series.

A series is described once, when it is first recorded, and the description is stored in the run.
Whatever reads a run asks that description, and not the series' name.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple, get_args

Kind = Literal["parameters", "gradients", "updates", "activations", "activation_gradients"]
KINDS: tuple[Kind, ...] = get_args(Kind)

BASE_STATISTICS = (
    "count",
    "mean",
    "std",
    "mean_abs",
    "min",
    "max",
    "l2",
    "zero_fraction",
    "non_finite",
)
STATISTICS: Mapping[Kind, tuple[str, ...]] = {
    "parameters": BASE_STATISTICS,
    "gradients": BASE_STATISTICS,
    "updates": (*BASE_STATISTICS, "log_ratio"),
    "activations": (*BASE_STATISTICS, "dead_fraction", "saturated_fraction"),
    "activation_gradients": BASE_STATISTICS,
}

# Which way is better.
Direction = Literal["min", "max"]


class Metric(NamedTuple):
    """A metric that the monitor computes from outputs and targets."""

    title: str
    direction: Direction
    family: Literal["classification", "regression"]


# In the order of their charts. The first two of a family are its default.
METRICS: Mapping[str, Metric] = {
    "accuracy": Metric("Accuracy", "max", "classification"),
    "f1": Metric("F1", "max", "classification"),
    "precision": Metric("Precision", "max", "classification"),
    "recall": Metric("Recall", "max", "classification"),
    "g_measure": Metric("G-measure", "max", "classification"),
    "mcc": Metric("MCC", "max", "classification"),
    "iou": Metric("IoU", "max", "classification"),
    "auroc": Metric("AUROC", "max", "classification"),
    "average_precision": Metric("Average precision", "max", "classification"),
    "perplexity": Metric("Perplexity", "min", "classification"),
    "mae": Metric("MAE", "min", "regression"),
    "rmse": Metric("RMSE", "min", "regression"),
    "r2": Metric("R²", "max", "regression"),
}
# These need all the scores in order, and not only counts.
RANKING_METRICS = ("auroc", "average_precision")


def top_k(name: object) -> int | None:
    """The k of a metric that is named as "top_5"."""
    found = re.fullmatch(r"top_([1-9][0-9]{0,8})", name) if isinstance(name, str) else None
    return int(found[1]) if found else None


def metric_named(name: str) -> Metric | None:
    """One of `METRICS`, or a top-k accuracy."""
    k = top_k(name)
    return Metric(f"Top-{k} accuracy", "max", "classification") if k else METRICS.get(name)


Role = Literal["loss", "metric", "learning_rate", "gradient_norm", "loss_scale", "system", "other"]

# The phases that are not evaluation passes: steps, and the means over an epoch's steps.
TRAIN, TRAIN_EPOCH = "train", "train_epoch"
# The pass that is shown first, and that runs are ranked by.
VALIDATION = "validation"
TRAINING_LOSS = "loss/total"
LOSS_SCALE, SKIPPED_STEPS = "amp/loss_scale", "amp/skipped"
# The norm that clipping is given, and 1 or 0 for whether clipping changed the gradients.
UNCLIPPED_NORM, CLIPPED = "gradient_norm/before_clipping", "gradient_norm/clipped"
# Of a logged precision-recall curve, in the order of TensorBoard's rows.
PR_CURVE_COLUMNS = (
    *("true_positives", "false_positives", "true_negatives", "false_negatives"),
    *("precision", "recall"),
)
PASS_SECONDS = "system/pass_seconds/"
# A pass under one of these names would mix with the training's series.
RESERVED_PREFIXES = (TRAIN, TRAIN_EPOCH, "loss", "learning_rate", "system", "amp", "gradient_norm")

# What people call a pass when they log its results themselves.
_USUAL_PASSES = (VALIDATION, "val", "valid", "eval", "evaluation", "dev", "test")
_LOWER_IS_BETTER = ("mse", "error")
_GROUPS: Mapping[Role, str] = {"learning_rate": "Learning rate", "gradient_norm": "Gradient norm"}
_AMP_TITLES = {LOSS_SCALE: "Loss scale", SKIPPED_STEPS: "Skipped steps"}


class SeriesInfo(NamedTuple):
    """What a series is. Series of one `quantity` share a chart, under its `title`.

    In a phase, the quantity is the result's name: "loss", "loss/<part>", "f1" or "<head>/f1".
    `logged` says that the values are the user's or a framework's, not the monitor's own.
    With `own_steps` the user chose their steps too, which need not count what the loop's do.
    """

    name: str
    role: Role
    quantity: str
    title: str
    phase: str | None = None
    direction: Direction | None = None
    logged: bool = False
    own_steps: bool = False

    @property
    def is_pass(self) -> bool:
        """Whether it is a result of an evaluation pass."""
        return self.phase not in (None, TRAIN, TRAIN_EPOCH)

    @property
    def is_total_loss(self) -> bool:
        """Whether it is the whole loss of its phase, and not a named part."""
        return self.role == "loss" and self.quantity == "loss"

    @property
    def group(self) -> str:
        """The parameter group or optimizer of a `group_series`."""
        return self.name.removeprefix(f"{self.quantity}/")


Schema = Mapping[str, SeriesInfo]


def loss_series(phase: str, part: str = "total") -> SeriesInfo:
    """A phase's total loss, or a named part of it."""
    quantity, title = ("loss", "Loss") if part == "total" else (f"loss/{part}", f"Loss · {part}")
    name = f"loss/{part}" if phase == TRAIN else f"{phase}/{quantity}"
    return SeriesInfo(name, "loss", quantity, title, phase, "min")


def metric_series(phase: str, metric: str, head: str = "") -> SeriesInfo:
    """A metric of a phase, and of one output head if there are several."""
    title, direction, _ = metric_named(metric) or METRICS[metric]
    quantity, title = (f"{head}/{metric}", f"{title} · {head}") if head else (metric, title)
    return SeriesInfo(f"{phase}/{quantity}", "metric", quantity, title, phase, direction)


def group_series(role: Role, group: str) -> SeriesInfo:
    """The learning rate of a parameter group, or the gradient norm of an optimizer."""
    return SeriesInfo(f"{role}/{group}", role, role, _GROUPS[role])


def clipping_series(name: str) -> SeriesInfo:
    """`CLIPPED`, or `UNCLIPPED_NORM`, which an optimizer's key may follow after a slash."""
    if name == CLIPPED:
        return SeriesInfo(name, "other", name, "Clipped steps")
    return group_series("gradient_norm", name.removeprefix("gradient_norm/"))


def amp_series(name: str) -> SeriesInfo:
    """`LOSS_SCALE` or `SKIPPED_STEPS`."""
    return SeriesInfo(name, "loss_scale", name, _AMP_TITLES[name])


def system_series(name: str) -> SeriesInfo:
    """Throughput, time or memory."""
    return SeriesInfo(name, "system", name, name)


def other_series(name: str) -> SeriesInfo:
    """A series of which nothing is known but its name."""
    return SeriesInfo(name, "other", name, name, logged=True)


def logged_series(name: str, passes: Collection[str] = ()) -> SeriesInfo:
    """A value that the user logs. One named as the monitor names its own is drawn beside those."""
    return _by_convention(name, {*passes, *_USUAL_PASSES})._replace(logged=True)


def own_series(name: str, chart: str | None = None) -> SeriesInfo:
    """A series at the user's own steps. It is one line of a `chart`, if that is given."""
    info = logged_series(name)
    if chart is not None:
        info = other_series(name)._replace(quantity=chart, title=chart)
    return info._replace(own_steps=True)


def restored_name(phase: str, number: int = 1) -> str:
    """The name of a pass that is run again with other weights, such as the best checkpoint's."""
    return f"{phase}_restored" + (f"_{number}" if number > 1 else "")


def is_restored(info: SeriesInfo) -> bool:
    """Whether it is a result of a pass with a `restored_name`."""
    return bool(re.search(r"_restored(_[0-9]+)?$", info.phase or ""))


def to_entry(series: Iterable[SeriesInfo]) -> dict[str, Any]:
    """The data of a "series" entry."""
    return {info.name: dict(zip(info._fields[1:], info[1:], strict=True)) for info in series}


def from_entry(data: Mapping[str, Any]) -> dict[str, SeriesInfo]:
    """The series that a "series" entry describes. What this version does not know is left out."""
    return {name: _from_fields(name, fields) for name, fields in data.items()}


def completed(names: Collection[str], stored: Schema) -> dict[str, SeriesInfo]:
    """The schema of a file, with guesses for the series that an earlier version recorded."""
    timed = {name.removeprefix(PASS_SECONDS) for name in names if name.startswith(PASS_SECONDS)}
    undescribed = [name for name in names if name not in stored]
    passes = {*timed, *_USUAL_PASSES}
    if not any(name.startswith("system/") for name in names):
        # Under Every(system=0), a pass left no other trace.
        passes |= {name.removesuffix("/loss") for name in undescribed if name.endswith("/loss")}
    schema = dict(stored)
    for name in undescribed:
        info = _by_convention(name, passes)
        is_own = info.role != "other" and (not info.is_pass or info.phase in timed)
        schema[name] = info._replace(logged=not is_own)
    return {name: schema[name] for name in names}


def _from_fields(name: str, fields: object) -> SeriesInfo:
    given = fields if isinstance(fields, Mapping) else {}
    text: dict[str, Any] = {key: value for key, value in given.items() if isinstance(value, str)}
    quantity = text.get("quantity", name)
    return SeriesInfo(
        name,
        text["role"] if text.get("role") in get_args(Role) else "other",
        quantity,
        text.get("title", quantity),
        text.get("phase"),
        text["direction"] if text.get("direction") in get_args(Direction) else None,
        bool(given.get("logged")),
        bool(given.get("own_steps")),
    )


def _phase_in(name: str, passes: Collection[str]) -> str | None:
    """The longest phase that `name` begins with. A pass's own name may hold slashes."""
    while "/" in name:
        name = name.rpartition("/")[0]
        if name in (TRAIN, TRAIN_EPOCH) or (name in passes and name not in RESERVED_PREFIXES):
            return name
    return None


def _by_convention(name: str, passes: Collection[str]) -> SeriesInfo:
    prefix, _, rest = name.partition("/")
    if rest and prefix == "loss":
        return loss_series(TRAIN, rest)
    if name == CLIPPED:
        return clipping_series(name)
    for role in _GROUPS:
        if rest and prefix == role:
            return group_series(role, rest)
    if rest and prefix == "system":
        return system_series(name)
    if name in _AMP_TITLES:
        return amp_series(name)
    phase = _phase_in(name, passes)
    quantity = name if phase is None else name[len(phase) + 1 :]
    head, _, last = quantity.rpartition("/")
    metric = metric_named(last)
    if quantity.partition("/")[0] == "loss":
        info = loss_series(phase or TRAIN, quantity.partition("/")[2] or "total")
    elif metric and (phase or not head):
        info = metric_series(phase or TRAIN, last, head)
    else:
        is_cost = last in _LOWER_IS_BETTER or "loss" in name.split("/")
        direction = "min" if is_cost else metric.direction if metric else None
        info = SeriesInfo(name, "other", quantity, quantity, phase, direction)
    return info._replace(name=name)
