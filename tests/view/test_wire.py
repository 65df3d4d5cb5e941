import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nbmonitor.view import wire
from nbmonitor.view.histograms import exact_histograms, quantise
from tests.view.frames import unpack
from tests.view.wire_fixture import PATH, fixture

FLOATS = arrays(np.float64, st.integers(0, 20))


def sent(array):
    return unpack(wire.pack(None, {"odd": np.zeros(1, np.uint8), "it": array}))[1]["it"]


@given(FLOATS)
def test_exact_values_arrive_unchanged(values):
    np.testing.assert_array_equal(sent(wire.exact(values)).astype(float), values)


@given(arrays(np.float64, st.integers(0, 20), elements=st.floats(allow_subnormal=False)))
def test_rounded_values_keep_seven_digits_at_any_size(values):
    np.testing.assert_allclose(sent(wire.rounded(values)).astype(float), values, rtol=1e-7)


@pytest.mark.parametrize("largest", [0, 255, 256, 65_536, 2**32, 2**47])
def test_whole_numbers_never_wrap(largest):
    assert sent(wire.whole(np.array([0, largest]))).tolist() == [0, largest]


@given(arrays(np.int64, st.integers(1, 200), elements=st.integers(0, 10**12)))
def test_quantised_bins_stay_near_their_counts_and_never_vanish(counts):
    one = np.zeros(1, np.int64)
    coded = quantise(exact_histograms(one, one, np.zeros(1), np.ones(1), counts[None]), 32)
    bins, width = coded.bins[0], round(coded.highs[0] * len(counts) / coded.bins.shape[1])
    merged = np.pad(counts, (0, width * len(bins) - len(counts))).reshape(-1, width).sum(axis=1)
    assert len(bins) <= 32
    assert (bins > 0).tolist() == (merged > 0).tolist()
    decoded = coded.peaks[0] * (bins / 255) ** 4
    np.testing.assert_allclose(decoded, merged, rtol=0, atol=0.01 * coded.peaks[0])


def test_the_front_ends_fixture_is_what_python_writes_today():
    assert PATH.read_bytes() == fixture(), "Run: python -m tests.view.wire_fixture"
