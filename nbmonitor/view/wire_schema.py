"""The series' descriptions in the form that the page gets. js/src/data/schema.ts reads it."""

from collections.abc import Iterable

from nbmonitor.schema import CLIPPED, METRICS, SeriesInfo

# The kinds of chart, in order. The metrics' charts have the order of `METRICS` among themselves.
_CHARTS = (
    "loss",
    "metric",
    "named loss",
    "learning_rate",
    "other",
    "gradient_norm",
    CLIPPED,
    "loss_scale",
    "system",
)

# A description's keys and values, without those that the page assumes.
Fields = tuple[tuple[str, object], ...]


def fields_of(info: SeriesInfo) -> Fields:
    """What the page needs to know of a series. For a plain logged value, that is nothing."""
    unprefixed = info.name if info.phase is None else info.name.removeprefix(f"{info.phase}/")
    fields = (
        ("role", info.role, "other"),
        ("phase", info.phase, None),
        ("quantity", info.quantity, unprefixed),
        ("title", info.title, info.quantity),
        ("own", info.own_steps, False),
        ("order", _chart_order(info), 0),
    )
    return tuple((key, value) for key, value, usual in fields if value != usual)


def to_json(described: Iterable[tuple[str, Fields]]) -> list[dict[str, object]]:
    """Each description once, with the `names` of the series that it fits."""
    names: dict[Fields, list[str]] = {}
    for name, fields in described:
        names.setdefault(fields, []).append(name)
    return [{**dict(fields), "names": fitting} for fields, fitting in names.items()]


def _chart_order(info: SeriesInfo) -> int:
    """Charts with a lower number come first. Those of the role "other" have 0."""
    chart: str = "named loss" if info.role == "loss" and not info.is_total_loss else info.role
    chart = CLIPPED if info.name == CLIPPED else chart
    order = (_CHARTS.index(chart) - _CHARTS.index("other")) * (len(METRICS) + 1)
    if info.role != "metric":
        return order
    metric = info.quantity.rpartition("/")[2]
    return order + (list(METRICS).index(metric) if metric in METRICS else len(METRICS))
