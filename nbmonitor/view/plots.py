"""matplotlib plots of series. Nothing here touches pyplot."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from nbmonitor.records import Points
from nbmonitor.view import curves

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader

# Users' names are text, never TeX.
LITERAL: Mapping[str, Any] = {"parse_math": False, "usetex": False}

# A short series gets a dot at each point, and a long one a thinner line.
_FEW_POINTS, _MANY_POINTS = 30, 500
# matplotlib's ticks overflow near the largest float.
_LARGEST = 1e300
# Written out, steps from here on would run into each other.
_LONG_STEPS = 1e6


class Plot(Figure):
    """A figure that a notebook draws even if pyplot's inline backend was never started."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def plot(reader: RunReader, names: Sequence[str]) -> Figure:
    """Every recorded point of the series, on one pair of axes."""
    chosen = curves.choose_recorded(names, reader.schema())
    figure = Plot(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot()
    lines = draw_series(axes, {name: reader.series(name) for name in chosen})
    axes.set_xlabel("step")
    axes.set_ylabel(curves.axis_title(chosen), **LITERAL)
    if len(lines) > 1:
        add_legend(axes, lines)
    return figure


def draw_series(axes: Axes, series: Mapping[str, Points]) -> list[Line2D]:
    """A labelled line for each series, with a cross at the top for each value it cannot show."""
    lines = []
    for index, (label, (steps, values)) in enumerate(series.items()):
        colour = curves.PALETTE[index % len(curves.PALETTE)]
        shown = np.where(np.abs(values) < _LARGEST, values, np.nan)
        dots = np.full(len(steps), True) if len(steps) <= _FEW_POINTS else curves.lone_points(shown)
        width = 0.7 if len(steps) > _MANY_POINTS else 1.4
        lines += axes.plot(steps, shown, color=colour, linewidth=width, label=label)
        if dots.any():
            lines[-1].set(marker="o", markersize=3, markevery=dots)
        if len(broken := steps[np.isnan(shown)]):
            top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(broken, np.ones(len(broken)), "x", color=colour, markersize=4, **top)
    _style_axes(axes)
    return lines


def _style_axes(axes: Axes) -> None:
    """A quiet frame and grid, with whole steps along the bottom."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.6)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    is_long = np.abs(axes.get_xlim()).max() >= _LONG_STEPS
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if is_long else "{x:,.0f}")


def add_legend(axes: Axes, lines: Sequence[Line2D], **options: Any) -> None:
    """A legend of the lines' labels. They are set afterwards, or one like "_x" would be dropped."""
    # The search for the emptiest corner is slow, and warns of it, where there are many points.
    crowded = sum(np.size(line.get_xdata()) for line in lines) > 100_000
    options = {"frameon": False, "loc": "upper right" if crowded else "best", **options}
    legend = axes.legend(lines, [" "] * len(lines), **options)
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set(text=line.get_label(), **LITERAL)
