import copy
import os
import pickle

import numpy as np
import pandas as pd
import pytest

import nbmonitor
from nbmonitor.records import Entry, Finding, Scalars
from nbmonitor.schema import STATISTICS
from tests.store.helpers import points, run_python, sample, status, write_steps, writer_at


def record(path, *records, steps=25):
    writer = writer_at(path)
    write_steps(writer, 1, steps, ("loss/total",))
    for item in (*records, status(steps)):
        writer.write(item)
    writer.close()
    return nbmonitor.open_run(path)


def test_series_and_the_table_of_all_of_them():
    run = record("a.h5", Scalars({"time": points([0, 10, 26], [1, 2, 3])}))
    assert run.names == ["loss/total", "time"]
    expected = pd.Series([1.0, 2, 3], pd.Index([0, 10, 26], name="step"), name="time")
    pd.testing.assert_series_equal(run.series("time"), expected)
    assert run.series("time", superseded=True).empty

    table = run.to_pandas()
    assert list(table.columns) == ["_time", "epoch", "loss/total", "time"]
    assert list(table.index) == list(range(27))
    pd.testing.assert_series_equal(table["time"].dropna(), expected)
    assert table.loc[11, "_time"] == pd.Timestamp(1e9 + 11, unit="s", tz="UTC")
    assert table.loc[10:11, "epoch"].tolist() == [0, 1]
    assert table.loc[0].isna().tolist() == [True, True, True, False]


def test_a_run_without_steps_reads_as_empty():
    writer_at("a.h5").close()
    run = nbmonitor.open_run("a.h5")
    assert list(run.to_pandas().columns) == ["time", "epoch"]
    assert (run.names, run.findings, run.gaps, run.profiles) == ([], [], [], {})
    assert (run.info["last_step"], run.info["model"], run.info["sessions"]) == (0, None, [])


def test_tensors():
    samples = [sample(1, "ab", kind="updates"), sample(10, "b", 0, "updates")]
    run = record("a.h5", *samples)
    assert run.tensor_names("updates") == ["a", "b"]
    table = run.stats("updates", "b")
    assert (list(table.index), tuple(table.columns)) == ([1, 10], STATISTICS["updates"])
    assert table.to_numpy().tolist() == [item.values[-1].tolist() for item in samples]
    histograms = run.histograms("updates", "b")
    assert histograms.steps.tolist() == [1]
    assert histograms.edges.tolist() == [[-2, -1, 0, 1, 2]]
    assert np.array_equal(histograms.counts, samples[0].counts[1:])


@pytest.mark.parametrize(
    ("ask", "hint"),
    [
        (lambda run: run.series("loss"), "'loss/total'"),
        (lambda run: run.series(3), "'loss/total'"),
        (lambda run: run.tensor_names("gradient"), "'gradients'"),
        (lambda run: run.stats("gradients", "wieght"), "'weight'"),
        (lambda run: run.histograms("updates", "weight"), "there are none"),
        (lambda run: run.confusion_matrix(), "no confusion matrix"),
    ],
)
def test_an_unknown_name_lists_the_nearest(ask, hint):
    with pytest.raises(KeyError, match=hint):
        ask(record("a.h5", sample(1, ["weight"])))


def test_info_and_the_lesser_records():
    finding = Finding("rule", "warning", 3, "w", "Message.", "Advice.")
    operators = [{"name": "aten::mm", "calls": 2, "cpu_seconds": 0.5}]
    run = record(
        "a.h5",
        Entry(0, "session", {"config": {"rate": 1}}),
        Entry(0, "model", {"class": "Net"}),
        Entry(9, "session", {"config": {"rate": 2}}),
        Entry(4, "gap", {"what": "updates", "reason": "Why."}),
        Entry(0, "label", {"about": "validation", "text": "rank 0 only"}),
        Entry(5, "profile", {"seconds": 1.5, "operators": operators}),
        Entry(6, "batch", {"metadata": [[7, 8]]}),
        Entry(7, "batch", {"metadata": ["x", 0]}),
        Entry(8, "batch", {"metadata": [0]}),
        finding,
    )
    info = run.info
    assert (info["config"], info["model"], info["last_step"]) == ({"rate": 2}, {"class": "Net"}, 25)
    assert [session["step"] for session in info["sessions"]] == [0, 9]
    assert run.findings == [finding]
    assert run.gaps == [{"what": "updates", "reason": "Why.", "step": 4}]
    assert run.labels[0]["text"] == "rank 0 only"
    assert run.profiles[5].loc["aten::mm", "calls"] == 2
    assert run.profiles[5].attrs["seconds"] == 1.5
    assert [run.batch_metadata(step) for step in (5, 6, 7, 8)] == [None, [7, 8], ["x", 0], 0]
    with pytest.raises(TypeError, match="step"):
        run.batch_metadata(None)


