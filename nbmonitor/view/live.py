"""The display of a monitor while it trains: a dashboard in a notebook, a progress bar elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from nbmonitor import signals
from nbmonitor.hosts import in_notebook
from nbmonitor.listener import Listener, RecordEvent
from nbmonitor.store.reader import RunReader
from nbmonitor.text import run_name
from nbmonitor.view.cell import CellDisplay
from nbmonitor.view.history import History
from nbmonitor.view.progress import ProgressBar

if TYPE_CHECKING:
    import bqplot

    from nbmonitor.schema import Kind
    from nbmonitor.view.figures import LiveFigure
    from nbmonitor.view.widget import Dashboard


class LiveView(Listener):
    """Keeps a monitor's own display, and the widgets that the user asked for, up to date.

    A history is kept only once something draws it. One that starts late is read from the file,
    so the monitor flushes before `show` and the figure calls.
    """

    def __init__(self, locate: Callable[[], Path], *, show: bool | None, continued: bool) -> None:
        # The run's file may move.
        self._locate = locate
        self._history: History | None = None
        self._display: CellDisplay | ProgressBar | None = None
        self._dashboard: Dashboard | None = None
        self._figures: list[LiveFigure] = []
        if show is False:
            return
        if in_notebook():
            self._history = self._kept_history() if continued else History(run_name(locate()))
            self._display = CellDisplay(self._history)
        else:
            self._display = ProgressBar(locate)

    def on_record(self, event: RecordEvent) -> None:
        if self._history is not None:
            self._history.add(event.record)
        if self._display is not None:
            self._display.add(event.record)

    def refresh(self) -> None:
        """Show what has been recorded. The first call in a cell opens the display there."""
        self._update_widgets(force=False)
        if self._display is not None:
            self._display.refresh()

    def settle(self) -> None:
        """The cell has ended or the run has closed: leave a display that needs no process."""
        self._update_widgets(force=True)
        if self._display is not None:
            self._display.settle()

    def show(self) -> Dashboard:
        """The live dashboard as a widget. It is the user's: nothing here closes it."""
        with signals.deferred():
            from nbmonitor.view.widget import Dashboard

        # One widget serves any number of views, so asking again adds no cost to a step.
        if self._dashboard is None or self._dashboard.comm is None:
            self._dashboard = Dashboard(self._kept_history(), reader=RunReader(self._locate()))
        self._dashboard.publish(force=True)
        return self._dashboard

    def figure(self, *names: str) -> bqplot.Figure:
        """A live figure of series, which need not have been recorded yet."""
        with signals.deferred():
            from nbmonitor.view.figures import SeriesFigure

        return self._keep_live(SeriesFigure(self._kept_history(), names))

    def histogram_figure(self, kind: Kind, name: str) -> bqplot.Figure:
        """A live figure of a tensor's latest histogram."""
        with signals.deferred():
            from nbmonitor.view.figures import HistogramFigure

        return self._keep_live(HistogramFigure(self._kept_history(), kind, name))

    def _kept_history(self) -> History:
        if self._history is None:
            self._history = History.load(RunReader(self._locate()))
        return self._history

    def _keep_live(self, live: LiveFigure) -> bqplot.Figure:
        live.update()
        self._figures.append(live)
        return live.figure

    def _update_widgets(self, *, force: bool) -> None:
        if self._dashboard is not None and self._dashboard.comm is not None:
            self._dashboard.publish(force=force)
        self._figures = [live for live in self._figures if live.figure.comm is not None]
        for live in self._figures:
            live.update()
