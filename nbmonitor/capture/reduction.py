"""Reduces tensors where they live to rows of sums, from which `stats` derives the statistics.

The work is in float64, over blocks in reused scratch memory. Tensors of one size share a block,
since small ones are all call overhead. Nothing here waits for a device.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nbmonitor.capture import devices

# The columns of a row. From COUNT on they add up over parts that share LOW and HIGH.
# SPREAD and SPREAD_SQUARED sum each value's place between LOW (0) and HIGH (the bin count), which
# can neither overflow nor underflow. The histogram follows, with an extra slot for HIGH itself.
LOW, HIGH, UNIT, COUNT, ZEROS_LEFT_OUT, NON_FINITE, NON_ZERO, SUM, SUM_ABS, SPREAD = range(10)
SPREAD_SQUARED, SLOTS = 10, 11

# Elements in a block: the CPU's must stay in cache, a GPU's must outweigh its kernel launches.
_HOST_BLOCK = 2**16
_DEVICE_BLOCK = 2**22


class Source(NamedTuple):
    """Flat values to describe: `values - minus`, and `zeros` more that a sparse tensor omits."""

    values: Tensor
    minus: Tensor | None = None
    zeros: int = 0


def source_of(tensor: Tensor, minus: Tensor | None = None) -> Source:
    """The real values that describe `tensor`, or its change from `minus`."""
    values = devices.float64_capable(devices.local_part(tensor))
    if values.is_nested:
        return source_of(torch.cat([part.reshape(-1) for part in values.unbind()]))
    if minus is not None:
        minus = devices.float64_capable(devices.local_part(minus))
        if values.is_complex() or values.layout != torch.strided:
            wide = torch.complex128 if values.is_complex() else torch.float64
            return source_of(values.to(wide) - minus.to(wide))
    if values.layout != torch.strided:
        stored = values.to_sparse_coo().coalesce().values()
        return source_of(stored)._replace(zeros=values.numel() - stored.numel())
    if values.is_complex():
        values = values.to(torch.complex128).abs()
    if values.is_contiguous():
        return Source(values.view(-1), None if minus is None else minus.reshape(-1))
    # In memory order, so that channels-last and transposed tensors need no copy.
    order = sorted(range(values.ndim), key=values.stride, reverse=True)
    flat_minus = None if minus is None else minus.permute(order).reshape(-1)
    return Source(values.permute(order).reshape(-1), flat_minus)


class Reducer:
    """Holds the scratch memory of one sample."""

    def __init__(self) -> None:
        self._scratch: dict[torch.device, Tensor] = {}

    @torch.inference_mode()
    def limits(self, sources: Sequence[Source]) -> tuple[list[int], list[Tensor]]:
        """Rows of LOW and HIGH alone, and which source each row belongs to."""
        order, rows = [], []
        for indices, batch in _batches(sources):
            order += indices
            rows.append(torch.cat(self._limits(batch)[:2], dim=1))
        return order, rows

    @torch.inference_mode()
    def rows(
        self, sources: Sequence[Source], bins: int, limits: Tensor | None = None
    ) -> tuple[list[int], list[Tensor]]:
        """Whole rows, and which source each belongs to. Shards pass their common `limits`."""
        order, rows = [], []
        for indices, batch in _batches(sources):
            order += indices
            if limits is None:
                low, high, finite = self._limits(batch)
            else:
                given = limits[indices].to(batch.values.device)
                low, high, finite = given[:, :1], given[:, 1:], False
            rows.append(self._sums(batch, low, high, bins, finite))
        return order, rows

    def _buffers(self, like: Tensor) -> tuple[Tensor, ...]:
        """Three float64 buffers in the shape of `like`."""
        scratch = self._scratch.get(like.device)
        if scratch is None or len(scratch) < 3 * like.numel():
            scratch = like.new_empty(3 * like.numel(), dtype=torch.float64)
            self._scratch[like.device] = scratch
        return scratch[: 3 * like.numel()].view(3, *like.shape).unbind()

    def _blocks(self, batch: Source) -> Iterator[tuple[Tensor, ...]]:
        """Each block's values in float64, and two spare buffers."""
        width = _block_size(batch.values)
        buffers: tuple[Tensor, ...] = ()
        for start in range(0, batch.values.shape[1], width):
            block = batch.values[:, start : start + width]
            if not buffers or buffers[0].shape != block.shape:
                buffers = self._buffers(block)
            buffers[0].copy_(block)
            if batch.minus is not None:
                buffers[0].sub_(buffers[1].copy_(batch.minus[:, start : start + width]))
            yield buffers

    def _limits(self, batch: Source) -> tuple[Tensor, Tensor, bool]:
        """Each row's finite minimum and maximum, and whether all values are known to be finite."""
        values = batch.values
        # Masking costs several passes, and on the host it is free to ask whether it is needed.
        if devices.on_host(values) and values.numel() and not batch.zeros:
            if batch.minus is None and values.dtype in _PLAIN_DTYPES:
                ends = torch.stack([values.amin(1), values.amax(1)], dim=1).double()
            else:
                ends = torch.stack(
                    [end for x, _, _ in self._blocks(batch) for end in (x.amin(1), x.amax(1))], 1
                )
            if math.isfinite(ends.numpy().max()) and math.isfinite(ends.numpy().min()):
                return ends.amin(1, keepdim=True), ends.amax(1, keepdim=True), True
        start = values.new_full((len(values),), 0 if batch.zeros else math.inf, dtype=torch.float64)
        lows, highs = [start], [-start]
        for x, spare, _ in self._blocks(batch):
            lows.append(torch.nan_to_num(x, math.inf, math.inf, math.inf, out=spare).amin(1))
            highs.append(x.nan_to_num_(-math.inf, -math.inf, -math.inf).amax(1))
        return torch.stack(lows).amin(0)[:, None], torch.stack(highs).amax(0)[:, None], False

    def _sums(self, batch: Source, low: Tensor, high: Tensor, bins: int, finite: bool) -> Tensor:
        height, length = batch.values.shape
        slots = bins + 1 if bins else 0
        row = low.new_zeros((height, SLOTS + slots))
        torch.cat([low, high], dim=1, out=(ends := low.new_empty((height, 2))))
        row[:, :UNIT], row[:, UNIT], row[:, COUNT] = ends, 1, length
        if batch.zeros:
            row[:, ZEROS_LEFT_OUT] = batch.zeros
        unit = _unit(ends) if batch.values.dtype == torch.float64 else None
        if unit is not None:
            row[:, UNIT : UNIT + 1], low, high = unit, low * unit, high * unit
        # A tensor divisor: CUDA would multiply by the rounded reciprocal of a number.
        step = (high - low) / torch.full_like(low, max(bins, 1))
        per_step = step.reciprocal().nan_to_num_(0, 0, 0)
        index_type = torch.uint8 if height * slots <= 256 else torch.int32
        offsets = torch.arange(height, device=low.device)[:, None] * slots if height > 1 else None
        parts, counts = [], []
        for x, place, spare in self._blocks(batch):
            non_zero = torch.ne(x, 0, out=spare).sum(1)
            if unit is not None:
                x.mul_(unit)
            torch.sub(x, low, out=place).mul_(per_step)
            if not finite:
                # Non-finite values add nothing to a sum, and fall in the first slot.
                row[:, NON_FINITE] += torch.sub(x, x, out=spare).nan_to_num_(1).sum(1)
                x.nan_to_num_(0, 0, 0)
                place.nan_to_num_(0, 0, 0)
            parts += [non_zero, x.sum(1), torch.abs(x, out=spare).sum(1), place.sum(1)]
            parts.append(place.mul(place).sum(1) if height > 1 else _squared_norm(place))
            if bins:
                # Rounding could put a value on the wrong side of its nearest edge, so compare
                # it with that edge, computed as numpy computes it.
                edge = torch.mul(place.round_(), step, out=spare).add_(low)
                place.sub_(torch.lt(x, edge, out=edge))
                if not finite:
                    place.clamp_(0, bins)
                if offsets is not None:
                    place.add_(offsets)
                counts.append(devices.count_indices(place.to(index_type), height * slots))
        if parts:
            row[:, NON_ZERO:SLOTS] = torch.stack(parts).view(-1, 5, height).sum(0).T
        if counts:
            row[:, SLOTS:] = torch.stack(counts).sum(0).view(height, slots)
        return row


