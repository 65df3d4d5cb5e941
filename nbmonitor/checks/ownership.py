"""Whether the optimizers hold the model's parameters: all of them, once each, and no others."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from nbmonitor.checks.inventory import Inventory
from nbmonitor.records import Finding, Severity
from nbmonitor.text import counted, name_list
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.models import held_parameters, unwrap_optimizer

Holdings = Mapping[str, Sequence[Tensor]]


def list_holdings(optimizers: Mapping[str, Optimizer]) -> Holdings:
    """Each distinct optimizer's parameters, repeats included."""
    distinct: dict[int, tuple[str, Optimizer]] = {}
    for name, wrapped in optimizers.items():
        optimizer = unwrap_optimizer(wrapped)
        distinct.setdefault(id(optimizer), (name, optimizer))
    return {name: held_parameters(optimizer) for name, optimizer in distinct.values()}


def ownership_findings(
    inventory: Inventory, holdings: Holdings, hidden: Collection[int]
) -> list[Finding]:
    """`hidden` has the ids of unregistered parameters, which have a finding of their own."""
    if not holdings:
        return []
    shards = _resting_shards(inventory)
    own = {name: shards.get(id(tensor), tensor) for name, tensor in inventory.parameters.items()}
    names = {id(tensor): name for name, tensor in own.items()}
    held = {id(tensor): tensor for tensors in holdings.values() for tensor in tensors}
    missing = {name: p for name, p in own.items() if p.requires_grad and id(p) not in held}
    foreign = [p for key, p in held.items() if key not in names and key not in hidden]

    findings = list(_mismatches(missing, foreign))
    if own and not missing and not any(tensor.requires_grad for tensor in held.values()):
        message = "Every parameter that the optimizer holds is frozen."
        advice = "Call requires_grad_(True) on the layers that should learn."
        findings.append(Finding("not_updating", "warning", 0, None, message, advice))
    return [*findings, *_repeats(holdings, names)]


def _mismatches(missing: Mapping[str, Tensor], foreign: Sequence[Tensor]) -> Iterator[Finding]:
    if missing and _are_master_copies(foreign, list(missing.values())):
        yield _foreign_note(foreign, "This is fine if they are float32 master weights.")
        return
    # Layers that were rebuilt may have new sizes, but keep their number of dimensions.
    ranks = {len(shape) for tensor in missing.values() if (shape := _shape(tensor))}
    stale = any(len(shape) in ranks for tensor in foreign if (shape := _shape(tensor)))
    if missing:
        yield _not_held(missing, foreign if stale else ())
    if foreign and not stale:
        yield _foreign_note(foreign, "This is fine for a learnable loss weight or another model.")


def _not_held(missing: Mapping[str, Tensor], stale: Sequence[Tensor]) -> Finding:
    names = list(missing)
    message = f"No optimizer holds {counted(len(names), 'trainable parameter')}: "
    message += f"{name_list(names)}."
    advice = "Give them to the optimizer, or freeze them with requires_grad_(False)."
    severity: Severity = "warning"
    if stale:
        message += f" Instead it holds {_describe_foreign(stale)}."
        advice = (
            "If the model or a layer was built again after the optimizer (its cell was re-run), "
            "create the optimizer again."
        )
        if not Counter(map(_shape, missing.values())) - Counter(map(_shape, stale)):
            severity = "error"
    return Finding("not_updating", severity, 0, names[0], message, advice)


def _foreign_note(foreign: Sequence[Tensor], when_fine: str) -> Finding:
    message = f"The optimizer holds {_describe_foreign(foreign)}."
    advice = f"{when_fine} Otherwise create the optimizer again, from the model as it is now."
    return Finding("foreign_parameter", "note", 0, None, message, advice)


def _describe_foreign(foreign: Sequence[Tensor]) -> str:
    shapes = ["lazy" if (shape := _shape(p)) is None else str(list(shape)) for p in foreign]
    verb = "is" if len(foreign) == 1 else "are"
    return (
        f"{counted(len(foreign), 'parameter')} that {verb} not the model's, "
        f"of shape {name_list(shapes)}"
    )


def _repeats(holdings: Holdings, names: Mapping[int, str]) -> Iterator[Finding]:
    counts = [Counter(map(id, tensors)) for tensors in holdings.values()]
    twice = {key: None for count in counts for key, times in count.items() if times > 1}
    holders = Counter(key for count in counts for key in count)
    shared = [names[key] for key, times in holders.items() if times > 1 and key in names]
    if twice:
        listed = [names.get(key, "one that is not the model's") for key in twice]
        yield Finding(
            "duplicate_parameter",
            "warning",
            0,
            names.get(next(iter(twice))),
            f"An optimizer lists {counted(len(listed), 'parameter')} twice or more, and updates "
            f"each as often in every step: {name_list(listed)}.",
            "List each parameter once. model.parameters() does so for tied weights too.",
        )
    if shared:
        yield Finding(
            "duplicate_parameter",
            "note",
            0,
            shared[0],
            f"More than one optimizer holds {counted(len(shared), 'parameter')}: "
            f"{name_list(shared)}.",
            "Each optimizer's step updates them. If that is not meant, leave them to one.",
        )


def _shape(tensor: Tensor) -> tuple[int, ...] | None:
    return None if is_lazy(tensor) else tuple(tensor.shape)


def _are_master_copies(foreign: Sequence[Tensor], missing: Sequence[Tensor]) -> bool:
    """Whether the optimizer trains a half-precision model through float32 copies."""

    def size(tensors: Sequence[Tensor]) -> int:
        return sum(tensor.numel() for tensor in tensors if not is_lazy(tensor))

    return (
        all(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in missing)
        and all(tensor.dtype == torch.float32 for tensor in foreign)
        and size(foreign) == size(missing) > 0
    )


def _resting_shards(inventory: Inventory) -> dict[int, Tensor]:
    """After a forward pass FSDP2 leaves gathered tensors registered; optimizers hold the shards."""
    pairs = map(internals.gathered_parameters, inventory.modules.values())
    return {id(gathered): shard for each in pairs for gathered, shard in each}
