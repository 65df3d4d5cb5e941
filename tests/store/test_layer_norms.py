"""Layer norms come back as they were written, whatever their steps and names, in little room."""

import json
import shutil

import h5py
import numpy as np
import pytest

import nbmonitor
from nbmonitor.cli import main
from nbmonitor.records import FROZEN, NO_GRADIENT, UNMEASURED, Entry, LayerNorms, Scalars
from nbmonitor.schema import CLIPPED
from nbmonitor.store import backlog, layer_norms
from nbmonitor.store.reader import RunReader
from tests.store.helpers import ROOT, points, write_steps, writer_at


def norms(steps, names, values=None):
    steps = np.array(steps, np.int64)
    if values is None:
        values = np.random.default_rng(steps[0]).random((len(steps), len(names)))
    return LayerNorms(steps, tuple(names), np.array(values, np.float32))


def cells(records):
    return {
        (step, name): value
        for record in records
        for step, row in zip(record.steps.tolist(), record.values.tolist(), strict=True)
        for name, value in zip(record.names, row, strict=True)
        if value != UNMEASURED
    }


def written(path, *records, **options):
    writer = writer_at(path, **options)
    for record in records:
        writer.write(record)
    writer.close()
    assert not writer.take_problems()
    return nbmonitor.open_run(path)


