"""Tensor data as frames. js/src/data/tensors.ts reads them."""

from collections.abc import Mapping, Sequence

import numpy as np

from nbmonitor.records import Floats, Ints
from nbmonitor.schema import STATISTICS, Kind
from nbmonitor.view import wire
from nbmonitor.view.histograms import WireHistograms, histogram_arrays, quantise
from nbmonitor.view.tensor_history import Sampled, TensorHistory, tensor_budget

# The latest histograms are exact while they have fewer bins in all than the first of these, and
# are merged into wider bins beyond the second.
_EXACT_BINS = 40_000
_QUANTISED_BINS = 200_000
# The latest statistics of up to so many tensors keep all their digits.
_EXACT_TENSORS = 600

ABSENT, FINITE, NON_FINITE = 0, 1, 2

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
        histograms, lacks_histograms = history.past_histograms(allowed)
        samples = history.statistics.at_most(allowed.samples)
        frames[kind] = pack_samples(
            kind,
            list(history.numbers),
            samples,
            statistics[: allowed.statistics],
            histograms,
            exact=len(samples) <= allowed.exact_samples,
            thinned={
                "statistics": history.statistics.lacks_some(allowed.samples),
                "histograms": lacks_histograms,
            },
        )
    return wire.nest(None, frames)


def pack_samples(
    kind: Kind,
    names: Sequence[str],
    samples: Mapping[int, Sequence[tuple[Ints, Floats]]],
    statistics: Sequence[str],
    histograms: Sequence[WireHistograms] = (),
    *,
    exact: bool = True,
    thinned: Mapping[Sampled, bool],
    whole_within: Mapping[Sampled, bool] | None = None,
) -> bytes:
    """One kind's `statistics` as (tensor, sample) grids. A sample's parts are rows and values.

    `thinned` says what the run has more of, and `whole_within` what lacks nothing between the
    frame's first and last step.
    """
    columns = [STATISTICS[kind].index(name) for name in (*statistics, "non_finite")]
    grid = np.full((len(samples), len(names), len(columns)), np.nan)
    present = np.zeros(grid.shape[:2], bool)
    if parts := [(at, *part) for at, each in enumerate(samples.values()) for part in each]:
        positions, rows, values = zip(*parts, strict=True)
        cells = np.repeat(positions, [*map(len, rows)]), np.concatenate(rows)
        grid[cells], present[cells] = np.concatenate(values)[:, columns], True
    grids, non_finite = grid.T[:-1], grid.T[-1]
    states = np.where(present.T, np.where(non_finite > 0, NON_FINITE, FINITE), ABSENT)
    arrays = {
        "steps": wire.whole(np.array(list(samples), np.int64)),
        "states": states.astype(np.uint8),
        **_narrow(statistics, grids, exact),
        **histogram_arrays(histograms),
    }
    data = {"names": names, "statistics": statistics, "rounded": not exact, "thinned": thinned}
    return wire.pack(data | {"whole_within": whole_within or {}}, arrays)


def pack_latest(tensors: TensorHistory) -> bytes:
    """Every tensor's latest statistics and histogram."""
    histograms = {kind: history.latest_histograms() for kind, history in tensors.kinds.items()}
    total_bins = sum(part.bins.size for parts in histograms.values() for part in parts)
    max_bins = max(_QUANTISED_BINS // max(tensors.tensor_count, 1), 16)
    exact = tensors.tensor_count <= _EXACT_TENSORS
    frames: dict[str, bytes] = {}
    for kind, history in tensors.kinds.items():
        parts = histograms[kind]
        if total_bins > _EXACT_BINS:
            parts = [quantise(part, max_bins) for part in parts]
        arrays = {
            "steps": wire.whole(history.latest_steps),
            **_narrow(STATISTICS[kind], history.latest_values.T, exact),
            **histogram_arrays(parts),
        }
        data = {
            "names": list(history.numbers),
            "statistics": STATISTICS[kind],
            "rounded": not exact,
        }
        frames[kind] = wire.pack(data, arrays)
    return wire.nest(None, frames)


def _narrow(statistics: Sequence[str], values: Floats, exact: bool) -> dict[str, wire.Array]:
    """Each statistic's values: to seven digits, unless `exact` or of a count."""
    arrays = {}
    for name, own, narrow in zip(statistics, values, wire.rounded(values), strict=True):
        if exact or name in ("count", "non_finite"):
            arrays[name] = wire.exact(own)
        else:
            arrays[name] = narrow if narrow.dtype == np.float32 else wire.rounded(own)
    return arrays
