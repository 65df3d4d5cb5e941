"""The recorder of a run without a model."""

import sys
import uuid
from typing import Any

from nbmonitor.machine import describe_machine, identity
from nbmonitor.monitor.plain_loop import PlainLoop
from nbmonitor.monitor.recorder import Recorder
from nbmonitor.monitor.run_options import RunOptions
from nbmonitor.session.opening import ModelIdentity, Start, open_file, read_start
from nbmonitor.session.session import Session
from nbmonitor.store.names import fresh_path, settled


class PlainRecorder(Recorder[PlainLoop]):
    """In a process group, rank 0 writes. `for_writer` says that a `SummaryWriter` opened it."""

    def __init__(self, options: RunOptions, *, for_writer: bool = False) -> None:
        destination, self.for_writer = options.destination, for_writer
        self._purge_step = destination.purge_step
        writes = not (options.distributed and process_rank())
        writer = open_file(destination, ModelIdentity()) if writes else None
        try:
            if writer is not None:
                start = read_start(writer, destination)
            else:
                path = destination.path or fresh_path(settled("runs"), "run")
                start = Start(path, destination.run_id or uuid.uuid4().hex, destination.resume or 0)
            session = Session(
                writer,
                start,
                config=options.config,
                listeners=options.listeners,
                silenced=options.silenced,
                loss_every=options.every.loss,
                goal=options.goal,
            )
            super().__init__(session, PlainLoop(session), destination.link)
        except BaseException:
            if writer is not None:
                writer.close()
            raise

    def _describe(self, loop: PlainLoop) -> dict[str, Any] | None:
        if not self.for_writer:
            return describe_machine()
        if self._purge_step is not None:
            # It holds for the folder's event files too.
            return {**describe_machine(), "writer": True, "purge_step": self._purge_step}
        # A writer that is used after its `close`, or after a monitor's, goes on with that session.
        if self.session.start.process == identity():
            return None
        return {**describe_machine(), "writer": True}

    def _fingerprint(self, loop: PlainLoop) -> str | None:
        # So that the model of a run that gets only notes can still continue it.
        return None if self.session.has_stepped else self.session.start.ending.get("fingerprint")

    def _stop(
        self, loop: PlainLoop, error: BaseException | None, weights_are_current: bool
    ) -> None:
        if self.session.running or error is not None:
            self._end(loop, error, self._fingerprint(loop))

    def _poll(self, *, in_shell: bool) -> None:
        if (loop := self.loop) is not None:
            loop.poll()
        super()._poll(in_shell=in_shell)


def process_rank() -> int:
    """In the default process group, and 0 without one. It never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    is_grouped = distributed and distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_rank()) if distributed and is_grouped else 0
