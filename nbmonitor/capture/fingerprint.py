"""A cheap digest of the weights, to tell whether a model is where a run left it."""

import hashlib

import torch

from nbmonitor.capture.devices import local_part
from nbmonitor.capture.names import Network

_VALUES_PER_TENSOR = 1024


def fingerprint(network: Network) -> str:
    """A hash of each parameter's name, shape and evenly spaced values, the same on any device."""
    digest = hashlib.sha256()
    samples: dict[torch.device, list[torch.Tensor]] = {}
    for name, parameter in network.readable_parameters().items():
        digest.update(f"{name}{tuple(parameter.shape)}".encode(errors="replace"))
        values = local_part(parameter)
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
