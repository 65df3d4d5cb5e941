"""The dashboard under a marimo cell. It stays a widget, since marimo saves and restores those."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from nbmonitor.hosts import running_marimo
from nbmonitor.records import Entry, Record
from nbmonitor.store.reader import RunReader

if TYPE_CHECKING:
    from nbmonitor.view.history import History
    from nbmonitor.view.widget import Dashboard


class MarimoDisplay:
    """One dashboard for each stretch of training."""

    def __init__(self, history: History, locate: Callable[[], Path]) -> None:
        self._history, self._locate = history, locate
        self._widget: Dashboard | None = None

    def add(self, record: Record) -> None:
        """When training begins anew, it is in another cell, or in one whose output was cleared."""
        is_status = isinstance(record, Entry) and record.topic == "status"
        if is_status and self._history.is_running and self._widget is not None:
            self._widget.let_go()
            self._widget = None

    def refresh(self) -> None:
        """Display the widget in the running cell, or send it what is new."""
        if self._widget is not None:
            self._widget.publish()
        elif marimo := running_marimo():
            from nbmonitor.view.publisher import Publisher
            from nbmonitor.view.widget import Dashboard

            self._widget = Dashboard(Publisher(self._history, RunReader(self._locate())))
            marimo.output.append(self._widget)

    def keep_up(self, *, is_paused: bool) -> None:
        """From another thread, which must not open a display: it belongs to no cell."""
        if self._widget is not None and is_paused:
            self._widget.publish(force=not self._history.is_running)

    def settle(self) -> None:
        """Send all that is left."""
        if self._widget is not None:
            self._widget.publish(force=True)
