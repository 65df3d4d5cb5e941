"""Histograms and precision-recall curves with the very numbers of torch's writer."""

from functools import cache, partial
from itertools import accumulate, repeat, takewhile
from typing import Any

import numpy as np

from nbmonitor import signals
from nbmonitor.media import Captured, Encoded, encode_histogram
from nbmonitor.media.copies import Array, copy_numbers
from nbmonitor.media.histogram import Bins, capture_values, count
from nbmonitor.media.value import ready

_MAX_THRESHOLDS = 127
_CURVE_COLUMNS = (
    "true_positives",
    "false_positives",
    "true_negatives",
    "false_negatives",
    "precision",
    "recall",
)


@cache
def default_edges() -> tuple[float, ...]:
    """TensorFlow's edges: 0, and from 1e-12 to 1e20 either side, each a tenth beyond the last."""
    growing = accumulate(repeat(1.1), lambda edge, factor: edge * factor, initial=1e-12)
    positive = list(takewhile(lambda edge: edge < 1e20, growing))
    return (*(-edge for edge in reversed(positive)), 0, *positive)


def histogram(values: Any, bins: Any, max_bins: int | None) -> Captured:
    """Values to be counted, without the empty bins at either end."""
    if max_bins is not None and int(max_bins) < 1:
        raise ValueError(f"max_bins must be at least 1, or None, not {max_bins}.")
    return capture_values(values, bins, partial(_encode_histogram, max_bins and int(max_bins)))


def raw_histogram(totals: dict[str, Any], right_edges: Any, counts: Any) -> Captured:
    """Bins that were counted already. The first begins at the minimum."""
    edges = copy_numbers(right_edges, "bucket_limits").astype(np.float64)
    counts = copy_numbers(counts, "bucket_counts")
    if edges.ndim != 1 or not edges.size or edges.shape != counts.shape:
        raise ValueError(
            f"bucket_limits has shape {edges.shape} and bucket_counts {counts.shape}. Give the "
            "right edge of each bin: with numpy.histogram's edges, that is edges[1:]."
        )
    details = {name: float(copy_numbers(value, name).item()) for name, value in totals.items()}
    # Open ends reach only as far as the values.
    inner, largest = edges[np.abs(edges) < np.finfo(np.float64).max], np.finfo(np.float64).max
    low, high = np.fmin.reduce([details["min"], *inner]), np.fmax.reduce([details["max"], *inner])
    edges = np.concatenate([[-largest], edges]).clip(low, high)
    return ready(encode_histogram(edges, counts, 0, **details))


def pr_curve(labels: Any, predictions: Any, thresholds: int, weights: Any) -> Any:
    """A DataFrame of labels of 0 and 1 and their probabilities, at evenly spaced thresholds."""
    truth, scores = copy_numbers(labels, "labels"), copy_numbers(predictions, "predictions")
    shares = copy_numbers(1.0 if weights is None else weights, "weights")
    if truth.size != scores.size or shares.size not in (1, truth.size):
        if truth.shape == scores.shape and _broadcasts(shares.shape, truth.shape):
            shares = np.broadcast_to(shares, truth.shape)
        else:
            raise ValueError(
                f"labels has shape {truth.shape}, predictions {scores.shape} and weights "
                f"{shares.shape}. Give one probability for each label, such as probabilities[:, 1]."
            )
    if int(thresholds) < 2:
        raise ValueError(f"num_thresholds must be at least 2, not {thresholds}.")
    return _curve_table(_count_curve(truth, scores, shares, min(int(thresholds), _MAX_THRESHOLDS)))


def raw_pr_curve(*columns: Any) -> Any:
    """A DataFrame of a curve that was counted already."""
    copies = [copy_numbers(column, "A curve's column") for column in columns]
    if copies[0].ndim != 1 or len({copy.shape for copy in copies}) > 1:
        shapes = ", ".join(str(copy.shape) for copy in copies)
        raise ValueError(f"The curve has shapes {shapes}. Give each a value for each threshold.")
    return _curve_table(copies)


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(onto), strict=False)
    return len(shape) <= len(onto) and all(size in (1, other) for size, other in pairs)


def _encode_histogram(max_bins: int | None, values: Array, bins: Bins) -> Encoded:
    values = values.astype(np.float64)
    if np.array_equal(bins, default_edges()):
        # TensorBoard's bins would leave out a value that has exploded.
        finite = values[np.isfinite(values)]
        bins = np.union1d(
            bins, [finite.min(initial=default_edges()[0]), finite.max(initial=default_edges()[-1])]
        )
    edges, counts, non_finite = count(values, bins)
    if max_bins is not None and len(counts) > max_bins:
        firsts = np.arange(0, len(counts), len(counts) // max_bins)
        edges, counts = np.append(edges[firsts], edges[-1]), np.add.reduceat(counts, firsts)
    if (used := np.flatnonzero(counts)).size:
        edges, counts = edges[used[0] : used[-1] + 2], counts[used[0] : used[-1] + 1]
    else:
        edges, counts = edges[[0, -1]], counts[:1]
    finite = values[np.isfinite(values)] if non_finite else values
    details: dict[str, float] = {"num": finite.size}
    if finite.size:
        with np.errstate(over="ignore", invalid="ignore"):
            details |= {"min": float(finite.min()), "max": float(finite.max())}
            # Not `dot`, whose BLAS threads would compete with training.
            details |= {"sum": float(finite.sum()), "sum_squares": float(np.square(finite).sum())}
    return encode_histogram(edges, counts, non_finite, **details)


def _count_curve(truth: Array, scores: Array, shares: Array, thresholds: int) -> list[Array]:
    scores = scores if scores.dtype.kind == "f" else scores.astype(np.float64)
    with np.errstate(all="ignore"):
        places = np.floor(scores.ravel() * (thresholds - 1))
        # As in TensorBoard, a score outside 0 to 1 is not counted.
        inside = (places >= 0) & (places < thresholds)

        def at_or_above(amounts: Array) -> Array:
            weights = (amounts * shares.ravel())[inside]
            found = np.bincount(places[inside].astype(np.intp), weights, minlength=thresholds)
            return np.cumsum(found[::-1])[::-1]

        positive = truth.ravel().astype(np.float64)
        hits, alarms = at_or_above(positive), at_or_above(1 - positive)
        precision = hits / np.maximum(hits + alarms, 1e-7)
        recall = hits / np.maximum(hits[0], 1e-7)
    return [hits, alarms, alarms[0] - alarms, hits[0] - hits, precision, recall]


def _curve_table(columns: list[Array]) -> Any:
    with signals.deferred():
        import pandas as pd

    floats = (column.astype(np.float64) for column in columns)
    named = dict(zip(_CURVE_COLUMNS, floats, strict=True))
    return pd.DataFrame({"threshold": np.linspace(0, 1, len(columns[0])), **named})
