"""Encodes logged media on a thread of its own, in order and in bounded memory."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from nbmonitor.media import Captured
from nbmonitor.records import Media
from nbmonitor.redaction import Redactor
from nbmonitor.session.queue import RecordQueue
from nbmonitor.session.rows import RecordRow

# A loop that logs faster than the thread encodes, or the disk takes, waits rather than loses any.
_WAITING_BYTES, _UNCOMMITTED_BYTES = 32_000_000, 8_000_000
# What a waiting item takes besides its data.
_ITEM_BYTES = 4_000


class MediaEncoder:
    """`commit` returns once the file has what was queued."""

    def __init__(self, queue: RecordQueue, commit: Callable[[], None], redactor: Redactor) -> None:
        self._queue, self._commit, self._redactor = queue, commit, redactor
        self._thread = ThreadPoolExecutor(1, "nbmonitor-media")
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self._waiting_bytes = self._uncommitted_bytes = 0
        self._lock = threading.RLock()

    def submit(self, name: str, step: int, time: float, value: Captured, *, own: bool) -> None:
        """Record `value` once it has been encoded."""

        def encode() -> None:
            try:
                record = Media(name, step, time, *value.encode(), own_steps=own)
                record = self._redactor.record(record)
            except Exception as error:
                self._queue.errors.append((repr(name), error))
            else:
                self._queue.put(RecordRow(record))
                self._uncommitted_bytes += len(record.data) + _ITEM_BYTES
                if self._uncommitted_bytes > _UNCOMMITTED_BYTES:
                    self._uncommitted_bytes = 0
                    self._commit()

        try:
            future = self._thread.submit(encode)
        except RuntimeError:
            # Python is shutting down, and has let the thread finish.
            encode()
            return
        with self._lock:
            self._waiting.append((future, value.size + _ITEM_BYTES))
            self._waiting_bytes += value.size + _ITEM_BYTES

    def make_room(self) -> None:
        """Return once more may be submitted."""
        self.wait(_WAITING_BYTES)

    def wait(self, until: int = 0) -> None:
        """Return once at most so many bytes wait. The writer's thread must stay free meanwhile."""
        while True:
            with self._lock:
                while self._waiting and self._waiting[0][0].done():
                    self._waiting_bytes -= self._waiting.popleft()[1]
                if self._waiting_bytes <= until:
                    return
                oldest = self._waiting[0][0]
            oldest.result()

    def close(self) -> None:
        """Encode what waits, and end the thread."""
        self.wait()
        self._thread.shutdown()
