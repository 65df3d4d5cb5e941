"""A set-up's modules and tensors, under the names that the monitor records."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from nbmonitor.torch_utils.internals import own_buffers, own_parameters
from nbmonitor.torch_utils.models import clean_name, dotted, unwrap_model


@dataclass(frozen=True)
class Inventory:
    """Everything registered in some models. What is shared appears once, under its first name."""

    modules: dict[str, nn.Module]
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]


def name_models(model: object) -> dict[str, nn.Module]:
    """One model, under the key "", or a dict of them."""
    models: dict[str, Any] = dict(model) if isinstance(model, Mapping) else {"": model}
    for part in models.values():
        if not isinstance(part, nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module or a dict of them, not {type(part).__name__}. "
                "To check a plain function, pass nn.Identity() and call the function in loss_fn."
            )
    return models


def take_inventory(models: Mapping[str, nn.Module]) -> Inventory:
    """The contents of `models`, whose keys prefix the names."""
    roots = {key: unwrap_model(model) for key, model in models.items()}
    modules = _first_names(
        (dotted(key, name), module)
        for key, root in roots.items()
        for name, module in root.named_modules()
    )

    def registered(registry: Callable[[nn.Module], Mapping[str, Any]]) -> dict[str, Tensor]:
        tensors = _first_names(
            (dotted(path, name), tensor)
            for path, module in modules.items()
            for name, tensor in registry(module).items()
            if tensor is not None
        )
        return {clean_name(name): tensor for name, tensor in tensors.items()}

    return Inventory(modules, registered(own_parameters), registered(own_buffers))


def attribute_name(path: str, attribute: str) -> str:
    """The name of an attribute of the module at `path` in `Inventory.modules`."""
    return clean_name(dotted(path, attribute))


def _first_names(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    first: dict[int, tuple[str, Any]] = {}
    for name, value in named:
        first.setdefault(id(value), (name, value))
    return dict(first.values())
