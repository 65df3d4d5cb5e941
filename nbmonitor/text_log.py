"""A table of the loss and each parameter's statistics, as lines of text."""

import contextlib
import csv
import logging
import numbers
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nbmonitor.errors import warn
from nbmonitor.listener import Event, Listener, PhaseEndEvent, RecordEvent, StepEndEvent
from nbmonitor.records import Entry, TensorStats
from nbmonitor.text import printable, spreadsheet_text

_KIND_SUFFIXES = {"parameters": "", "gradients": "G"}
_STATISTIC_SUFFIXES = {"mean": "_mean", "min": "_min", "max": "_max", "mean_abs": "_meanAbsValue"}
_MAX_WARNINGS = 10
# A sample comes a few steps late at most. This bounds memory should it never come.
_MAX_LOSSES_KEPT = 10_000
# The path may be some huge file with no line breaks.
_MAX_FOREIGN_LINE = 10_000_000


@dataclass
class _Row:
    step: int
    loss: float | None
    is_wanted: bool = False
    cells: dict[tuple[str, str], list[str]] = field(default_factory=dict)


class TextLog(Listener):
    """Writes a row at step 1 and every `every` steps, whatever the monitor's own interval is.

    The columns are `n` (the step), `score` (the loss), then for each parameter `<name>_mean`,
    `_min`, `_max` and `_meanAbsValue`, and the same with `G` appended for its gradient.

    Args:
        header: Begin with the names of the columns.
        mean, min_max, mean_abs: Which statistics have columns.
        console: Print the rows.
        file: Append the rows here. `watch` refuses a file that has other columns.
        logger: Send each row to its `info` method.
    """

    phases = ("train",)

    def __init__(
        self,
        every: int = 1,
        header: bool = True,
        mean: bool = True,
        min_max: bool = True,
        mean_abs: bool = True,
        console: bool = True,
        file: str | os.PathLike[str] | None = None,
        logger: logging.Logger | None = None,
        delimiter: str = "\t",
    ) -> None:
        _check_arguments(every, file, logger, delimiter)
        wanted = {"mean": mean, "min": min_max, "max": min_max, "mean_abs": mean_abs}
        self._statistics = [name for name in _STATISTIC_SUFFIXES if wanted[name]]
        self._every = int(every)
        self.tensor_stats_every = self._every if self._statistics else 0
        self._header, self._delimiter = header, delimiter
        self._path = None if file is None else Path(file).expanduser().absolute()
        self._streams: dict[str, Callable[[str], object]] = {}
        if console:
            self._streams["the console"] = _print
        if logger is not None:
            self._streams["the logger"] = logger.info
        self._reset()

    def on_phase_start(self, event: Event) -> None:
        self._reset()

    def on_step_end(self, event: StepEndEvent) -> None:
        # A step's records arrive together, so a row that still lacks some will never get them.
        self._write_rows(lambda row: True)
        is_due = event.step == 1 or event.step % self._every == 0
        if is_due and not self._statistics:
            self._write_row(_Row(event.step, event.losses.get("total")))
        elif is_due or self._steps or self._owed:
            self._steps.append((event.step, is_due, event.losses.get("total")))

    def on_record(self, event: RecordEvent) -> None:
        record = event.record
        if isinstance(record, Entry) and record.topic == "model":
            self._describe(record.data.get("parameters", ()))
        elif isinstance(record, Entry) and record.topic == "status":
            self._write_rows(lambda row: True)  # A notebook's cell can end with the run still open.
        elif isinstance(record, TensorStats) and record.kind in _KIND_SUFFIXES:
            self._take(record)

    def on_phase_end(self, event: PhaseEndEvent) -> None:
        self._write_rows(lambda row: True)

    def _reset(self) -> None:
        self._names: list[str] | None = None
        self._expected: set[tuple[str, str]] = set()
        self._outputs = dict(self._streams)
        self._owed: set[tuple[str, str]] = set()
        self._steps: deque[tuple[int, bool, float | None]] = deque(maxlen=_MAX_LOSSES_KEPT)
        self._rows: dict[int, _Row] = {}
        self._warnings = 0

    def _describe(self, parameters: Sequence[Mapping[str, Any]]) -> None:
        names = [parameter["name"] for parameter in parameters]
        self._expected = {("parameters", name) for name in names}
        self._expected |= {("gradients", p["name"]) for p in parameters if p.get("trainable", True)}
        if self._names is None:
            self._names = names
            self._begin(names)
        elif added := set(names).difference(self._names):
            self._warn(f"TextLog has no columns for parameters added after watch: {sorted(added)}.")

    def _begin(self, names: Iterable[str]) -> None:
        columns = ["n", "score"] + [
            spreadsheet_text(printable(name + _STATISTIC_SUFFIXES[statistic] + suffix))
            for name in names
            for suffix in _KIND_SUFFIXES.values()
            for statistic in self._statistics
        ]
        if self._path is not None:
            file = _LogFile(self._path, columns, self._delimiter, header=self._header)
            try:
                file.append()
            except OSError as error:
                self._warn(f"TextLog cannot write to {self._path}: {error}.")
            self._outputs[str(self._path)] = file.append
        if self._header:
            self._send(_join(columns, self._delimiter), "its header", self._streams)

    def _take(self, record: TensorStats) -> None:
        loss = None
        while self._steps and self._steps[0][0] <= record.step:
            step, is_due, its_loss = self._steps.popleft()
            loss = its_loss if step == record.step else None
            if is_due:
                self._owed = set(self._expected)
        if not self._owed and record.step not in self._rows:
            return
        # Each tensor's first sample from a due step on earns a row; a GAN's two halves may earn
        # one each. Other samples are the monitor's own.
        row = self._rows.setdefault(record.step, _Row(record.step, loss))
        settled = self._owed.intersection((record.kind, name) for name in record.names)
        row.is_wanted |= bool(settled)
        self._owed -= settled
        columns = [record.column(name).tolist() for name in ("non_finite", *self._statistics)]
        for name, non_finite, *values in zip(record.names, *columns, strict=True):
            # The statistics leave NaN and infinity out, and no other column would reveal them.
            cells = ["nan" if non_finite else _number(value) for value in values]
            row.cells[record.kind, name] = cells
        self._write_rows(lambda row: row.cells.keys() >= self._expected)

    def _write_rows(self, is_ready: Callable[[_Row], bool]) -> None:
        while self._rows and is_ready(self._rows[step := min(self._rows)]):
            if (row := self._rows.pop(step)).is_wanted:
                self._write_row(row)

    def _write_row(self, row: _Row) -> None:
        blank = [""] * len(self._statistics)
        cells = [str(row.step), "" if row.loss is None else _number(row.loss)]
        for name in self._names or ():
            for kind in _KIND_SUFFIXES:
                cells += row.cells.get((kind, name), blank)
        self._send(self._delimiter.join(cells), f"step {row.step}", self._outputs)

    def _send(self, line: str, what: str, outputs: Mapping[str, Callable[[str], object]]) -> None:
        for where, write in outputs.items():
            try:
                write(line)
            except Exception as error:  # A logger's handlers can raise anything.
                self._warn(f"TextLog could not write {what} to {where}: {error}")

    def _warn(self, message: str) -> None:
        self._warnings += 1
        if self._warnings <= _MAX_WARNINGS:
            is_last = self._warnings == _MAX_WARNINGS
            warn(message + (" It keeps trying, with no more warnings." if is_last else ""))