_PLAIN_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def _squared_norm(row: Tensor) -> Tensor:
    flat = row.view(-1)
    return torch.dot(flat, flat).view(1)


def _unit(ends: Tensor) -> Tensor:
    """A power of two that brings extreme float64 values to where sums and steps are safe."""
    largest = ends.abs().amax(1, keepdim=True)
    exponent = (largest < 1e-280).double() - (largest > 1e280).double()
    return torch.exp2(exponent * 200)


def _block_size(values: Tensor) -> int:
    return _HOST_BLOCK if values.is_cpu else _DEVICE_BLOCK


def _batches(sources: Sequence[Source]) -> Iterator[tuple[list[int], Source]]:
    """The sources as matrices with a row for each, and the indices of those rows' sources."""
    alike = defaultdict(list)
    for index, (values, minus, zeros) in enumerate(sources):
        alike[values.device, values.dtype, len(values), minus is None, zeros].append(index)
    for (_, _, length, _, zeros), indices in alike.items():
        height = max(1, _block_size(sources[indices[0]].values) // max(length, 1))
        for start in range(0, len(indices), height):
            chosen = indices[start : start + height]
            minuses = [minus for index in chosen if (minus := sources[index].minus) is not None]
            values = _matrix([sources[index].values for index in chosen])
            yield chosen, Source(values, _matrix(minuses) if minuses else None, zeros)


def _matrix(rows: list[Tensor]) -> Tensor:
    return rows[0][None] if len(rows) == 1 else torch.stack(rows)
