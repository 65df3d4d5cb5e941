import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb

import nbmonitor
from nbmonitor.cli import main
from nbmonitor.records import Entry, Finding, Scalars
from tests.store.helpers import ROOT, points, sample, status, write_steps, writer_at
from tests.tfevents.helpers import append, event, framed, scalar

FORMULAS = ["=1+1", "+x", "-x", "@x", "\t=x", " =x"]


@pytest.fixture(autouse=True)
def run(_own_folder):
    writer = writer_at("a.h5")
    writer.write(Entry(0, "session", {"started": 1e9, "config": {"note": "\x1b[2Jcleared"}}))
    write_steps(writer, 1, 12, ("loss/total", "loss/a", "損失"))
    writer.write(Scalars({"odd[0]": points([0, 1, 2, 2], [0.1, np.nan, 5, -np.inf])}))
    writer.write(Scalars({name: points([1], [-1]) for name in (*FORMULAS, 'a,"b"\r\n=c')}))
    writer.write(sample(10, ["weight", *FORMULAS]))
    writer.write(Finding("rule", "warning", 3, None, "The loss is flat.", "Advice."))
    writer.write(status(12))
    writer.close()
    return nbmonitor.open_run("a.h5")


@pytest.fixture
def output(capsys):
    def of(*arguments):
        assert main(arguments) == 0
        return capsys.readouterr().out

    return of


def command(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "nbmonitor", *arguments],
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def test_info(output, run):
    text = output("info", "a.h5")
    for fact in ("finished", "0:00:12", "loss/total", "7 (samples: 1)", "The loss is flat."):
        assert fact in text
    assert "\x1b" not in text
    summary = json.loads(output("info", "a.h5", "--json"))
    assert (summary["status"], summary["last_step"]) == ("finished", 12)
    assert summary["series"] == run.names
    assert summary["findings"][0]["rule"] == "rule"


def test_series_as_csv(output, run):
    table = pd.read_csv(io.StringIO(output("export", "a.h5", "loss/*", "odd[0]")))
    assert list(table.name.unique()) == ["loss/a", "loss/total", "odd[0]"]
    for name, rows in table.groupby("name"):
        pd.testing.assert_series_equal(rows.set_index("step").value.rename(name), run.series(name))
    assert table.loc[10, ["step", "time", "epoch"]].tolist() == [11, 1e9 + 11, 1]
    assert table[table.step == 0][["time", "epoch"]].isna().all(axis=None)


def test_series_as_strict_json_lines(output):
    output("export", "a.h5", "-o", "out/a.jsonl", "odd[0]", "=1+1")
    lines = Path("out/a.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert rows[0] == {"name": "odd[0]", "step": 0, "time": None, "epoch": None, "value": 0.1}
    assert [row["value"] for row in rows] == [0.1, "nan", "-inf", -1]
    assert rows[-1]["name"] == "=1+1"
    replaced = json.loads(output("export", "a.h5", "--superseded", "--format", "jsonl"))
    assert (replaced["step"], replaced["value"]) == (2, 5)


def test_tensor_statistics(output, run):
    text = output("export", "a.h5", "--kind", "gradients", "w*")
    table = pd.read_csv(io.StringIO(text), index_col="step")
    assert table.pop("name").tolist() == ["weight"]
    pd.testing.assert_frame_equal(table, run.stats("gradients", "weight"), rtol=1e-12)


@pytest.mark.parametrize("options", [(), ("--kind", "gradients")])
def test_names_stay_text_in_a_spreadsheet(output, options):
    output("export", "a.h5", "-o", "a.csv", *options)
    with open("a.csv", newline="", encoding="utf-8") as file:
        names = {row["name"] for row in csv.DictReader(file)}
    assert {f"'{name}" for name in FORMULAS} <= names
    assert not any(name.lstrip().startswith(tuple("=+-@")) for name in names)
    assert options or 'a,"b"\r\n=c' in names


def test_html(output):
    assert output("html", "a.h5") == "a.html\n"
    assert output("html", ".") == "comparison.html\n"
    for page in ("a.html", "comparison.html"):
        assert Path(page).read_text(encoding="utf-8").lower().startswith("<!doctype html")


@pytest.mark.parametrize("runs", ["a.h5", "."])
def test_a_dash_is_standard_output(output, runs):
    page = output("html", runs, "-o", "-")
    assert page.startswith("<!doctype html")
    assert page.endswith("</html>\n")
    assert not Path("-").exists()
    output("html", runs, "-o", "./-")
    assert Path("-").is_file()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("html a.h5", "a.html"),
        ("html .", "comparison.html"),
        ("export a.h5", "a.csv"),
        ("export a.h5 --kind gradients --format jsonl", "a-gradients.jsonl"),
        ("import tree/logs", "logs.h5"),
    ],
)
def test_an_output_folder_gets_a_file_named_after_the_run(output, logs, arguments, name):
    Path("old").mkdir()
    for folder in ("new/deep/", "old"):
        output(*arguments.split(), "-o", folder)
        assert os.listdir(folder) == [name]


