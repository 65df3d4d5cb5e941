"""Layers and parameters kept in a plain list or dict, where PyTorch does not see them."""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from nbmonitor.checks.inventory import Inventory, attribute_name
from nbmonitor.records import Finding
from nbmonitor.text import name_list
from nbmonitor.torch_utils import internals

# PyTorch's own bookkeeping. An RNN's `_flat_weights` can hold replaced parameters.
_INTERNAL = frozenset(vars(nn.Module())) | {internals.RNN_WEIGHTS}
_CONTAINERS = (list, tuple, set, frozenset, dict)
# A model may also keep a vocabulary or a data set, which must not slow `watch` down.
_MAX_ITEMS = 2_000
_MAX_DEPTH = 4


class Hidden(NamedTuple):
    """An attribute with unregistered state, and the parameters among it."""

    name: str
    parameters: list[Tensor]


def find_hidden(inventory: Inventory) -> list[Hidden]:
    """The plain containers that hold something that the models do not also register."""
    registered = {
        id(value)
        for named in (inventory.modules, inventory.parameters, inventory.buffers)
        for value in named.values()
    }
    found = []
    for path, module in inventory.modules.items():
        for attribute, value in vars(module).items():
            if attribute in _INTERNAL or not isinstance(value, _CONTAINERS):
                continue
            state = {
                id(part): part
                for item in itertools.islice(_contents(value, _MAX_DEPTH), _MAX_ITEMS)
                for part in _state_of(item, module)
                if id(part) not in registered
            }
            if state:
                parameters = [part for part in state.values() if isinstance(part, nn.Parameter)]
                found.append(Hidden(attribute_name(path, attribute), list(parameters)))
    return found


def hidden_findings(hidden: list[Hidden], held: Collection[int]) -> list[Finding]:
    """`held` has the ids of the optimizers' parameters."""
    if not hidden:
        return []

    def is_deliberate(parameters: list[Tensor]) -> bool:
        # Such as a frozen teacher kept out of checkpoints, or a layer trained by hand.
        return bool(parameters) and all(not p.requires_grad or id(p) in held for p in parameters)

    names = [place.name for place in hidden]
    return [
        Finding(
            "hidden_layer",
            "note" if all(is_deliberate(place.parameters) for place in hidden) else "warning",
            0,
            names[0],
            f"Layers or parameters are hidden in a plain list or dict: {name_list(names)}. "
            "parameters(), state_dict(), to() and eval() all miss them.",
            "Use nn.ModuleList, nn.ModuleDict, nn.ParameterList or nn.ParameterDict.",
        )
    ]


def _contents(value: object, depth: int) -> Iterator[object]:
    yield value
    if depth and isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _contents(item, depth - 1)


def _state_of(item: object, owner: nn.Module) -> list[object]:
    """What goes wrong if `item` is not registered. A ReLU, say, works anywhere."""
    if isinstance(item, nn.Parameter):
        return [] if internals.is_flat_parameter(item) else [item]
    if not isinstance(item, nn.Module):
        return []
    layers = list(item.modules())
    if any(layer is owner for layer in layers):
        return []  # A list is the usual way to refer to a parent without making a cycle.
    dropouts = [layer for layer in layers if isinstance(layer, internals.DROPOUT)]
    running = [buffer for name, buffer in item.named_buffers() if name.endswith("running_mean")]
    return [*item.parameters(), *running, *dropouts]
