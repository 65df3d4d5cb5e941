"""The views' history of the layer norms, and what incidents keep from being thinned."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmonitor.records import FROZEN, NO_GRADIENT, UNMEASURED, Entry, Finding
from nbmonitor.schema import CLIPPED, TRAINING_LOSS, UNCLIPPED_NORM
from nbmonitor.view import feed
from nbmonitor.view.feed import Feed
from nbmonitor.view.history import History
from nbmonitor.view.incident_log import IncidentLog
from nbmonitor.view.layer_history import LayerHistory
from nbmonitor.view.queries import answer
from tests.view.frames import (
    clock,
    incident,
    layer_norms,
    scalars,
    shown_series,
    tensor_stats,
    unpack,
    unpack_norms,
    write_run,
)
from tests.view.test_history import frames_of, history_of, past_of


def names_of(count):
    return [f"blocks.{number}.weight" for number in range(count)]


def in_blocks(values, size, steps=None):
    steps = np.arange(1, len(values) + 1) if steps is None else steps
    names = names_of(values.shape[1])
    for start in range(0, len(values), size):
        yield layer_norms(steps[start : start + size], names, values[start : start + size])


def shown(frames):
    return unpack_norms(frames["norms"], frames["norms_tail"])[1:]


def assert_are_maxima(columns, steps, values):
    """Every step is in one column, which has the highest of its steps' values."""
    firsts, lasts, kept = columns
    starts = np.searchsorted(steps, firsts)
    assert firsts.tolist() == steps[starts].tolist()
    assert (starts[0], lasts.tolist()) == (0, steps[np.append(starts[1:], 0) - 1].tolist())
    expected = [part.max(axis=0) for part in np.split(values, starts[1:])]
    np.testing.assert_allclose(kept, expected, rtol=0.002)


@settings(max_examples=30, deadline=None)
@given(st.integers(1, 1_500), st.integers(3, 400), st.integers(0, 2**32))
def test_each_column_holds_the_maxima_of_its_steps(length, block, seed):
    random = np.random.default_rng(seed)
    steps = random.integers(1, 5, length).cumsum()
    values = random.lognormal(0, 9, (length, 5)).astype(np.float32)
    for special in (np.nan, np.inf, 0, FROZEN, NO_GRADIENT, UNMEASURED):
        start = random.integers(length)
        values[start : start + random.choice([1, 200]), random.integers(5)] = special
    layers = LayerHistory(IncidentLog(), cells=200)
    for record in in_blocks(values, block, steps):
        layers.add(record)
    columns = unpack_norms(layers.pack())[1:]
    assert min(length, 12) <= len(columns[0]) <= 40
    assert_are_maxima(columns, steps, values)


@pytest.mark.parametrize("length", [2_900, 4_100, 9_000])
def test_thinned_columns_have_one_width_so_that_a_steady_norm_has_one_colour(length):
    layers = LayerHistory(IncidentLog())
    for record in in_blocks(np.ones((length, 3), np.float32), 10):
        layers.add(record)
    firsts, lasts, _ = unpack_norms(layers.pack())[1:]
    assert len(set((lasts - firsts)[1:-1].tolist())) == 1


def test_a_small_run_is_neither_thinned_nor_rounded():
    values = np.random.default_rng(0).random((2_000, 30), np.float32)
    firsts, lasts, kept = shown(frames_of(history_of(in_blocks(values, 25))))
    assert firsts.tolist() == lasts.tolist() == list(range(1, 2_001))
    np.testing.assert_array_equal(kept, values)


@pytest.mark.parametrize(("count", "stride"), [(4, 1), (2_000, 50)])
def test_one_bad_step_in_a_million_stays_and_a_freeze_keeps_its_steps(count, stride):
    """With 2,000 parameters, one step in 50 is an update, which keeps the test quick."""
    history, names = History("run"), names_of(count)
    for steps in np.arange(stride, 1_000_001, stride).reshape(200, -1):
        values = np.ones((len(steps), count), np.float32)
        values[steps == 123_450, 1], values[steps == 777_750, 2] = 80, np.nan
        values[(steps >= 300) & (steps < 654_350), 3] = FROZEN
        history.add(layer_norms(steps, names, values))
    frames = frames_of(history)
    assert len(frames["norms"]) < 500_000
    assert len(pickle.dumps(history)) < 10_000_000
    firsts, lasts, kept = shown(frames)
    (spike,), (nan,) = np.flatnonzero(kept[:, 1] == 80), np.flatnonzero(np.isnan(kept[:, 2]))
    assert lasts[spike] - 20_000 < firsts[spike] <= 123_450 <= lasts[spike]
    assert (firsts[nan], lasts[nan]) == (777_750, 777_750)
    frozen = kept[:, 3] == FROZEN
    assert (firsts[frozen][0], lasts[frozen][-1]) == (300, 654_350 - stride)


def test_experts_that_come_and_go_do_not_blur_a_freeze():
    random = np.random.default_rng(0)
    values = np.where(random.random((20_000, 200)) < 0.3, NO_GRADIENT, 1).astype(np.float32)
    values[:, :2] = 1
    values[7_776:, 0], values[1_234:1_301, 1] = FROZEN, NO_GRADIENT
    firsts, lasts, kept = shown(frames_of(history_of(in_blocks(values, 100))))
    assert firsts[kept[:, 0] == FROZEN][0] == 7_777
    idle = kept[:, 1] == NO_GRADIENT
    assert (firsts[idle][0], lasts[idle][-1]) == (1_235, 1_301)


