"""The model's structure and its optimizers' settings, as the "model" entry holds them."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from nbmonitor.stats import units
from nbmonitor.stats.activations import ModuleTrace
from nbmonitor.text import to_json
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.optimizer_hooks import OptimizerHooks, ParametersByOptimizer


def describe_model(
    models: WatchedModels, hooks: Sequence[OptimizerHooks], trace: ModuleTrace
) -> dict[str, Any]:
    """Modules, parameters and optimizers as they are now."""
    order = {name: index for index, name in enumerate(trace.shapes)}
    modules = [
        {
            "name": name,
            "type": _type_name(module),
            "parameter_count": sum(map(_count, module.parameters())),
            "outputs": trace.shapes.get(name),
            "order": order.get(name),
            "function": trace.functions.get(name) or units.function_of(module),
        }
        for name, module, _ in models.modules()
    ]
    groups = {
        id(parameter): name
        for hooked in hooks
        for name, group in zip(hooked.group_names(), hooked.optimizer.param_groups, strict=True)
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
        for name, parameter in models.parameters().items()
    ]
    return {
        "class": ", ".join(_type_name(root) for root in models.roots.values()),
        "modules": modules,
        "parameters": parameters,
        "optimizers": [_describe_optimizer(hooked) for hooked in hooks],
    }


def outline(held: ParametersByOptimizer, trace: ModuleTrace) -> object:
    """Differs whenever the model needs describing again. Batch sizes and rates do not count."""
    return (
        [[(name, p.requires_grad, p.shape) for name, p in part.items()] for part in held.values()],
        len(trace.shapes),
        len(trace.functions),
    )


def _describe_optimizer(hooked: OptimizerHooks) -> dict[str, Any]:
    groups = [
        {
            "name": name,
            "settings": to_json(
                {key: value for key, value in group.items() if not key.startswith("param")}
            ),
        }
        for name, group in zip(hooked.group_names(), hooked.optimizer.param_groups, strict=True)
    ]
    return {"name": hooked.key, "type": type(hooked.optimizer).__name__, "groups": groups}


def _type_name(module: nn.Module) -> str:
    return str(getattr(module, "original_name", None) or type(module).__name__)


def _count(parameter: nn.Parameter) -> int:
    return 0 if is_lazy(parameter) else parameter.numel()
