"""The last automatic sample of a training: the parameters as its last update has left them."""

from nbmonitor.monitor.options import Options
from nbmonitor.monitor.weights import WeightsTracker
from nbmonitor.records import TensorStats
from nbmonitor.schedule import is_due
from nbmonitor.session.rows import RecordRow
from nbmonitor.session.session import Session
from nbmonitor.stats.parameters import ParameterReader


class TrainedWeights:
    """Shards are left out, since the other ranks need not be there to help read them."""

    def __init__(self, session: Session, options: Options, weights: WeightsTracker) -> None:
        self._session, self._options, self._weights = session, options, weights
        # The first step's sample stays that of the initial weights.
        self._step = session.position.step + 1

    def record(self) -> None:
        """Call between steps, when no more may follow."""
        session, options, step = self._session, self._options, self._session.position.step
        if options.every.tensors != "auto" or "parameters" not in options.kinds:
            return
        if step <= self._step or session.writer is None or options.models.sharded:
            return
        self._step = step
        with session.guard("the trained weights"):
            if self._weights.were_replaced():
                return
            reader = ParameterReader(
                options.models, options.models.readable_parameters(), None, step
            )
            if table := reader.values(options.models.selects, options.bins):
                record = TensorStats(step, "parameters", table.names, *table.summary)
                # These listeners have had the step's parameters, from before its update.
                intervals = (listener.tensor_stats_every for listener in options.listeners)
                due = frozenset(each for each in intervals if is_due(each, step))
                session.queue.put(RecordRow(record, due))
