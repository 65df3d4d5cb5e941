"""Follows examples from a data set into their batch, and from there into the targets, by value."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from nbmonitor.torch_utils.nested import children, leaves

_ORDERLY_LIBRARIES = ("transformers.", "torch_geometric.")


class Rows(NamedTuple):
    """Which of a batch's examples are `real`, and its tensors with the examples on axis 0."""

    real: Tensor
    tensors: Sequence[Tensor] = ()

    def part(self, start: int, length: int) -> "Rows":
        """Those of a micro-batch."""
        rows = slice(start, start + length)
        return Rows(self.real[rows], [each[rows] for each in self.tensors])

    def among(self, targets: Tensor, batch_dim: int | None) -> Tensor | None:
        """Which targets are of real examples, if their values or else their shape show it."""
        flat, found, is_reordered = targets.flatten().double(), [], False
        for values, real in self._arrangements(flat.numel()):
            # A loop may mark more targets as ignored.
            if ((values == flat) | flat.isnan() | (flat == -100)).all():
                found.append(real.reshape(targets.shape))
            else:
                is_reordered |= values.sort().values.equal(flat.sort().values)
        if found and all(map(found[0].equal, found)):
            return found[0]
        axes = [axis for axis, n in enumerate(targets.shape[:2]) if n == len(self.real)]
        axes = [batch_dim] if batch_dim in axes else axes
        if len(axes) != 1 or (is_reordered and not found):
            return None
        return _spread(self.real, targets.movedim(axes[0], 0)).movedim(0, axes[0])

    def _arrangements(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each way to shift, transpose and repeat into so many targets, and which are real."""
        for whole in self.tensors:
            for view in (whole, whole[:, 1:], whole[:, :-1]) if whole.ndim > 1 else (whole,):
                if not view.numel() or size % view.numel():
                    continue
                both = torch.stack([view.cpu().double(), _spread(self.real, view).double()])
                for axis in range(min(view.ndim, 2)):
                    flat, times = both.transpose(1, 1 + axis).flatten(1), size // view.numel()
                    yield (tiled := flat.repeat(1, times))[0], tiled[1].bool()
                    if times > 1:
                        yield (spread := flat.repeat_interleave(times, 1))[0], spread[1].bool()


def keeps_order(collate: Any) -> bool:
    """Whether this `collate_fn` is known to leave the examples in their order, on axis 0."""
    # The Trainer wraps the user's.
    collate = getattr(collate, "data_collator", collate)
    module = str(getattr(collate, "__module__", ""))
    return collate is default_collate or module.startswith(_ORDERLY_LIBRARIES)


def rows_of(
    batch: Any, collate: Any, samples: Sequence[Any] | None, size: int, padding: int
) -> Rows | None:
    """Where `collate` put the `samples`, which end with the `padding`. None if nothing shows it."""
    real = torch.arange(size) < size - padding
    tensors = [each.detach() for _, each in leaves(batch, 3, Tensor) if _is_plain(each)]
    views = [
        [(axis, each.movedim(axis, 0)) for axis, n in enumerate(each.shape[:2]) if n == size]
        for each in tensors
    ]
    if keeps_order(collate) or padding >= size:
        return Rows(real, [view for its in views for axis, view in its if not axis])
    # Which samples may be in which rows, by every field that is found in some tensor.
    possible, placed = torch.ones(size, size, dtype=torch.bool), []
    fields = [dict(_fields(sample)) for sample in samples or ()]
    columns = [[its.get(key) for its in fields] for key in fields[0]] if len(fields) == size else []
    for its in views:
        matched = []
        for _, view in its:
            for column in columns:
                if (match := _matches(column, view)) is not None:
                    possible &= match
                    matched.append(view)
        placed += matched[:1] or [view for _, view in its]
    if not (possible.any(0).all() and possible.any(1).all()):
        return None
    if (found := possible[real].any(0)).sum() == size - padding:
        return Rows(found, placed)
    return Rows(~found, placed) if (found := possible[~real].any(0)).sum() == padding else None


def _matches(column: Sequence[Tensor | None], view: Tensor) -> Tensor | None:
    """Which rows begin or end with each sample's values, if each has a row and each row one."""
    values = [each for each in column if each is not None and each.ndim == view.ndim - 1]
    if len(values) < len(column):
        return None
    match, view = [], view.cpu()
    for each in values:
        if any(n > room for n, room in zip(each.shape, view.shape[1:], strict=True)):
            return None
        ends = (
            [slice(n) for n in each.shape],
            [slice(-n, None) if n else slice(0) for n in each.shape],
        )
        equal = (view[(slice(None), *end)] == each.to(view.dtype) for end in ends)
        match.append(torch.logical_or(*(rows.reshape(len(view), -1).all(1) for rows in equal)))
        if not match[-1].any():
            return None
    return found if (found := torch.stack(match)).any(0).all() else None


def _fields(sample: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Tensor]]:
    is_numbers = isinstance(sample, list) and all(isinstance(each, int | float) for each in sample)
    if _is_plain(sample):
        yield path, sample.detach().cpu()
    elif is_numbers or isinstance(sample, int | float | np.ndarray | np.number):
        if (values := np.array(sample)).dtype.kind in "biuf":
            yield path, torch.from_numpy(values.astype(np.float64))
    elif len(path) < 3:
        for key, item in (children(sample) or {}).items():
            yield from _fields(item, (*path, key))


def _is_plain(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return is_dense and not value.is_complex()


def _spread(by_example: Tensor, like: Tensor) -> Tensor:
    return by_example.reshape(-1, *[1] * (like.ndim - 1)).expand(like.shape)
