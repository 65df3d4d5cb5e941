"""The public API for reading runs. Nothing here imports torch, and pandas loads on first use."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nbmonitor import pass_tables, signals
from nbmonitor.best import Best, best_of, check_goal
from nbmonitor.errors import RunFileError, unknown_name
from nbmonitor.incidents import Incident
from nbmonitor.logged_media import LoggedMedia
from nbmonitor.records import (
    FROZEN,
    NO_EPOCH,
    NO_GRADIENT,
    UNMEASURED,
    Finding,
    Ints,
    LayerNorms,
    Status,
    Topic,
)
from nbmonitor.redaction import without_home
from nbmonitor.run_sources import open_reader
from nbmonitor.schema import CLIPPED, STATISTICS, Kind
from nbmonitor.store.exports import destination, exporting
from nbmonitor.store.reader import Histograms, RunReader
from nbmonitor.store.steps import all_steps

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from nbmonitor.view.widget import Dashboard

PathArgument = str | os.PathLike[str]
LAYER_QUANTITIES = ("gradient_norm",)
# A logged time may be anything, and a date has limits.
_LAST_SECOND = 2e11


def open_run(path: PathArgument) -> Run:
    """Open a run file, a log folder or an event file, which may still be being written."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not {type(path).__name__}.")
    return Run(open_reader(path))


