"""A picture of a run's overview, for viewers that run no scripts."""

import io
import warnings
from collections.abc import Iterable, Mapping

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from PIL import Image

from nbmonitor.records import Floats, Points
from nbmonitor.schema import STATISTICS, TRAIN, TRAIN_EPOCH, TRAINING_LOSS, SeriesInfo
from nbmonitor.text import counted, printable
from nbmonitor.view import curves
from nbmonitor.view.history import History
from nbmonitor.view.plots import LITERAL, add_legend, draw_series
from nbmonitor.view.series_history import MAIN_SERIES

_FIRST = ("loss", "accuracy", "f1", "learning rate")
_COLUMNS = 3
_MAX_CHARTS = 6
_MAX_LINES = 5
_MAX_LABEL_LENGTH = 32
_MANY_POINTS = 500
# As many as there is room for beside a chart.
_TICK_DIGITS = 6
# In inches, at 100 pixels each. A fixed layout draws in half the time of a solved one.
_WIDTH, _HEADER, _ROW = 10.8, 0.6, 2.4
_MUTED = "#5f6b7a"
_STYLE = {
    "font.size": 8.5,
    "axes.prop_cycle": cycler(color=curves.PALETTE),
    "axes.grid": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "text.color": "#1f2733",
    "axes.edgecolor": "#c5ccd6",
    "xtick.color": "#c5ccd6",
    "ytick.color": "#c5ccd6",
    "xtick.labelcolor": _MUTED,
    "ytick.labelcolor": _MUTED,
}
# The usual range of log10(update / parameter).
_HEALTHY_RATIOS = (-4, -2)
_LOG_RATIO = STATISTICS["updates"].index("log_ratio")


def snapshot(history: History) -> bytes:
    """A PNG of the header and the first few charts, whatever the user's matplotlib style."""
    ratios = _update_ratios(history)
    series = map(history.series.info, history.series_names())
    picture = history.media.latest_picture()
    extras = bool(ratios) + bool(picture)
    charts = list(_charts(series).items())[: _MAX_CHARTS - extras]
    count = len(charts) + extras
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # Such as a glyph that the font lacks, which the user can do nothing about.
        warnings.simplefilter("ignore")
        figure, places = _axes_grid(count)
        _draw_header(figure, history)
        for axes, ((title, is_own), names) in zip(places, charts, strict=False):
            shown = list(names.items())[:_MAX_LINES]
            lines = draw_series(axes, {label: history.points(name) for label, name in shown})
            for line in lines:
                if np.size(line.get_xdata()) > _MANY_POINTS:
                    line.set_linewidth(0.7)
            _label_values(axes)
            if is_own and len(names) == 1:
                (title,) = names.values()
            _set_title(axes, title[:1].upper() + title[1:] if title in _FIRST else title)
            if len(lines) > 1:
                add_legend(axes, lines, handlelength=1.2)
        if picture:
            _draw_picture(places[len(charts)], *picture)
        if ratios:
            _draw_ratios(places[-1], ratios)
        return _png(figure)


def _charts(series: Iterable[SeriesInfo]) -> dict[tuple[str, bool], dict[str, str]]:
    """Series names by chart and label. Training and the passes share a metric's chart.

    A chart is a title, and whether its series are at the user's own steps.
    """
    charts: dict[tuple[str, bool], dict[str, str]]
    charts = {(title, own): {} for own in (False, True) for title in _FIRST}
    for info in sorted(series, key=_line_order):
        if info.role in ("system", "loss_scale") or info.phase == TRAIN_EPOCH:
            continue
        if info.role == "loss" and info.phase == TRAIN:
            title, label = "loss", info.quantity.partition("/")[2] or TRAIN
        elif info.role == "learning_rate":
            title, label = "learning rate", f"group {info.group}"
        elif info.phase is not None:
            title, label = info.quantity, info.phase
        else:
            title, label = info.quantity if info.own_steps else info.name, info.group
        chart = charts.setdefault((title, info.own_steps), {})
        chart[info.name if _clipped(label) in chart else _clipped(label)] = info.name
    return {title: chart for title, chart in charts.items() if chart}


def _line_order(info: SeriesInfo) -> tuple[bool, bool]:
    """Training's line comes first on each chart, and so has the same colour on all."""
    return info.name != TRAINING_LOSS, info.phase != TRAIN or info.role == "loss"


