"""Any tensor as flat, real values."""

from typing import NamedTuple

import torch
from torch import Tensor

from nbmonitor.torch_utils import devices


class FlatValues(NamedTuple):
    """Flat values to describe: `values - minus`, and `zeros` more that a sparse tensor omits."""

    values: Tensor
    minus: Tensor | None = None
    zeros: int = 0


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
        stored = values.to_sparse_coo().coalesce().values()
        return flatten(stored)._replace(zeros=values.numel() - stored.numel())
    if values.is_complex():
        values = values.to(torch.complex128).abs()
    if values.is_contiguous():
        return FlatValues(values.view(-1), None if minus is None else minus.reshape(-1))
    # In memory order, so that channels-last and transposed tensors need no copy.
    order = sorted(range(values.ndim), key=values.stride, reverse=True)
    flat_minus = None if minus is None else minus.permute(order).reshape(-1)
    return FlatValues(values.permute(order).reshape(-1), flat_minus)
