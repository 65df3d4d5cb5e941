"""The reads that take short cuts through a large run give what reading all of it would."""

import csv

import numpy as np
import pandas as pd
import pytest

from nbmonitor import open_run
from nbmonitor.cli import main
from nbmonitor.records import Entry
from nbmonitor.store import reader
from nbmonitor.view.feed import Feed
from nbmonitor.view.history import History
from tests.store.helpers import sample, write_steps, writer_at
from tests.view.frames import clock, scalars, shown_passes, write_run


def test_to_pandas_joins_series_with_any_steps():
    random = np.random.default_rng(0)
    steps = {f"s{n}": np.sort(random.choice(300, n, replace=False)) for n in (1, 7, 150, 299)}
    series = {name: pd.Series(random.normal(size=len(at)), at) for name, at in steps.items()}
    records = [scalars(each.index, **{name: each}) for name, each in series.items()]
    write_run("run.h5", [clock(range(1, 401, 2)), *records])
    expected = pd.concat({**series, "clock": pd.Series(1, range(1, 401, 2))}, axis=1, sort=True)
    table = open_run("run.h5").to_pandas()
    assert table.index.tolist() == expected.index.tolist()
    np.testing.assert_array_equal(table[list(series)], expected[list(series)])
    np.testing.assert_array_equal(table["time"].isna(), expected["clock"].isna())


def matrix(step, phase, head=None):
    return Entry(step, "confusion", {"phase": phase, "head": head, "counts": [[step, 0], [0, 1]]})


@pytest.mark.parametrize("early", ["test", 'a,"counts":', "long " * 100, "é"])
def test_the_latest_matrix_of_each_phase_is_found_among_many(early):
    reordered = Entry(2, "confusion", {"counts": [[2, 0], [0, 1]], "head": None, "phase": "other"})
    entries = [matrix(1, early), reordered]
    entries += [matrix(step, "validation", head) for step in range(3, 40) for head in "ab"]
    stored = write_run("run.h5", entries)
    run = open_run("run.h5")
    assert run.confusion_matrix(early).iloc[0, 0] == 1
    assert run.confusion_matrix("other").iloc[0, 0] == 2
    assert run.confusion_matrix(head="a").iloc[0, 0] == 39
    assert run.confusion_matrix(head="b", step=20).iloc[0, 0] == 20
    shown = shown_passes(Feed(History.load(stored)).frames(force=True))
    assert {
        (*subject, step): part["counts"]
        for subject in shown
        for step, part in shown[subject].items()
    } == {("confusion", e.data["phase"], e.data["head"], e.step): e.data["counts"] for e in entries}


def test_the_page_has_the_most_recent_matrices_and_every_profile():
    entries = [matrix(step, name) for step in range(1, 60) for name in ("validation", f"p{step}")]
    entries += [Entry(step, "profile", {"operators": []}) for step in range(1, 30)]
    history = History.load(write_run("run.h5", entries))
    phases = {phase for _, phase, _ in shown_passes(Feed(history).frames(force=True))}
    assert phases == {"validation", *(f"p{step}" for step in range(13, 60))}
    notes = history.info.notes()
    assert [each["step"] for each in notes["profiles"]] == list(range(1, 30))


@pytest.mark.parametrize("superseded", [False, True])
def test_many_tensors_are_exported_in_the_order_asked_for(tmp_path, monkeypatch, superseded):
    monkeypatch.setattr(reader, "_ROWS_PER_PART", 100)
    names = [f"t{number}" for number in range(100)]
    samples = [sample(step, names[::step]) for step in range(1, 5)]
    writer = writer_at(tmp_path / "run.h5")
    write_steps(writer, 1, 4)
    for record in samples:
        writer.write(record)
    writer.close()
    writer_at(tmp_path / "run.h5", resume=2).close()
    asked = np.random.default_rng(0).permutation(names)[:70].tolist()
    flags = ["--superseded"] if superseded else []
    assert main(["export", "run.h5", *asked, "--kind", "gradients", "-o", "out.csv", *flags]) == 0
    with (tmp_path / "out.csv").open() as file:
        rows = [[name, *map(float, numbers)] for name, *numbers in list(csv.reader(file))[1:]]
    assert rows == [
        [name, record.step, *record.values[record.names.index(name)]]
        for name in asked
        for record in (samples[2:] if superseded else samples[:2])
        if name in record.names
    ]
