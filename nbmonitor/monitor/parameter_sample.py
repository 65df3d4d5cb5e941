"""One sample of a set of parameters, their gradients and their updates, as records."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from torch import Tensor, nn

from nbmonitor.monitor.options import RATIO_STATISTICS, Options
from nbmonitor.monitor.sample_schedule import SampleRequest
from nbmonitor.records import TensorStats
from nbmonitor.schema import Kind
from nbmonitor.session.rows import RecordRow
from nbmonitor.session.session import Session
from nbmonitor.stats.parameters import NamedSummary, ParameterReader, joined
from nbmonitor.stats.summary import l2_norms, log_ratios
from nbmonitor.text import name_list
from nbmonitor.torch_utils.deepspeed import DeepSpeedOptimizer
from nbmonitor.torch_utils.models import held_ids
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
        self._ranks, sharing = ranks, ranks if options.models.sharded else None
        self.reader = ParameterReader(options.models, parameters, sharing, self._step)
        self._before: NamedSummary | None = None
        self.rows: list[RecordRow] = []
        # By the id of the parameter; NaN where a value is not finite.
        self.gradient_norms: dict[int, float] = {}
        self._lacks_gradients = False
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
                self._explain_unreadable()
                for name, parameter in self.reader.parameters.items():
                    if parameter.is_complex():
                        self._guard.label(name, "magnitudes of complex values")

    def keep_copies(self, *, has_state: bool, model_runs: bool, for_listeners: bool) -> None:
        """Call before the update."""
        if self._updates_wanted or for_listeners:
            # A listener's copies are made at every step, so the sample's budget is not charged.
            with self._guard("updates for listeners" if for_listeners else "updates"):
                wanted = (lambda _: True) if for_listeners else self._selects
                self.reader.keep_copies(
                    wanted, has_state=has_state, model_runs=model_runs, lent=for_listeners
                )

    def read_gradients(self, scale: float, also: Iterable[nn.Parameter] = ()) -> None:
        """Call when the gradients are those that the update applies, times `scale`.

        The norms cover what `include` and `exclude` leave out, and `also` other parameters.
        """
        if self._lacks_gradients or not (self._stores("gradients") or self._request.intervals):
            return
        # Where they come in several calls, the norms are of all or of none.
        norms, self.gradient_norms, self._lacks_gradients = self.gradient_norms, {}, True
        with self._guard("gradients"):
            self.gradient_norms = norms | self._read_gradients(scale, also)
            self._lacks_gradients = False

    def changes(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """For listeners, each parameter's name, old value and change. Call after the update."""
        changes = self.reader.changes()
        while True:
            change = None
            with self._guard("updates for listeners"):
                change = next(changes, None)
            if change is None:
                return
            yield change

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

    def _read_gradients(self, scale: float, also: Iterable[nn.Parameter]) -> dict[int, float]:
        models, parameters = self._options.models, self.reader.parameters
        optimizers = self._options.optimizers.values()
        deepspeed = [each for each in optimizers if isinstance(each, DeepSpeedOptimizer)]
        is_split = self._ranks.size > 1 and any(each.shows_parts for each in deepspeed)
        if is_split and not (models.sharded or self._stores("gradients")):
            reason = "under ZeRO they take every rank, so they come only with the monitor's samples"
            self._guard.unavailable("gradients for listeners", reason)
            return {}

        def elsewhere() -> dict[int, Tensor | None]:
            found: dict[int, Tensor | None] = {}
            for each in deepspeed:
                found |= dict.fromkeys(held_ids(each)) | each.gradients(self._ranks.size)
            return found

        def read(
            some: dict[str, nn.Parameter], wanted: Callable[[str], bool], bins: int
        ) -> NamedSummary | None:
            ranks = self._ranks if is_split or models.sharded else None
            reader = ParameterReader(models, some, ranks, self._step)
            return reader.gradients(wanted, bins, scale, elsewhere)

        chosen = read(parameters, self._selects, self._bins("gradients"))
        others = read(parameters, self._rejects, 0)
        self._add("gradients", chosen, others)
        if not self._stores("gradients"):
            return {}
        own = set(map(id, parameters.values()))
        rest = {f"#{index}": each for index, each in enumerate(also) if id(each) not in own}
        if not (table := joined(chosen, others, read(rest, lambda _: True, 0) if rest else None)):
            return {}
        ids = map(id, map((parameters | rest).__getitem__, table.names))
        return dict(zip(ids, l2_norms(table.summary).tolist(), strict=True))

    def _explain_unreadable(self) -> None:
        found = {n: kind for n, kind in self.reader.unreadable().items() if self._selects(n)}
        for kind in sorted(set(found.values())):
            names = name_list([name for name in found if found[name] == kind])
            reason = f"they are stored as quantized {kind} codes that cannot be decoded here"
            self._guard.unavailable(f"the values of {names}", reason)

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
