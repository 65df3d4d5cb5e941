import csv
import io
import logging
import math
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import nbmonitor
from nbmonitor import Every, MonitorWarning, TextLog

LOG = Path("log.tsv")
SUFFIXES = ["_mean", "_min", "_max", "_meanAbsValue"]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def plain_statistics(name, tensor, suffix):
    values = np.full(1, math.nan) if tensor is None else tensor.detach().double().numpy()
    statistics = values.mean(), values.min(), values.max(), np.abs(values).mean()
    return {name + end + suffix: value for end, value in zip(SUFFIXES, statistics, strict=True)}


def train(log, steps, *, model=None, optimizers=None, accumulate=1, after=None, **options):
    """The table that a plain numpy computation gives, for every step."""
    model = model or network()
    optimizers = optimizers or {"sgd": torch.optim.SGD(model.parameters(), lr=0.1)}
    rows = []
    with nbmonitor.watch(model, optimizers, listeners=[log], show=False, **options) as monitor:
        for step in range(1, steps + 1):
            loss = model(torch.randn(5, 3)).square().mean()
            loss.backward()
            rows.append({"n": step, "score": loss.item()})
            for name, parameter in model.named_parameters():
                rows[-1] |= plain_statistics(name, parameter, "")
                rows[-1] |= plain_statistics(name, parameter.grad, "G")
            if step % accumulate == 0:
                for optimizer in optimizers.values():
                    optimizer.step()
                model.zero_grad()
            monitor.step(loss)
            if after:
                after(monitor, step)
    return pd.DataFrame(rows).set_index("n")


def to_file(**options):
    return TextLog(**{"file": LOG, "console": False} | options)


def read(source=LOG, sep="\t"):
    return pd.read_csv(source, sep=sep, index_col="n")


def assert_rows(found, expected, steps):
    assert list(found.index) == steps
    pd.testing.assert_frame_equal(
        found, expected.loc[steps], rtol=1e-6, atol=1e-9, check_dtype=False
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"every": Every(tensors=3, loss=0)}, {"every": Every(tensors=0)}, {"tensors": ()}],
)
def test_rows_equal_numpy_whatever_the_monitor_records(options):
    expected = train(to_file(every=4), 13, **options)
    assert_rows(read(), expected, [1, 4, 8, 12])


def test_console_file_and_logger_get_the_same_lines(capsys, caplog):
    caplog.set_level(logging.INFO, "training")
    log = TextLog(file="new/folder/log.csv", logger=logging.getLogger("training"), delimiter=",")
    expected = train(log, 3)
    printed = capsys.readouterr().out
    assert printed == Path("new/folder/log.csv").read_text()
    assert printed.splitlines() == caplog.messages
    assert_rows(read(io.StringIO(printed), sep=","), expected, [1, 2, 3])


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"mean": False}, ["_min", "_max", "_meanAbsValue"]),
        ({"min_max": False, "mean_abs": False}, ["_mean"]),
        ({"mean": False, "min_max": False, "mean_abs": False}, []),
    ],
)
def test_statistics_can_be_left_out(options, kept):
    expected = train(to_file(every=2, **options), 4)
    columns = [c for c in expected if c == "score" or c.removesuffix("G").endswith(tuple(kept))]
    assert_rows(read(), expected[columns], [1, 2, 4])


def test_under_accumulation_a_row_is_the_next_update():
    expected = train(to_file(every=4), 13, accumulate=3)
    assert_rows(read(), expected, [3, 6, 9, 12])


def test_several_optimizers_and_parameters_without_gradients():
    model = network()
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.tensor([0.5, 1.5]))
    optimizers = {
        "a": torch.optim.SGD([*model[0].parameters(), model.unused], lr=0.1),
        "b": torch.optim.Adam(model[2].parameters()),
    }
    expected = train(to_file(every=2), 4, model=model, optimizers=optimizers)
    assert_rows(read(), expected, [1, 2, 4])
    assert "nan" not in LOG.read_text()


def test_optimizers_that_take_turns_each_get_a_row():
    models = {"d": nn.Linear(3, 1, bias=False), "g": nn.Linear(3, 1, bias=False)}
    optimizers = {key: torch.optim.SGD(m.parameters(), lr=0.1) for key, m in models.items()}
    log, every = to_file(every=4), Every(tensors=1)
    with nbmonitor.watch(models, optimizers, listeners=[log], every=every, show=False) as monitor:
        for step in range(1, 10):
            for key in ["d", "g"] if step % 3 == 0 else ["d"]:
                optimizers[key].zero_grad()
                models[key](torch.full((3,), float(step))).backward()
                optimizers[key].step()
            monitor.step(-step)
    table = read()
    assert list(table.index) == list(-table["score"]) == [1, 3, 4, 6, 8, 9]
    assert list(table["d.weight_meanG"]) == [1, 3, 4, 6, 8, 9]
    assert table["g.weight_meanG"].dropna().to_dict() == {3: 3, 6: 6, 9: 9}


def test_without_an_optimizer():
    model = nn.Linear(3, 1)
    with nbmonitor.watch(model, listeners=[to_file(every=2)], show=False) as monitor:
        for _ in range(4):
            model(torch.ones(3)).backward()
            monitor.step()
    assert read()["bias_meanG"].to_dict() == {1: 1, 2: 2, 4: 4}
    assert read()["score"].isna().all()


