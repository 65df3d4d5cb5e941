"""Any tensor as flat, real values."""

from typing import NamedTuple

import torch
from torch import Tensor

from nbmonitor.torch_utils import devices


class FlatValues(NamedTuple):
    """Contiguous values to describe: `values - minus`, and `zeros` more that a sparse tensor omits.

    The histogram is over `range`, or else from the lowest finite value to the highest.
    """

    values: Tensor
    minus: Tensor | None = None
    zeros: int = 0
    range: tuple[float, float] | None = None


def flatten(tensor: Tensor, minus: Tensor | None = None) -> FlatValues:
    """The real values that describe `tensor`, or its change from `minus`."""
    values = devices.float64_capable(devices.local_part(tensor))
    if values.is_nested:
        return flatten(torch.cat([part.reshape(-1) for part in values.unbind()]))
    if minus is not None:
        minus = devices.float64_capable(devices.local_part(minus))
        if values.is_complex() or values.layout != torch.strided:
            wide = torch.complex128 if values.is_complex() else torch.float64
            return flatten(values.to(wide) - minus.to(wide))
    if values.layout != torch.strided:
        stored = values.to_sparse_coo().coalesce().values().reshape(-1)
        # One zero stays among the values, so that their range includes it.
        zeros = values.numel() - len(stored)
        stored = torch.cat([stored, stored.new_zeros(min(zeros, 1))])
        return flatten(stored)._replace(zeros=max(zeros - 1, 0))
    if values.is_complex():
        values = values.to(torch.complex128).abs()
    if not values.is_contiguous():
        # In memory order, so that channels-last and transposed tensors need no copy.
        order = sorted(range(values.ndim), key=values.stride, reverse=True)
        values, minus = values.permute(order), None if minus is None else minus.permute(order)
    return FlatValues(_flat(values), None if minus is None else _flat(minus))


def _flat(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous().view(-1)