class Run:
    """A recorded run. Each access reads the file's latest commit, and there is nothing to close.

    `superseded=True` gives the rows that a resume, or a second value at one step, set aside.
    """

    def __init__(self, reader: RunReader) -> None:
        self._reader = reader

    @property
    def path(self) -> Path:
        """The run's file."""
        return self._reader.path

    @property
    def status(self) -> Status:
        """One of "running", "finished", "interrupted", "failed" and "killed"."""
        return self._reader.status()

    @property
    def info(self) -> dict[str, Any]:
        """The latest session's config, versions and hardware; `sessions`, `model`, `last_step`."""
        return self._reader.at_once(_info)

    @property
    def best(self) -> Best | None:
        """The `step` and `epoch` at which the goal was best, and all `results` at that step.

        None if there is nothing to judge by. A run that finished without its goal raises.
        """
        if (best := best_of(self._reader)) is None:
            check_goal(self._reader)
        return best

    @property
    def names(self) -> list[str]:
        """The names of the series, sorted."""
        return self._reader.series_names()

    def series(self, name: str, superseded: bool = False) -> pd.Series[float]:
        """One series, indexed by step."""
        with signals.deferred():
            import pandas as pd

        steps, values = self._reader.series(name, superseded=superseded)
        return pd.Series(values, index=_step_index(steps), name=name, copy=False)

    def to_pandas(self) -> pd.DataFrame:
        """A row for each step: `time` (UTC), `epoch`, and every series, NaN where it has no point.

        A series that is itself called "time" or "epoch" keeps its name, and ours gets a leading
        underscore.
        """
        with signals.deferred():
            import pandas as pd

        clock = self._reader.clock()
        series = {name: self._reader.series(name) for name in self.names}
        steps = all_steps([clock.steps, *(points.steps for points in series.values())])

        def spread(at: Ints, values: Any, missing: object) -> Any:
            column = np.full(len(steps), missing, values.dtype)
            column[np.searchsorted(steps, at)] = values
            return column

        seconds = spread(clock.steps, clock.times, np.nan)
        # The loop's steps have the loop's times, and no others: own steps may count anything.
        for name, points in () if len(clock.steps) else series.items():
            if (own := self._reader.times(name, points.steps)) is not None:
                seconds = np.fmin(seconds, spread(points.steps, own, np.nan))
        known = np.abs(seconds) < _LAST_SECOND
        instants = np.round(np.where(known, seconds, 0) * 1e6).astype(np.int64).view("M8[us]")
        times = pd.DatetimeIndex(np.where(known, instants, np.datetime64("NaT", "us")), tz="UTC")
        epochs = spread(clock.steps, clock.epochs, NO_EPOCH)
        columns = {
            _unused("time", series): times,
            _unused("epoch", series): pd.arrays.IntegerArray(epochs, epochs == NO_EPOCH),
            **{name: spread(*points, np.nan) for name, points in series.items()},
        }
        return pd.DataFrame(columns, index=_step_index(steps))

    @property
    def media_names(self) -> list[str]:
        """The names of what was logged besides numbers, sorted."""
        return self._reader.media_names()

    def media(self, name: str, superseded: bool = False) -> LoggedMedia:
        """A mapping from steps to images, strings, DataFrames and so on, read when asked for.

        With `superseded`, each step has a list of the values that were set aside there.
        """
        if name not in (names := self.media_names):
            raise KeyError(unknown_name("media name", name, names))
        return LoggedMedia(self._reader, name, superseded=superseded)

    def tensor_names(self, kind: Kind) -> list[str]:
        """The recorded tensors of one kind, such as "gradients"."""
        return self._reader.tensor_names(kind)

    def stats(self, kind: Kind, name: str, superseded: bool = False) -> pd.DataFrame:
        """One tensor's statistics, with a row for each step at which it was sampled."""
        with signals.deferred():
            import pandas as pd

        steps, values = self._reader.tensor_stats(kind, name, superseded=superseded)
        return pd.DataFrame(values, index=_step_index(steps), columns=list(STATISTICS[kind]))

    def histograms(self, kind: Kind, name: str, superseded: bool = False) -> Histograms:
        """One tensor's histograms: `.steps`, `.edges` and `.counts`, with a row for each sample."""
        return self._reader.histograms(kind, name, superseded=superseded)

    def layers(self, quantity: str, superseded: bool = False) -> pd.DataFrame:
        """Each parameter's "gradient_norm", unscaled and before clipping, with a row for each step.

        A parameter that had no gradient at a step has NaN there, as has one whose gradient did.
        """
        with signals.deferred():
            import pandas as pd

        if not isinstance(quantity, str) or quantity not in LAYER_QUANTITIES:
            raise KeyError(unknown_name("quantity of layers", quantity, LAYER_QUANTITIES))
        blocks = list(self._reader.layer_norms(superseded=superseded))
        names = pd.Index(dict.fromkeys(name for block in blocks for name in block.names))
        steps = np.concatenate([np.empty(0, np.int64), *(block.steps for block in blocks)])
        values, stop = np.full((len(steps), len(names)), np.nan, np.float32), len(steps)
        while blocks:
            block = blocks.pop()
            rows = slice(stop - len(block.steps), stop)
            columns = names.get_indexer(pd.Index(block.names))
            values[rows, columns] = np.where(block.values < 0, np.nan, block.values)
            stop = rows.start
        return pd.DataFrame(values, index=_step_index(steps), columns=names, copy=False)

    @property
    def layer_changes(self) -> pd.DataFrame:
        """The `step` from which the parameter `name` was in a new `state`.

        That is "frozen", "unfrozen", "no_gradient", or "gradient" once it gets one again.
        """
        with signals.deferred():
            import pandas as pd

        changes = list(_layer_changes(self._reader.layer_norms()))
        return pd.DataFrame(changes, columns=["step", "name", "state"]).astype({"step": np.int64})

    @property
    def clipped_share(self) -> float | None:
        """The share of updates whose gradients were clipped, or None if that was not recorded."""
        clipped = self._reader.series(CLIPPED).values if CLIPPED in self.names else ()
        return float(np.mean(clipped)) if len(clipped) else None

    @property
    def incidents(self) -> list[Incident]:
        """The run's NaNs, loss spikes and gradient spikes, in step order."""
        incidents = map(Incident.from_entry, self._reader.entries("incident"))
        return sorted(incidents, key=lambda incident: incident.step)

    @property
    def findings(self) -> list[Finding]:
        """What the monitor found wrong with the training."""
        return self._reader.findings()

    @property
    def gaps(self) -> list[dict[str, Any]]:
        """What could not be recorded: `what`, `reason`, `step` and, if it ended, `last_step`."""
        return _entries(self._reader, "gap")

    @property
    def labels(self) -> list[dict[str, Any]]:
        """Qualifiers of what was recorded, such as "rank 0 only": `about`, `text` and `step`."""
        return _entries(self._reader, "label")

    @property
    def profiles(self) -> dict[int, pd.DataFrame]:
        """By step, a table of operators. Its `attrs["seconds"]` is the length of the step."""
        with signals.deferred():
            import pandas as pd

        tables = {}
        for entry in self._reader.entries("profile"):
            operators = entry.data.get("operators")
            table = pd.DataFrame(operators or {"name": []}).set_index("name")
            table.attrs["seconds"] = entry.data.get("seconds")
            tables[entry.step] = table
        return tables

    def confusion_matrix(
        self, phase: str = "validation", step: int | None = None, head: str | None = None
    ) -> pd.DataFrame:
        """Counts by true class (rows) and predicted class (columns), by default the latest.

        `phase` is a pass's name or "train_epoch". `head` is needed if there are several.
        """
        return pass_tables.confusion_matrix(self._reader, phase, step, head)

    def per_class(
        self, phase: str = "validation", step: int | None = None, head: str | None = None
    ) -> pd.DataFrame:
        """Each class's `precision`, `recall`, `f1` and `support`, by default in the latest pass."""
        return pass_tables.per_class(self._reader, phase, step, head)

    def hardest(
        self, phase: str = "validation", step: int | None = None, head: str | None = None
    ) -> pd.DataFrame:
        """A pass's worst examples, worst first, by default those of the latest pass.

        Each has its `position` in the pass, `target`, `prediction`, `confidence`, `loss`,
        `metadata`, and `always_wrong`: whether it was wrong in every pass up to this one.
        """
        return pass_tables.hardest(self._reader, phase, step, head)

    def batch_metadata(self, step: int) -> Any:
        """The `metadata` passed at `step`: a list if several batches had it, None if none did."""
        if not isinstance(step, int | float | np.number):
            raise TypeError(f"step must be a step's number, not {type(step).__name__}.")
        entries = self._reader.entries("batch", first=step, last=step)
        values = [value for entry in entries for value in entry.data.get("metadata", ())]
        return values[0] if len(values) == 1 else values or None

    def dashboard(self) -> Dashboard:
        """The dashboard widget. It follows a run that is still being written."""
        with signals.deferred():
            from nbmonitor.view.follow import FilePublisher
            from nbmonitor.view.widget import Dashboard

        return Dashboard(FilePublisher(self._reader))

    def figure(self, *names: str) -> Any:
        """A bqplot figure of some series."""
        with signals.deferred():
            from nbmonitor.view.figures import series_figure

        return series_figure(self._reader, names)

    def histogram_figure(self, kind: Kind, name: str) -> Any:
        """A bqplot figure of one tensor's histogram."""
        with signals.deferred():
            from nbmonitor.view.figures import histogram_figure

        return histogram_figure(self._reader, kind, name)

    def plot(self, *names: str) -> Figure:
        """A matplotlib figure of some series."""
        with signals.deferred():
            from nbmonitor.view.plots import plot

        return plot(self._reader, names)

    def to_html(self, path: PathArgument) -> Path:
        """Write the dashboard as one page that needs no network. Returns its path.

        In a folder, the page gets the run's name. "-" is standard output.
        """
        from nbmonitor.view.history import History
        from nbmonitor.view.page import document

        target = destination(path, f"{self._reader.name}.html")
        with exporting(target) as page:
            page.write(document(History.load(self._reader)))
        return target

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from nbmonitor.view.saved import saved_bundle

        return saved_bundle(self._reader)

    def _display_(self) -> object:
        """marimo would show only the saved copy's picture."""
        return self.dashboard()

    def __repr__(self) -> str:
        try:
            state = f"{self.status}, {self._reader.last_step():,} steps, {len(self.names)} series"
        except (OSError, RunFileError) as error:
            state = f"unreadable ({error})"
        return f"<Run {without_home(self.path)!r}: {without_home(state)}>"


