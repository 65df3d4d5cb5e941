import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmonitor.records import histogram_edges
from nbmonitor.schema import BASE_STATISTICS
from nbmonitor.stats import c_kernel, columns, norms, reduction, torch_kernel, torch_kernel_cpu
from nbmonitor.stats.flatten import flatten
from nbmonitor.stats.summary import log_ratios, reduced, summarise, summary_of
from nbmonitor.torch_utils import devices
from tests import reference

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


KERNELS = ["c", "c, baseline", "torch on the CPU", "torch", "torch, deterministic"]


@pytest.fixture(params=KERNELS)
def _each_kernel(request, monkeypatch):
    """The operators that a GPU would run also run on the CPU."""
    name = request.param
    if name.startswith("c") and not c_kernel.IS_BUILT:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the C kernel is not built")
    monkeypatch.setenv("NBMONITOR_KERNELS", "c" if name.startswith("c") else "torch")
    monkeypatch.setattr(c_kernel, "USES_AVX2", name == "c")
    monkeypatch.setattr(torch_kernel_cpu, "_FEWEST", 1)
    monkeypatch.setattr(devices, "on_host", lambda _: name not in KERNELS[-2:])
    monkeypatch.setattr(devices, "has_slow_scatter", lambda _: name == KERNELS[-1])


@np.errstate(over="ignore", invalid="ignore")
def check(tensors, bins=64, minus=None):
    summary = summarise(tensors, bins, minus)
    for index, tensor in enumerate(tensors):
        values = reference.as_numpy(tensor)
        is_exact = reduction.kernel_name() == "c" and tensor.dtype in DTYPES
        if minus:
            values = values - reference.as_numpy(minus[index])
            if not is_exact and tensor.dtype in DTYPES and tensor.dtype != torch.float64:
                values = values.astype(np.float32).astype(float)
        found = dict(zip(BASE_STATISTICS, summary.values[index], strict=True))
        reference.assert_statistics(found, values, in_float32=not is_exact)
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


