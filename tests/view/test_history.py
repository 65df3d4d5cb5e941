import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbmonitor.records import Clock, Entry, Finding, Points, Scalars
from nbmonitor.view.feed import Feed
from nbmonitor.view.history import History
from nbmonitor.view.thinning import merge, tabulate, thin
from tests.view.frames import (
    clock,
    described,
    scalars,
    shown_series,
    tensor_stats,
    unpack,
    write_run,
)


def history_of(records):
    history = History("run")
    for record in described(records):
        history.add(record)
    return history


def frames_of(history):
    return Feed(history).frames(force=True)


def past_of(history, kind):
    return unpack(unpack(frames_of(history)["past"])[1][kind])


@given(
    st.lists(st.floats(width=32), min_size=1, max_size=30),
    st.integers(1, 3_000),
    st.integers(1, 700),
    st.integers(0, 2**32),
)
def test_thinning_in_batches_keeps_real_points_extremes_and_sums(special, length, batch, seed):
    random = np.random.default_rng(seed)
    steps = random.integers(1, 9, length).cumsum()
    values = random.normal(size=length)
    values[random.integers(0, length, len(special))] = special
    table = tabulate([])
    for start in range(0, length, batch):
        new = Points(steps[start : start + batch], values[start : start + batch])
        table = thin(merge([table, tabulate([(0, new)])]), 100)

    kept = np.searchsorted(steps, table.steps)
    finite = np.isfinite(values)
    assert table.size <= 150
    assert (np.diff(kept) > 0).all()
    np.testing.assert_array_equal(table.steps, steps[kept])
    np.testing.assert_array_equal(table.values, values[kept])
    assert {0, length - 1, *np.flatnonzero(~finite)[:1]} <= set(kept)
    if finite.any():
        assert {values[finite].min(), values[finite].max()} <= set(table.values)
    behind = [part[np.isfinite(part)] for part in np.split(values, kept[:-1] + 1)]
    assert table.weights.tolist() == [len(part) for part in behind]
    for mean, part in zip(table.means, behind, strict=True):
        assert mean * len(part) == pytest.approx(part.sum(), abs=1e-9 * np.abs(part).sum())


def test_spikes_in_a_million_steps_survive_in_about_2000_points():
    values = np.random.default_rng(0).random(1_000_000)
    spikes = {123_456: 50.0, 400_001: 7.0, 777_777: -9.0}
    values[np.array(list(spikes)) - 1] = list(spikes.values())
    history = History("run")
    for start in range(0, len(values), 5_000):
        history.add(scalars(np.arange(5_000) + start + 1, loss=values[start : start + 5_000]))
    steps, kept = history.points("loss")
    assert 1_000 <= len(steps) <= 2_000
    assert spikes.items() <= dict(zip(steps.tolist(), kept.tolist(), strict=True)).items()


def test_a_later_value_supersedes_and_an_earlier_step_finds_its_place():
    records = [scalars([1, 5], a=[1, 5]), scalars([5, 6], a=[-5, 6]), scalars([3], a=[3])]
    points = history_of(records).points("a")
    assert (points.steps.tolist(), points.values.tolist()) == ([1, 3, 5, 6], [1, 3, -5, 6])


def test_a_superseded_spike_does_not_take_its_buckets_maximum_with_it():
    values = np.zeros(50_000)
    values[-3], values[-1] = 5, 9
    history = history_of([scalars(np.arange(50_000), a=values), scalars([49_999], a=[0])])
    assert history.points("a").values.max() == 5


def test_an_unknown_type_of_record_is_refused():
    with pytest.raises(TypeError, match="Points is not a record"):
        history_of([Points(np.array([1]), np.array([1.0]))])


def test_an_unknown_series_names_the_nearest():
    with pytest.raises(KeyError, match="'loss'"):
        history_of([scalars([1], loss=[1])]).points("los")


def test_a_series_may_be_named_like_the_clock():
    table = shown_series(frames_of(history_of([clock([1, 2]), scalars([1], seconds=[7])])))
    assert (table["/seconds"], table["seconds"]) == ({1: 7}, {1: 0, 2: 0.5})


def test_the_time_axis_leaves_out_the_wait_between_sessions():
    first = Clock(np.array([1, 2, 3]), np.array([10.0, 11, 13]), np.array([0, 0, 1]))
    second = Clock(np.array([4, 5]), np.array([9_000.0, 9_004]), np.array([1, 2]))
    records = [Entry(0, "session", {}), first, Entry(3, "session", {}), second]
    for history in (history_of(records), History.load(write_run("run.h5", records))):
        table = shown_series(frames_of(history))
        assert table["seconds"] == {1: 0, 2: 1, 3: 3, 4: 3, 5: 7}
        assert table["epoch_starts"] == {1: 0, 3: 1, 5: 2}


