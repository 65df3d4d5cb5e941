"""What the parts of one open monitor share."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.profiler import record_function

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
from nbmonitor.schema import KINDS

_SAMPLING = frozenset((*KINDS, "findings"))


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
    # Spent on tensor samples, and not yet charged to their budget.
    sampling_seconds: float = field(default=0.0, init=False)

    def unprofiled(self) -> contextlib.AbstractContextManager[object]:
        """Keep our own operators out of a step's profile."""
        return record_function(OWN_WORK) if self.profiling else contextlib.nullcontext()

    @contextlib.contextmanager
    def own_work(self, what: str) -> Iterator[None]:
        """Work of ours in the midst of training: guarded, timed, and left out of a profile."""
        began = time.perf_counter()
        try:
            with self.unprofiled():
                yield
        except Exception as error:
            self.problems.fault(what, error)
        finally:
            seconds = time.perf_counter() - began
            self.pace.own_seconds += seconds
            if what in _SAMPLING:
                self.sampling_seconds += seconds
