"""Tensor data as frames. js/src/data/tensors.ts reads them."""

from collections.abc import Mapping, Sequence

import numpy as np

from nbmonitor.records import Floats, Ints
from nbmonitor.schema import STATISTICS, Kind
from nbmonitor.view import wire
from nbmonitor.view.histograms import WireHistograms, histogram_arrays, quantise
from nbmonitor.view.tensor_history import TensorHistory, tensor_budget

# The latest histograms are exact while they have fewer bins in all than the first of these, and
# are merged into wider bins beyond the second.
_EXACT_BINS = 40_000
_QUANTISED_BINS = 200_000

_ABSENT, _FINITE, _NON_FINITE = 0, 1, 2

# A big model's views hold the first few of these that a kind has. Any others come last.
_BY_USEFULNESS = (
    "log_ratio",
    "std",
    "dead_fraction",
    "mean_abs",
    "saturated_fraction",
    "zero_fraction",
    "mean",
    "max",
    "min",
    "l2",
    "non_finite",
    "count",
)


def pack_past(tensors: TensorHistory) -> bytes:
    """The thinned past of every kind."""
    allowed = tensor_budget(tensors.tensor_count)
    frames: dict[str, bytes] = {}
    for kind, history in tensors.kinds.items():
        ordered = dict.fromkeys((*_BY_USEFULNESS, *STATISTICS[kind]))
        statistics = [name for name in ordered if name in STATISTICS[kind]]
        histograms = history.histograms.at_most(allowed.histogram_samples).values()
        frames[kind] = pack_samples(
            kind,
            list(history.numbers),
            history.statistics.at_most(allowed.samples),
            statistics[: allowed.statistics],
            [part for parts in histograms for part in parts],
        )
    return wire.nest(None, frames)


def pack_samples(
    kind: Kind,
    names: Sequence[str],
    samples: Mapping[int, Sequence[tuple[Ints, Floats]]],
    statistics: Sequence[str],
    histograms: Sequence[WireHistograms] = (),
) -> bytes:
    """One kind's `statistics` as (tensor, sample) grids. A sample's parts are rows and values."""
    columns = [STATISTICS[kind].index(name) for name in (*statistics, "non_finite")]
    grid = np.full((len(samples), len(names), len(columns)), np.nan)
    present = np.zeros(grid.shape[:2], bool)
    for position, parts in enumerate(samples.values()):
        for rows, values in parts:
            grid[position, rows] = values[:, columns]
            present[position, rows] = True
    grids, non_finite = grid.T[:-1], grid.T[-1]
    states = np.where(present.T, np.where(non_finite > 0, _NON_FINITE, _FINITE), _ABSENT)
    arrays = {
        "steps": wire.whole(np.array(list(samples), np.int64)),
        "states": states.astype(np.uint8),
        **_narrow(statistics, grids),
        **histogram_arrays(histograms),
    }
    return wire.pack({"names": names, "statistics": statistics}, arrays)


def pack_latest(tensors: TensorHistory) -> bytes:
    """Every tensor's latest statistics and histogram."""
    histograms = {kind: history.latest_histograms() for kind, history in tensors.kinds.items()}
    total_bins = sum(part.bins.size for parts in histograms.values() for part in parts)
    max_bins = max(_QUANTISED_BINS // max(tensors.tensor_count, 1), 16)
    frames: dict[str, bytes] = {}
    for kind, history in tensors.kinds.items():
        parts = histograms[kind]
        if total_bins > _EXACT_BINS:
            parts = [quantise(part, max_bins) for part in parts]
        arrays = {
            "steps": wire.whole(history.latest_steps),
            **_narrow(STATISTICS[kind], history.latest_values.T),
            **histogram_arrays(parts),
        }
        data = {"names": list(history.numbers), "statistics": STATISTICS[kind]}
        frames[kind] = wire.pack(data, arrays)
    return wire.nest(None, frames)


def _narrow(statistics: Sequence[str], values: Floats) -> dict[str, wire.Array]:
    """Each statistic's values, which are exact for a count. Nearly always all fit in float32."""
    arrays = {}
    for name, own, narrow in zip(statistics, values, wire.rounded(values), strict=True):
        if name in ("count", "non_finite"):
            arrays[name] = wire.exact(own)
        else:
            arrays[name] = narrow if narrow.dtype == np.float32 else wire.rounded(own)
    return arrays
