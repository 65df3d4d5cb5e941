"""One sample of a set of parameters, their gradients and their updates, as records."""

from collections.abc import Iterable

import numpy as np
from torch import nn

from nbmonitor.monitor.options import RATIO_STATISTICS, Options
from nbmonitor.monitor.sample_schedule import SampleRequest
from nbmonitor.records import TensorStats
from nbmonitor.schema import Kind
from nbmonitor.session.rows import RecordRow
from nbmonitor.session.session import Session
from nbmonitor.stats.parameters import NamedSummary, ParameterReader, joined
from nbmonitor.stats.summary import l2_norms, log_ratios
from nbmonitor.torch_utils.ranks import Ranks


class ParameterSample:
    """Each kind is guarded by itself, so that ranks stay in step when one kind fails."""

    def __init__(
        self,
        session: Session,
        options: Options,
        ranks: Ranks,
        parameters: dict[str, nn.Parameter],
        request: SampleRequest,
    ) -> None:
        self._guard, self._options, self._request = session.guard, options, request
        self._selects, self._step = options.models.selects, session.position.open_step
        self._ranks = ranks if options.models.sharded else None
        self.reader = ParameterReader(parameters, self._ranks, self._step)
        self._before: NamedSummary | None = None
        self.rows: list[RecordRow] = []
        # By the id of the parameter; NaN where a value is not finite.
        self.gradient_norms: dict[int, float] = {}
        self._updates_wanted = request.ratios or self._stores("updates")

    def read_parameters(self, *, update_follows: bool) -> None:
        """Call before the update."""
        for_ratios = update_follows and self._updates_wanted
        if self._stores("parameters") or self._request.intervals or for_ratios:
            with self._guard("parameters"):
                self._before = self.reader.values(self._selects, self._bins("parameters"))
                others = None
                if self._request.intervals:
                    with self._guard("statistics for listeners"):
                        others = self.reader.values(self._rejects, 0)
                self._add("parameters", self._before, others)
                for name, parameter in self.reader.parameters.items():
                    if parameter.is_complex():
                        self._guard.label(name, "magnitudes of complex values")

    def keep_copies(self, *, has_state: bool, for_listeners: bool) -> None:
        """Call before the update."""
        if self._updates_wanted or for_listeners:
            # A listener's copies are made at every step, so the sample's budget is not charged.
            with self._guard("updates for listeners" if for_listeners else "updates"):
                wanted = (lambda _: True) if for_listeners else self._selects
                self.reader.keep_copies(wanted, has_state=has_state)

    def read_gradients(self, scale: float, also: Iterable[nn.Parameter] = ()) -> None:
        """Call when the gradients are those that the update applies, times `scale`.

        The norms cover what `include` and `exclude` leave out, and `also` other parameters.
        """
        if not (self._stores("gradients") or self._request.intervals):
            return
        with self._guard("gradients"):
            chosen = self.reader.gradients(self._selects, self._bins("gradients"), scale)
            others = self.reader.gradients(self._rejects, 0, scale)
            self._add("gradients", chosen, others)
            if self._stores("gradients"):
                own = set(map(id, self.reader.parameters.values()))
                rest = {f"#{index}": each for index, each in enumerate(also) if id(each) not in own}
                reader = ParameterReader(rest, self._ranks, self._step)
                outside = reader.gradients(lambda _: True, 0, scale) if rest else None
                if table := joined(chosen, others, outside):
                    parameters = map((self.reader.parameters | rest).__getitem__, table.names)
                    norms = l2_norms(table.summary).tolist()
                    self.gradient_norms = dict(zip(map(id, parameters), norms, strict=True))

    def read_updates(self) -> None:
        """Call after the update."""
        if not self._updates_wanted:
            return
        with self._guard("updates"):
            table = self.reader.updates(self._selects, self._bins("updates"))
            if table is None:
                return
            ratios = np.full(len(table.names), np.nan)
            if self._before and self._options.every.update_ratios != 0:
                statistic = RATIO_STATISTICS[self._options.update_ratio]
                ratios = log_ratios(table.summary, self._before.rows_of(table.names), statistic)
            values = np.column_stack([table.summary.values, ratios])
            record = TensorStats(self._step, "updates", table.names, values, table.summary.counts)
            self.rows.append(RecordRow(record))

    def _add(self, kind: Kind, chosen: NamedSummary | None, others: NamedSummary | None) -> None:
        intervals = self._request.intervals
        if chosen and self._stores(kind):
            record = TensorStats(self._step, kind, chosen.names, *chosen.summary)
            self.rows.append(RecordRow(record, intervals))
        if intervals and (table := joined(chosen, others) if others else chosen):
            record = TensorStats(self._step, kind, table.names, *table.summary)
            self.rows.append(RecordRow(record, intervals, private=True))

    def _stores(self, kind: Kind) -> bool:
        return self._request.tensors and kind in self._options.kinds

    def _bins(self, kind: Kind) -> int:
        return self._options.bins if self._stores(kind) else 0

    def _rejects(self, name: str) -> bool:
        return not self._selects(name)
