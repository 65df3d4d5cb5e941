from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmonitor.records import histogram_edges
from nbmonitor.schema import BASE_STATISTICS
from nbmonitor.stats import cpu_large, cpu_small, reduction
from nbmonitor.stats.flatten import flatten
from nbmonitor.stats.summary import log_ratios, summarise
from nbmonitor.torch_utils import devices
from tests import reference

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@pytest.fixture(params=["host", "host, as if large", "accelerator"])
def _either_path(request, monkeypatch):
    """The operators that a GPU would run also run on the CPU."""
    monkeypatch.setattr(devices, "on_host", lambda _: request.param != "accelerator")
    if request.param == "host, as if large":
        monkeypatch.setattr(reduction, "_SMALL", 0)


def check(tensors, bins=64, minus=None):
    summary = summarise(tensors, bins, minus)
    for index, tensor in enumerate(tensors):
        values = reference.as_numpy(tensor)
        if minus:
            values = values - reference.as_numpy(minus[index])
        found = dict(zip(BASE_STATISTICS, summary.values[index], strict=True))
        reference.assert_statistics(found, values)
        assert summary.counts[index].sum() == (found["count"] - found["non_finite"]) * bool(bins)
        # numpy refuses a range too narrow for its bins.
        edges = histogram_edges(np.array(found["min"]), np.array(found["max"]), bins)
        if bins and (np.diff(edges) > 0).all():
            counts, numpy_edges = reference.histogram(values, bins)
            np.testing.assert_array_equal(summary.counts[index], counts)
            np.testing.assert_allclose(edges, numpy_edges, rtol=1e-14 * tensor.is_complex())


numbers = st.one_of(st.floats(width=32), st.integers(-8, 8).map(float), st.floats(-1, 1, width=32))
tensors = st.builds(
    lambda values, dtype: torch.tensor(values, dtype=dtype),
    st.lists(numbers, max_size=12),
    st.sampled_from(DTYPES),
)


@pytest.mark.usefixtures("_either_path")
@settings(max_examples=200)
@given(st.lists(tensors, min_size=1, max_size=6), st.sampled_from([0, 1, 7, 10, 64, 255, 256]))
def test_any_tensors_equal_numpy(tensors, bins):
    check(tensors, bins)


@pytest.mark.usefixtures("_either_path")
@given(tensors, st.integers(1, 5))
def test_blocks_do_not_change_the_result(monkeypatch, tensor, block):
    monkeypatch.setattr(reduction, "_HOST_BLOCK", block)
    monkeypatch.setattr(cpu_large, "_BLOCK", block)
    monkeypatch.setattr(cpu_small, "_BLOCK", block)
    check([tensor, tensor[:1], tensor[1:]])
    check([tensor], minus=[tensor.flip(0).nan_to_num(0, 0, 0)])


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(300_000),
        lambda: torch.randn(100_000).bfloat16(),
        lambda: torch.randn(1000) * 1e-25,
        lambda: torch.randn(1000) * 1e20,
        lambda: torch.randn(200_000) * 1e-3 + 1e3,
        lambda: torch.tensor([-1, -1e-30, 0, 1e-30, 1]),
        lambda: torch.cat([torch.tensor([-1, 1.0]), torch.randn(200_000) * 1e-12]),
        lambda: torch.arange(-100_000, 100_001) / 100_000,
        lambda: torch.full((100_000,), 0.1),
        lambda: torch.full((5,), torch.nan),
        lambda: torch.randn(200_000).index_fill_(0, torch.tensor([5, 150_000]), torch.inf),
        lambda: torch.empty(0, 3),
        lambda: torch.tensor(2.5),
        lambda: torch.randint(-5, 5, (100,)),
        lambda: torch.rand(100) > 0.3,
        lambda: torch.randn(50, dtype=torch.complex64),
        lambda: torch.randn(1, dtype=torch.complex64).conj().imag,
        lambda: torch.randn(8, 3, 5, 5).contiguous(memory_format=torch.channels_last),
        lambda: torch.randn(10, 10)[::2, 1::3],
        lambda: torch.ones(1).expand(7, 3),
        lambda: torch.randn(100).to(torch.float8_e4m3fn),
        lambda: (torch.rand(20, 20) + 1).mul(torch.rand(20, 1) < 0.2).to_sparse(1),
        lambda: torch.sparse_coo_tensor([[1, 1, 3]], [2.0, -5.0, 4.0], (9,), check_invariants=True),
        lambda: torch.zeros(4, 4).to_sparse(),
    ],
)
def test_awkward_tensors_equal_numpy(make):
    torch.manual_seed(0)
    check([make()])
    check([make()], bins=10)


