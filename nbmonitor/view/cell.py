"""The dashboard under a training cell: a widget while the cell runs, a saved copy afterwards."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Any

from nbmonitor.records import Entry, Record

if TYPE_CHECKING:
    from nbmonitor.view.history import History
    from nbmonitor.view.widget import Dashboard


class CellDisplay:
    """One output for each cell that trains."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._widget: Dashboard | None = None
        # Names the output to the notebook, and the user's tab and zoom to the page.
        self._view_id: str | None = None
        self._status: object = None
        self._outdated = False

    def add(self, record: Record) -> None:
        """Note whether the saved copy lacks `record`, as after a test pass in a later cell."""
        if isinstance(record, Entry) and record.topic == "status":
            status = record.data.get("status")
            self._outdated |= status != self._status
            self._status = status
        else:
            self._outdated = True

    def refresh(self) -> None:
        """Display the widget in the running cell, or send it what is new."""
        if self._widget is not None:
            self._widget.publish()
            return
        from IPython.display import display

        from nbmonitor.view.saved import PLAIN_TEXT
        from nbmonitor.view.widget import Dashboard

        self._view_id = uuid.uuid4().hex
        self._widget = Dashboard(self._history, view_id=self._view_id)
        data, metadata = self._widget._repr_mimebundle_() or ({}, {})
        # The widget's own text holds its address, which would differ in every run.
        bundle = {**data, "text/plain": PLAIN_TEXT}
        display(bundle, raw=True, metadata=metadata, display_id=self._view_id)

    def settle(self) -> None:
        """Replace the widget, which a reopened notebook could not draw, with the saved copy."""
        if self._view_id is None or (self._widget is None and not self._outdated):
            return
        from nbmonitor.view.saved import history_bundle

        # Detached first: whatever happens below, the next cell gets a display of its own.
        widget, self._widget = self._widget, None
        try:
            if widget is not None:
                widget.publish(force=True)
            self._replace(history_bundle(self._history, view_id=self._view_id))
        except KeyboardInterrupt:
            # An impatient second interrupt lands in the slow part, which is drawing the image.
            self._replace(history_bundle(self._history, view_id=self._view_id, with_image=False))
            raise
        finally:
            if widget is not None and not self._outdated:
                widget.close()

    def _replace(self, bundle: dict[str, Any]) -> None:
        from IPython.display import update_display

        update_display(bundle, raw=True, display_id=self._view_id)
        self._outdated = False
