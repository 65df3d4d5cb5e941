"""The dashboard under a marimo cell. It stays a widget, since marimo restores those on a reload."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from nbmonitor import marimo_kernel
from nbmonitor.hosts import running_marimo
from nbmonitor.records import Record
from nbmonitor.store.reader import RunReader

if TYPE_CHECKING:
    from nbmonitor.view.history import History
    from nbmonitor.view.widget import Dashboard


class MarimoDisplay:
    """One dashboard for each cell that trains."""

    def __init__(self, history: History, locate: Callable[[], Path]) -> None:
        self._history, self._locate = history, locate
        self._widget: Dashboard | None = None
        self._is_live = False

    def add(self, record: Record) -> None:
        """The widget needs only the history."""

    def refresh(self) -> None:
        """Display the widget in the running cell, or send it what is new."""
        if self._widget is not None and self._is_live:
            self._widget.publish()
        elif running_marimo():
            from nbmonitor.view.publisher import Publisher
            from nbmonitor.view.widget import Dashboard

            self._widget = Dashboard(Publisher(self._history, RunReader(self._locate())))
            self._is_live = True
            marimo_kernel.show(self._widget)

    def keep_up(self) -> None:
        """From another thread, which must not open a display: it belongs to no cell."""
        if self._widget is not None and self._is_live:
            self._widget.publish(force=not self._history.is_running)

    def settle(self) -> None:
        """Send all that is left. A test pass in a later cell is added to the last dashboard."""
        self._is_live = False
        if self._widget is not None:
            self._widget.publish(force=True)