@pytest.mark.usefixtures("_either_path")
@given(
    st.one_of(st.floats(0, 4, width=32), st.integers(0, 9)),
    st.one_of(st.floats(2**-20, 8, width=32), st.integers(1, 9)),
    st.sampled_from([1e-40, 1e-20, 1, 1e30]),
    st.sampled_from([3, 10, 64, 255]),
)
def test_values_are_binned_exactly_on_both_sides_of_every_edge(below, above, scale, bins):
    for low, high in ((-below, above), (-above, below), (below, below + above), (-above, above)):
        ends = torch.tensor([low * scale, high * scale], dtype=torch.float32)
        edges = torch.from_numpy(np.linspace(*ends.tolist(), bins + 1)).float()
        check([torch.cat([edges, edges.nextafter(ends[0]), edges.nextafter(ends[1])])], bins)


def test_threads_do_not_share_scratch_memory():
    torch.manual_seed(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda tensor: check([tensor] * 5), torch.randn(8, 100_000)))


def test_the_usual_tensors_take_the_hosts_shortcuts_and_the_rest_do_not():
    torch.manual_seed(0)
    x = torch.randn(20_000)
    usual = [x, x.relu(), x.bfloat16(), -x.relu().half(), torch.randn(700_001) * 1e-30, x[:9] + 5]
    others = [x.double(), x.abs() + 1, x * 0, x.clamp(-1, 1), x / x.relu(), x[:9] / 0, x.long()]
    sources = dict(enumerate(map(flatten, others + usual)))
    with torch.inference_mode():
        taken, _ = reduction._by_cpu_kernels(sources, 64)
    assert sorted(taken) == list(sources)[len(others) :]
    for bins in (0, 1, 64, 127, 300):
        check(others + usual, bins)


@pytest.mark.parametrize("size", [1e-310, 1e-200, 1e200, 1e308])
def test_float64_extremes_neither_overflow_nor_underflow(size):
    summary = summarise([torch.tensor([-size, size, size, size], dtype=torch.float64)], 4)
    expected = {"mean": size / 2, "std": size * 0.75**0.5, "mean_abs": size}
    for name, value in expected.items():
        assert summary.column(name)[0] == pytest.approx(value, rel=1e-9, abs=0)
    assert summary.counts.tolist() == [[1, 0, 0, 3]]
    assert np.isfinite(histogram_edges(summary.column("min"), summary.column("max"), 4)).all()


def test_counts_stay_exact_past_float32s_integers():
    values = torch.zeros(2**24 + 4, dtype=torch.bfloat16)
    values[0] = 1
    assert summarise([values], 2).counts.tolist() == [[2**24 + 3, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_updates_are_subtracted_without_rounding(dtype):
    torch.manual_seed(0)
    before = (torch.randn(4, 300, 200) * 1e-4).to(dtype).transpose(0, 2)
    check([before + torch.randn_like(before)], minus=[before.clone()])


def test_log_ratio_has_a_floor_and_is_missing_where_it_means_nothing():
    parameters = [torch.ones(3), torch.ones(3), torch.zeros(3), torch.ones(3)]
    updates = [
        torch.full((3,), 2**-10),
        torch.zeros(3),
        torch.ones(3),
        torch.tensor([1, torch.nan]),
    ]
    ratios = log_ratios(summarise(updates, 0), summarise(parameters, 0), "mean_abs")
    np.testing.assert_allclose(ratios, [np.log10(2**-10), -10, np.nan, np.nan])


@pytest.mark.usefixtures("_either_path")
def test_works_in_deterministic_mode_and_under_autocast():
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast("cpu"):
            check([torch.randn(200_000), torch.randn(5), torch.randn(5)])
    finally:
        torch.use_deterministic_algorithms(False)


def test_reducing_reads_nothing_from_the_device():
    """A meta tensor has no values, so any operator that waits for one raises."""
    tensors = [torch.empty(size, device="meta") for size in (5, 5, 10_000_000, 0)]
    sources = [flatten(tensor, tensor) for tensor in tensors]
    order, rows = reduction.Reducer().rows(sources, 64)
    assert sorted(order) == [0, 1, 2, 3]
    assert {row.device.type for row in rows} == {"meta"}
