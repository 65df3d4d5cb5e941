"""A class's ROC and precision-recall curves, as exact counts at a few thresholds."""

import math
from typing import Any

import numpy as np

from nbmonitor.metrics.ranking import Area, Ranked
from nbmonitor.records import Floats

_ALL_POINTS, _MOST_POINTS, _FEWEST_POINTS = 600, 196, 12
_DIGITS = 10.0 ** np.arange(1, 13)[:, None]


def curve(ranked: Ranked, areas: dict[str, Area], threshold: float, among: int) -> dict[str, Any]:
    """One of `among` items of an entry's `curves`. It has a point at `threshold`."""
    true, false = ranked.true, ranked.false
    if len(true) > (points := min(max(_ALL_POINTS // among, _FEWEST_POINTS), _MOST_POINTS)):
        # Even steps in recall, in false positives, and in precision, which with rare positives
        # falls long before the ROC curve moves.
        halves, quarters = (np.arange(1, points // n) / (points // n) for n in (2, 4))
        alarms = np.append(quarters * false[-1], quarters / (1 - quarters) * true[-1])
        usual = max(ranked.above(math.log(threshold / (1 - threshold))) - 1, 0)
        by_true = true.searchsorted(np.ceil([*halves * true[-1], true[-1]]).astype(np.int64))
        by_false = false.searchsorted(alarms.astype(np.int64)).clip(max=len(true) - 1)
        kept = np.array(sorted({0, usual, len(true) - 1, *by_true.tolist(), *by_false.tolist()}))
    else:
        kept = np.arange(len(true))
    above, below = _sigmoid(ranked.lowest(kept[:-1])), _sigmoid(ranked.highest(kept[:-1] + 1))
    return {
        "class": ranked.column,
        "positives": int(true[-1]),
        "negatives": int(false[-1]),
        **{name: area.value for name, area in areas.items()},
        "error": max(area.error for area in areas.values()),
        "thresholds": [*_between(below, above, threshold).tolist(), 0.0],
        "true_positives": true[kept].tolist(),
        "false_positives": false[kept].tolist(),
    }


@np.errstate(over="ignore")
def _sigmoid(log_odds: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-log_odds)))


def _between(low: Floats, high: Floats, preferred: float) -> Floats:
    """The shortest numbers that part two scores, clear of both so that rounding cannot matter."""
    middle = (low + high) / 2
    choices = np.vstack(
        [np.full_like(middle, preferred), np.round(middle * _DIGITS) / _DIGITS, middle]
    )
    fits = (choices > low * (1 + 1e-9)) & (choices < high * (1 - 1e-9))
    fits[-1] = True
    return np.asarray(choices[fits.argmax(0), np.arange(len(middle))])
