"""The rows of `reduction` for small, finite tensors on the CPU, which are all call overhead.

They are laid end to end whatever their sizes, and reduced by numpy, whose calls cost less.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from nbmonitor.records import Floats
from nbmonitor.stats import columns
from nbmonitor.stats.flatten import FlatValues

# Small enough for the temporaries to stay in cache.
_BLOCK = 2**15


def rows(sources: Mapping[int, FlatValues], bins: int) -> tuple[list[int], list[Tensor]]:
    """The keys of the sources that turn out to be finite, and their rows."""
    order, tables = [], []
    for keys in _blocks(sources):
        parts = [_array(sources[key]) for key in keys]
        finite, table = _table(parts, bins)
        order += [keys[index] for index in finite]
        tables += [torch.from_numpy(table)] if finite else []
    return order, tables


def _blocks(sources: Mapping[int, FlatValues]) -> Iterator[list[int]]:
    keys: list[int] = []
    size = 0
    for key, source in sources.items():
        keys.append(key)
        size += source.values.numel()
        if size >= _BLOCK:
            yield keys
            keys, size = [], 0
    if keys:
        yield keys


@np.errstate(invalid="ignore")
def _array(source: FlatValues) -> Floats:
    values = source.values.float().numpy()
    if source.minus is None:
        return values
    return np.asarray(values - source.minus.double().numpy())


@np.errstate(all="ignore")
def _table(parts: Sequence[Floats], bins: int) -> tuple[list[int], Floats]:
    x = np.concatenate(parts, dtype=np.float64)
    lengths = np.array([len(part) for part in parts])
    starts = lengths.cumsum() - lengths
    low, high = np.minimum.reduceat(x, starts), np.maximum.reduceat(x, starts)
    step = (high - low) / max(bins, 1)
    lows = low.repeat(lengths)
    place = (x - lows) * np.where(step > 0, 1 / step, 0).repeat(lengths)

    table = np.zeros((len(parts), columns.row_length(bins)))
    table[:, columns.LOW], table[:, columns.HIGH] = low, high
    table[:, columns.UNIT], table[:, columns.COUNT] = 1, lengths
    for column, terms in enumerate((place, place * place, x, np.abs(x), x != 0), columns.SPREAD):
        table[:, column] = np.add.reduceat(terms, starts, dtype=np.float64)
    if bins:
        # Rounding could put a value on the wrong side of its nearest edge, so compare it with
        # that edge. fmax gives a place to the values of tensors that are dropped below.
        nearest = np.fmax(np.rint(place), 0)
        slots = nearest - (x < nearest * step.repeat(lengths) + lows)
        slots += np.arange(0, len(parts) * (bins + 1), bins + 1).repeat(lengths)
        counts = np.bincount(slots.astype(np.intp), minlength=len(parts) * (bins + 1))
        table[:, columns.SLOTS :] = counts.reshape(len(parts), -1)
    finite = np.isfinite(step)
    return np.flatnonzero(finite).tolist(), table[finite]
