"""The live dashboard."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Any

import anywidget
import traitlets

from nbmonitor.view.bundle import bundle
from nbmonitor.view.feed import FRAMES, Feed
from nbmonitor.view.history import History
from nbmonitor.view.queries import answer

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader

_MAX_MESSAGE_BYTES = 1_500_000

# A browser never frees a module, and anywidget makes one for each widget. So this one is tiny,
# and loads the real script only if the page lacks it.
_LOADER = """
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


class Dashboard(anywidget.AnyWidget):
    """A run's dashboard, as a widget. With a `reader`, an idle kernel adds detail from the file."""

    _esm = _LOADER.replace("EXPORTS", bundle().exports)
    _script = traitlets.Unicode(bundle().script).tag(sync=True)
    _options = traitlets.Dict().tag(sync=True)

    _polls = False

    def __init__(
        self, history: History, *, view_id: str | None = None, reader: RunReader | None = None
    ) -> None:
        self.add_traits(**{f"_{name}": traitlets.Bytes().tag(sync=True) for name in FRAMES})
        options = {"viewId": view_id or uuid.uuid4().hex, "answers": reader is not None}
        super().__init__(_options={**options, "polls": self._polls})
        self._name = history.name
        self._feed: Feed | None = Feed(history)
        self._reader = reader
        self.on_msg(self._on_query)
        self.publish(force=True)

    def publish(self, *, force: bool = False) -> None:
        """Send what is new, as far as the data rate allows; with `force`, all of it."""
        frames = self._feed.frames(force=force) if self._feed else {}
        while frames:
            size = 0
            with self.hold_sync():
                # The base and the tail come first, and always fit in one message.
                for name in list(frames):
                    if size and size + len(frames[name]) > _MAX_MESSAGE_BYTES:
                        break
                    size += len(frames[name])
                    setattr(self, f"_{name}", frames.pop(name))

    def close(self) -> None:
        """Close the widget, and let go of the run."""
        self._feed = self._reader = None
        if self.comm is not None:
            # `layout` is a widget too, which ipywidgets would keep for the kernel's lifetime.
            self.layout.close()
            # JupyterLab keeps a closed widget's last state, and notebook runners save it.
            with self.hold_sync():
                self._script = ""
                for name in FRAMES:
                    setattr(self, f"_{name}", b"")
            # It also keeps the state before the last.
            self.send_state("_script")
        super().close()

    def __repr__(self) -> str:
        return f"<nbmonitor dashboard of {self._name!r}>"

    def _answer(self, query: dict[str, Any]) -> bytes:
        if self._reader is None:
            raise ValueError("This dashboard has no run file to read.")
        return answer(self._reader, query)

    def _on_query(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        try:
            frame = self._answer(message["query"])
        # Raised here, an error would reach only the log, and the view would wait for ever.
        except Exception as error:
            self.send({"id": message.get("id"), "error": str(error)})
        else:
            self.send({"id": message["id"]}, [frame])