def _update_ratios(history: History) -> dict[int, Floats]:
    """The lowest, median and highest log ratio over the tensors, by step."""
    updates = history.tensors.kinds.get("updates")
    summary = {}
    for step, parts in updates.statistics.by_step.items() if updates else ():
        ratios = np.concatenate([values[:, _LOG_RATIO] for _, values in parts])
        if len(finite := ratios[np.isfinite(ratios)]):
            summary[step] = np.percentile(finite, [0, 50, 100])
    return summary


def _axes_grid(count: int) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(max(count, 1), _COLUMNS)
    rows = -(-count // columns)
    height, width = _HEADER + rows * _ROW, _WIDTH / columns
    figure = Figure(figsize=(_WIDTH, height), dpi=100)
    places = []
    for row, column in (divmod(index, columns) for index in range(count)):
        left, bottom = column * width + 0.7, (rows - 1 - row) * _ROW + 0.35
        box = (left / _WIDTH, bottom / height, (width - 0.95) / _WIDTH, (_ROW - 0.75) / height)
        places.append(figure.add_axes(box))
    return figure, places


def _draw_header(figure: Figure, history: History) -> None:
    summary = history.summary()
    fields = [str(summary["status"]), f"step {summary['step']:,}"]
    schema = history.schema()
    main = [name for name in MAIN_SERIES if name in schema]
    if TRAINING_LOSS not in schema:
        main = [name for name, info in schema.items() if info.is_total_loss or name in main][:3]
    if standing := history.goal.leading():
        fields.append(standing.text(_clipped(standing.goal.series.replace("/", " "))))
        main = [name for name in main if name != standing.goal.series][:1]
    for name in main:
        if len(values := history.points(name).values):
            caption = "loss" if name == TRAINING_LOSS else _clipped(name.replace("/", " "))
            fields.append(f"{caption} {values[-1]:.4g}")
    if findings := history.info.notes()["finding_count"]:
        fields.append(counted(findings, "finding"))
    place = {"transform": figure.dpi_scale_trans, "va": "baseline", **LITERAL}
    top = figure.get_figheight() - 0.38
    figure.text(0.2, top, _clipped(history.name, 24), size=13, weight="bold", **place)
    figure.text(_WIDTH - 0.25, top, "  ·  ".join(fields), size=9, color=_MUTED, ha="right", **place)


def _draw_picture(axes: Axes, name: str, step: int, data: bytes) -> None:
    with Image.open(io.BytesIO(data)) as image:
        axes.imshow(np.asarray(image.convert("RGBA")))
    axes.set_anchor("NW")
    axes.set_axis_off()
    _set_title(axes, f"{_clipped(name, 18)}, step {step:,}")


def _draw_ratios(axes: Axes, ratios: Mapping[int, Floats]) -> None:
    steps = np.array(list(ratios), np.int64)
    lowest, median, highest = np.array(list(ratios.values())).T
    band = axes.axhspan(*_HEALTHY_RATIOS, color=curves.PALETTE[2], alpha=0.1, linewidth=0)
    spread = axes.fill_between(
        steps, lowest, highest, color=curves.PALETTE[0], alpha=0.2, linewidth=0
    )
    (line,) = draw_series(axes, {"median": Points(steps, median)})
    _set_title(axes, "Update ratio, log10")
    axes.legend(
        [line, spread, band],
        ["median", "all tensors", "usual"],
        loc="lower left",
        ncols=3,
        handlelength=1.0,
        columnspacing=1.0,
        handletextpad=0.5,
    )
    low, high = axes.get_ylim()
    axes.set_ylim(low - 0.2 * (high - low), high)


def _label_values(axes: Axes) -> None:
    """Plain numbers, unless they need so many digits that matplotlib's offset reads better."""
    if curves.digits_apart(*axes.get_ylim()) <= _TICK_DIGITS:
        axes.yaxis.set_major_formatter(f"{{x:.{_TICK_DIGITS}g}}")


def _set_title(axes: Axes, title: str) -> None:
    axes.set_title(_clipped(title), loc="left", size=9.5, weight="bold", y=1.04, **LITERAL)


def _clipped(text: str, length: int = _MAX_LABEL_LENGTH) -> str:
    text = printable(text)
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _png(figure: Figure) -> bytes:
    """The figure with a palette of 256 colours, at about a third of the size."""
    full, small = io.BytesIO(), io.BytesIO()
    figure.savefig(full, format="png", pil_kwargs={"compress_level": 0})
    with Image.open(full) as image:
        image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(small, format="png")
    return small.getvalue()