def test_a_live_view_always_holds_true_columns_within_its_data_rate(monkeypatch):
    values = np.random.default_rng(0).lognormal(size=(3_000, 600)).astype(np.float32)
    values[1_500, 7] = np.nan
    history, frames, sent, now = History("run"), {}, 0, 0.0
    monkeypatch.setattr(feed, "monotonic", lambda: now)
    source = Feed(history)
    for tick, record in enumerate(in_blocks(values, 5)):
        history.add(record)
        now = tick / 4
        new = source.frames()
        frames |= new
        sent += sum(map(len, new.values()))
        if tick % 23 == 0:
            columns = shown(frames)
            last = columns[1][-1]
            assert last >= record.steps[-1] - 25
            assert_are_maxima(columns, np.arange(1, last + 1), values[:last])
    assert sent / now < 45_000


def test_parameters_may_come_later_and_in_any_order():
    records = [layer_norms([1], "ab", [[1, 2]]), layer_norms([2], "ca", [[3, 4]])]
    records += [layer_norms([2, 3], "abc", [[9, 9, 9], [5, 6, 7]])]
    frames = frames_of(history_of(records))
    names, _, _, kept = unpack_norms(frames["norms"], frames["norms_tail"])
    assert (names, kept.tolist()) == ([*"abc"], [[1, 2, UNMEASURED], [4, UNMEASURED, 3], [5, 6, 7]])


def long_run():
    """An incident at step 12,345 is told a tick late."""
    random, names = np.random.default_rng(0), names_of(150)
    for tick, steps in enumerate(np.arange(1, 30_001).reshape(-1, 50)):
        noise = random.random((len(steps), len(names)), np.float32)
        yield from (clock(steps), layer_norms(steps, names, noise))
        series = {TRAINING_LOSS: noise[:, 0], UNCLIPPED_NORM: noise[:, 1], CLIPPED: steps % 9 == 0}
        yield scalars(steps, **series)
        for step in [*steps[:1], *steps[steps == 12_345]]:
            yield tensor_stats(int(step), "gradients", {"w": np.arange(4.0)})
        if tick == 12_345 // 50 + 1:
            yield incident(12_345)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("norms") / "run.h5", long_run())


def live_history(_reader):
    history = History("run")
    for record in long_run():
        history.add(record)
        if getattr(record, "steps", [0])[-1] % 1_000 == 350:
            frames_of(history)
    return history


@pytest.mark.parametrize("make", [live_history, History.load])
def test_the_steps_around_an_incident_keep_their_detail(reader, make):
    history, around = make(reader), set(range(12_305, 12_386))
    frames = frames_of(history)
    firsts, lasts, _ = shown(frames)
    assert len(firsts) < 1_400
    assert around <= set(firsts[firsts == lasts])
    series = shown_series(frames)
    assert around <= series[f"/{TRAINING_LOSS}"].keys() & series[f"/{UNCLIPPED_NORM}"].keys()
    sampled = past_of(history, "gradients")[1]
    assert 12_345 in set(sampled["steps"]) & set(sampled["histogram_steps"])
    flags = history.series.table().only(history.series.numbers[CLIPPED])
    assert flags.size <= 2_000
    assert (round(flags.means @ flags.weights), flags.weights.sum()) == (30_000 // 9, 30_000)


def test_a_zoom_gets_every_step_from_the_file(reader):
    _, firsts, lasts, kept = unpack_norms(
        answer(reader, {"about": "norms", "first": 501, "last": 900})
    )
    assert firsts.tolist() == lasts.tolist() == list(range(501, 901))
    written = [record.values for record in long_run() if hasattr(record, "names")]
    np.testing.assert_array_equal(
        kept, np.vstack([w for w in written if w.shape[1] == 150])[500:900]
    )
    assert len(answer(reader, {"about": "norms"})) < 1_000_000


def test_a_findings_sample_outlasts_the_others():
    records = [tensor_stats(step, "updates", {"w": np.arange(4.0)}) for step in range(1, 1_001)]
    records.insert(335, Finding("not_updating", "warning", 333, "w", "Stuck.", "Look."))
    assert 333 in past_of(history_of(records), "updates")[1]["steps"]


def test_of_many_incidents_the_nans_and_largest_spikes_stay_as_short_text_without_secrets():
    secret = "hf_" + "aB3d" * 9
    spikes = [incident(step, evidence={"value": step % 300, "usual": 1}) for step in range(1, 301)]
    nan = incident(400, "non_finite", metadata={"token": secret, "ids": list(range(10_000))})
    notes = unpack(frames_of(history_of([*spikes, nan]))["notes"])[0]
    assert notes["incident_count"] == 301
    assert [each["step"] for each in notes["incidents"]] == [*range(101, 300), 400]
    text = notes["incidents"][-1]["metadata"]
    assert '"ids": [0, 1' in text
    assert len(text) < 700
    assert secret not in text


def test_the_batch_of_the_first_nan_loss_is_not_blamed_for_an_earlier_nan():
    records = [
        Entry(8, "batch", {"metadata": ["sound"]}),
        scalars([7, 8], **{TRAINING_LOSS: [1.0, np.nan]}),
    ]
    assert [each["step"] for each in history_of(records).info.notes()["batches"]] == [8]
    assert history_of([*records, incident(7, "non_finite")]).info.notes()["batches"] == []
