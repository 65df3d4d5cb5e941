"""Any tensor as flat, real values."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nbmonitor.torch_utils import devices

PLAIN_TYPES = (Tensor, nn.Parameter)


class FlatValues(NamedTuple):
    """Contiguous values to describe: `values - minus`, and `zeros` more that a sparse tensor omits.

    The histogram is over `range`, or else from the lowest finite value to the highest.
    """

    values: Tensor
    minus: Tensor | None = None
    zeros: int = 0
    range: tuple[float, float] | None = None

    def as_vectors(self) -> "FlatValues":
        """The same with one axis and no graph, for work with operators."""
        values, minus, zeros, ends = self
        return FlatValues(_vector(values), None if minus is None else _vector(minus), zeros, ends)

    def thinned(self, count: int) -> "FlatValues":
        """About `count` evenly spread values. The first is NaN if any of all is not finite."""
        values = self.as_vectors().values
        # With no factor in common with any axis, it meets each example, step and channel alike.
        strides = itertools.count(max(len(values) // count, 2))
        part = values[:: next(each for each in strides if math.gcd(each, len(values)) == 1)].clone()
        low, high = values.aminmax()
        part[0] += low * 0 + high * 0
        return FlatValues(part)


def flatten(tensor: Tensor, minus: Tensor | None = None) -> FlatValues:
    """The real values that describe `tensor`, or its change from `minus`."""
    # Each operator costs as much as reducing 10,000 values, and the usual tensor needs none.
    if _is_usual(tensor) and (minus is None or _is_usual(minus)):
        return FlatValues(tensor, minus)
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


def _is_usual(tensor: Tensor) -> bool:
    if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    is_real = tensor.dtype.is_floating_point and not tensor.is_neg()
    return is_real and tensor.is_contiguous() and not tensor.is_mps


def _vector(tensor: Tensor) -> Tensor:
    if tensor.requires_grad or type(tensor) is not Tensor:
        tensor = tensor.detach()
    return tensor if tensor.ndim == 1 else tensor.view(-1)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous().view(-1)
