"""Everything that a forward pass can change, saved so that it can be put back."""

import copy
import dataclasses
import random
import types
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbmonitor.torch_utils import internals

Replace = Callable[[Tensor], Tensor]

# A longer container of plain values is data, such as a vocabulary, and too slow to compare after
# each evaluation. It only loses what was appended to it.
_MAX_PLAIN_ITEMS = 1_000


class SavedState:
    """The attributes of some modules, and the state of every random generator in reach.

    Containers are refilled, never replaced, so closures and hooks that refer to the model or to
    a part of it go on working while it holds stand-ins for its tensors.
    """

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self._seen: dict[int, object] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._devices: set[torch.device] = set()
        self._rewinds: list[Callable[[], object]] = [
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
        ]
        for root in roots:
            self._save(root)

    def include_device(self, device: torch.device) -> None:
        """Also rewind the default generator of `device`."""
        if device.type not in ("cpu", "meta") and device not in self._devices:
            self._devices.add(device)
            backend = torch.get_device_module(device)
            self._rewinds.append(
                partial(backend.set_rng_state, backend.get_rng_state(device), device)
            )

    def substitute(self, replace: Replace) -> None:
        """Put `replace(tensor)` wherever the modules hold a tensor."""
        for container, saved in self._containers:
            if isinstance(saved, dict):
                for key, value in saved.items():
                    if (stand_in := _replaced(value, replace)) is not value:
                        container[key] = stand_in
            elif saved and not isinstance(container, set):
                _refill(container, [_replaced(value, replace) for value in saved])

    def restore(self) -> None:
        """Put everything back, finishing even if the user interrupts."""
        try:
            for container, saved in self._containers:
                if saved or container:
                    _refill(container, saved)
            for rewind in self._rewinds:
                rewind()
        except KeyboardInterrupt:
            self.restore()
            raise

    def _save(self, value: object) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        for part in self._note(value):
            self._save(part)

    def _note(self, value: Any) -> Iterable[object]:
        """Remember what can change in `value` itself, and give its parts."""
        if isinstance(value, Tensor):
            self.include_device(value.device)
        elif isinstance(value, torch.jit.ScriptModule):
            attributes = _ScriptAttributes(value)
            self._containers.append((attributes, attributes.read()))
            return [*attributes.read().values(), *value.children()]
        elif isinstance(value, nn.Module | types.SimpleNamespace) or _is_record(value):
            return [vars(value)]
        elif isinstance(value, dict | list | set | deque | tuple):
            parts = value.values() if isinstance(value, dict) else value
            if len(parts) > _MAX_PLAIN_ITEMS and not any(map(_is_torch_object, parts)):
                if isinstance(value, list):
                    self._rewinds.append(partial(value.__delitem__, slice(len(value), None)))
                return ()
            if not isinstance(value, tuple):
                self._containers.append((value, dict(value) if parts is not value else list(value)))
            return list(parts)
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._rewinds.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._rewinds.append(partial(setattr, bits, "state", copy.deepcopy(bits.state)))
        elif type(value) is random.Random:
            self._rewinds.append(partial(value.setstate, value.getstate()))
        return ()


class _ScriptAttributes:
    """A TorchScript module's state, which lives outside its `__dict__`."""

    def __init__(self, module: Any) -> None:
        self._module, self._script = module, internals.script_object(module)

    def read(self) -> dict[str, Any]:
        module = self._module
        names = [*internals.own_parameters(module).keys(), *internals.own_buffers(module).keys()]
        names += filter(self._script.hasattr, ["training", internals.RNN_WEIGHTS])
        values = {name: self._script.getattr(name) for name in names}
        # A list is copied on its way in and out, so only a tuple's tensors would be replaced.
        return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}

    def __setitem__(self, name: str, value: object) -> None:
        self._script.setattr(name, value)


def _replaced(value: Any, replace: Replace) -> Any:
    if isinstance(value, Tensor):
        return replace(value)
    if isinstance(value, tuple) and any(isinstance(item, Tensor | tuple) for item in value):
        items = [_replaced(item, replace) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return value


def _refill(container: Any, contents: Any) -> None:
    if isinstance(contents, dict):
        if isinstance(container, dict):
            if list(container) != list(contents):
                for key in list(container):
                    del container[key]
            # Only real changes are written: some dict subclasses are read-only.
            contents = {k: v for k, v in contents.items() if container.get(k, container) is not v}
        for key, value in contents.items():
            container[key] = value
    elif list(map(id, container)) != list(map(id, contents)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def _is_record(value: object) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance and hasattr(value, "__dict__")


def _is_torch_object(value: object) -> bool:
    return isinstance(value, Tensor | nn.Module)
