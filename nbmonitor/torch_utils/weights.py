"""Cheap ways to tell whether a model still has the weights that a run left it with."""

import contextlib
import hashlib
import math
from typing import Any

import torch
from torch import Tensor, nn

from nbmonitor.torch_utils import devices
from nbmonitor.torch_utils.internals import version
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.quantized import wrapped_codes

_VALUES_PER_TENSOR = 1024
_MOST_READ, _MOST_COPIED = 64, 2**16


def fingerprint(models: WatchedModels) -> str:
    """A hash of each parameter's name, shape and evenly spaced values, the same on any device."""
    digest = hashlib.sha256()
    samples: dict[torch.device, list[torch.Tensor]] = {}
    for name, parameter in models.readable_parameters().items():
        digest.update(f"{name}{tuple(parameter.shape)}".encode(errors="replace"))
        values = devices.local_part(parameter)
        if (codes := wrapped_codes(values)) is not None:
            values = codes
        if values.layout != torch.strided:
            values = values.to_sparse_coo().coalesce().values()
        flat = values.reshape(-1)
        # An odd stride, so as not to follow one column of a power-of-two matrix.
        picked = flat[:: (len(flat) // _VALUES_PER_TENSOR) | 1]
        picked = picked.clone(memory_format=torch.contiguous_format)
        samples.setdefault(picked.device, []).append(picked.view(torch.uint8))
    for parts in samples.values():
        digest.update(torch.cat(parts).cpu().numpy().tobytes())
    return digest.hexdigest()


class WeightsSnapshot:
    """Tells whether the weights have changed since `take`, which is cheap enough for every step.

    A change in place raises a tensor's version, unless it goes through `.data`, as many functions
    that initialise a model do. So one small parameter's values are kept as well.
    """

    def __init__(self, models: WatchedModels) -> None:
        self._models = models
        self._first_versions = {id(each): version(each) for each in self._current()}
        self.renew()

    def renew(self) -> None:
        """`take`, and look at the model's parameters again, as they come and go."""
        self._parameters = self._current()
        plain = [] if self._models.flattened else [*filter(_is_plain, self._parameters)]
        self._smallest = min(plain, key=Tensor.numel, default=None)
        # More values than a few, or those of a device, are copied where they are.
        self._source: Tensor | None = None
        self._values: Any = None
        if (one := self._smallest) is not None and not _is_few(one):
            with torch.inference_mode(False):
                self._source, self._values = one.detach(), torch.empty_like(one)
        self.take()

    def take(self) -> None:
        """A step has ended."""
        self._versions = list(map(version, self._parameters))
        if self._source is not None:
            # A device that has failed must not raise here. The comparison will.
            with contextlib.suppress(RuntimeError):
                self._values.copy_(self._source)
        elif self._smallest is not None:
            self._values = self._smallest.tolist()

    def are_unchanged(self) -> bool:
        """Whether the model is still as the last step left it."""
        if list(map(id, self._current())) != list(map(id, self._parameters)):
            return False
        values = self._values if self._source is None else self._values.tolist()
        # As text, in which a NaN equals itself.
        if (one := self._smallest) is not None and repr(values) != repr(one.tolist()):
            return False
        noted = dict(zip(map(id, self._parameters), self._versions, strict=True))
        if all(noted[id(each)] == version(each) for each in self._parameters):
            return True
        # A parameter that learns was written and is the same, so the last weights were reloaded.
        first = self._first_versions.get(id(one), math.inf)
        return one is not None and first < noted[id(one)] < version(one)

    def _current(self) -> list[nn.Parameter]:
        parameters = self._models.readable_parameters().values()
        return [parameter for parameter in parameters if not parameter.is_inference()]


def _is_few(parameter: nn.Parameter) -> bool:
    return devices.on_host(parameter) and parameter.numel() <= _MOST_READ


def _is_plain(parameter: nn.Parameter) -> bool:
    dense = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return dense and parameter.requires_grad and 0 < parameter.numel() <= _MOST_COPIED