@st.composite
def long_tensors(draw):
    """Long enough for the vector loops, with awkward values anywhere."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    size = draw(st.sampled_from([0, 1024, 8192, 20_000])) + draw(st.integers(1, 40))
    values = torch.randn(size, generator=generator) + draw(st.sampled_from([0, 3, -1e4]))
    values = values.round() if draw(st.booleans()) else values
    values *= draw(st.sampled_from([1, 1, 1e-30, 1e-41, 1e30]))
    for value in draw(st.lists(numbers, max_size=3)):
        values[draw(st.integers(0, size - 1))] = value
    return values.to(draw(st.sampled_from(DTYPES)))[:: draw(st.sampled_from([1, 1, 2]))]


@pytest.mark.usefixtures("_each_kernel")
@settings(max_examples=100)
@given(st.lists(tensors, min_size=1, max_size=6), st.sampled_from([0, 1, 7, 10, 64, 65, 1024]))
def test_any_tensors_equal_numpy(tensors, bins):
    check(tensors, bins)


@pytest.mark.usefixtures("_each_kernel")
@given(tensors, st.integers(1, 5))
def test_blocks_do_not_change_the_result(monkeypatch, tensor, block):
    monkeypatch.setattr(torch_kernel, "BLOCK", block)
    monkeypatch.setattr(torch_kernel_cpu, "_BLOCK", block)
    monkeypatch.setattr(torch_kernel_cpu, "_scratch", torch_kernel_cpu._Scratch())
    check([tensor, tensor[:1], tensor[1:]])
    check([tensor], minus=[tensor.flip(0).nan_to_num(0, 0, 0)])


@pytest.mark.usefixtures("_each_kernel")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(300_000),
        lambda: torch.randn(100_000).bfloat16(),
        lambda: torch.randn(1000) * 1e-30,
        lambda: torch.randn(1000) * 1e-42,
        lambda: torch.randn(1000) * 1e30,
        lambda: torch.arange(-(2**15), 2**15).short().view(torch.float16),
        lambda: torch.arange(-(2**15), 2**15).short().view(torch.bfloat16),
        lambda: torch.randn(20_001).relu(),
        lambda: torch.randn(20_000)[::2],
        lambda: torch.cat([torch.full((5000,), torch.nan), torch.randn(5000) + 1e4]),
        lambda: torch.cat([torch.zeros(1), torch.randn(100_000) * 1e-4 + 1]),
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


@pytest.mark.usefixtures("_each_kernel")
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


@pytest.mark.usefixtures("_each_kernel")
def test_threads_do_not_share_scratch_memory():
    torch.manual_seed(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda tensor: check([tensor] * 5), torch.randn(8, 100_000)))


@pytest.mark.usefixtures("_each_kernel")
@settings(max_examples=25)
@given(st.lists(long_tensors(), min_size=1, max_size=3), st.sampled_from([0, 10, 64, 100]))
def test_long_tensors_equal_numpy(tensors, bins):
    check(tensors, bins)
    check(tensors, bins, minus=[tensor.roll(1) for tensor in tensors])


@pytest.mark.usefixtures("_each_kernel")
@given(st.lists(tensors, min_size=2, max_size=4))
def test_parts_over_a_common_range_add_up_to_the_whole(parts):
    whole = summarise([torch.cat([part.double() for part in parts])], 7)
    ends = tuple(np.nan_to_num([whole.column("min")[0], whole.column("max")[0]]).tolist())
    sources = [flatten(part.double())._replace(range=ends) for part in parts]
    found = summary_of(columns.merged(reduced(sources, 7), np.array([0])))
    np.testing.assert_array_equal(found.counts, whole.counts)
    slack = 1e-13 * max(map(abs, ends))
    np.testing.assert_allclose(found.values, whole.values, rtol=1e-9, atol=slack)


def test_a_tensor_whose_memory_was_freed_is_not_read():
    tensor = torch.ones(100)
    source = flatten(tensor)
    tensor.untyped_storage().resize_(8)
    assert not c_kernel.takes(source)


@pytest.mark.usefixtures("_each_kernel")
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


@pytest.mark.usefixtures("_each_kernel")
@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64])
def test_updates_are_differences_in_at_least_float32(dtype):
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


@pytest.mark.usefixtures("_each_kernel")
def test_works_in_deterministic_mode_and_under_autocast():
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast("cpu"):
            check([torch.randn(200_000), torch.randn(5), torch.randn(5)])
    finally:
        torch.use_deterministic_algorithms(False)


def test_reducing_reads_nothing_from_the_device():
    """A meta tensor has no values, so any operator that waits for one raises."""
    tensors = [torch.empty(size, device="meta") for size in (5, 5, 10_000_000)]
    sources = [flatten(tensor, tensor).as_vectors() for tensor in tensors]
    launched = torch_kernel.launch(sources, 64)
    assert (launched.counts.shape, launched.table.device.type) == ((3, 64), "meta")


@pytest.mark.usefixtures("_each_kernel")
def test_the_lowest_float_is_binned_where_subnormals_are_flushed():
    torch.set_flush_denormal(True)
    try:
        check([torch.tensor([torch.finfo().min, -1e38, 0.5, 2])], 8)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.usefixtures("_each_kernel")
@given(
    st.lists(st.tuples(st.integers(0, 3000), st.sampled_from(DTYPES)), min_size=1, max_size=4),
    st.sampled_from([0.0, 1e-3, 1.0, 1e3, np.nan, np.inf]),
)
def test_the_norms_of_gradients_are_numpys(shapes, size):
    generator, parameters = torch.Generator().manual_seed(0), []
    for count, dtype in shapes:
        parameters.append(torch.zeros(count, dtype=dtype, requires_grad=True))
        parameters[-1].grad = (size * torch.randn(count, generator=generator)).to(dtype)
    transfers, uses_c = devices.Transfers(lambda _: None), reduction.kernel_name() == "c"
    found = norms.GradientNorms(parameters, transfers, norms.whole, uses_c=uses_c).values
    expected = [np.linalg.norm(reference.as_numpy(each.grad)) for each in parameters]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.skipif(not c_kernel.IS_BUILT, reason="needs the C kernel")
@pytest.mark.parametrize("size", [1e-30, 1e-42, 1e30], ids=lambda size: f"c, {size}")
def test_a_norm_neither_overflows_nor_vanishes(size):
    values = torch.cat([torch.zeros(2048), torch.linspace(-1, 2, 3000) * size])
    assert c_kernel.norms([values]) == pytest.approx([np.linalg.norm(values.double())], 1e-6, 0)
