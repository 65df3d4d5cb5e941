"""Statistics and histograms of tensors, from the rows that `reduction` leaves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nbmonitor.records import Floats, Ints, histogram_edges
from nbmonitor.schema import BASE_STATISTICS
from nbmonitor.stats import columns
from nbmonitor.stats.flatten import flatten
from nbmonitor.stats.reduction import Reducer
from nbmonitor.torch_utils.devices import rows_to_host

_SCALED = [BASE_STATISTICS.index(name) for name in ("mean", "std", "mean_abs", "min", "max", "l2")]
_LOWEST_LOG_RATIO = -10.0


class Summary(NamedTuple):
    """A row of `BASE_STATISTICS` and of histogram counts for each tensor."""

    values: Floats
    counts: Ints

    def column(self, statistic: str) -> Floats:
        """One statistic of every tensor."""
        return self.values[:, BASE_STATISTICS.index(statistic)]

    def divided(self, scale: float) -> "Summary":
        """The summary of the tensors divided by a positive `scale`."""
        values = self.values.copy()
        values[:, _SCALED] /= scale
        return Summary(values, self.counts)


def summarise(
    tensors: Sequence[Tensor],
    bins: int,
    minus: Sequence[Tensor] | None = None,
    reducer: Reducer | None = None,
) -> Summary:
    """Describe each tensor, or its change from `minus`, with one transfer for each device."""
    sources = [flatten(*pair) for pair in with_minus(tensors, minus)]
    return summary_of(in_order(*(reducer or Reducer()).rows(sources, bins)))


def with_minus(
    tensors: Sequence[Tensor], minus: Sequence[Tensor] | None
) -> list[tuple[Tensor, Tensor | None]]:
    """Each tensor with what is subtracted from it, if anything."""
    return [(tensor, minus[index] if minus else None) for index, tensor in enumerate(tensors)]


def in_order(order: list[int], blocks: list[Tensor]) -> Floats:
    """A reducer's rows on the host, in the order of their sources."""
    return rows_to_host(blocks)[np.argsort(order)]


@np.errstate(all="ignore")
def summary_of(rows: Floats) -> Summary:
    """The statistics and histograms that reduced rows stand for."""
    low, high, unit, stored, left_out, non_finite = rows.T[: columns.SPREAD]
    total, total_abs, non_zero = rows.T[columns.SUM : columns.SLOTS]
    bins = max(rows.shape[1] - columns.SLOTS - 1, 0)
    count = stored + left_out
    finite = np.where(count > non_finite, count - non_finite, np.nan)
    low, high = (np.where(finite > 0, end, np.nan) for end in (low, high))

    step = (high * unit - low * unit) / max(bins, 1)
    zero_place = np.where((left_out > 0) & (step > 0), -low * unit / step, 0)
    mean_place = (rows[:, columns.SPREAD] + left_out * zero_place) / finite
    mean_square = (rows[:, columns.SPREAD_SQUARED] + left_out * zero_place**2) / finite
    std = np.sqrt(np.maximum(mean_square - mean_place**2, 0)) * step / unit
    mean = np.clip(total / finite / unit, low, high)
    statistics = {
        "count": count,
        "mean": mean,
        "std": std,
        "mean_abs": total_abs / finite / unit,
        "min": low,
        "max": high,
        "l2": np.sqrt(finite) * np.hypot(mean, std),
        "zero_fraction": (finite - non_zero) / finite,
        "non_finite": non_finite,
    }
    values = np.stack([statistics[name] for name in BASE_STATISTICS], axis=1)
    return Summary(values, _histograms(rows, low, high, bins))


def _histograms(rows: Floats, low: Floats, high: Floats, bins: int) -> Ints:
    counts = rows[:, columns.SLOTS : columns.SLOTS + bins].astype(np.int64)
    if not bins:
        return counts
    counts[:, -1] += rows[:, -1].astype(np.int64)
    counts[:, 0] -= rows[:, columns.NON_FINITE].astype(np.int64)
    # Values that were not binned one by one: a constant, and a sparse tensor's zeros.
    constant = low == high
    unbinned = rows[:, columns.ZEROS_LEFT_OUT].astype(np.int64) + constant * counts.sum(1)
    counts[constant] = 0
    if (chosen := np.flatnonzero(unbinned)).size:
        value = np.where(constant, low, 0)[chosen, None]
        inner_edges = histogram_edges(low[chosen], high[chosen], bins)[:, 1:-1]
        counts[chosen, (inner_edges <= value).sum(1)] += unbinned[chosen]
    return counts


@np.errstate(all="ignore")
def log_ratios(updates: Summary, parameters: Summary, statistic: str) -> Floats:
    """log10 of update over parameter. NaN where the parameter is all zeros or either not finite."""
    size = parameters.column(statistic)
    ratios = np.maximum(np.log10(updates.column(statistic)) - np.log10(size), _LOWEST_LOG_RATIO)
    finite = updates.column("non_finite") + parameters.column("non_finite") == 0
    return np.where(finite & (size > 0), ratios, np.nan)


def l2_norms(summary: Summary) -> Floats:
    """Each tensor's; 0 for an empty one, and NaN if any value is not finite."""
    return np.where(summary.column("non_finite") > 0, np.nan, np.nan_to_num(summary.column("l2")))
