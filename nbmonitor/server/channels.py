"""Publishers and the pages that view them. All reading is done off the event loop."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol, TypeVar

from nbmonitor.redaction import without_home
from nbmonitor.server.catalog import Catalog
from nbmonitor.server.publishers import RunPublisher
from nbmonitor.view import wire
from nbmonitor.view.comparison_publisher import ComparisonPublisher
from nbmonitor.view.publisher import Message
from nbmonitor.view.standings import Referee, Request
from nbmonitor.view.sweep import Listing, Sweep

T = TypeVar("T")

# One run that is slow to read leaves the others their turn.
_THREADS = 4
# A reload, or a look at the comparison, need not cost reading the run again.
_GRACE_SECONDS = 10.0


class Viewer(Protocol):
    def send(self, data: bytes) -> None: ...


class Workers:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "nbmonitor-read")
        self._busy: set[Future[Any]] = set()

    async def do(self, work: Callable[[], T]) -> T:
        self._busy = {each for each in self._busy if not each.done()}
        self._busy.add(future := self._pool.submit(work))
        return await asyncio.wrap_future(future)

    def stop(self, seconds: float) -> bool:
        """Whether all reading has ended in this time."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        return not wait([each for each in self._busy if not each.done()], seconds).not_done


class Channel:
    """One publisher. It works only when a page asks, and what it finds goes to every viewer."""

    def __init__(self, publisher: ComparisonPublisher | RunPublisher, workers: Workers) -> None:
        self.viewers: set[Viewer] = set()
        self._publisher, self._workers = publisher, workers
        self._turn = asyncio.Lock()
        self._reading: asyncio.Task[None] | None = None

    async def ask(self, viewer: Viewer, question: Mapping[str, Any]) -> None:
        """Answer a question of js/src/transports/socket.ts."""
        publisher = self._publisher
        async with self._turn:
            if "news" not in question:
                reply, frames = await self._workers.do(lambda: publisher.reply(question))
                viewer.send(wire.nest(reply, {"answer": frames[0]} if frames else {}))
            elif question["news"] == "all":
                if not publisher.is_behind:
                    await self._publish(but=viewer)
                _send(await self._workers.do(publisher.whole_state), {viewer})
            elif not publisher.is_behind:
                await self._publish()
        if publisher.is_behind:
            self.read_on()

    def read_on(self) -> None:
        """Publish, unasked, until the publisher has caught up."""

        async def read() -> None:
            is_behind = True
            while is_behind:
                async with self._turn:
                    await self._publish()
                    is_behind = self._publisher.is_behind

        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(read())

    async def _publish(self, but: Viewer | None = None) -> None:
        messages = await self._workers.do(self._publisher.news)
        _send(messages, {viewer for viewer in self.viewers if viewer is not but})


class Channels:
    """The comparison's channel, and those of the runs that somebody views."""

    def __init__(self, catalog: Catalog, workers: Workers, request: Request | None = None) -> None:
        self._listing, self._workers = Listing(catalog), workers
        referee = Referee(request or Request(), lambda runs: [run.reader.name for run in runs])
        about = {"path": without_home(catalog.root)}
        publisher = ComparisonPublisher(Sweep(self._listing, referee), about)
        self.comparison = Channel(publisher, workers)
        self.runs: dict[str, Channel] = {}

    def join(self, viewer: Viewer, run_id: str | None) -> Channel:
        if run_id is not None and run_id not in self.runs:
            self.runs[run_id] = Channel(RunPublisher(self._listing, run_id), self._workers)
        channel = self.comparison if run_id is None else self.runs[run_id]
        channel.viewers.add(viewer)
        return channel

    def leave(self, viewer: Viewer) -> None:
        for channel in (self.comparison, *self.runs.values()):
            channel.viewers.discard(viewer)
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._drop_unviewed)

    def _drop_unviewed(self) -> None:
        self.runs = {key: channel for key, channel in self.runs.items() if channel.viewers}


def _send(messages: list[Message], viewers: set[Viewer]) -> None:
    for message in messages:
        data = wire.nest(None, message)
        for viewer in viewers:
            viewer.send(data)