@pytest.mark.parametrize("seed", range(3))
def test_any_steps_and_names_come_back(path, monkeypatch, seed):
    monkeypatch.setattr(layer_norms, "_BLOCK_VALUES", 60)
    monkeypatch.setattr(layer_norms, "_BLOCK_SPANS", 3)
    random, writer, records, step = np.random.default_rng(seed), writer_at(path), [], 0
    for turn in range(30):
        step = max(step - random.choice([0, 0, 0, 1, 9]), 0)
        steps = step + np.cumsum(random.choice([1, 1, 1, 1, 3], random.integers(1, 9)))
        names = random.permutation(list("abcdefgh")[: 2 + turn // 5])[random.integers(2) :]
        records.append(norms(steps, names.tolist(), random.random((len(steps), len(names)))))
        writer.write(records[-1])
        step = steps[-1]
        if random.random() < 0.6:
            writer.flush()
    write_steps(writer, 1, step)
    writer.close()
    reader, expected = RunReader(path), cells(records)
    assert cells(reader.layer_norms()) == expected
    assert all(block.values.size <= 60 for block in reader.layer_norms())
    assert sorted(reader.layer_names()) == sorted({name for _, name in expected})
    for first, last in np.sort(random.integers(-2, step + 4, (8, 2))).tolist():
        within = {key: value for key, value in expected.items() if first <= key[0] <= last}
        assert cells(reader.layer_norms(first, last)) == within

    kept, more = int(step) // 2, norms([step // 2 + 1, step // 2 + 2], "ab")
    run = written(path, more, resume=kept)
    before = {key: value for key, value in expected.items() if key[0] <= kept}
    assert cells(reader.layer_norms()) == before | cells([more])
    aside = run.layers("gradient_norm", superseded=True).stack().dropna().to_dict()
    assert aside == {key: value for key, value in expected.items() if key[0] > kept}


@pytest.mark.parametrize(("width", "steps"), [(4, 40_000), (161, 2_000)])
def test_a_value_takes_about_four_bytes(path, width, steps):
    writer, names = writer_at(path), list(map(str, range(width)))
    empty = path.stat().st_size
    for part in np.array_split(np.arange(1, steps + 1), 20):
        writer.write(norms(part, names))
        writer.flush()
    writer.close()
    assert (path.stat().st_size - empty) / (width * steps) < 4.3


def test_the_documented_example_reads_them(path, monkeypatch):
    records = norms([1, 2, 4], "ab"), norms([5, 6], "abc")
    writer = writer_at(path)
    for record in records:
        writer.write(record)
        writer.flush()
    writer.close()
    monkeypatch.chdir(path.parent)
    section = (ROOT / "docs" / "file-format.md").read_text("utf-8").split("## Layer norms")[1]
    scope = {"h5py": h5py, "np": np}
    scope["json_lines"] = lambda text: list(map(json.loads, text[:].tobytes().splitlines()))
    exec(section.split("```")[1].removeprefix("python"), scope)
    found = {(s, name): v for s, row in scope["norms"].items() for name, v in row.items()}
    assert found == cells(records)


def test_a_file_from_before_layer_norms_is_continued(path):
    shutil.copy(ROOT / "tests" / "fixtures" / "format-1.h5", path)
    run = nbmonitor.open_run(path)
    assert run.layers("gradient_norm").empty
    assert run.layer_changes.empty
    assert (run.clipped_share, run.incidents) == (None, [])
    written(path, norms([13], "ab", [[1, 2]]), mode="create_append_nocheck")
    assert run.layers("gradient_norm").to_dict("index") == {13: {"a": 1, "b": 2}}


def test_sentinels_become_changes_and_are_no_norms(path, monkeypatch, capsys):
    monkeypatch.setattr(layer_norms, "_BLOCK_VALUES", 6)
    columns = {
        "a": [FROZEN, FROZEN, UNMEASURED, 1, 1, FROZEN],
        "b": [1, NO_GRADIENT, UNMEASURED, NO_GRADIENT, 0, np.nan],
        "c": [UNMEASURED, np.inf, UNMEASURED, FROZEN, NO_GRADIENT, FROZEN],
    }
    values = np.array(list(columns.values())).T
    clipped = Scalars({CLIPPED: points([1, 2, 3, 4], [0, 1, 0, 0])})
    run = written(path, norms(range(1, 7), columns, values), clipped)
    table = run.layers("gradient_norm")
    np.testing.assert_array_equal(table, np.where(values < 0, np.nan, values))
    assert (list(table.index), list(table.columns)) == ([1, 2, 3, 4, 5, 6], ["a", "b", "c"])
    assert run.layer_changes.to_numpy().tolist() == [
        [1, "a", "frozen"],
        [2, "b", "no_gradient"],
        [4, "a", "unfrozen"],
        [4, "c", "frozen"],
        [5, "b", "gradient"],
        [5, "c", "unfrozen"],
        [5, "c", "no_gradient"],
        [6, "a", "frozen"],
        [6, "c", "frozen"],
    ]
    assert run.clipped_share == 0.25
    with pytest.raises(KeyError, match="gradient_norm"):
        run.layers("weights")
    assert main(["export", str(path), "--layers", "b", "c"]) == 0
    lines = ["name,step,gradient_norm", '"b",1,1.0', '"c",2,inf', '"b",5,0.0', '"b",6,nan']
    assert capsys.readouterr().out.splitlines() == lines


def test_incidents_are_read_in_step_order(path, capsys):
    late = nbmonitor.Incident(9, "non_finite", "input", "NaN.", 1, {"id": 3}, 0, {"example": 2})
    early = Entry(4, "incident", {"kind": "loss_spike", "message": "Up.", "from_the_future": 1})
    run = written(path, late.to_entry(), early)
    assert run.incidents == [nbmonitor.Incident(4, "loss_spike", None, "Up."), late]
    main(["info", str(path)])
    assert "non_finite at step 9  input" in capsys.readouterr().out
    main(["info", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)["incidents"][1]["evidence"] == {"example": 2}


@pytest.mark.parametrize(
    "record", [norms([2, 1], "a"), norms([1], "aa"), norms([1, 2], "ab", [[1, 2]])]
)
def test_a_malformed_record_is_refused_alone(path, record):
    writer = writer_at(path)
    writer.write(record)
    writer.write(good := norms([3], "a"))
    writer.close()
    assert "could not be stored" in writer.take_problems()[0]
    assert cells(RunReader(path).layer_norms()) == cells([good])


@pytest.mark.usefixtures("only_explicit_flushes")
def test_layer_norms_give_way_to_steps_in_a_full_backlog(path, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 10_000)
    writer = writer_at(path)
    for first in (1, 201, 401):
        writer.write(norms(range(first, first + 200), "abc"))
    write_steps(writer, 1, 10)
    writer.close()
    run = nbmonitor.open_run(path)
    assert [(g["what"], g["step"], g["last_step"]) for g in run.gaps] == [("layer norms", 201, 600)]
    assert (len(run.layers("gradient_norm")), len(run.series("loss"))) == (200, 10)


@pytest.mark.parametrize(
    ("field", "value"), [("width", 0), ("width", 4), ("start", -2), ("start", 99), ("step", 2)]
)
def test_spans_that_do_not_fit_are_damage(path, field, value):
    run = written(path, norms([1, 2, 5, 6], "ab"))
    with h5py.File(path, "r+") as file:
        spans = file["layers/gradient_norm/spans"]
        rows = spans[:]
        rows[field][1] = value
        spans[:] = rows
    with pytest.raises(nbmonitor.RunFileError, match="damaged"):
        run.layers("gradient_norm")
