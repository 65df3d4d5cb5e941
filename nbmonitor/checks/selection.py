"""Which elements of which tensors a gradient check covers."""

import fnmatch
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from nbmonitor.checks.sandbox import Sandbox
from nbmonitor.errors import unknown_name
from nbmonitor.torch_utils import internals


def select(
    sandbox: Sandbox, skip: str | Iterable[str], masks: Mapping[str, Tensor] | None
) -> tuple[dict[str, Tensor], list[str]]:
    """The flat positions to check in each tensor, and the names of the tensors left out."""
    parameters = sandbox.inventory.parameters
    if clashes := sorted(parameters.keys() & sandbox.inputs.keys()):
        raise ValueError(
            f"{clashes[0]!r} names both a parameter and an input. Pass the model in a dict, "
            "as {'model': model}, to give its names a prefix."
        )
    known = parameters | sandbox.inputs
    candidates = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
    candidates |= {
        name: tensor
        for name, tensor in sandbox.inputs.items()
        if tensor.is_floating_point() or tensor.is_complex()
    }
    skipped = _matches(skip, known)
    chosen = _checked_masks({} if masks is None else masks, known, candidates)
    padding_rows = {
        id(internals.own_parameters(layer).get("weight")): layer.padding_idx
        for layer in sandbox.inventory.modules.values()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.padding_idx is not None
    }

    positions = {}
    for name, tensor in candidates.items():
        # A sparse tensor's absent elements cannot be moved without changing its structure.
        if name in skipped or tensor.layout != torch.strided:
            continue
        everything = torch.ones(tensor.shape, dtype=torch.bool, device="cpu")
        if id(tensor) in padding_rows:
            everything[padding_rows[id(tensor)]] = False  # PyTorch withholds its gradient.
        mask = chosen.get(name, everything).flatten()
        if mask.any():
            positions[name] = mask.repeat_interleave(1 + tensor.is_complex()).nonzero().flatten()
    return positions, [name for name in candidates if name not in positions]


def _matches(skip: str | Iterable[str], known: Mapping[str, Tensor]) -> set[str]:
    matched = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes names or globs, not {type(pattern).__name__}.")
        names = {name for name in known if name == pattern or fnmatch.fnmatchcase(name, pattern)}
        if not names:
            raise ValueError(f"In skip: {unknown_name('tensor', pattern, known)}")
        matched |= names
    return matched


def _checked_masks(
    masks: Mapping[str, Tensor], known: Mapping[str, Tensor], candidates: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    if not isinstance(masks, Mapping):
        raise TypeError(f"masks must be a dict by tensor name, not {type(masks).__name__}.")
    checked = {}
    for name, given in masks.items():
        if name not in known:
            raise ValueError(f"In masks: {unknown_name('tensor', name, candidates)}")
        if name not in candidates:
            raise ValueError(
                f"In masks: {name!r} is frozen or not floating-point, so it is not checked. "
                "Remove its mask."
            )
        mask = torch.tensor(given) if isinstance(given, np.ndarray) else given
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
            raise TypeError(
                f"The mask for {name!r} must be a boolean tensor (dtype torch.bool), not {found}. "
                "Use True for the elements to check."
            )
        if mask.shape != known[name].shape:
            raise ValueError(
                f"The mask for {name!r} has shape {tuple(mask.shape)}, but it needs the "
                f"tensor's shape, {tuple(known[name].shape)}."
            )
        checked[name] = mask.cpu()
    return checked
