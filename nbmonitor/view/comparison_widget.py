"""The live comparison in a notebook, and the copy that is saved with it (as in cell.py)."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from time import monotonic
from typing import Any, ClassVar

import anywidget
import traitlets

from nbmonitor import marimo_kernel
from nbmonitor.hosts import ipython_shell, running_cell
from nbmonitor.view import wire
from nbmonitor.view.bundle import bundle
from nbmonitor.view.comparison_publisher import ComparisonPublisher
from nbmonitor.view.widget import LOADER, empty

# The same for every comparison, so that tools which compare a notebook's outputs see no change.
PLAIN_TEXT = "<nbmonitor comparison>"
# While runs train, the copy is renewed at most this often, in at most this share of the time.
_RENEWAL_SECONDS, _RENEWAL_SHARE = 30.0, 0.1


class ComparisonWidget(anywidget.AnyWidget):
    """It starts from `_state`, since a busy kernel answers nothing, and then asks for news."""

    _esm = LOADER.replace("EXPORTS", bundle().exports).replace("showWidget", "showComparison")
    _script = traitlets.Unicode(bundle().script).tag(sync=True)
    _view_id = traitlets.Unicode().tag(sync=True)
    _state = traitlets.Bytes().tag(sync=True)
    # By cell, the number of its last execution and the widgets that it displayed.
    _by_cell: ClassVar[dict[str, tuple[int, list[ComparisonWidget]]]] = {}

    def __init__(self, publisher: ComparisonPublisher) -> None:
        publisher.news()
        state = {name: it for message in publisher.whole_state() for name, it in message.items()}
        super().__init__(_view_id=uuid.uuid4().hex, _state=wire.nest(None, state))
        self._publisher: ComparisonPublisher | None = publisher
        self._copy: Callable[[str], str] | None = None
        self._copied: object = None
        self.on_msg(self._on_question)
        marimo_kernel.on_rerun(self.close)

    def display_with(self, copy: Callable[[str], str], text: str) -> None:
        """Display it, and after it the HTML that `copy` makes to stand by for a view's id."""
        from IPython.display import display

        self._close_cleared()
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display({**data, "text/plain": text}, raw=True, metadata=metadata)
        self._copy = copy
        display(self._standby(copy), raw=True, display_id=self._view_id)

    def close(self) -> None:
        """Close the widget, and let go of the runs."""
        self._publisher = self._copy = self._copied = None
        empty(self, ["_state"])
        super().close()

    def __repr__(self) -> str:
        return PLAIN_TEXT

    def _close_cleared(self) -> None:
        """Running a cell again clears its widgets from the page, but not from the kernel."""
        if (cell := running_cell()) is None:
            return
        count = ipython_shell().execution_count
        last, widgets = self._by_cell.get(cell, (count, []))
        while widgets and last != count:
            widgets.pop().close()
        self._by_cell[cell] = count, [*widgets, self]

    def _standby(self, copy: Callable[[str], str]) -> dict[str, str]:
        began = monotonic()
        self._copied = self._publisher and self._publisher.standings
        page = copy(self._view_id)
        self._next_copy = began + max(_RENEWAL_SECONDS, (monotonic() - began) / _RENEWAL_SHARE)
        return {"text/html": page}

    def _on_question(self, _widget: object, question: dict[str, Any], _buffers: object) -> None:
        if (publisher := self._publisher) is None:
            return
        if "news" not in question:
            self.send(*publisher.reply(question))
            return
        news = publisher.news()
        for message in publisher.whole_state() if question["news"] == "all" else news:
            self.send({"news": True}, [wire.nest(None, message)])
        standings = publisher.standings
        if self._copy is None or standings is None or standings is self._copied:
            return
        is_going = any(run.status == "running" for run in standings.runs)
        if not is_going or monotonic() >= self._next_copy:
            from IPython.display import update_display

            update_display(self._standby(self._copy), raw=True, display_id=self._view_id)
