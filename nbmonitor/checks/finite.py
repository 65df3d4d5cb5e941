"""NaN and infinity in a model's tensors, found with one host read for each device."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from nbmonitor.checks.inventory import Inventory
from nbmonitor.records import Finding
from nbmonitor.text import counted, name_list
from nbmonitor.torch_utils import internals


class _Flaws(NamedTuple):
    nan: bool
    positive_infinity: bool
    negative_infinity: bool


def non_finite_findings(inventory: Inventory) -> list[Finding]:
    """One finding for all the parameters and buffers whose values cannot be meant."""
    flaws = _scan({**inventory.parameters, **inventory.buffers})
    parameters = [
        name
        for name, tensor in inventory.parameters.items()
        # A frozen parameter with minus infinity is a mask.
        if name in flaws
        and (tensor.requires_grad or flaws[name].nan or flaws[name].positive_infinity)
    ]
    buffers = [
        name
        for name in inventory.buffers
        # So is a buffer with infinities, or it is a running minimum that has seen nothing yet.
        if name in flaws and (flaws[name].nan or name.endswith(("running_mean", "running_var")))
    ]
    if not (names := parameters + buffers):
        return []
    return [
        Finding(
            "non_finite",
            "error" if parameters else "warning",
            0,
            names[0],
            f"NaN or infinity is already in {counted(len(names), 'tensor')}: {name_list(names)}.",
            "If an earlier run diverged, build the model and the optimizer again, or load a good "
            "checkpoint. Otherwise check the initialisation: torch.empty leaves arbitrary values.",
        )
    ]


def non_finite_names(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that hold any NaN or infinity, in their order."""
    flaws = _scan(tensors)
    return [name for name in tensors if name in flaws]


@torch.no_grad()
def _scan(tensors: Mapping[str, Tensor]) -> dict[str, _Flaws]:
    """The flaws of the tensors that have any."""
    groups: dict[torch.device, dict[torch.dtype, dict[str, tuple[Tensor, Tensor]]]]
    groups = defaultdict(lambda: defaultdict(dict))
    for name, tensor in tensors.items():
        # Quantised and other tensor subclasses may lack these operators.
        with contextlib.suppress(RuntimeError, TypeError):
            if (values := _stored_values(tensor)) is not None:
                # NaN and infinities all surface in the extremes, and no mask is allocated.
                low, high = torch.aminmax(values)
                groups[low.device][low.dtype][name] = low, high
    found: dict[str, _Flaws] = {}
    for by_dtype in groups.values():
        names = [name for group in by_dtype.values() for name in group]
        flags = torch.cat([_flags(list(group.values())) for group in by_dtype.values()]).tolist()
        found |= {name: _Flaws(*row) for name, row in zip(names, flags, strict=True) if any(row)}
    return found


def _flags(extremes: list[tuple[Tensor, Tensor]]) -> Tensor:
    low, high = (torch.stack(column) for column in zip(*extremes, strict=True))
    return torch.stack([high.isnan(), high == torch.inf, low == -torch.inf], dim=1)


def _stored_values(tensor: Tensor) -> Tensor | None:
    """The real numbers that this process holds of `tensor`, or None if there are none."""
    if is_lazy(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    # bitsandbytes may store its 4-bit codes in the bytes of floating-point numbers.
    if getattr(tensor, "quant_state", None) is not None:
        return None
    values: Tensor = internals.local_tensor(tensor).detach()
    if values.layout == torch.sparse_coo:
        values = internals.stored_values(values)
    elif values.layout != torch.strided:
        values = values.values()
    # Sharding wrappers free a tensor's storage and keep its shape.
    if values.is_meta or not values.numel() or not values.untyped_storage().size():
        return None
    if values.is_complex():
        return torch.view_as_real(values.resolve_conj())
    return values.bfloat16() if values.element_size() == 1 else values
