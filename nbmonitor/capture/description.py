"""The model's structure and its optimizers' settings, as the "model" entry holds them."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from nbmonitor.capture import units
from nbmonitor.capture.activations import Observed
from nbmonitor.capture.names import Network
from nbmonitor.capture.optimizers import Holdings, OptimizerTap
from nbmonitor.text import to_json


def describe_model(
    network: Network, taps: Sequence[OptimizerTap], observed: Observed
) -> dict[str, Any]:
    """Modules, parameters and optimizers as they are now."""
    order = {name: index for index, name in enumerate(observed.shapes)}
    modules = [
        {
            "name": name,
            "type": _type_name(module),
            "parameter_count": sum(map(_count, module.parameters())),
            "outputs": observed.shapes.get(name),
            "order": order.get(name),
            "function": observed.functions.get(name) or units.function_of(module),
        }
        for name, module, _ in network.modules()
    ]
    groups = {
        id(parameter): name
        for tap in taps
        for name, group in zip(tap.group_names(), tap.optimizer.param_groups, strict=True)
        for parameter in group["params"]
    }
    parameters = [
        {
            "name": name,
            "module": name.rpartition(".")[0] or modules[0]["name"],
            "shape": None if is_lazy(parameter) else list(parameter.shape),
            "count": _count(parameter),
            "dtype": str(parameter.dtype).removeprefix("torch."),
            "trainable": parameter.requires_grad,
            "group": groups.get(id(parameter)),
        }
        for name, parameter in network.parameters().items()
    ]
    return {
        "class": ", ".join(_type_name(root) for root in network.roots.values()),
        "modules": modules,
        "parameters": parameters,
        "optimizers": [_describe_optimizer(tap) for tap in taps],
    }


def outline(held: Holdings, observed: Observed) -> object:
    """Differs whenever the model needs describing again. Batch sizes and rates do not count."""
    return (
        [[(name, p.requires_grad, p.shape) for name, p in part.items()] for part in held.values()],
        len(observed.shapes),
        len(observed.functions),
    )


def _describe_optimizer(tap: OptimizerTap) -> dict[str, Any]:
    groups = [
        {
            "name": name,
            "settings": to_json(
                {key: value for key, value in group.items() if not key.startswith("param")}
            ),
        }
        for name, group in zip(tap.group_names(), tap.optimizer.param_groups, strict=True)
    ]
    return {"name": tap.key, "type": type(tap.optimizer).__name__, "groups": groups}


def _type_name(module: nn.Module) -> str:
    return str(getattr(module, "original_name", None) or type(module).__name__)


def _count(parameter: nn.Parameter) -> int:
    return 0 if is_lazy(parameter) else parameter.numel()
