"""Statistics of parameters, their gradients and their real updates, around one update."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nbmonitor.stats.shards import Selection, summarise_shards
from nbmonitor.stats.summary import Summary, summarise
from nbmonitor.torch_utils import deepspeed, devices, internals, memory
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.quantized import Quantized
from nbmonitor.torch_utils.ranks import Ranks

# Smaller copies are not worth asking about.
_SMALL_COPY_BYTES = 2**26
_SMALL_SHARE = 0.05
# numpy asks for them from this size on.
_HUGE_PAGE_BYTES = 2**22
_NO_ROOM = (
    "there is no room for a copy of the parameters. Narrow them with include= or exclude=, or "
    'leave "updates" out of tensors='
)


class NamedSummary(NamedTuple):
    """A summary with the name of each row."""

    names: tuple[str, ...]
    summary: Summary

    def rows_of(self, names: tuple[str, ...]) -> Summary:
        """The rows of some of the names."""
        place = {name: index for index, name in enumerate(self.names)}
        return self.summary.take([place[name] for name in names])


def joined(*tables: NamedSummary | None) -> NamedSummary | None:
    """The tables' statistics in one table, without histograms."""
    present = [table for table in tables if table]
    if not present:
        return None
    values = np.vstack([table.summary.values for table in present])
    names = tuple(name for table in present for name in table.names)
    return NamedSummary(names, Summary(values, np.empty((len(values), 0), np.int64)))


