"""Histograms that the user logs."""

import importlib
import json
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from nbmonitor.media import limits
from nbmonitor.media.copies import Array, copy_numbers
from nbmonitor.media.encoded import Captured, Encoded
from nbmonitor.media.value import Value, ready
from nbmonitor.records import Media, histogram_edges

Bins = int | str | Array

_RULES = ("auto", "fd", "doane", "scott", "stone", "rice", "sturges", "sqrt")
# With one outlier, these fill the memory with bins.
_UNBOUNDED_RULES = ("fd",) if np.lib.NumpyVersion(np.__version__) >= "2.3.0" else ("fd", "auto")
# More values than this are counted at once, since their copies would crowd the memory.
_MAX_WAITING_BYTES = 64_000_000


class Histogram(Value):
    """A distribution to log: `values` of any shape, or `np_histogram=(counts, edges)`.

    `bins` is as in `numpy.histogram`; `num_bins` is W&B's name for it.
    """

    def __init__(
        self,
        values: Any = None,
        bins: Any = 64,
        *,
        np_histogram: Any = None,
        num_bins: int | None = None,
    ) -> None:
        super().__init__(lambda: _capture(values, num_bins or bins, np_histogram))

    @property
    def edges(self) -> Array:
        """Ascending, and one more than `counts`."""
        return self._counted[0]

    @property
    def counts(self) -> Array:
        """How many values are in each bin."""
        return self._counted[1]

    @property
    def non_finite(self) -> int:
        """How many values were NaN or infinite, and so are in no bin."""
        return self._counted[2]

    @cached_property
    def _counted(self) -> tuple[Array, Array, int]:
        stored = json.loads(self.captured().encode().data)
        return *_checked(stored["edges"], stored["counts"]), int(stored["non_finite"])


def encode_histogram(edges: Any, counts: Any, non_finite: int = 0, **details: Any) -> Encoded:
    """Bins as a record. The edges are finite and ascend, and may be unequal or repeat."""
    edges, counts = _checked(edges, counts)
    stored = {"edges": edges.tolist(), "counts": counts.tolist(), "non_finite": int(non_finite)}
    data = json.dumps(stored, separators=(",", ":")).encode()
    return Encoded("histogram", data, {"bins": len(counts), **details})


def decode_histogram(record: Media) -> Histogram:
    """A `Histogram` with its edges and counts."""
    _check_bins((record.data.count(b",") - 2) // 2)
    histogram = Histogram.__new__(Histogram)
    Value.__init__(histogram, lambda: ready(Encoded("histogram", record.data, record.details)))
    _ = histogram.edges  # Damage shows here, and not at first use.
    return histogram


def capture_values(values: Any, bins: Any, encode: Callable[[Array, Bins], Encoded]) -> Captured:
    """Checked copies of `values` and `bins`, which `encode` will count."""
    bins = _checked_bins(bins)
    copy = copy_numbers(values, "A histogram's values").ravel(order="K")
    if not copy.size:
        raise ValueError("The histogram has no values. Log it only when there are some.")
    if copy.nbytes > _MAX_WAITING_BYTES:
        return ready(encode(copy, bins))
    return Captured(copy.nbytes, partial(encode, copy, bins))


def count(values: Array, bins: Bins) -> tuple[Array, Array, int]:
    """`numpy.histogram`'s edges and counts of the finite values, and the number of the others."""
    finite = values[np.isfinite(values)]
    if finite.dtype.kind == "b" or finite.dtype == np.float16:
        finite = finite.astype(np.float32)
    with np.errstate(all="ignore"):
        try:
            if isinstance(bins, str) and bins in _UNBOUNDED_RULES and finite.size:
                _check_bins(_freedman_diaconis(finite.astype(np.float64)))
            counts, edges = np.histogram(finite, bins)
            _check_bins(len(counts))
        except (ValueError, IndexError, OverflowError, MemoryError):
            # The range is too narrow or too wide for the dtype, or for a rule's bins.
            finite = finite.astype(np.float64)
            edges = histogram_edges(finite.min(), finite.max(), bins if type(bins) is int else 64)
            counts, edges = np.histogram(finite, np.maximum.accumulate(edges))
    return edges, counts, values.size - finite.size


def _capture(values: Any, bins: Any, np_histogram: Any) -> Captured:
    if (values is None) == (np_histogram is None):
        raise TypeError("Give Histogram either values, or np_histogram=(counts, edges).")
    if np_histogram is None:
        return capture_values(values, bins, _encode)
    if len(np_histogram) != 2:
        raise ValueError("np_histogram must be (counts, edges), as numpy.histogram returns.")
    edges, counts = _checked(np_histogram[1], np_histogram[0])
    return Captured(edges.nbytes + counts.nbytes, partial(encode_histogram, edges, counts))


def _encode(values: Array, bins: Bins) -> Encoded:
    return encode_histogram(*count(values, bins))


def _freedman_diaconis(values: Array) -> int:
    least, lower, upper, most = np.percentile(values, [0, 25, 75, 100])
    return int((most - least) * np.cbrt(values.size) / 2 / (upper - lower)) if upper > lower else 1


def _check_bins(bins: int) -> None:
    limits.check("The histogram", bins, limits.MAX_HISTOGRAM_BINS, "bins", "Use fewer.")


def _checked_bins(bins: Any) -> Bins:
    if isinstance(bins, str):
        if bins in _RULES:
            # numpy's rules import this. See `load_pillow` for why the encoding thread must not.
            importlib.import_module("numpy.ma")
            return bins
    elif isinstance(bins, int | np.integer):
        _check_bins(int(bins))
        if bins >= 1:
            return int(bins)
    elif hasattr(bins, "__len__") and len(bins) >= 2:
        return _checked(bins, np.zeros(len(bins) - 1))[0]
    raise ValueError(f"bins must be a count, a list of edges or one of {_RULES}, not {bins!r}.")


def _checked(edges: Any, counts: Any) -> tuple[Array, Array]:
    _check_bins(max(len(counts), len(edges) - 1))
    edges = copy_numbers(edges, "A histogram's edges").astype(np.float64)
    counts = copy_numbers(counts, "A histogram's counts").astype(np.float64)
    if counts.ndim != 1 or edges.shape != (len(counts) + 1,):
        raise ValueError(
            f"A histogram cannot have edges of shape {edges.shape} and counts of shape "
            f"{counts.shape}. Give a row of counts, and one more edge than counts."
        )
    # JSON has no infinity, and TensorBoard writes open ends this way too.
    edges = edges.clip(-np.finfo(np.float64).max, np.finfo(np.float64).max)
    if not ((edges[1:] >= edges[:-1]).all() and np.isfinite(counts).all()):
        raise ValueError("A histogram's edges must ascend, and its counts must be finite.")
    whole = (counts == np.rint(counts)).all() and (np.abs(counts) < 2**63).all()
    return edges, counts.astype(np.int64) if whole else counts
