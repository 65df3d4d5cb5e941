"""Reduces tensors where they live to rows of `columns`, by the kernel that suits each."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbmonitor.records import Floats, histogram_edges
from nbmonitor.stats import c_kernel, columns, torch_kernel, torch_kernel_cpu
from nbmonitor.stats.flatten import FlatValues
from nbmonitor.torch_utils import devices

_VARIABLE = "NBMONITOR_KERNELS"


class _Group(NamedTuple):
    """What tensors that are reduced together share. Work on one stream may overtake another's."""

    stream: object
    dtype: torch.dtype
    kind: type
    is_plain: bool


def kernel_name(places: Iterable[torch.device] = ()) -> str:
    """The kernel for tensors on these devices, or on the CPU: "c" or "torch"."""
    if (chosen := os.environ.get(_VARIABLE, "")) not in ("", "c", "torch"):
        raise ValueError(f'{_VARIABLE} is {chosen!r}. Set it to "torch" or "c", or unset it.')
    on_cpu = all(place.type in ("cpu", "mps") for place in places)
    return "c" if on_cpu and c_kernel.IS_BUILT and chosen != "torch" else "torch"


class Reducer:
    """Takes tensors one by one, and gives their rows at the end. Only `rows` waits for a device."""

    def __init__(self, bins: int) -> None:
        self._bins, self._uses_c = bins, kernel_name() == "c"
        # Tensors that were taken, and lost in a launch that failed.
        self._count = self._lost = 0
        self._done: dict[int, bytes] = {}
        self._zeros: dict[int, int] = {}
        self._ranges: dict[int, tuple[float, float]] = {}
        self._waiting: dict[_Group, dict[int, FlatValues]] = defaultdict(dict)
        self._copied: dict[_Group, int] = defaultdict(int)
        self._launched: list[tuple[_Group, list[int], torch_kernel.Launched]] = []

    def add(self, source: FlatValues, *, may_change: bool = False) -> int:
        """Returns its row's number. Unless it `may_change`, it may be read as late as `rows`."""
        index = self._count
        self._count += 1
        if source.zeros:
            self._zeros[index] = source.zeros
        if source.range:
            self._ranges[index] = source.range
        if self._uses_c and c_kernel.takes(source):
            self._done[index] = c_kernel.row(source, self._bins)
            return index
        values = (source := source.as_vectors()).values
        if (row := torch_kernel_cpu.row(source, self._bins)) is not None:
            self._done[index] = row
        elif values.numel():
            key = _Group(
                devices.stream_of(values), values.dtype, type(values), source.minus is None
            )
            # On the CPU, the values may be a copy of another device's.
            self._copied[key] += values.numel() if may_change or devices.on_host(values) else 0
            is_due = self._copied[key] >= torch_kernel.BLOCK * 3 // 4
            if may_change and not is_due:
                source = source._replace(values=values.clone())
            self._waiting[key][index] = source
            if is_due:
                self._launch(key)
        return index

    def add_as_it_is(self, tensor: Tensor, minus: Tensor | None = None) -> int | None:
        """`add` for the usual tensor, which needs no operator. None for any other."""
        if not (self._uses_c and c_kernel.takes(source := FlatValues(tensor, minus))):
            return None
        self._done[self._count] = c_kernel.row(source, self._bins)
        self._count += 1
        return self._count - 1

    def rows(self) -> Floats:
        """All the rows, in order."""
        if self._lost:
            raise RuntimeError(f"an earlier error has cost the statistics of {self._lost} tensors")
        for key in list(self._waiting):
            self._launch(key)
        rows = np.frombuffer(bytearray().join(self._done.values()))
        rows = done = rows.reshape(-1, columns.BINS + self._bins)
        if len(done) < self._count:
            rows = columns.empty_rows(self._count, self._bins)
            rows[list(self._done)] = done
        for key, indices, launched in self._launched:
            with devices.on_stream(key.stream):
                rows[indices] = launched.rows()
        for index, zeros in self._zeros.items():
            omitted = np.zeros_like(rows[index])
            omitted[columns.FINITE] = zeros
            rows[index] = columns.merged(np.stack([rows[index], omitted]), np.array([0]))
        if self._bins:
            self._bin_the_rest(rows)
        return rows

    def _launch(self, key: _Group) -> None:
        sources = self._waiting.pop(key)
        del self._copied[key]
        self._lost += len(sources)
        with devices.on_stream(key.stream):
            launched = torch_kernel.launch([*sources.values()], self._bins)
        self._lost -= len(sources)
        self._launched.append((key, [*sources], launched))

    def _bin_the_rest(self, rows: Floats) -> None:
        """Count the values that no kernel has: a constant, and a sparse tensor's zeros."""
        low, high = rows[:, : columns.FINITE].T.copy()
        for index, ends in self._ranges.items():
            low[index], high[index] = ends
        counts, is_constant = rows[:, columns.BINS :], low == high
        counts[is_constant] = 0
        missing = rows[:, columns.FINITE] - counts.sum(1)
        if (chosen := missing.nonzero()[0]).size:
            value = np.where(is_constant, low, 0)[chosen, None]
            inner_edges = histogram_edges(low[chosen], high[chosen], self._bins)[:, 1:-1]
            counts[chosen, (inner_edges <= value).sum(1)] += missing[chosen]
