"""Format 1 is for ever: the committed files open whole, and docs/file-format.md reads a run."""

import json
import re
import shutil
import struct
from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np
import pytest

import nbmonitor
from nbmonitor.records import Finding, TensorStats
from nbmonitor.schema import BASE_STATISTICS, STATISTICS
from nbmonitor.store.reader import RunReader
from tests.store.helpers import ROOT, write_steps, writer_at
from tests.store.training import Training

FIXTURES = ROOT / "tests" / "fixtures"


def rows_of(record):
    """Each row of a record from the transcript, as its table, its step and its value."""
    match record["type"]:
        case "Clock":
            for step, *value in zip(
                *(record[k] for k in ("steps", "times", "epochs")), strict=True
            ):
                yield ("clock",), step, value
        case "Scalars":
            for name, points in record["series"].items():
                yield from ((("series", name), *point) for point in zip(*points, strict=True))
        case "TensorStats":
            for name, *value in zip(
                *(record[k] for k in ("names", "values", "counts")), strict=True
            ):
                yield ("tensor", record["kind"], name), record["step"], value
        case "Entry":
            yield ("entry", record["topic"]), record["step"], record["data"]
        case "Finding":
            fields = {key: value for key, value in record.items() if key != "type"}
            yield ("finding",), record["step"], Finding(**fields)


def expected_tables():
    """The transcript's rows by table: those in the run, and those superseded."""
    kept, superseded = defaultdict(list), defaultdict(list)
    for session in json.loads((FIXTURES / "format-1.json").read_text()):
        if (resume := session["resume"]) is not None:
            for table in kept.keys() - {("entry", "session")}:
                superseded[table] += [row for row in kept[table] if row[0] > resume]
                kept[table] = [row for row in kept[table] if row[0] <= resume]
        for table, *row in (row for record in session["records"] for row in rows_of(record)):
            if table[0] == "series" and kept[table] and kept[table][-1][0] == row[0]:
                superseded[table].append(kept[table].pop())
            kept[table].append(row)
    return kept, superseded


def read_table(reader, table, superseded):
    match table:
        case ("clock",):
            clock = reader.clock()
            return zip(clock.steps, zip(clock.times, clock.epochs, strict=True), strict=True)
        case ("series", name):
            return zip(*reader.series(name, superseded=superseded), strict=True)
        case ("tensor", kind, name):
            found = reader.histograms(kind, name, superseded=superseded)
            counts = {
                s: c[:n] for s, c, n in zip(found.steps, found.counts, found.bins, strict=True)
            }
            rows = zip(*reader.tensor_stats(kind, name, superseded=superseded), strict=True)
            return [(step, [list(values), list(counts.get(step, []))]) for step, values in rows]
        case ("entry", topic):
            return [(e.step, e.data) for e in reader.entries(topic, superseded=superseded)]
        case ("finding",):
            return [(finding.step, finding) for finding in reader.findings(superseded=superseded)]


def test_the_format_1_fixture_opens_whole():
    reader = RunReader(FIXTURES / "format-1.h5")
    kept, superseded = expected_tables()
    assert len({table[1] for table in kept if table[0] in ("tensor", "entry")}) == 5 + 10
    assert reader.series_names() == sorted(table[1] for table in kept if table[0] == "series")
    assert (reader.status(), reader.last_step(), reader.resumes()) == ("finished", 12, [8])
    assert reader.latest("progress").data == kept.pop(("entry", "progress"))[-1][1]
    for table, rows in kept.items():
        found = list(read_table(reader, table, False))
        np.testing.assert_equal(found, rows, err_msg=str(table))
        if table != ("clock",):
            found = sorted(read_table(reader, table, True), key=lambda row: row[0])
            if table[0] == "series":
                found, superseded[table] = (
                    np.sort(np.array(rows).reshape(-1, 2), axis=0)
                    for rows in (found, superseded[table])
                )
            np.testing.assert_equal(found, superseded[table], err_msg=str(table))


def test_the_format_1_fixture_draws_and_continues(path):
    run = nbmonitor.open_run(shutil.copy(FIXTURES / "format-1.h5", path))
    assert run.info["sessions"][0]["config"] == {"lr": 0.05, "dtype": "torch.float32"}
    assert run.confusion_matrix().to_numpy().sum() == 8
    assert run.batch_metadata(3) == {"rows": [3, 1], "source": "é"}
    assert "aten::addmm" in next(iter(run.profiles.values())).index
    assert run.to_html("page.html").exists()
    before, training = run.series("loss/total").tolist(), Training()
    training.session(2, path, mode="create_append_nocheck")
    assert run.series("loss/total").tolist() == before + training.losses


