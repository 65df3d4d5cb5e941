"""Gives a batch's outputs, targets and mask the same axes, and cuts a large batch into pieces."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nbmonitor.metrics.layout import Layout, holds_indices, same_but_for_ones, shape_error
from nbmonitor.torch_utils import devices

# Targets in a piece, each of which takes up to 50 bytes of scratch. On a device, small pieces would
# cost more in kernel launches than they save.
_HOST_PIECE, _DEVICE_PIECE = 2**18, 2**22


class Aligned(NamedTuple):
    """Views with the outputs' axes. Class indices and their mask have a class axis of 1."""

    outputs: Tensor
    targets: Tensor
    mask: Tensor | None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Aligned":
        """With each part changed."""
        mask = None if self.mask is None else change(self.mask)
        return Aligned(change(self.outputs), change(self.targets), mask)


def align(layout: Layout, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Aligned:
    """The batch in views, or an error that says what does not fit."""
    axis, given = layout.axis, outputs
    outputs = _unsqueezed(layout, outputs)
    if axis is not None and (outputs.ndim <= max(axis, 0) or outputs.shape[axis] != layout.width):
        fix = f"As in the first batch, axis {axis} of outputs must have {layout.width}."
        raise shape_error(given, targets, fix)
    # One value for each row of scores.
    rows = list(outputs.shape)
    if axis is not None:
        rows[axis] = 1
    if axis is None or layout.task in ("regression", "multilabel"):
        if not same_but_for_ones(outputs, targets):
            raise shape_error(given, targets, f"For {layout.task} they need the same shape.")
        targets, masked = targets.reshape(outputs.shape), list(outputs.shape)
    elif targets.shape in (outputs.shape, given.shape):
        targets, masked = targets.reshape(outputs.shape), rows
    elif holds_indices(outputs, targets, axis) or _is_squeezed(targets, rows):
        targets, masked = targets.reshape(rows), rows
    else:
        raise shape_error(given, targets, "Pass one class index for each row of scores.")
    if mask is not None:
        is_by_row = axis is not None and holds_indices(outputs, mask, axis)
        mask = (mask.reshape(rows) if is_by_row else _spread(mask, masked, axis)).expand(masked)
    return Aligned(outputs, targets, mask)


def example_shape(layout: Layout, outputs: Tensor) -> tuple[int, ...]:
    """The outputs' shape without the class axis."""
    shape = list(_unsqueezed(layout, outputs).shape)
    if layout.axis is not None:
        del shape[layout.axis]
    return tuple(shape)


def pieces(batch: Aligned, axis: int | None, *, by_scores: bool = False) -> Iterator[Aligned]:
    """Parts with few enough targets, or scores, in order and never cut across the class axis.

    Their masks are boolean.
    """
    outputs, targets, mask = batch
    most = _HOST_PIECE if devices.on_host(targets) else _DEVICE_PIECE
    if (cut := _cut(outputs if by_scores else targets, axis, most)) is None:
        yield batch if mask is None else Aligned(outputs, targets, mask.bool())
        return
    along, stride = cut
    for start in range(0, length := targets.shape[along], stride):
        where = along, start, min(stride, length - start)
        part_mask = None if mask is None else mask.narrow(*where)
        part = Aligned(outputs.narrow(*where), targets.narrow(*where), part_mask)
        yield from pieces(part, axis, by_scores=by_scores)


def by_rows(reduce: Callable[..., Tensor], axis: int, scores: Tensor, *others: Tensor) -> Tensor:
    """`reduce` of a few rows at a time, for work whose scratch is as large as the scores.

    Its result and the `others` have a class axis of 1.
    """
    most = _HOST_PIECE if devices.on_host(scores) else 4 * _DEVICE_PIECE
    if (cut := _cut(scores, axis, most)) is None:
        return reduce(scores, *others)
    along, stride = cut
    parts = zip(*(each.split(stride, along) for each in (scores, *others)), strict=True)
    return torch.cat([by_rows(reduce, axis, *part) for part in parts], along)


def _cut(tensor: Tensor, axis: int | None, most: int) -> tuple[int, int] | None:
    """The axis and the stride at which to cut a tensor with too many elements."""
    if tensor.numel() <= most:
        return None
    whole = None if axis is None else axis % tensor.ndim
    along = next((dim for dim, n in enumerate(tensor.shape) if n > 1 and dim != whole), None)
    return None if along is None else (along, max(most * tensor.shape[along] // tensor.numel(), 1))


def _unsqueezed(layout: Layout, outputs: Tensor) -> Tensor:
    """With the axis that a batch of one loses to `squeeze`."""
    if outputs.ndim + 1 == layout.ndim:
        # Time-first, that axis is not the first.
        for place in range(outputs.ndim + 1):
            shape = (*outputs.shape[:place], 1, *outputs.shape[place:])
            if layout.axis is None or shape[layout.axis] == layout.width:
                return outputs.unsqueeze(place)
    return outputs


def _is_squeezed(tensor: Tensor, shape: list[int]) -> bool:
    return [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]


def _spread(mask: Tensor, shape: list[int], axis: int | None) -> Tensor:
    """`mask` with the axes of `shape`. It may cover only the leading ones."""
    if _is_squeezed(mask, shape):
        return mask.reshape(shape)
    axes = list(range(len(shape)))
    if axis is not None and shape[axis] == 1:
        del axes[axis]
    covered = dict(zip(axes, mask.shape, strict=False))
    if 0 < mask.ndim <= len(axes) and all(n in (1, shape[dim]) for dim, n in covered.items()):
        return mask.reshape([covered.get(dim, 1) for dim in range(len(shape))])
    raise ValueError(
        f"mask of shape {tuple(mask.shape)} does not fit targets of shape "
        f"{tuple(shape[dim] for dim in axes)}. Pass one value for each target, or for each example."
    )
