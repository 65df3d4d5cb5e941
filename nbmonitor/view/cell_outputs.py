"""Shares a cell's outputs among the runs that it trains.

A dashboard adds about 0.4 MB to the notebook. So after a few runs the cell is a sweep: it has a
table of its runs, and one dashboard, which they take turns in.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, Protocol

from nbmonitor.hosts import ipython_shell, running_request
from nbmonitor.view.history import History
from nbmonitor.view.sweep_table import SweepTable

_MAX_DASHBOARDS = 5
# A sweep's run is drawn once it has lasted this long, and gives way after resting as long.
_TURN_SECONDS = 2.0
# No type would make nbconvert warn, and text would be a change to tools that compare outputs.
NOTHING = {"text/html": ""}


class Output:
    """A place among the running cell's outputs, from when it is first filled."""

    def __init__(self) -> None:
        self._id, self._exists = uuid.uuid4().hex, False

    def fill(self, data: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> None:
        from IPython.display import display

        display(data, raw=True, metadata=metadata, display_id=self._id, update=self._exists)
        self._exists = True


class Slot(NamedTuple):
    """The outputs of a dashboard and of its standby copy."""

    main: Output
    standby: Output

    def empty(self) -> None:
        for output in self:
            output.fill(NOTHING)


class Tenant(Protocol):
    """A run's display."""

    # When it last drew, or None if it is not live.
    drawn_at: float | None

    def leave(self) -> None:
        """Give up the slot."""

    def save_in(self, slot: Slot) -> None:
        """Take the slot, for the saved copy."""


class CellOutputs:
    """Of one execution of a cell, for as long as nothing clears its outputs."""

    def __init__(self, request: str | None) -> None:
        self.request = request
        self._table, self._table_output, self._table_drawn_at = SweepTable(), Output(), 0.0
        self._runs, self._has_ended = 0, False
        self._tenants: dict[Tenant, Slot] = {}
        self._latest: Tenant | None = None
        self._shared: Slot | None = None

    def join(self, tenant: Tenant, run_id: str, path: Path, history: History) -> None:
        """A run has begun to train in this cell."""
        self._runs, self._latest = self._runs + 1, tenant
        self._table.note(run_id, path, history)
        if self._runs == _MAX_DASHBOARDS + 1:
            self._evict()
            self._draw_table()
            self._shared = Slot(Output(), Output())
            self._shared.empty()

    def note(self, run_id: str, path: Path, history: History, *, force: bool) -> None:
        """Bring a run's line up to date, if that is due."""
        is_due = self._shared is not None and monotonic() > self._table_drawn_at + _TURN_SECONDS
        if force or is_due:
            self._table.note(run_id, path, history)
            if self._shared is not None:
                self._draw_table()

    def claim(self, tenant: Tenant, joined_at: float) -> Slot | None:
        """A slot for a live dashboard, if it is this run's turn."""
        if self._shared is not None:
            times = [joined_at, *(other.drawn_at or 0.0 for other in self._tenants)]
            if monotonic() < max(times) + _TURN_SECONDS:
                return None
            self._evict()
        self._tenants[tenant] = self._shared or Slot(Output(), Output())
        return self._tenants[tenant]

    def finish(self) -> None:
        """The cell has ended. A sweep keeps the dashboard of its last run."""
        latest, self._has_ended = self._latest, True
        try:
            if self._shared is not None:
                self._draw_table()
            if self._shared is not None and latest is not None and latest not in self._tenants:
                self._evict()
                latest.save_in(self._shared)
        finally:
            self.forget()

    def forget(self) -> None:
        """Let go of the runs."""
        self._tenants, self._latest = {}, None

    def _evict(self) -> None:
        while self._tenants:
            tenant, slot = self._tenants.popitem()
            tenant.leave()
            slot.empty()

    def _draw_table(self) -> None:
        self._table_drawn_at = monotonic()
        html = self._table.html(is_final=self._has_ended)
        self._table_output.fill({"text/html": html, "text/plain": "<nbmonitor runs>"})


_current: CellOutputs | None = None
_shells: list[Any] = []


def current_outputs() -> CellOutputs:
    """Those of the running cell, or of a widget's callback."""
    global _current
    if _current is not None and _current.request != running_request():
        _finish()
    if _current is None:
        _current, shell = CellOutputs(running_request()), ipython_shell()
        if shell not in _shells:
            # It comes after the monitors' own, which ends their runs.
            shell.events.register("post_run_cell", _finish)
            _shells.append(shell)
        if hasattr(shell.display_pub, "register_hook"):
            shell.display_pub.unregister_hook(_notice_clearing)
            shell.display_pub.register_hook(_notice_clearing)
    return _current


def _finish(_: object = None) -> None:
    global _current
    ended, _current = _current, None
    if ended is not None:
        ended.finish()


def _notice_clearing(message: dict[str, Any]) -> dict[str, Any]:
    """After `clear_output`, the next run needs outputs of its own."""
    global _current
    if message.get("msg_type") == "clear_output" and _current is not None:
        _current.forget()
        _current = None
    return message
