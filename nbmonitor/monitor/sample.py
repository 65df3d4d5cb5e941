"""One sample of a set of parameters: what is wanted of it, and the records that it gives."""

from typing import NamedTuple

import numpy as np
from torch import nn

from nbmonitor.capture.parameters import ParameterReader, Table, joined
from nbmonitor.capture.stats import global_norm, log_ratios
from nbmonitor.monitor.context import Context
from nbmonitor.monitor.ledger import Routed
from nbmonitor.monitor.options import RATIO_STATISTICS
from nbmonitor.records import TensorStats
from nbmonitor.schema import Kind


class Wants(NamedTuple):
    """The monitor's own sample, update ratios, and listeners' `tensor_stats_every` that are due."""

    tensors: bool = False
    ratios: bool = False
    intervals: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return self.tensors or self.ratios or bool(self.intervals)

    def plus(self, other: "Wants") -> "Wants":
        """What either wants."""
        return Wants(
            self.tensors or other.tensors,
            self.ratios or other.ratios,
            self.intervals | other.intervals,
        )


NOTHING = Wants()


class ParameterSample:
    """Each kind is guarded by itself, so that ranks stay in step when one kind fails."""

    def __init__(self, context: Context, parameters: dict[str, nn.Parameter], wants: Wants) -> None:
        self._context, self._options, self._wants = context, context.options, wants
        self._selects = context.options.network.selects
        self._step = context.position.open_step
        ranks = context.ranks if context.options.network.sharded else None
        self.reader = ParameterReader(parameters, ranks, self._step)
        self._before: Table | None = None
        self.rows: list[Routed] = []
        self.gradient_norm: float | None = None
        self._updates_wanted = wants.ratios or self._stores("updates")

    def read_parameters(self, *, update_follows: bool) -> None:
        """Call before the update."""
        for_ratios = update_follows and self._updates_wanted
        if self._stores("parameters") or self._wants.intervals or for_ratios:
            with self._context.own_work("parameters"):
                self._before = self.reader.values(self._selects, self._bins("parameters"))
                others = self.reader.values(self._rejects, 0) if self._wants.intervals else None
                self._add("parameters", self._before, others)
                for name, parameter in self.reader.parameters.items():
                    if parameter.is_complex():
                        self._context.problems.label(name, "magnitudes of complex values")

    def keep_copies(self, *, has_state: bool) -> None:
        """Call before the update."""
        for_listeners = self._context.audience.hears_updates
        if self._updates_wanted or for_listeners:
            with self._context.own_work("updates"):
                wanted = (lambda _: True) if for_listeners else self._selects
                self.reader.keep_copies(wanted, has_state=has_state)

    def read_gradients(self, scale: float) -> None:
        """Call when the gradients are those that the update applies, times `scale`."""
        if self._stores("gradients") or self._wants.intervals:
            with self._context.own_work("gradients"):
                chosen = self.reader.gradients(self._selects, self._bins("gradients"), scale)
                # The global norm covers the gradients that `include` and `exclude` leave out.
                others = self.reader.gradients(self._rejects, 0, scale)
                self._add("gradients", chosen, others)
                if self._stores("gradients") and (everything := joined(chosen, others)):
                    self.gradient_norm = global_norm(everything.summary)

    def read_updates(self) -> None:
        """Call after the update."""
        if not self._updates_wanted:
            return
        with self._context.own_work("updates"):
            table = self.reader.updates(self._selects, self._bins("updates"))
            if table is None:
                return
            ratios = np.full(len(table.names), np.nan)
            if self._before and self._options.every.update_ratios != 0:
                statistic = RATIO_STATISTICS[self._options.update_ratio]
                ratios = log_ratios(table.summary, self._before.rows_of(table.names), statistic)
            values = np.column_stack([table.summary.values, ratios])
            record = TensorStats(self._step, "updates", table.names, values, table.summary.counts)
            self.rows.append(Routed(record))

    def _add(self, kind: Kind, chosen: Table | None, others: Table | None) -> None:
        intervals = self._wants.intervals
        if chosen and self._stores(kind):
            record = TensorStats(self._step, kind, chosen.names, *chosen.summary)
            self.rows.append(Routed(record, intervals))
        if intervals and (table := joined(chosen, others) if others else chosen):
            record = TensorStats(self._step, kind, table.names, *table.summary)
            self.rows.append(Routed(record, intervals, private=True))

    def _stores(self, kind: Kind) -> bool:
        return self._wants.tensors and kind in self._options.kinds

    def _bins(self, kind: Kind) -> int:
        return self._options.bins if self._stores(kind) else 0

    def _rejects(self, name: str) -> bool:
        return not self._selects(name)
