"""Statistics of parameters, their gradients and their real updates, around one update."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nbmonitor.stats.shards import Selection, summarise_shards
from nbmonitor.stats.summary import Summary, summarise
from nbmonitor.torch_utils import devices, internals, memory
from nbmonitor.torch_utils.ranks import Ranks

# Smaller copies are not worth asking about.
_SMALL_COPY_BYTES = 2**26


class NamedSummary(NamedTuple):
    """A summary with the name of each row."""

    names: tuple[str, ...]
    summary: Summary

    def rows_of(self, names: tuple[str, ...]) -> Summary:
        """The rows of some of the names."""
        place = {name: index for index, name in enumerate(self.names)}
        chosen = [place[name] for name in names]
        return Summary(self.summary.values[chosen], self.summary.counts[chosen])


def joined(*tables: NamedSummary | None) -> NamedSummary | None:
    """The tables' statistics in one table, without histograms."""
    present = [table for table in tables if table]
    if not present:
        return None
    values = np.vstack([table.summary.values for table in present])
    names = tuple(name for table in present for name in table.names)
    return NamedSummary(names, Summary(values, np.empty((len(values), 0), np.int64)))


class ParameterReader:
    """Reads some parameters. With `ranks`, they are sharded and every rank makes each call."""

    def __init__(self, parameters: dict[str, nn.Parameter], ranks: Ranks | None, step: int) -> None:
        self.parameters = parameters
        self._ranks, self._step = ranks, step
        self._before: dict[str, Tensor] | None = None

    def values(self, wanted: Callable[[str], bool], bins: int) -> NamedSummary | None:
        """The parameters as they are now."""
        return self._table(
            "parameters",
            lambda: ({name: p for name, p in self.parameters.items() if wanted(name)}, None),
            bins,
        )

    def gradients(
        self, wanted: Callable[[str], bool], bins: int, scale: float
    ) -> NamedSummary | None:
        """The gradients that exist, divided by `scale`."""

        def select() -> Selection:
            found = self.parameters.items()
            return {name: p.grad for name, p in found if p.grad is not None and wanted(name)}, None

        table = self._table("gradients", select, bins)
        return table and NamedSummary(table.names, table.summary.divided(scale))

    def keep_copies(self, wanted: Callable[[str], bool], *, has_state: bool) -> None:
        """Copy the parameters that can change, if the optimizer's own step will still have room."""
        chosen = {
            name: parameter.detach()
            for name, parameter in self.parameters.items()
            if wanted(name) and (parameter.requires_grad or parameter.grad is not None)
        }
        sizes: Counter[torch.device] = Counter()
        for local in map(devices.local_part, chosen.values()):
            sizes[local.device] += local.numel() * local.element_size()
        # A step takes about one more copy in temporaries, and Adam's first makes two of state.
        copies = 2 if has_state else 4
        for device, size in sizes.items():
            if size > _SMALL_COPY_BYTES and copies * size > memory.free_bytes(device):
                return
        try:
            self._before = dict(zip(chosen, internals.copies([*chosen.values()]), strict=True))
        except (torch.OutOfMemoryError, MemoryError):
            self._before = None

    def updates(self, wanted: Callable[[str], bool], bins: int) -> NamedSummary | None:
        """The changes since `keep_copies`."""

        def select() -> Selection:
            before = {name: value for name, value in self._copies().items() if wanted(name)}
            return {name: self.parameters[name] for name in before}, [*before.values()]

        return self._table("updates", select, bins)

    def changes(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each copied parameter's name, old value and change."""
        for name, before in (self._before or {}).items():
            yield name, before, self.parameters[name].detach() - before

    def _copies(self) -> dict[str, Tensor]:
        if self._before is None:
            raise MemoryError(
                "there is no room for a copy of the parameters. Narrow them with include= or "
                'exclude=, or leave "updates" out of tensors='
            )
        return self._before

    def _table(self, kind: str, select: Callable[[], Selection], bins: int) -> NamedSummary | None:
        if self._ranks is not None:
            found = summarise_shards(select, bins, self._ranks, f"the {kind} of step {self._step}")
            return found and NamedSummary(*found)
        tensors, minus = select()
        if not tensors:
            return None
        if any(hasattr(tensor, "placements") for tensor in tensors.values()):
            raise RuntimeError("the model was sharded after watch. Call watch after fully_shard")
        return NamedSummary((*tensors,), summarise([*tensors.values()], bins, minus))
