"""Medians, spread and ratios."""

import statistics
from collections.abc import Sequence


def spread(values: Sequence[float], unit: str, scale: float = 1) -> str:
    """The median, and the lowest and highest value."""
    low, middle, high = (scale * f(values) for f in (min, statistics.median, max))
    style = ",.0f" if middle >= 100 else ".1f"
    return f"{middle:{style}} {unit} ({low:{style}} to {high:{style}})"


def line(label: str, *cells: str) -> None:
    print(f"  {label:<34}" + "".join(f"{cell:<40}" for cell in cells).rstrip(), flush=True)


def times_less(ours: Sequence[float], theirs: Sequence[float]) -> str:
    own = statistics.median(ours)
    return f"{statistics.median(theirs) / own:,.1f}x" if own > 0 else "lost in the noise"