def test_a_format_1_journal_is_read_and_replayed(path):
    shutil.copy(FIXTURES / "format-1-unapplied.h5", path)
    assert path.read_bytes().endswith(b"NBMJRNL1")
    assert RunReader(path).series("loss").values.tolist() == [0.5, 1, 1.5, 2, 2.5, 3]
    writer = writer_at(path)
    write_steps(writer, 7, 8)
    writer.close()
    assert RunReader(path).series("loss").steps.tolist() == list(range(1, 9))
    assert RunReader(path).tensor_steps("gradients").tolist() == [5]


def test_the_checksums_of_the_sealed_fixture_are_used(path):
    data = bytearray((FIXTURES / "format-1-sealed.h5").read_bytes())
    data[data.index(struct.pack("<qd", 4, 2.0)) + 15] ^= 1
    path.write_bytes(data)
    writer = writer_at(path)
    write_steps(writer, 21, 22)
    writer.close()
    assert RunReader(path).series("loss").values.tolist() == [step / 2 for step in range(1, 23)]


def test_the_documented_example_reads_a_run_with_plain_h5py():
    training = Training()
    training.session(4, config={"lr": 0.05}, every=nbmonitor.Every(tensors=2))
    page = Path(ROOT, "docs", "file-format.md").read_text(encoding="utf-8")
    example, _ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    found = {}
    exec(example, found)
    gradient = training.model[0].weight.grad.double().numpy()
    counts, edges = np.histogram(gradient, 64)
    assert found["loss"]["value"].tolist() == training.losses
    assert found["config"] == {"lr": 0.05}
    assert found["statistics"]["std"] == pytest.approx(gradient.std())
    assert found["counts"].tolist() == counts.tolist()
    assert found["edges"] == pytest.approx(edges)


# The gradients' statistics in another version: in another order, with one less and one more.
OTHER = ("kurtosis", *reversed([name for name in BASE_STATISTICS if name != "mean_abs"]))


def value_of(statistic, step):
    return 100.0 * step + (*BASE_STATISTICS, "kurtosis").index(statistic)


def record_as(statistics, monkeypatch, path, samples, **options):
    """A session of a version whose gradients have `statistics`. `samples` are steps and names."""
    with monkeypatch.context() as patch:
        patch.setitem(STATISTICS, "gradients", statistics)
        writer = writer_at(path, **options)
        for step, name in samples:
            values = np.array([[value_of(statistic, step) for statistic in statistics]])
            writer.write(TensorStats(step, "gradients", (name,), values, np.ones((1, 2), int)))
            write_steps(writer, step, step)
        writer.close()


def assert_read_as(statistics, monkeypatch, path, name, recorded, superseded=False):
    """`recorded` has, for each step, the statistics that the version which wrote it had."""
    with monkeypatch.context() as patch:
        patch.setitem(STATISTICS, "gradients", statistics)
        found = nbmonitor.open_run(path).stats("gradients", name, superseded=superseded)
    assert (list(found.index), tuple(found.columns)) == (list(recorded), statistics)
    expected = [
        [value_of(each, step) if each in had else np.nan for each in statistics]
        for step, had in recorded.items()
    ]
    np.testing.assert_array_equal(found.to_numpy(), expected)


def test_statistics_are_read_by_name(path, monkeypatch):
    record_as(OTHER, monkeypatch, path, [(1, "w")])
    assert_read_as(BASE_STATISTICS, monkeypatch, path, "w", {1: OTHER})
    edges = nbmonitor.open_run(path).histograms("gradients", "w").edges
    assert edges[0, [0, -1]].tolist() == [value_of("min", 1), value_of("max", 1)]


def test_continuing_another_versions_file_loses_no_statistic(path, monkeypatch):
    ours = BASE_STATISTICS
    record_as(OTHER, monkeypatch, path, [(1, "w"), (2, "w"), (3, "w")])
    # The new tensor joins a row that the other version wrote.
    record_as(ours, monkeypatch, path, [(2, "b"), (3, "w")], resume=2)
    record_as(OTHER, monkeypatch, path, [(4, "w")])
    for reading in (ours, OTHER):
        assert_read_as(reading, monkeypatch, path, "w", {1: OTHER, 2: OTHER, 3: ours, 4: OTHER})
        assert_read_as(reading, monkeypatch, path, "b", {2: ours})
        assert_read_as(reading, monkeypatch, path, "w", {3: OTHER}, superseded=True)


@pytest.mark.parametrize("columns", [None, b'["mean"]', b"[", b'"123456789"', "variable length"])
def test_statistics_without_fitting_names_are_damage(path, monkeypatch, columns):
    record_as(BASE_STATISTICS, monkeypatch, path, [(1, "w")])
    with h5py.File(path, "r+") as file:
        attributes = file["tensors/gradients/statistics"].attrs
        del attributes["columns"]
        if columns is not None:
            attributes["columns"] = np.bytes_(columns) if isinstance(columns, bytes) else columns
    with pytest.raises(nbmonitor.RunFileError, match="damaged"):
        nbmonitor.open_run(path).stats("gradients", "w")