def _entries(reader: RunReader, topic: Topic) -> list[dict[str, Any]]:
    return [{**entry.data, "step": entry.step} for entry in reader.entries(topic)]


def _info(reader: RunReader) -> dict[str, Any]:
    sessions = _entries(reader, "session")
    model, status = reader.latest("model"), reader.latest("status")
    return {
        **{key: value for key, value in (sessions or [{}])[-1].items() if key != "step"},
        "config": reader.config(),
        "run_id": reader.run_id,
        "last_step": reader.last_step(),
        "error": status.data.get("error") if status else None,
        "sessions": sessions,
        "model": dict(model.data) if model else None,
    }


def _step_index(steps: Ints) -> pd.Index[int]:
    with signals.deferred():
        import pandas as pd

    return pd.Index(steps, name="step", copy=False)


def _layer_changes(blocks: Iterable[LayerNorms]) -> Iterator[tuple[int, str, str]]:
    """A state is a norm's sentinel, or 0 for a gradient, with which every parameter begins."""
    latest = np.zeros(0, np.int8)
    for block in blocks:
        latest = np.pad(latest, (0, len(block.names) - len(latest)))
        states = np.vstack([latest, np.where(block.values < 0, block.values, 0).astype(np.int8)])
        measured = np.where(states == UNMEASURED, 0, np.arange(len(states))[:, None])
        states = np.take_along_axis(states, np.maximum.accumulate(measured), axis=0)
        for row, column in np.argwhere(states[1:] != states[:-1]).tolist():
            before, after = states[row : row + 2, column]
            step, name = int(block.steps[row]), block.names[column]
            if FROZEN in (before, after):
                yield step, name, "frozen" if after == FROZEN else "unfrozen"
            if after == NO_GRADIENT:
                yield step, name, "no_gradient"
            elif (before, after) == (NO_GRADIENT, 0):
                yield step, name, "gradient"
        latest = states[-1]


def _unused(name: str, taken: Iterable[str]) -> str:
    return _unused(f"_{name}", taken) if name in taken else name
