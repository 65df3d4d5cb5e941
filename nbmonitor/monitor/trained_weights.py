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
        is_automatic = options.every.tensors == "auto" and "parameters" in options.kinds
        self.is_wanted = is_automatic and session.writer is not None and not options.models.sharded

    def record(self, *, updated: bool) -> None:
        """Call when no more steps may follow. An optimizer may have `updated` since the last."""
        session, options, step = self._session, self._options, self._session.position.step
        if step <= self._step or not self.is_wanted:
            return
        self._step = step
        with session.guard("the trained weights"):
            if not (updated or self._weights.are_as_trained()):
                reason = "the weights were changed or restored after the last step"
                session.guard.unavailable("the trained weights", reason)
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