def test_a_row_is_on_disk_long_before_the_next():
    model = network()
    model.unused = nn.Parameter(torch.ones(2))
    seen = {}

    def look(monitor, step):
        monitor.flush()
        seen[step] = list(read().index)

    train(to_file(every=50), 4, model=model, after=look)
    assert seen[4] == [1]


def test_validation_adds_no_rows():
    def validate(monitor, _step):
        with monitor.validation():
            monitor.observe(99.0)

    expected = train(to_file(), 3, after=validate)
    assert_rows(read(), expected, [1, 2, 3])


def test_one_nan_shows_in_its_tensors_columns():
    model = network()
    model[2].bias.register_hook(lambda gradient: gradient * torch.tensor([1, math.nan]))
    expected = train(to_file(), 1, model=model)
    assert_rows(read(), expected, [1])
    assert LOG.read_text().endswith("\tnan" * 4 + "\n")


def test_a_continued_run_appends_with_its_own_steps():
    log, model = to_file(every=2), network()
    first = train(log, 3, model=model, path="run.h5")
    second = train(log, 3, model=model, path="run.h5", mode="append")
    expected = pd.concat([first, second.rename(lambda n: n + 3)])
    assert_rows(read(), expected, [1, 2, 4, 6])


def quote_everything(data):
    return b"".join(b'"' + line.replace(b"\t", b'"\t"') + b'"\n' for line in data.splitlines())


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        bytes.rstrip,
        quote_everything,
    ],
    ids=["windows", "carriage returns", "no final newline", "quoted"],
)
def test_a_file_saved_by_another_program_is_continued(resave):
    expected = train(to_file(), 2)
    LOG.write_bytes(saved := resave(LOG.read_bytes()))
    train(to_file(), 2)
    assert_rows(read(), expected, [1, 2, 1, 2])
    assert LOG.read_bytes().startswith(saved)
    assert LOG.read_bytes().count(b"\r") in (0, 5)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"mean": False}, {}, "column 3 .* '0.weight_min', not '0.weight_mean'"),
        ({"mean": False}, {"header": False}, "column 3"),
        ({"delimiter": ","}, {}, "column 1 .* 'n,score"),
        ({"header": False}, {}, "column 1 .* '1', not 'n'"),
        ({}, {"mean": False, "min_max": False, "mean_abs": False}, "34 columns, not 2"),
    ],
)
def test_a_file_with_another_header_is_refused(first, second, words):
    train(to_file(**first), 1)
    before = LOG.read_bytes()
    with pytest.raises(ValueError, match=words):
        train(to_file(**second), 1)
    assert LOG.read_bytes() == before


def test_without_a_header(capsys):
    for _ in range(2):
        train(TextLog(header=False, file=LOG), 2)
    assert [line.split("\t")[0] for line in LOG.read_text().splitlines()] == ["1", "2", "1", "2"]
    assert capsys.readouterr().out == LOG.read_text()


def test_names_stay_text_in_their_own_columns():
    names = ["=cmd|x", "a\tb\nc", 'say "hi", =1;=2', "\x1b[2J", "größe"]
    model = network()
    for name in names:
        model.register_parameter(name, nn.Parameter(torch.ones(1)))
    for _ in range(2):
        train(to_file(delimiter=",", min_max=False, mean_abs=False), 1, model=model)
    lines = LOG.read_text(encoding="utf-8").splitlines()
    header, *rows = csv.reader(lines)
    shown = ["'=cmd|x", r"a\tb\nc", names[2], r"\x1b[2J", "größe"]
    assert header[2:12:2] == [name + "_mean" for name in shown]
    assert [len(row) for row in rows] == [len(header)] * 2


def test_write_failures_warn_ten_times_and_writing_recovers():
    LOG.mkdir()

    def repair(monitor, step):
        monitor.flush()
        if step == 20:
            LOG.rmdir()

    with pytest.warns(MonitorWarning, match="log.tsv") as caught:
        expected = train(to_file(), 25, after=repair)
    assert len(caught) == 10
    assert_rows(read(), expected, [21, 22, 23, 24, 25])


def test_a_broken_output_stops_neither_training_nor_the_others(monkeypatch):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stdout", closed)
    with warnings.catch_warnings():
        warnings.simplefilter("error", MonitorWarning)
        expected = train(TextLog(file=LOG), 3)
    assert_rows(read(), expected, [1, 2, 3])


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_full_disk_leaves_no_part_of_a_row():
    script = """
import resource, sys
from nbmonitor import Entry, RecordEvent, StepEndEvent, TextLog
resource.setrlimit(resource.RLIMIT_FSIZE, (25, 25))
log = TextLog(file="log.tsv", console=False, mean=False, min_max=False, mean_abs=False)
log.on_record(RecordEvent(0, None, "train", Entry(0, "model", {"parameters": []})))
for step in (1, 2):
    log.on_step_end(StepEndEvent(step, None, "train", None, None, {"total": 0.1234567}))
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, check=True)
    assert b"could not write step 2" in result.stderr
    assert LOG.read_text() == "n\tscore\n1\t0.1234567\n"


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"every": 2.5},
        {"delimiter": ""},
        {"delimiter": "."},
        {"delimiter": "\n"},
        {"file": io.StringIO()},
        {"logger": "training"},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} must"):
        TextLog(**options)