def test_to_html_takes_a_folder_or_a_dash(run, capsys):
    assert run.to_html("pages/") == Path("pages/a.html")
    assert nbmonitor.compare("a.h5").to_html(Path("pages")) == Path("pages/comparison.html")
    assert sorted(os.listdir("pages")) == ["a.html", "comparison.html"]
    run.to_html("-")
    assert capsys.readouterr().out.startswith("<!doctype html")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("info missing.h5", "No such run file"),
        ("html missing.h5", "missing.h5"),
        ("info notes.txt", "not an HDF5 file"),
        ("export a.h5 los/total -o notes.txt", "'loss/total'"),
        ("export a.h5 -o a.h5", "never overwrites a run"),
        ("html a.h5 -o a.h5", "never overwrites a run"),
        ("export a.h5 -o notes.txt/", "notes.txt"),
        ("import a.h5 -o -", "standard output"),
    ],
)
def test_an_error_is_one_line_and_harms_nothing(capsys, arguments, message):
    Path("notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    assert main(arguments.split()) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        ("--version", 0, nbmonitor.__version__),
        ("--help", 0, "export"),
        ("export --help", 0, "--kind"),
        ("", 2, "required"),
        ("export a.h5 --kind weights", 2, "invalid choice"),
        ("export a.h5 --bogus", 2, "--bogus"),
        ("info a.h5 b.h5", 2, "b.h5"),
    ],
)
def test_usage(capsys, arguments, code, text):
    with pytest.raises(SystemExit) as stopped:
        main(arguments.split())
    assert stopped.value.code == code
    assert text in "".join(capsys.readouterr())


def test_an_export_is_utf8_and_info_fits_any_terminal():
    for name, expected in (("export", "損失".encode()), ("info", rb"\u640d")):
        with command(name, "a.h5", PYTHONIOENCODING="ascii") as process:
            assert expected in process.communicate()[0]
        assert process.returncode == 0


@pytest.mark.skipif(os.name == "nt", reason="Windows reports a closed pipe in its own way")
def test_a_closed_pipe_ends_the_command_quietly():
    writer = writer_at("a.h5")
    write_steps(writer, 13, 50_000)
    writer.close()
    with command("export", "a.h5") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.fixture
def logs():
    events = [scalar(5, 1, time=50), scalar(2, 3, time=60), scalar(5, 2, time=70)]
    summaries = [text_pb("note", "a"), text_pb("note", "b"), hparams_pb({"lr": 0.5})]
    return append(framed(*events, *map(event, summaries)), "tree/logs")


def test_every_command_takes_a_log_folder(logs, output):
    for given in ("tree/logs", str(logs)):
        assert output("export", given).splitlines()[1:] == [
            '"a",2,60.0,"",3.0',
            '"a",5,70.0,"",2.0',
        ]
        assert "Media\n  note  text         at step 0 (items: 1)" in output("info", given)
        assert json.loads(output("info", given, "--json"))["media"] == ["note"]
        assert Path(output("html", given).strip()) == Path("tree/logs.html")
    assert os.listdir("tree/logs") == [logs.name]
    append(framed(scalar(0, 1)), "tree/other")
    assert output("html", "tree").strip() == "comparison.html"


def test_import(logs, output, capsys):
    assert Path(output("import", "tree/logs/").strip()) == Path("tree/logs.h5")
    run, folder = nbmonitor.open_run("tree/logs.h5"), nbmonitor.open_run("tree/logs")
    assert run.to_pandas().equals(folder.to_pandas())
    assert run.series("a", superseded=True).to_dict() == {5: 1}
    assert (run.media("note")[0], run.media("note", superseded=True)[0]) == ("b", ["a"])
    assert (run.status, run.info["config"]) == ("finished", {"lr": 0.5})
    before = Path("a.h5").read_bytes()
    assert main(["import", "tree/logs", "-o", "a.h5"]) == 1
    assert "never overwrites" in capsys.readouterr().err
    assert Path("a.h5").read_bytes() == before
