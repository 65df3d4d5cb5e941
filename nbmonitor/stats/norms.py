"""The norm of each parameter's gradient, cheaply enough for every step, and without a wait."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nbmonitor.records import FROZEN, NO_GRADIENT, Floats
from nbmonitor.stats import c_kernel
from nbmonitor.stats.flatten import flatten
from nbmonitor.torch_utils import devices, internals


class GradientNorms:
    """Reads them now. `values` may be asked for once what was sent has arrived.

    `own_part` gives the values of a gradient that this process is to count.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        transfers: devices.Transfers,
        own_part: Callable[[Tensor], Tensor],
        *,
        uses_c: bool,
    ) -> None:
        present = _gradients_of(parameters)
        self._sent: list[tuple[list[int], Tensor]] = []
        self._total: float | None = None
        self._state = _state_of(present)
        self.is_empty, self.is_on_host = not present, True
        found = c_kernel.norms(present) if uses_c else None
        self._frozen: list[int] = []
        if found is not None and len(present) == len(parameters) and all(norms := found.tolist()):
            self._values, self._total = found, math.hypot(*norms)
            return
        self._frozen = [index for index, each in enumerate(parameters) if not each.requires_grad]
        places = [index for index, each in enumerate(parameters) if each.grad is not None]
        self._values = np.full(len(parameters), NO_GRADIENT)
        if found is None:
            with torch.no_grad():
                parts = [*map(own_part, present)]
                if not uses_c or (found := c_kernel.norms(parts)) is None:
                    self._launch(places, parts, transfers)
                    return
        self._values[places] = found

    @property
    def values(self) -> Floats:
        """One for each parameter, or `NO_GRADIENT` or `FROZEN`."""
        for places, norms in self._sent:
            self._values[places] = norms.tolist()
        if self._frozen:
            # It has no gradient, or the zeros that `zero_grad(set_to_none=False)` leaves.
            self._values[[each for each in self._frozen if self._values[each] <= 0]] = FROZEN
        self._sent, self._frozen = [], []
        return self._values

    @property
    def total(self) -> float:
        """The norm over all."""
        if self._total is None:
            self._total = total(self.values)
        return self._total

    def are_current(self, parameters: Sequence[Tensor]) -> bool:
        """Whether no gradient has been replaced or changed since, other than through `.data`."""
        return self._state == _state_of(_gradients_of(parameters))

    def _launch(
        self, places: Sequence[int], gradients: list[Tensor], transfers: devices.Transfers
    ) -> None:
        groups: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)
        for place, each in zip(places, gradients, strict=True):
            groups[each.device, each.dtype][place] = each
        for group in groups.values():
            tensors = [*group.values()]
            # In 16 bits a norm has three digits, and may overflow.
            dtype = torch.promote_types(tensors[0].dtype, torch.float32)
            norms = torch.stack(internals.norms(tensors, 2, dtype))
            self.is_on_host &= devices.on_host(norms)
            self._sent.append(([*group], transfers.send(norms)))


def _gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [gradient for each in parameters if (gradient := each.grad) is not None]


def _state_of(gradients: list[Tensor]) -> list[int]:
    return [*map(id, gradients), *map(internals.version, gradients)]


def total(norms: Floats) -> float:
    """The norm over all those that have one."""
    return math.hypot(*np.maximum(norms, 0).tolist())


def whole(gradient: Tensor) -> Tensor:
    """The values of a gradient that is not sharded. A device reads a dense one where it is."""
    is_dense = gradient.layout is torch.strided and gradient.is_floating_point()
    return gradient if is_dense and not devices.on_host(gradient) else flatten(gradient).values
