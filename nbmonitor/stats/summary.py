"""Statistics and histograms of tensors, from the rows that `reduction` leaves."""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nbmonitor.records import Floats, Ints
from nbmonitor.schema import BASE_STATISTICS
from nbmonitor.stats import columns
from nbmonitor.stats.flatten import FlatValues, flatten
from nbmonitor.stats.reduction import Reducer

_SCALED = [BASE_STATISTICS.index(name) for name in ("mean", "std", "mean_abs", "min", "max", "l2")]
_LOWEST_LOG_RATIO = -10.0


class Summary(NamedTuple):
    """A row of `BASE_STATISTICS` and of histogram counts for each tensor."""

    values: Floats
    counts: Ints

    def column(self, statistic: str) -> Floats:
        """One statistic of every tensor."""
        return self.values[:, BASE_STATISTICS.index(statistic)]

    def take(self, rows: list[int]) -> "Summary":
        """The summary of some of the tensors."""
        return Summary(self.values.take(rows, 0), self.counts.take(rows, 0))

    def divided(self, scale: float) -> "Summary":
        """The summary of the tensors divided by a positive `scale`."""
        if scale == 1:
            return self
        values = self.values.copy()
        values[:, _SCALED] /= scale
        return Summary(values, self.counts)


def summarise(
    tensors: Sequence[Tensor], bins: int, minus: Sequence[Tensor] | None = None
) -> Summary:
    """Describe each tensor, or its change from `minus`."""
    reducer = Reducer(bins)
    for pair in with_minus(tensors, minus):
        if reducer.add_as_it_is(*pair) is None:
            reducer.add(flatten(*pair))
    return summary_of(reducer.rows())


def with_minus(
    tensors: Sequence[Tensor], minus: Sequence[Tensor] | None
) -> list[tuple[Tensor, Tensor | None]]:
    """Each tensor with what is subtracted from it, if anything."""
    return [(tensor, minus[index] if minus else None) for index, tensor in enumerate(tensors)]


def reduced(sources: Iterable[FlatValues], bins: int) -> Floats:
    """Their rows. A source that is a copy need not outlive its turn."""
    reducer = Reducer(bins)
    for source in sources:
        reducer.add(source)
    return reducer.rows()


@np.errstate(all="ignore")
def summary_of(rows: Floats) -> Summary:
    """The statistics and histograms that reduced rows stand for."""
    finite, non_finite, non_zero = rows.T[columns.FINITE : columns.MEAN]
    low, high, *_, mean, mean_abs, std = np.where(finite > 0, rows.T[: columns.BINS], np.nan)
    mean, std = np.minimum(np.maximum(mean, low), high), np.where(low == high, 0, std)
    statistics = {
        "count": finite + non_finite,
        "mean": mean,
        "std": std,
        "mean_abs": mean_abs,
        "min": low,
        "max": high,
        "l2": np.sqrt(finite) * np.hypot(mean, std),
        "zero_fraction": (finite - non_zero) / finite,
        "non_finite": non_finite,
    }
    values = np.array([statistics[name] for name in BASE_STATISTICS]).T.copy()
    return Summary(values, rows[:, columns.BINS :].astype(np.int64))


@np.errstate(all="ignore")
def log_ratios(updates: Summary, parameters: Summary, statistic: str) -> Floats:
    """log10 of update over parameter. NaN where the parameter is all zeros or either not finite."""
    size = parameters.column(statistic)
    ratios = np.maximum(np.log10(updates.column(statistic)) - np.log10(size), _LOWEST_LOG_RATIO)
    finite = updates.column("non_finite") + parameters.column("non_finite") == 0
    return np.where(finite & (size > 0), ratios, np.nan)


def l2_norms(summary: Summary) -> Floats:
    """Each tensor's; 0 for an empty one, and NaN if any value is not finite."""
    norms = np.minimum(np.fmax(summary.column("l2"), 0), sys.float_info.max)
    return np.where(summary.column("non_finite") > 0, np.nan, norms)