class ParameterReader:
    """Reads some of `models`' parameters. With `ranks`, they are sharded and every rank calls.

    Copies that are `in_the_way` leave too little room for the model to run.
    """

    def __init__(
        self,
        models: WatchedModels,
        parameters: dict[str, nn.Parameter],
        ranks: Ranks | None,
        step: int,
    ) -> None:
        self.parameters = parameters
        self._models, self._ranks, self._step = models, ranks, step
        self._before: dict[str, Tensor] | None = None
        self._why_no_copies = _NO_ROOM
        self.in_the_way = False

    def unreadable(self) -> dict[str, str]:
        """The names and formats of those that are quantized in a way that cannot be undone here."""
        found = self._quantized.items()
        return {name: each.format for name, each in found if each.dequantize is None}

    def values(self, wanted: Callable[[str], bool], bins: int) -> NamedSummary | None:
        """The parameters as they are now."""
        return self._read("parameters", self._names(wanted), bins)

    def gradients(
        self,
        wanted: Callable[[str], bool],
        bins: int,
        scale: float,
        elsewhere: Callable[[], Mapping[int, Tensor | None]] = dict,
    ) -> NamedSummary | None:
        """The gradients that exist, divided by `scale`. Some may be `elsewhere`, by id."""

        def select() -> Selection:
            moved, chosen = elsewhere(), filter(wanted, self.parameters)
            pairs = ((name, self.parameters[name]) for name in chosen)
            found = {name: moved.get(id(p), p.grad) for name, p in pairs}
            return {name: each for name, each in found.items() if each is not None}, None

        table = self._table("gradients", select, bins)
        return table and NamedSummary(table.names, table.summary.divided(scale))

    def keep_copies(
        self, wanted: Callable[[str], bool], *, has_state: bool, model_runs: bool, lent: bool
    ) -> None:
        """Copy the parameters that can change, if the step will still have room.

        In some steps the `model_runs`, with all that forward and backward allocate. Copies that
        are `lent` may be kept, so each has memory of its own.
        """
        names = [name for name in self._names(wanted) if _can_change(self.parameters[name])]
        try:
            # A quantized one's nominal size is that of its values.
            stored = {name: self._stored(name).detach() for name in names}
        except RuntimeError as error:
            self._why_no_copies = str(error)
            return
        sizes: Counter[torch.device] = Counter()
        for local in map(devices.local_part, stored.values()):
            sizes[local.device] += local.numel() * local.element_size()
        for device, size in sizes.items():
            if size <= _SMALL_COPY_BYTES:
                continue
            left = memory.free_bytes(device) - size
            # A step takes about one more copy in temporaries, and Adam's first makes two of state.
            if left < size * (1 if has_state else 3):
                return
            self.in_the_way |= left < memory.bytes_below_peak(device)
            # Before the first step, no peak tells what the model needs.
            if model_runs and (self.in_the_way or not (has_state or size < _SMALL_SHARE * left)):
                return
        plain = [name for name in names if name not in self._quantized]
        with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
            tensors = [stored[name] for name in plain]
            copy = _copies_in_one if not lent and _suit_huge_pages(tensors) else internals.copies
            copies = dict(zip(plain, copy(tensors), strict=True))
            self._before = {n: copies[n] if n in copies else self._value(n) for n in names}

    def drop_copies(self) -> None:
        """Free them. The updates are then unknown."""
        self._before = None

    def updates(self, wanted: Callable[[str], bool], bins: int) -> NamedSummary | None:
        """The changes since `keep_copies`."""
        names = filter(wanted, self._before or ())
        return self._read("updates", [*names], bins)

    def changes(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each copied parameter's name, old value and change."""
        for name, before in (self._before or {}).items():
            yield name, before, self._value(name).detach() - before

    @functools.cached_property
    def _quantized(self) -> dict[str, Quantized]:
        found = self._models.quantized(self.parameters.values())
        named = {name: found[id(p)] for name, p in self.parameters.items() if id(p) in found}
        is_whole = self._ranks is None
        return named if is_whole else {n: q._replace(dequantize=None) for n, q in named.items()}

    def _names(self, wanted: Callable[[str], bool]) -> list[str]:
        unreadable = self.unreadable()
        return [name for name in self.parameters if wanted(name) and name not in unreadable]

    def _stored(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        if not deepspeed.is_placeholder(parameter):
            return parameter
        if self._ranks is None:
            raise RuntimeError("ZeRO split the model after watch. Call deepspeed.initialize first")
        return deepspeed.own_values(parameter, self._ranks.size)

    def _value(self, name: str) -> Tensor:
        found = self._quantized.get(name)
        return found.dequantize() if found and found.dequantize else self._stored(name)

    def _copies(self) -> dict[str, Tensor]:
        if self._before is None:
            raise MemoryError(self._why_no_copies)
        return self._before

    def _read(self, kind: str, names: list[str], bins: int) -> NamedSummary | None:
        """Quantized ones take a turn each, so that only one is ever there at its full size."""

        def select(chosen: list[str]) -> Selection:
            before = self._copies() if kind == "updates" else None
            minus = None if before is None else [before[name] for name in chosen]
            return {name: self._value(name) for name in chosen}, minus

        alone = [[name] for name in names if name in self._quantized]
        turns = [[name for name in names if name not in self._quantized], *alone]
        tables = [self._table(kind, functools.partial(select, turn), bins) for turn in turns]
        if not alone:
            return tables[0]
        found = [table for table in tables if table]
        summary = Summary(*map(np.vstack, zip(*(table.summary for table in found), strict=True)))
        merged = NamedSummary(tuple(name for turn in turns for name in turn), summary)
        return NamedSummary((*names,), merged.rows_of((*names,)))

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


def _suit_huge_pages(tensors: list[Tensor]) -> bool:
    return (
        all(type(each) is Tensor and devices.on_host(each) for each in tensors)
        and len({(each.dtype, each.layout) for each in tensors}) == 1
        and tensors[0].layout == torch.strided
        and all(map(Tensor.is_contiguous, tensors))
        and sum(each.nbytes for each in tensors) >= _HUGE_PAGE_BYTES
    )


def _copies_in_one(tensors: list[Tensor]) -> list[Tensor]:
    """Page faults are most of what a copy costs, and numpy asks for huge pages."""
    sizes = [each.numel() for each in tensors]
    memory = np.empty(sum(sizes) * tensors[0].itemsize, np.uint8)
    whole = torch.from_numpy(memory).view(tensors[0].dtype)
    torch.cat([each.view(-1) for each in tensors], out=whole)
    return list(map(Tensor.view_as, whole.split(sizes), tensors))


def _can_change(parameter: nn.Parameter) -> bool:
    return parameter.requires_grad or parameter.grad is not None