class _LogFile:
    """Opened for each row, so that rows are on disk at once and the file can be moved away."""

    def __init__(self, path: Path, columns: list[str], delimiter: str, *, header: bool) -> None:
        self._path, self._columns, self._delimiter, self._header = path, columns, delimiter, header
        self._newline = "\n"
        self._begun = False

    def append(self, *lines: str) -> None:
        """Add whole lines or nothing, after a header if the file is new."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        is_stream = self._path.exists() and not self._path.is_file()
        with self._path.open("ab" if is_stream else "a+b", buffering=0) as file:
            size = 0 if is_stream else file.seek(0, os.SEEK_END)
            if size:
                if not self._begun:
                    self._check_columns()
                file.seek(size - 1)
                if file.read(1) not in b"\r\n":
                    lines = ("", *lines)
            elif self._header and not (is_stream and self._begun):
                lines = (_join(self._columns, self._delimiter), *lines)
            data = "".join(line + self._newline for line in lines).encode()
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                # A number cut short by a full disk would pass for a real one.
                with contextlib.suppress(OSError):
                    file.truncate(size)
                raise
        self._begun = True

    def _check_columns(self) -> None:
        ours = _join(self._columns, self._delimiter)
        with self._path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            line = file.readline(len(ours) + _MAX_FOREIGN_LINE)
        text = line.rstrip("\r\n")
        found = text.split(self._delimiter)
        if len(self._delimiter) == 1:
            with contextlib.suppress(csv.Error):
                found = next(csv.reader([text], delimiter=self._delimiter)) or [""]
        is_row = found[0].isdecimal() and len(found) == len(self._columns)
        if text != ours and found != self._columns and (self._header or not is_row):
            raise ValueError(
                f"TextLog cannot append to {self._path}, which has another header: "
                f"{_difference(found, self._columns)}. Choose a new file, or use the model, "
                "statistics, delimiter and header setting that wrote this one."
            )
        self._newline = line[len(text) :] or self._newline


def _check_arguments(every: object, file: object, logger: object, delimiter: object) -> None:
    if isinstance(every, bool) or not isinstance(every, numbers.Integral) or int(every) < 1:
        raise ValueError(f"every must be a whole number of steps, 1 or more, not {every!r}.")
    if file is not None and not isinstance(file, str | os.PathLike):
        raise TypeError(f"file must be a path, not {type(file).__name__}.")
    if logger is not None and not callable(getattr(logger, "info", None)):
        raise TypeError(f"logger must be like logging.getLogger(name), not {logger!r}.")
    if not isinstance(delimiter, str) or not re.fullmatch(r'[^\w.+\-"\r\n]+', delimiter):
        raise ValueError(
            f"delimiter must be text such as '\\t' or ',', with no quote, line break or character "
            f"that occurs in numbers, not {delimiter!r}."
        )


def _difference(found: Sequence[str], ours: Sequence[str]) -> str:
    for number, (theirs, column) in enumerate(zip(found, ours, strict=False), start=1):
        if theirs != column:
            return f"column {number} of its first line is {theirs[:60]!r}, not {column!r}"
    return f"its first line has {len(found)} columns, not {len(ours)}"


def _join(columns: Iterable[str], delimiter: str) -> str:
    # Commas and semicolons too, as a spreadsheet may split at those whatever the delimiter is.
    special = {*delimiter, '"', ",", ";"}
    return delimiter.join(
        column if special.isdisjoint(column) else '"' + column.replace('"', '""') + '"'
        for column in columns
    )


def _number(value: float) -> str:
    return f"{value:.9g}"  # Enough digits to give a float32 back exactly.


def _print(line: str) -> None:
    tqdm.write(line)  # Above the progress bar, if there is one.
    sys.stdout.flush()
