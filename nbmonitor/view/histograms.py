"""Histograms in the compact form that the browser gets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbmonitor.records import Floats, Ints
from nbmonitor.view import wire

# What a row costs in a frame besides its bins, when it is quantised and when it is exact.
ROW_BYTES, EXACT_ROW_BYTES = 20, 28


class WireHistograms(NamedTuple):
    """Rows of equal bins from `lows` to `highs`, each of one tensor at one step.

    Where `peaks` is 0, `bins` are counts. Elsewhere they are codes, and a count is about
    `peak * (code / 255) ** 4`: within 1% near the peak, and never 0 for a bin that holds a value.
    """

    tensors: Ints
    steps: Ints
    lows: Floats
    highs: Floats
    peaks: Ints
    bins: wire.Array


def exact_histograms(
    tensors: Ints, steps: Ints, lows: Floats, highs: Floats, counts: Ints
) -> WireHistograms:
    return WireHistograms(tensors, steps, lows, highs, np.zeros(len(tensors), np.int64), counts)


def quantise(histograms: WireHistograms, max_bins: int) -> WireHistograms:
    """Exact histograms at one byte a bin, with neighbours merged down to `max_bins`."""
    counts, highs = histograms.bins, histograms.highs
    factor = -(-counts.shape[1] // max_bins)
    if factor > 1:
        bins = counts.shape[1]
        counts = np.add.reduceat(counts, np.arange(0, bins, factor), axis=1, dtype=np.int64)
        if overhang := counts.shape[1] * factor - bins:
            highs = highs + (highs / bins - histograms.lows / bins) * overhang
    peaks = np.maximum(counts.max(axis=1), 1).astype(np.int64)
    shares = counts.astype(np.float32) / peaks[:, None].astype(np.float32)
    codes = np.maximum(np.rint(255 * np.sqrt(np.sqrt(shares))), counts > 0).astype(np.uint8)
    return histograms._replace(highs=highs, peaks=peaks, bins=codes)


def histogram_arrays(parts: Sequence[WireHistograms]) -> dict[str, wire.Array]:
    """The arrays of a frame, for histograms whose bin counts may differ."""
    if not parts:
        return {}
    tensors, steps, lows, highs, peaks = (
        np.concatenate([part[column] for part in parts]) for column in range(5)
    )
    widths = np.repeat([part.bins.shape[1] for part in parts], [len(part.steps) for part in parts])
    narrow = wire.rounded if peaks.any() else wire.exact
    return {
        "histogram_tensors": wire.whole(tensors),
        "histogram_steps": wire.whole(steps),
        "histogram_lows": narrow(lows),
        "histogram_highs": narrow(highs),
        "histogram_peaks": wire.whole(peaks),
        "histogram_widths": wire.whole(widths),
        "histogram_bins": wire.whole(np.concatenate([part.bins.ravel() for part in parts])),
    }
