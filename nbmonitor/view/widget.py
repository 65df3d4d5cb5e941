"""The live dashboard."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from typing import Any

import anywidget
import traitlets

from nbmonitor import marimo_kernel
from nbmonitor.view.bundle import bundle
from nbmonitor.view.feed import FRAMES
from nbmonitor.view.publisher import PULSE, Message, Publisher

_TRAITS = tuple(f"_{name}" for name in (*FRAMES, PULSE))

# A browser never frees a module, and anywidget makes one for each widget. So this one is tiny,
# and loads the real script only if the page lacks it.
LOADER = """
export default {
  async render(context) {
    if (!EXPORTS) {
      const script = new Blob([context.model.get("_script")], { type: "text/javascript" });
      const url = URL.createObjectURL(script);
      await import(url);
      URL.revokeObjectURL(url);
    }
    return EXPORTS?.showWidget(context);
  },
};
"""


def empty(widget: anywidget.AnyWidget, traits: Iterable[str]) -> None:
    """Free the script and these traits of bytes, ahead of `close`."""
    if widget.comm is None:
        return
    # `layout` is a widget too, which ipywidgets would keep for the kernel's lifetime.
    widget.layout.close()
    # JupyterLab keeps a closed widget's last state, and notebook runners save it.
    with widget.hold_sync():
        for name, nothing in {"_script": "", **dict.fromkeys(traits, b"")}.items():
            setattr(widget, name, nothing)
    # It also keeps the state before the last.
    widget.send_state("_script")


class Dashboard(anywidget.AnyWidget):
    """A run's dashboard, as a widget. Each frame is a trait, so a late view misses nothing."""

    _esm = LOADER.replace("EXPORTS", bundle().exports)
    _script = traitlets.Unicode(bundle().script).tag(sync=True)
    _options = traitlets.Dict().tag(sync=True)

    def __init__(self, publisher: Publisher, *, view_id: str | None = None) -> None:
        self.add_traits(**{name: traitlets.Bytes().tag(sync=True) for name in _TRAITS})
        options = {"viewId": view_id or uuid.uuid4().hex, "answers": publisher.reader is not None}
        super().__init__(_options={**options, "polls": publisher.is_polled})
        self._name = publisher.history.name
        self._publisher: Publisher | None = publisher
        self.on_msg(self._on_question)
        # marimo closes only the comm, and keeps the widget for good.
        marimo_kernel.on_rerun(self.close)
        self.publish(force=True)

    def publish(self, *, force: bool = False) -> None:
        """Send what is new, as far as the data rate allows; with `force`, all of it."""
        if self._publisher is not None:
            self._transmit(self._publisher.news(force=force))

    def repeat(self) -> None:
        """Send the whole state again."""
        if self._publisher is not None:
            self._transmit(self._publisher.whole_state())

    def close(self) -> None:
        """Close the widget, and let go of the run."""
        self._publisher = None
        empty(self, _TRAITS)
        super().close()

    def __repr__(self) -> str:
        return f"<nbmonitor dashboard of {self._name!r}>"

    def _transmit(self, messages: list[Message]) -> None:
        for message in messages:
            with self.hold_sync():
                for name, frame in message.items():
                    # Only a trait that has changed is sent.
                    setattr(self, f"_{name}", b"")
                    setattr(self, f"_{name}", frame)

    def _on_question(self, _widget: object, question: dict[str, Any], _buffers: object) -> None:
        if (publisher := self._publisher) is None:
            return
        if "news" not in question:
            self.send(*publisher.reply(question))
            return
        news = publisher.news()
        lacks = question["news"] == "all"
        self._transmit(publisher.whole_state() if lacks else news or [publisher.pulse()])
