import io
import os
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

from nbmonitor.records import Clock, Entry, Finding, Points, Scalars
from nbmonitor.schema import logged_series
from nbmonitor.view import progress
from nbmonitor.view.progress import ProgressBar
from tests.view.frames import describe

FINDING = Finding("dead-units", "warning", 7, "relu", "Most units are dead.", "Lower the rate.")


def advance(view, step, values=None):
    steps = np.array([step])
    view.add(Clock(steps, np.array([0.0]), np.array([0])))
    values = {"loss/total": 1 / step} if values is None else values
    view.add(describe(*map(logged_series, values)))
    view.add(Scalars({name: Points(steps, np.array([value])) for name, value in values.items()}))
    view.refresh()


def report(view, **known):
    view.add(Entry(0, "progress", known))


@pytest.fixture
def view():
    return ProgressBar(lambda: Path.cwd() / "runs" / "digits.h5")


@pytest.fixture
def terminal(monkeypatch):
    """Makes stderr a real terminal of some width, and gives a function that reads from it."""
    termios, fcntl = pytest.importorskip("termios"), pytest.importorskip("fcntl")
    master, slave = os.openpty()

    def read():
        print("<end>", end="", file=stream, flush=True)
        written = b""
        while not written.endswith(b"<end>"):
            written += os.read(master, 4096)
        return written.decode().removesuffix("<end>")

    def attach(columns, rows=24):
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        monkeypatch.setattr(sys, "stderr", stream)
        return read

    with open(slave, "w", encoding="utf-8") as stream:
        yield attach
    os.close(master)


def test_the_bar_shows_progress_loss_and_metrics(view, terminal):
    read = terminal(120)
    report(view, epoch=2, last_epoch=9, fraction=0.3, seconds_left=83.0)
    values = {"validation/loss": 0.5, "train/f1": 0.875, "loss/total": 0.123456, "system/x": 1}
    advance(view, 1234, values)

    line = read().split("\r")[-1]
    assert line.rstrip() == (
        " 30%|███       | epoch 3/10  step 1,234  01:23 left  loss 0.1235  f1 0.875  val loss 0.5"
    )
    assert len(line) == 120
    view.settle()


def test_a_narrow_bar_drops_whole_values_rather_than_digits(view, terminal):
    read = terminal(30)
    advance(view, 5, {"loss/total": 1.5e-7, "train/accuracy": 0.9375})
    assert read().split("\r")[-1].rstrip() == "step 5  loss 1.5e-07"
    view.settle()


def test_a_terminal_of_unknown_size_gets_the_bar(view, terminal):
    read = terminal(0, rows=0)
    advance(view, 5)
    assert read().split("\r")[-1] == "step 5  loss 0.2".ljust(80)
    view.settle()


def test_a_finding_gets_a_line_of_its_own_and_the_bar_comes_back(view, terminal):
    read = terminal(80)
    advance(view, 8)
    view.add(FINDING)
    first, second = read().split("\r\n")
    assert first.split("\r")[-1] == f"nbmonitor: {FINDING}"
    assert second.strip() == "step 8  loss 0.125"
    view.settle()


def test_the_bar_ends_with_the_status_and_the_file_once(view, terminal):
    read = terminal(80)
    advance(view, 4)
    view.add(Entry(4, "status", {"status": "interrupted"}))
    view.settle()
    view.settle()
    ending, rest = read().split("\r\n")
    assert ending.split("\r")[-1].startswith("runs/digits.h5: interrupted at step 4 after ")
    assert ending.endswith("loss 0.25")
    assert rest == ""


def test_a_log_file_gets_few_plain_lines(view, capsys, monkeypatch):
    for step in range(1, 101):
        monkeypatch.setattr(progress.time, "monotonic", lambda step=step: float(step))
        report(view, fraction=step / 100)
        advance(view, step, {"loss/total": float(step)})
    view.add(Entry(100, "status", {"status": "finished"}))
    view.settle()

    captured = capsys.readouterr()
    assert captured.out == ""
    assert captured.err.split("\n") == [
        *(f"digits:  {step}%  step {step}  loss {step}" for step in (1, 31, 61, 91)),
        f"{Path('runs/digits.h5')}: finished at step 100 after 01:39  loss 100",
        "",
    ]


def test_a_run_without_steps_prints_only_its_findings(view, capsys):
    view.add(FINDING)
    view.settle()
    assert capsys.readouterr().err == f"nbmonitor: {FINDING}\n"


def test_names_cannot_steer_the_terminal(view, capsys):
    advance(view, 1, {"validation/a\x1b[2J\n{b}": float("nan")})
    assert capsys.readouterr().err == "digits:  step 1  val a\\x1b[2J\\n{b} nan\n"


@pytest.mark.parametrize("lost", ["closed", "absent"])
def test_a_lost_stderr_is_survived_and_nothing_goes_to_stdout(view, capsys, monkeypatch, lost):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stderr", closed if lost == "closed" else None)
    advance(view, 1)
    view.add(FINDING)
    view.settle()
    assert capsys.readouterr().out == ""
