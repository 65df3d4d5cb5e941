"""Reduces tensors where they live to rows of sums, from which `stats` derives the statistics.

The work is in float64, over blocks in reused scratch memory. Tensors of one size share a block,
since small ones are all call overhead. Nothing here waits for a device. On the CPU, where looking
at values is free, `cpu_small` and `cpu_large` take the usual tensors by shorter ways.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from nbmonitor.stats import cpu_large, cpu_small
from nbmonitor.stats.columns import NON_FINITE, SLOTS, row_length
from nbmonitor.stats.flatten import FlatValues
from nbmonitor.torch_utils import devices

# Elements in a block: the CPU's must stay in cache, a GPU's must outweigh its kernel launches.
_HOST_BLOCK = 2**17
_DEVICE_BLOCK = 2**21
# Under this many elements, a tensor on the CPU is cheaper to reduce along with others.
_SMALL = 2**13
_WITHIN_FLOAT32 = (torch.float32, torch.bfloat16, torch.float16)


class Reducer:
    """Holds the scratch memory of one sample."""

    def __init__(self) -> None:
        self._scratch: dict[object, Tensor] = {}

    @torch.inference_mode()
    def limits(self, sources: Sequence[FlatValues]) -> tuple[list[int], list[Tensor]]:
        """Rows of LOW and HIGH alone, and which source each row belongs to."""
        order, rows = [], []
        for indices, batch in _batches(dict(enumerate(sources))):
            order += indices
            rows.append(self._limits(batch)[0])
        return order, rows

    @torch.inference_mode()
    def rows(
        self, sources: Sequence[FlatValues], bins: int, limits: Tensor | None = None
    ) -> tuple[list[int], list[Tensor]]:
        """Whole rows, and which source each belongs to. Shards pass their common `limits`."""
        waiting, given = dict(enumerate(sources)), {}
        if limits is None:
            order, rows = _by_cpu_kernels(waiting, bins)
            for index in order:
                del waiting[index]
        else:
            order, rows = [], []
            given = {device: limits.to(device) for device in {s.values.device for s in sources}}
        for indices, batch in _batches(waiting):
            order += indices
            if given:
                ends, finite = torch.stack([given[batch.values.device][i] for i in indices]), False
            else:
                ends, finite = self._limits(batch)
            rows.append(self._sums(batch, ends, bins, finite))
        return order, rows

    def _buffers(self, like: Tensor) -> tuple[Tensor, ...]:
        """Three float64 buffers in the shape of `like`."""
        scratch = self._scratch.get(stream := devices.stream_of(like))
        if scratch is None or len(scratch) < 3 * like.numel():
            scratch = like.new_empty(3 * like.numel(), dtype=torch.float64)
            self._scratch[stream] = scratch
        return scratch[: 3 * like.numel()].view(3, *like.shape).unbind()

    def _blocks(self, batch: FlatValues) -> Iterator[tuple[Tensor, ...]]:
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

    def _limits(self, batch: FlatValues) -> tuple[Tensor, bool]:
        """Each row's finite minimum and maximum, and whether all values are known to be finite."""
        values = batch.values
        # Masking costs several passes, and on the host it is free to ask whether it is needed.
        if devices.on_host(values) and values.numel() and not batch.zeros:
            plain = batch.minus is None and values.is_floating_point() and values.itemsize > 1
            blocks = [values] if plain else (x for x, _, _ in self._blocks(batch))
            pairs = [torch.stack([x.amin(1), x.amax(1)], dim=1) for x in blocks]
            ends = (pairs[0] if len(pairs) == 1 else _widest(pairs)).double()
            if np.isfinite(ends.numpy()).all():
                return ends, True
        start = values.new_full((len(values),), 0 if batch.zeros else math.inf, dtype=torch.float64)
        pairs = [torch.stack([start, -start], dim=1)]
        for x, spare, _ in self._blocks(batch):
            low = torch.nan_to_num(x, math.inf, math.inf, math.inf, out=spare).amin(1)
            high = x.nan_to_num_(-math.inf, -math.inf, -math.inf).amax(1)
            pairs.append(torch.stack([low, high], dim=1))
        return _widest(pairs), False

    def _sums(self, batch: FlatValues, ends: Tensor, bins: int, finite: bool) -> Tensor:
        height, length = batch.values.shape
        zero = ends.new_zeros((height, 1))
        wide = batch.values.dtype == torch.float64
        unit = _unit(ends) if wide else zero + 1
        low, high = (ends * unit if wide else ends).unsqueeze(2).unbind(1)
        # A tensor divisor: CUDA would multiply by the rounded reciprocal of a number.
        step = (high - low).div_(zero + max(bins, 1))
        per_step = step.reciprocal().nan_to_num_(0, 0, 0)
        sums, counts = [], []
        for x, place, spare in self._blocks(batch):
            if wide:
                x.mul_(unit)
            torch.sub(x, low, out=place).mul_(per_step)
            non_finite = zero
            if not finite:
                # Non-finite values add nothing to a sum, and fall in the first slot.
                non_finite = torch.sub(x, x, out=spare).nan_to_num_(1).sum(1, True)
                x.nan_to_num_(0, 0, 0)
                place.nan_to_num_(0, 0, 0)
            sums += [non_finite, place.sum(1, True), _sum_of_squares(place, spare), x.sum(1, True)]
            if bins:
                # Rounding could put a value on the wrong side of its nearest edge, so compare
                # it with that edge, computed as numpy computes it.
                edge = torch.mul(place.round_(), step, out=spare).add_(low)
                place.sub_(torch.lt(x, edge, out=edge))
                counts.append(_count_slots(place if finite else place.clamp_(0, bins), bins + 1))
            sums += [x.abs_().sum(1, True), x.sign_().sum(1, True)]
        columns = SLOTS - NON_FINITE
        if len(sums) > columns:
            sums = [torch.cat(sums, dim=1).view(height, -1, columns).sum(1)]
            counts = counts and [torch.stack(counts).sum(0)]
        elif not sums:
            sums = [zero.expand(height, row_length(bins) - NON_FINITE)]
        sizes = [zero + length, zero + batch.zeros if batch.zeros else zero]
        return torch.cat([ends, unit, *sizes, *sums, *map(Tensor.double, counts)], dim=1)


