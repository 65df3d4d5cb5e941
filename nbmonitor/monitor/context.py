"""What the parts of one open monitor share."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from nbmonitor.capture.batch import Heads
from nbmonitor.capture.devices import Transfers
from nbmonitor.capture.profile import OWN_WORK
from nbmonitor.capture.ranks import Ranks
from nbmonitor.monitor.audience import Audience
from nbmonitor.monitor.ledger import Ledger
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.position import Pace, Position
from nbmonitor.monitor.problems import Problems
from nbmonitor.monitor.series import SeriesNames


@dataclass
class Context:
    """One of each."""

    options: Options
    ranks: Ranks
    position: Position
    pace: Pace
    transfers: Transfers
    heads: Heads
    names: SeriesNames
    ledger: Ledger
    problems: Problems
    audience: Audience
    profiling: bool = field(default=False, init=False)

    @contextlib.contextmanager
    def own_work(self, what: str) -> Iterator[None]:
        """Work of ours in the midst of training: guarded, timed, and left out of a profile."""
        began = time.perf_counter()
        marked = torch.profiler.record_function(OWN_WORK) if self.profiling else None
        try:
            with marked or contextlib.nullcontext():
                yield
        except Exception as error:
            self.problems.fault(what, error)
        finally:
            self.pace.own_seconds += time.perf_counter() - began
