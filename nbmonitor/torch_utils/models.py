"""The watched models' parameters and modules, under the names that users know."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from nbmonitor.errors import unknown_name
from nbmonitor.text import matches
from nbmonitor.torch_utils import deepspeed, internals
from nbmonitor.torch_utils.deepspeed import DeepSpeedOptimizer
from nbmonitor.torch_utils.quantized import Quantized, is_ordinary, quantized_parameters

ROOT = "(model)"
_MOST_WRAPPERS = 8


def clean_name(name: str) -> str:
    """`name` without the parts that torch.compile, FSDP and checkpoint wrappers add."""
    return internals.WRAPPER_NAMES.sub("", name).lstrip(".") if "_mod" in name else name


def unwrap_model(model: nn.Module) -> nn.Module:
    """The user's own module inside torch.compile, DDP, DataParallel and DeepSpeed wrappers."""
    while True:
        if internals.is_compile_wrapper(model):
            model = model.get_submodule(internals.COMPILED_CHILD)
        elif isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif deepspeed.is_engine(model):
            model = model.get_submodule("module")
        else:
            return model


def held_parameters(optimizer: Any) -> list[nn.Parameter]:
    """Those in an optimizer's groups, repeats included."""
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def held_ids(optimizer: Any) -> set[int]:
    """The ids of `held_parameters`."""
    return set(map(id, held_parameters(optimizer)))


def unwrap_optimizer(optimizer: Any) -> Any:
    """The optimizer inside wrappers such as accelerate's, SAM and Lookahead, which does the update.

    One that holds only some of its wrapper's parameters, as under ZeRO, is left inside.
    DeepSpeed's holds copies of them, and gets a stand-in.
    """
    for _ in range(_MOST_WRAPPERS):
        optimizer = DeepSpeedOptimizer.of(optimizer) or optimizer
        named = getattr(optimizer, "optimizer", None)
        attributes = getattr(optimizer, "__dict__", {}).values()
        inside = (each for each in attributes if isinstance(each, Optimizer))
        whole = (each for each in inside if held_ids(each) >= held_ids(optimizer))
        inner = named if hasattr(named, "step") else next(whole, None)
        if inner is None:
            break
        optimizer = inner
    return optimizer


def dotted(prefix: str, name: str) -> str:
    """`prefix.name`, or whichever is not empty."""
    return f"{prefix}.{name}" if prefix and name else prefix or name


class WatchedModels:
    """One model, or several by key. Every call looks again, as layers come and go."""

    def __init__(
        self,
        models: Mapping[str, nn.Module],
        include: Sequence[str] | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        self.wrapped = dict(models)
        self.roots = {key: unwrap_model(model) for key, model in models.items()}
        self._include, self._exclude = include, exclude
        # After an evaluation pass FSDP2 leaves gathered copies on the module, while the
        # optimizer keeps the shards.
        self._shards: dict[str, nn.Parameter] = {}
        self._shards = {
            name: value
            for name, value in self.parameters().items()
            if hasattr(value, "to_local") or deepspeed.is_placeholder(value)
        }

    @property
    def sharded(self) -> bool:
        """Whether any parameter is spread over processes."""
        return bool(self._shards)

    @property
    def flattened(self) -> bool:
        """Whether the first FSDP holds parameters, as plain tensors that are one rank's part."""
        modules = (module for model in self.wrapped.values() for module in model.modules())
        return any(type(module).__name__ == "FullyShardedDataParallel" for module in modules)

    def with_models(self, models: Mapping[str, nn.Module]) -> "WatchedModels":
        """Other models, under the same `include` and `exclude`."""
        return WatchedModels(models, self._include, self._exclude)

    def selects(self, name: str) -> bool:
        """Whether `include` and `exclude` let this tensor be recorded."""
        included = self._include is None or matches(name, self._include)
        return included and not (self._exclude and matches(name, self._exclude))

    def why_nothing_is_selected(self) -> str | None:
        """The reason, if no pattern of `include` fits the model as it is now."""
        if not self._include:
            return None
        names = [*self.parameters(), *(name for name, _, _ in self.modules())]
        # Without the marks of a module's further calls and outputs, which have yet to be seen.
        patterns = [*self._include, *(re.split("[#:]", each)[0] for each in self._include)]
        if any(matches(name, patterns) for name in names):
            return None
        return f"include= matches nothing. {unknown_name('name', self._include[0], names)[:-1]}"

    def parameters(self) -> dict[str, nn.Parameter]:
        """Each parameter once, under its first name; lazy ones too."""
        found: dict[int, tuple[str, nn.Parameter]] = {}
        for key, root in self.roots.items():
            for path, parameter in root.named_parameters():
                name = dotted(key, clean_name(path))
                found.setdefault(id(parameter), (name, self._shards.get(name, parameter)))
        return dict(found.values())

    def aliases(self) -> dict[str, list[str]]:
        """The further names of each tied parameter, under its first."""
        found: dict[int, dict[str, None]] = {}
        for key, root in self.roots.items():
            for path, parameter in root.named_parameters(remove_duplicate=False):
                found.setdefault(id(parameter), {})[dotted(key, clean_name(path))] = None
        return {first: others for first, *others in found.values() if others}

    def readable_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters that hold values."""
        return {
            name: parameter
            for name, parameter in self.parameters().items()
            if not is_lazy(parameter) and not parameter.is_meta
        }

    def quantized(self, parameters: Iterable[nn.Parameter]) -> dict[int, Quantized]:
        """By id, at least those of these parameters that are quantized."""
        if all(map(is_ordinary, parameters)):
            return {}
        return quantized_parameters(each for root in self.roots.values() for each in root.modules())

    def devices(self) -> list[torch.device]:
        """The devices that hold the parameters."""
        return sorted({value.device for value in self.readable_parameters().values()}, key=str)

    def shapes(self) -> dict[str, tuple[int, ...] | None]:
        """Each parameter's shape, or None while it is lazy."""
        return {
            name: None if is_lazy(parameter) else tuple(parameter.shape)
            for name, parameter in self.parameters().items()
        }

    def modules(self) -> Iterator[tuple[str, nn.Module, nn.Module]]:
        """Each module once, as (name, module, its root)."""
        seen: set[int] = set()
        for key, root in self.roots.items():
            # A wrapper has the name of what it wraps, which then takes its place.
            named = {
                dotted(key, clean_name(path)) or ROOT: module
                for path, module in root.named_modules()
            }
            for name, module in named.items():
                if id(module) not in seen:
                    seen.add(id(module))
                    yield name, module, root
