"""What fits in a view is neither thinned nor rounded, and the file's pages hold the rest."""

import numpy as np
import pandas as pd
import pytest

import nbmonitor
from nbmonitor.records import Entry
from nbmonitor.view.feed import Feed
from nbmonitor.view.history import History
from nbmonitor.view.queries import answer
from tests.store.helpers import status
from tests.view.frames import (
    clock,
    layer_norms,
    scalars,
    shown_series,
    tensor_stats,
    unpack,
    unpack_norms,
    write_run,
)

RANDOM = np.random.default_rng(0)


@pytest.fixture(params=["live", "reopened"])
def frames_of(request):
    def of(records):
        history = History("run")
        if request.param == "live":
            for record in records:
                history.add(record)
        else:
            history = History.load(write_run("run.h5", records))
        return Feed(history).frames(force=True)

    return of


def past_of(frames):
    return unpack(unpack(frames["past"])[1]["parameters"])


def test_a_small_run_has_every_step_and_digit(frames_of):
    steps, names = np.arange(1, 2_251), [f"w{number}" for number in range(8)]
    loss, norms = RANDOM.random(len(steps)), RANDOM.random((len(steps), 8), np.float32)
    tensors = RANDOM.normal(size=(45, 8, 3_000))
    samples = [
        tensor_stats(step, "parameters", dict(zip(names, values, strict=True)), bins=64)
        for step, values in enumerate(tensors, 1)
    ]
    frames = frames_of(
        [clock(steps), scalars(steps, loss=loss), layer_norms(steps, names, norms), *samples]
    )
    assert shown_series(frames)["/loss"] == dict(zip(steps, loss, strict=True))
    np.testing.assert_array_equal(unpack_norms(frames["norms"])[3], norms)
    data, arrays = past_of(frames)
    assert not any([data["rounded"], *data["thinned"].values()])
    counts = [np.histogram(values, 64)[0] for values in tensors.reshape(-1, 3_000)]
    np.testing.assert_array_equal(arrays["histogram_bins"], np.ravel(counts))
    np.testing.assert_array_equal(arrays["max"], tensors.max(axis=2).T.ravel())


def test_a_small_run_stays_whole_while_its_base_rests(monkeypatch):
    monkeypatch.setattr("nbmonitor.view.feed.monotonic", lambda: now)
    history, frames, now = History("run"), {}, 0.0
    feed = Feed(history)
    for steps in np.split(np.arange(1, 2_251), 45):
        now = steps[0] / 200
        history.add(scalars(steps, **{name: RANDOM.random(50) for name in "abcdef"}))
        frames |= feed.frames()
        assert not any("thinned" in unpack(frames[name])[1] for name in ("base", "tail"))


def test_a_long_series_thins_no_short_one_and_is_marked_though_it_is_nan(frames_of):
    steps = np.arange(1, 100_001)
    frames = frames_of(
        [scalars(steps, long=steps * np.nan), scalars(steps[:5_000], short=steps[:5_000])]
    )
    data, arrays = unpack(frames["base"])
    assert dict(zip(data["names"], arrays["thinned"], strict=True)) == {"/long": 1, "/short": 0}
    assert len(shown_series(frames)["/short"]) == 5_000


def test_many_tensors_stay_in_bounds_and_say_what_they_lack(frames_of):
    tensors = {f"w{number}": RANDOM.normal(size=9_000) for number in range(300)}
    first = tensor_stats(1, "parameters", tensors, bins=64)
    frames = frames_of(
        [
            type(first)(step, "parameters", first.names, first.values, first.counts)
            for step in range(1, 61)
        ]
    )
    data, arrays = past_of(frames)
    assert all([data["rounded"], *data["thinned"].values(), *arrays["histogram_peaks"]])
    assert len(frames["past"]) < 1_300_000


def test_pages_are_small_and_hold_every_point():
    steps = np.arange(250_000) * 3 - 10
    values = RANDOM.normal(size=len(steps))
    reader = write_run("run.h5", [scalars(steps + 11, loss=values)])
    pages, first = [], None
    while not pages or first is not None:
        frame = answer(reader, {"about": "page", "of": "series", "name": "loss", "first": first})
        assert len(frame) < 2_000_000
        header, arrays = unpack(frame)
        first = header["next"]
        pages.append(arrays["values"])
    assert len(pages) > 1
    np.testing.assert_array_equal(np.concatenate(pages), values)


@pytest.mark.parametrize("other", [None, 0.5, -1, 2**64 + 1])
def test_a_comparison_keeps_the_digits_of_long_integers(other):
    seeds = [2**63 + 1, 2**63 + 3, other]
    for number, seed in enumerate(seeds):
        session = Entry(0, "session", {"config": {"seed": seed}})
        write_run(f"{number}.h5", [session, scalars([1], **{"loss/total": [number]}), status(1)])
    comparison = nbmonitor.compare("*.h5", group_by="seed")
    table = comparison.to_pandas()
    assert [str(seed) for seed in table["seed"]] == [str(seed) for seed in seeds]
    assert table.sort_values("seed")["seed"].dropna().tolist() == sorted(filter(pd.notna, seeds))
    assert [str(seed) for seed in comparison.to_pandas(grouped=True).index[:2]] == [
        str(seed) for seed in seeds[:2]
    ]