def _by_cpu_kernels(sources: Mapping[int, FlatValues], bins: int) -> tuple[list[int], list[Tensor]]:
    small: dict[int, FlatValues] = {}
    large: dict[int, FlatValues] = {}
    for index, source in sources.items():
        if _is_usual_on_host(source):
            (small if source.values.numel() < _SMALL else large)[index] = source
    small_order, small_rows = cpu_small.rows(small, bins)
    large_order, large_rows = cpu_large.rows(large, bins)
    return small_order + large_order, small_rows + large_rows


def _is_usual_on_host(source: FlatValues) -> bool:
    """Whether numpy can read the values, and their squares fit in float64."""
    values = source.values
    plain = type(values) is Tensor and values.dtype in _WITHIN_FLOAT32 and not source.zeros
    return plain and values.numel() > 0 and not values.is_neg() and devices.on_host(values)


def _widest(pairs: list[Tensor]) -> Tensor:
    lows, highs = torch.stack(pairs).unbind(2)
    return torch.stack([lows.amin(0), highs.amax(0)], dim=1)


def _sum_of_squares(rows: Tensor, spare: Tensor) -> Tensor:
    if len(rows) > 1:
        return torch.mul(rows, rows, out=spare).sum(1, True)
    flat = rows.view(-1)
    return torch.dot(flat, flat).view(1, 1)


def _count_slots(places: Tensor, slots: int) -> Tensor:
    height, size = len(places), len(places) * slots
    # Bytes are counted fastest, and are made fastest by way of int16.
    indices = places.short().byte() if size <= 256 else places.int()
    if height > 1:
        indices += torch.arange(0, size, slots, dtype=indices.dtype, device=places.device)[:, None]
    return devices.count_indices(indices, size).view(height, slots)


def _unit(ends: Tensor) -> Tensor:
    """A power of two that brings extreme float64 values to where sums and steps are safe."""
    largest = ends.abs().amax(1, keepdim=True)
    exponent = (largest < 1e-280).double() - (largest > 1e280).double()
    return torch.exp2(exponent * 200)


def _block_size(values: Tensor) -> int:
    return _HOST_BLOCK if values.is_cpu else _DEVICE_BLOCK


def _batches(sources: Mapping[int, FlatValues]) -> Iterator[tuple[list[int], FlatValues]]:
    """The sources as matrices with a row for each, and the indices of those rows' sources."""
    alike = defaultdict(list)
    for index, (values, minus, zeros) in sources.items():
        alike[values.device, values.dtype, len(values), minus is None, zeros].append(index)
    for (_, _, length, _, zeros), indices in alike.items():
        height = max(1, _block_size(sources[indices[0]].values) // max(length, 1))
        for start in range(0, len(indices), height):
            chosen = indices[start : start + height]
            minuses = [minus for index in chosen if (minus := sources[index].minus) is not None]
            values = _matrix([sources[index].values for index in chosen])
            yield chosen, FlatValues(values, _matrix(minuses) if minuses else None, zeros)


def _matrix(rows: list[Tensor]) -> Tensor:
    return rows[0][None] if len(rows) == 1 else torch.stack(rows)
