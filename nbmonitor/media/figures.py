"""The pixels of matplotlib's figures."""

import sys
from typing import Any

import numpy as np

from nbmonitor.media import limits
from nbmonitor.media.copies import Array, is_instance


def is_figure(value: object) -> bool:
    """Whether `value` is a figure, an `Axes`, or pyplot, which stands for its current figure."""
    return (
        is_instance(value, "matplotlib.figure", "FigureBase")
        or is_instance(value, "matplotlib.axes", "Axes")
        or (value is not None and value is sys.modules.get("matplotlib.pyplot"))
    )


def root_of(value: Any) -> Any:
    """The whole figure that `value` stands for."""
    if hasattr(value, "get_figure"):
        return value.figure.figure  # An `Axes` may be in a subfigure.
    if not value.get_fignums():
        raise ValueError("pyplot has no open figure. Log it before plt.show() or plt.close().")
    return value.gcf()


def render(value: Any) -> Array:
    """The figure as RGBA bytes, at its own size. It stays open, on its own canvas."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    figure = root_of(value)
    limits.check_picture(int(figure.bbox.height), int(figure.bbox.width))
    own = figure.canvas
    try:
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.array(canvas.buffer_rgba())
    finally:
        figure.set_canvas(own)
