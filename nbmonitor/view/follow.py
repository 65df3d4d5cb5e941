"""The dashboard of a run file, which another process may still be writing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbmonitor.view import wire
from nbmonitor.view.feed import Feed
from nbmonitor.view.history import History
from nbmonitor.view.replay import Replay
from nbmonitor.view.widget import Dashboard

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader


class FileDashboard(Dashboard):
    """Looks at the file when a view asks, so it needs no thread and rests when nobody watches."""

    _polls = True
    _history: History
    _replay: Replay
    _revision: object
    _resumes: list[int]

    def __init__(self, reader: RunReader) -> None:
        super().__init__(self._load(reader), reader=reader)

    def poll(self) -> None:
        """Read what the file has gained, and send it."""
        reader = self._reader
        if reader is None:
            return
        revision = reader.revision()
        if revision != self._revision and reader.resumes() != self._resumes:
            self._feed = Feed(self._load(reader))
        elif revision != self._revision:
            self._history.catch_up(reader, self._replay)
            self._revision = revision
        self.publish(force=self._history.summary()["status"] != "running")

    def _load(self, reader: RunReader) -> History:
        self._revision, self._resumes = reader.revision(), reader.resumes()
        self._history, self._replay = History(reader.name), Replay(reader)
        self._history.catch_up(reader, self._replay)
        return self._history

    def _answer(self, query: dict[str, Any]) -> bytes:
        if query["about"] != "news":
            return super()._answer(query)
        self.poll()
        return wire.pack(None)
