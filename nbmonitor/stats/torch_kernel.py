"""Reduces many tensors at once on any device, with few launches and no wait.

Tensors are laid end to end in rows of one width, and filled up with NaN to whole rows. A block of
rows is reduced row by row in its own precision, so float64 is spent only on the rows' results.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbmonitor.records import Floats
from nbmonitor.stats import columns
from nbmonitor.stats.flatten import FlatValues
from nbmonitor.torch_utils import devices

# Elements in a block, each with 16 bytes of scratch. Its work must outweigh its launches.
BLOCK = 2**22
_NARROWEST, _WIDEST = 2**7, 2**11
_PACKED = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_EXPONENT_BITS = {
    torch.float32: (torch.int32, 0xFF << 23),
    torch.float64: (torch.int64, 0x7FF << 52),
}
_INFINITY = math.inf


class _Piece(NamedTuple):
    """Some of the values of source number `owner`."""

    owner: int
    start: int
    length: int


class Launched(NamedTuple):
    """Results that are still on their device: `table` by row, and `counts` by source."""

    table: Tensor
    counts: Tensor
    owners: np.ndarray
    sizes: list[int]
    width: int

    @np.errstate(all="ignore")
    def rows(self) -> Floats:
        """A row for each source. This waits for the device."""
        table = self.table.cpu().numpy().astype(float)
        low, high, finite, non_zero, unit, sum_abs, centre, offset, distance = table
        offset = offset / finite
        std = np.sqrt(np.maximum(distance**2 / finite - offset**2, 0))
        moments = np.array([centre + offset, sum_abs / finite, std]) * unit
        parts = np.column_stack([low, high, finite, np.zeros_like(low), non_zero, *moments])
        starts = np.flatnonzero(np.diff(self.owners, prepend=-1))
        rows = np.hstack([columns.merged(parts, starts), self.counts.cpu().numpy()])
        rows[:, columns.NON_FINITE] = self.sizes - rows[:, columns.FINITE]
        if rows.shape[1] > columns.BINS:
            # The filling, and whatever else is not finite, went to the first bin.
            rows[:, columns.BINS] -= np.bincount(self.owners) * self.width - rows[:, columns.FINITE]
        return rows


@torch.inference_mode()
def launch(sources: Sequence[FlatValues], bins: int) -> Launched:
    """Start on sources that are alike in device and dtype, and not empty."""
    blocks = _Blocks(sources, BLOCK)
    table = torch.cat([_describe(x, *spare) for x, spare in blocks]).T
    owners = devices.from_host(blocks.owners, table.device)
    if not bins:
        counts = table.new_empty((len(sources), 0))
    elif sources[0].range is None:
        ends = table.new_empty(2, len(sources))
        for end, of_rows, how in zip(ends, table, ("amin", "amax"), strict=False):
            end.scatter_reduce_(0, owners, of_rows, how, include_self=False)
        counts = _histograms(blocks, owners, ends.T, bins)
    else:
        ends = devices.from_host(np.array([each.range for each in sources]), table.device)
        counts = _histograms(blocks, owners, ends.to(blocks.dtype), bins)
    return Launched(table, counts, blocks.owners, blocks.sizes, blocks.width)


class _Blocks:
    """Yields each block's rows, which must not be written to, and three buffers of their shape."""

    def __init__(self, sources: Sequence[FlatValues], block: int) -> None:
        self._sources, self.sizes = sources, [each.values.numel() for each in sources]
        like, typical = sources[0].values, sum(self.sizes) // len(sources)
        self.width = min(max(2 ** (typical // 16).bit_length(), _NARROWEST), _WIDEST, block)
        heights = [-(-size // self.width) for size in self.sizes]
        self.owners = np.arange(len(sources)).repeat(heights)
        self._pieces = list(_cut(self.sizes, self.width, block // self.width))
        is_narrow = like.is_floating_point() and like.dtype != torch.float64
        self.dtype = torch.float32 if is_narrow else torch.float64
        height = min(sum(heights), block // self.width)
        self._scratch = like.new_empty((4, height * self.width), dtype=self.dtype)
        packed = like.dtype if like.dtype in _PACKED else self.dtype
        self._filling = like.new_full((self.width,), math.nan, dtype=packed)
        self._only: Tensor | None = None

    def __iter__(self) -> Iterator[tuple[Tensor, list[Tensor]]]:
        for pieces in self._pieces:
            size = sum(-(-piece.length // self.width) for piece in pieces) * self.width
            # The last two lie side by side, and can hold 64-bit indices together.
            first, *spare = self._scratch.view(-1)[: 4 * size].view(4, size)
            x = self._only
            if x is None:
                x = self._pack(pieces, 0, first, spare[0])
                if self._sources[0].minus is not None:
                    x = torch.sub(x, self._pack(pieces, 1, spare[1], spare[0]), out=first)
            self._only = x if len(self._pieces) == 1 else None
            yield x.view(-1, self.width), [each.view(-1, self.width) for each in spare]

    def _pack(self, pieces: list[_Piece], field: int, out: Tensor, spare: Tensor) -> Tensor:
        parts = []
        for owner, start, length in pieces:
            values: Tensor = self._sources[owner][field]  # type: ignore[assignment]
            values = values if length == self.sizes[owner] else values[start : start + length]
            parts.append(values.to(self._filling.dtype))
            if length % self.width:
                parts.append(self._filling[length % self.width :])
        if self._filling.dtype == self.dtype:
            return parts[0] if len(parts) == 1 else torch.cat(parts, out=out)
        if len(parts) > 1:
            parts = [torch.cat(parts, out=spare.view(self._filling.dtype)[: len(out)])]
        return out.copy_(parts[0])


def _cut(sizes: Sequence[int], width: int, height: int) -> Iterator[list[_Piece]]:
    pieces, room = [], height
    for owner, size in enumerate(sizes):
        start = 0
        while start < size:
            length = min(size - start, room * width)
            pieces.append(_Piece(owner, start, length))
            start, room = start + length, room - -(-length // width)
            if not room:
                yield pieces
                pieces, room = [], height
    if pieces:
        yield pieces


def _describe(x: Tensor, spare: Tensor, scaled: Tensor, is_finite: Tensor) -> Tensor:
    """Each row's results, as `Launched.rows` reads them."""
    norm = functools.partial(torch.linalg.vector_norm, dim=1, keepdim=True)
    low = torch.nan_to_num(x, _INFINITY, _INFINITY, _INFINITY, out=spare).amin(1, True)
    high = torch.nan_to_num(x, -_INFINITY, -_INFINITY, -_INFINITY, out=spare).amax(1, True)
    finite = torch.eq(torch.nan_to_num(x, 0, 0, 0, out=scaled), x, out=is_finite).sum(1, True)
    non_zero, unit = norm(scaled, 0), _power_of_two(norm(scaled, _INFINITY))
    sum_abs = torch.abs(scaled.div_(unit), out=spare).sum(1, True)
    # About the row's own mean, whose rounding is made up for by the offset.
    centre = scaled.sum(1, True).div_(finite)
    distance, offset = norm(scaled.sub_(centre).mul_(is_finite)), scaled.sum(1, True)
    return torch.cat([low, high, finite, non_zero, unit, sum_abs, centre, offset, distance], 1)


def _power_of_two(peak: Tensor) -> Tensor:
    """The one at or under each peak. Dividing by it rounds nothing, and makes squares safe."""
    integer, bits = _EXPONENT_BITS[peak.dtype]
    return (peak.clamp(min=torch.finfo(peak.dtype).tiny).view(integer) & bits).view(peak.dtype)


def _histograms(blocks: _Blocks, owners: Tensor, ends: Tensor, bins: int) -> Tensor:
    # The edges of `histogram_edges`, in units that keep their arithmetic from overflowing.
    unit = _power_of_two(torch.linalg.vector_norm(ends, _INFINITY, dim=1, keepdim=True)).double()
    low, high = (ends / unit).split(1, 1)
    # CUDA would multiply by the rounded reciprocal of a number.
    step = (high - low) / torch.full_like(low, bins)
    edges = (torch.arange(bins, device=low.device) * step).add_(low).mul_(unit)
    by_source = torch.cat([unit, -low, step, edges], 1).to(blocks.dtype)
    # A value has reached an edge if it has reached the next number of its own dtype.
    limits = by_source[:, 3:]
    torch.where(limits < edges, limits.nextafter(limits + _INFINITY), limits, out=limits)
    limits[:, 0] = -_INFINITY
    # Atomic additions are very slow where they must be deterministic, and float64 has ranges
    # too narrow for arithmetic.
    sorts = blocks.dtype == torch.float64 or devices.has_slow_scatter(low)
    count = _count_by_sorting if sorts else _count_by_place
    totals, one, done = owners.new_zeros((len(low), bins)), owners.new_ones(()), 0
    for x, spare in blocks:
        these, done = owners[done : done + len(x)], done + len(x)
        totals.index_add_(0, these, count(x, by_source.index_select(0, these), one, *spare))
    return totals


def _count_by_place(x: Tensor, by_row: Tensor, one: Tensor, *spare: Tensor) -> Tensor:
    """Rounding could put a value on the wrong side of its nearest edge, so it is compared."""
    unit, shift, step, limits = by_row.tensor_split([1, 2, 3], dim=1)
    place = torch.addcdiv(shift, x, unit, out=spare[0]).div_(step).round_()
    place.nan_to_num_(0, 0, 0).clamp_(0, limits.shape[1] - 1)
    both = spare[1].as_strided((len(x), 2 * x.shape[1]), (2 * x.shape[1], 1))
    slots = both.view(torch.int64).copy_(place)
    slots.sub_((x < torch.gather(limits, 1, slots, out=place)).view(torch.uint8))
    return one.new_zeros(limits.shape).scatter_add_(1, slots, one.expand_as(slots))


def _count_by_sorting(x: Tensor, by_row: Tensor, one: Tensor, *spare: Tensor) -> Tensor:
    ordered = torch.nan_to_num(x, -_INFINITY, -_INFINITY, -_INFINITY, out=spare[0]).sort(1).values
    under = torch.searchsorted(ordered, by_row[:, 3:].contiguous())
    return torch.diff(under, append=(one * x.shape[1]).expand(len(x), 1))