def test_confusion_matrices_by_phase_step_and_head():
    def entry(step, phase, head, corner):
        data = {"phase": phase, "head": head, "class_names": ["cat", "dog"]}
        return Entry(step, "confusion", {**data, "counts": [[1, corner], [0, 1]]})

    run = record(
        "a.h5",
        entry(10, "validation", None, 2),
        entry(20, "validation", None, 3),
        entry(20, "test", "kind", 4),
        entry(20, "test", "colour", 5),
    )
    matrix = run.confusion_matrix()
    assert (matrix.index.name, matrix.columns.name) == ("true", "predicted")
    assert (matrix.loc["cat", "dog"], matrix.attrs["step"]) == (3, 20)
    assert run.confusion_matrix(step=10).loc["cat", "dog"] == 2
    assert run.confusion_matrix("test", head="kind").loc["cat", "dog"] == 4
    with pytest.raises(KeyError, match="'colour'"):
        run.confusion_matrix("test")
    with pytest.raises(KeyError, match="10"):
        run.confusion_matrix(step=11)


def test_a_run_is_a_live_handle_that_holds_nothing_open(tmp_path):
    run = record("a.h5")
    os.chdir(tmp_path.parent)
    writer = writer_at(tmp_path / "a.h5")
    write_steps(writer, 26, 1200, ("loss/total",))
    writer.close()
    for same in (run, copy.deepcopy(run), pickle.loads(pickle.dumps(run))):
        assert repr(same) == f"<Run {str(tmp_path / 'a.h5')!r}: finished, 1,200 steps, 1 series>"
    run.path.unlink()
    assert "No such run file" in repr(run)


def test_drawing():
    run = record("a.h5", sample(1, ["weight"]))
    (line,) = run.plot("loss/total").axes[0].lines
    assert np.array_equal(line.get_ydata(), run.series("loss/total"))
    assert run.figure("loss/total").marks
    assert run.histogram_figure("gradients", "weight").marks
    assert {"text/html", "text/plain"} <= run._repr_mimebundle_(include=None, exclude=None).keys()
    run.dashboard().close()
    assert "<script" in run.to_html("pages/a.html").read_text(encoding="utf-8")


def test_a_run_whose_rows_are_all_superseded_still_draws():
    run = record("a.h5", sample(1, ["weight"]))
    writer_at("a.h5", resume=0).close()
    assert run.series("loss/total").empty
    assert run.histograms("gradients", "weight").counts.shape == (0, 0)
    assert run.to_html("a.html").exists()
    assert nbmonitor.compare(run).to_pandas()["steps"].tolist() == [0]


def test_a_page_never_overwrites_a_run(tmp_path):
    run, other = record("a.h5"), record("b.dat")
    os.link("b.dat", "link.html")
    before = other.path.read_bytes()
    for target in ("a.h5", "b.dat", "link.html"):
        for source in (run, nbmonitor.compare(run, other)):
            with pytest.raises(FileExistsError):
                source.to_html(target)
    assert other.path.read_bytes() == before
    assert sorted(os.listdir()) == ["a.h5", "b.dat", "link.html"]


def test_compare_takes_runs_paths_patterns_and_folders(tmp_path):
    first = record("runs/a.h5", steps=1)
    record("runs/sweep/b[1].h5", steps=2)
    record("c.h5", steps=3)
    (tmp_path / "runs" / "weights.h5").write_text("not a run")

    def count(*runs):
        return len(nbmonitor.compare(*runs).to_pandas())

    assert count("runs") == 2
    assert count("runs/*.h5") == 1
    assert count("**/*.h5") == 3
    assert count("runs/sweep/b[1].h5", tmp_path / "c.h5") == 2
    assert count(first, ["runs", "c.h5"]) == 3
    with pytest.raises(FileNotFoundError, match="nowhere"):
        count("runs", "nowhere/*.h5")
    with pytest.raises(nbmonitor.RunFileError, match="not an HDF5 file"):
        count("runs/weights.h5")
    with pytest.raises(TypeError, match="int"):
        count(3)
    with pytest.raises(ValueError, match="needs runs"):
        count()
    os.truncate("runs/sweep/b[1].h5", 500)
    with pytest.warns(nbmonitor.MonitorWarning, match="truncated"):
        assert count("runs") == 1


def test_neither_reading_nor_the_command_imports_torch():
    record("a.h5", sample(1, ["weight"]))
    run_python("""
        import nbmonitor
        from nbmonitor.cli import main
        run = nbmonitor.open_run("a.h5")
        assert main(["info", "a.h5"]) == main(["export", "a.h5"]) == 0
        assert "pandas" not in sys.modules
        assert main(["html", "a.h5"]) == main(["html", "."]) == 0
        run.to_pandas(), run.stats("gradients", "weight"), run.plot("loss/total")
        run.figure("loss/total"), run._repr_mimebundle_(), run.dashboard()
        assert "torch" not in sys.modules
    """)