def test_the_latest_histogram_is_exact_whatever_came_after_it():
    random = np.random.default_rng(0)
    early, late = random.normal(size=(2, 500))
    history = history_of(
        [
            tensor_stats(1, "updates", {"frozen": early, "w": early}, bins=16),
            tensor_stats(2, "updates", {"w": late}, bins=40),
            tensor_stats(3, "updates", {"w": early, "plain": early}, bins=0),
        ]
    )
    for name, step, values, bins in [("frozen", 1, early, 16), ("w", 2, late, 40)]:
        found, edges, counts = history.latest_sample("updates", name)
        assert (found, counts.tolist()) == (step, np.histogram(values, bins)[0].tolist())
        np.testing.assert_allclose(edges, np.histogram(values, bins)[1])
    assert history.latest_sample("updates", "plain") is None
    assert history.latest_sample("gradients", "w") is None


def test_tensor_samples_stay_spread_and_keep_the_first_that_is_not_finite():
    def sample(step):
        return tensor_stats(
            step, "gradients", {"w": np.array([0, step if step != 777 else np.nan])}
        )

    _, arrays = past_of(history_of(map(sample, range(1, 2_001))), "gradients")
    steps = arrays["steps"].astype(int)
    assert (len(steps), steps[0], steps[-1]) == (256, 1, 2_000)
    assert np.diff(steps).max() <= 2 * 2_000 / 256 + 1
    assert steps[arrays["states"] == 2].tolist() == [777]
    assert arrays["max"].tolist() == [step * (step != 777) for step in steps]


def test_memory_does_not_grow_with_the_run():
    history = History("run")
    sizes = []
    for block in range(1_200):
        steps = np.arange(100) + 100 * block + 1
        history.add(clock(steps))
        history.add(Scalars({"loss/total": Points(steps, np.sin(steps))}))
        history.add(tensor_stats(steps[0], "gradients", {"w": np.sin(steps)}))
        history.add(Entry(int(steps[0]), "batch", {"metadata": [block]}))
        history.add(Entry(int(steps[0]), "gap", {"what": "loss", "reason": str(block)}))
        history.add(Finding("loss_spike", "note", block, None, str(block), "Look."))
        if block in (399, 1_199):
            history.series.table()
            sizes.append(len(pickle.dumps(history)))
    assert sizes[1] < 1.1 * sizes[0]


def test_gaps_at_consecutive_steps_are_shown_as_one():
    gaps = [Entry(at, "gap", {"what": "x", "reason": "y", "last_step": at}) for at in (3, 4, 5, 9)]
    shown = unpack(frames_of(history_of(gaps))["notes"])[0]["gaps"]
    assert [(gap["step"], gap["last_step"]) for gap in shown] == [(3, 5), (9, 9)]


def spiky_records():
    steps = np.arange(1, 601)
    loss = 1 + 0.1 * np.sin(steps)
    loss[249], loss[499:] = 4, np.nan
    for part in np.split(steps, 40):
        yield from (Entry(int(step), "batch", {"metadata": [f"ids of {step}"]}) for step in part)
        yield clock(part)
        yield Scalars({"loss/total": Points(part, loss[part - 1])})
        yield tensor_stats(int(part[0]), "parameters", {"w": np.sin(part)})
    yield Finding("non_finite", "error", 500, "loss/total", "NaN.", "Lower the rate.")
    yield Entry(600, "confusion", {"phase": "validation", "head": None, "counts": [[1]]})
    yield Entry(600, "status", {"status": "failed", "error": "ValueError"})


def test_the_batches_behind_a_spike_and_the_first_nan_are_kept():
    batches = unpack(frames_of(history_of(spiky_records()))["notes"])[0]["batches"]
    assert batches == [{"step": step, "text": f'"ids of {step}"'} for step in (250, 500)]


def test_a_reopened_run_shows_what_the_live_one_did():
    live = frames_of(history_of(spiky_records()))
    loaded = frames_of(History.load(write_run("run.h5", spiky_records())))
    for name in ("base", "tail", "structure", "notes", "latest"):
        assert loaded[name] == live[name], name


def test_loading_finds_rare_tensors_and_histograms_among_frequent_ratios():
    values = np.arange(10.0)
    records = [
        tensor_stats(step, "updates", {"w": values * step}, bins=8 if step % 97 == 1 else 0)
        for step in range(1, 401)
    ]
    records.insert(2, tensor_stats(2, "updates", {"rare": values}, bins=8))
    history = History.load(write_run("run.h5", [clock(np.arange(1, 401)), *records]))
    assert history.latest_sample("updates", "w")[0] == 389
    assert history.latest_sample("updates", "rare")[0] == 2
    assert set(past_of(history, "updates")[1]["histogram_steps"]) == {1, 2, 98, 195, 292, 389}


def test_the_loss_keeps_its_detail_beside_thousands_of_logged_series():
    history, steps = History("run"), np.arange(1, 201)
    values = np.random.default_rng(0).random(200)
    for name in ["loss/total", *(f"class/{number}" for number in range(2000))]:
        history.add(Scalars({name: Points(steps, values)}))
    assert history.points("loss/total").values.tolist() == values.tolist()
