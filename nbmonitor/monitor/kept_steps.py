"""The batches and weights of steps that looked bad. They stay in memory, not in the run file."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nbmonitor.incidents import Incident, IncidentKind
from nbmonitor.torch_utils import memory
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.nested import map_leaves
from nbmonitor.torch_utils.outer_calls import OuterCall

# Of each kind, the first and the latest few are kept.
_FIRST = _LATEST = 4
# A ruined run's weights are worth this share of the free memory, and all others' this much.
_SHARE_FOR_FIRST_NAN, _MOST_BYTES = 0.25, 2**28


@dataclasses.dataclass
class Weights:
    """A `state_dict` on the CPU, or one for each model."""

    values: Any
    size: int
    are_updated: bool


@dataclasses.dataclass
class KeptBatch:
    """Copies on the CPU. `batch` is the loader's, or else what the model was called with."""

    batch: Any
    parts: dict[str, Any]
    weights: Weights | None

    @classmethod
    def of(cls, call: OuterCall | None, loaded: Any, weights: Weights | None) -> "KeptBatch | None":
        """None if nothing of the batch is there."""
        parts: dict[str, Any] = dict.fromkeys(("module", "args", "kwargs"))
        batch = _on_cpu(loaded)
        if call is not None:
            args, kwargs = _on_cpu(call.args), _on_cpu(call.kwargs)
            states = {place.type: state for place, state in call.random_states.items()}
            parts |= {"module": call.name, "args": args, "kwargs": kwargs}
            parts |= {"rng_states": states, "autocast": call.autocast}
            if batch is None:
                given = (*args, kwargs) if kwargs else args
                batch = given[0] if len(given) == 1 else given
        return None if batch is None else cls(batch, parts, weights)

    def save(self, path: Path, incident: Incident) -> None:
        """Nothing but the batch can be of a class that `torch.load` refuses."""
        weights = self.weights
        about = ("step", "kind", "subject", "message", "micro_batch", "metadata")
        contents = {name: getattr(incident, name) for name in about} | self.parts
        contents["batch"], contents["state_dict"] = self.batch, weights and weights.values
        contents["weights_are_updated"] = weights and weights.are_updated
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(contents, path)


class KeptSteps:
    """It outlives the monitor's closing, and holds nothing of the model but copies."""

    def __init__(self, rank: int = 0) -> None:
        self._rank = rank
        self._kept: dict[tuple[IncidentKind, int], KeptBatch] = {}

    def copy_weights(
        self, models: WatchedModels, kind: IncidentKind, *, are_updated: bool
    ) -> Weights | None:
        """None where they do not fit, or would take the other ranks."""
        if models.sharded or models.flattened:
            return None
        roots = models.roots.values()
        tensors = [each for root in roots for each in (*root.parameters(), *root.buffers())]
        size = sum(each.numel() * each.itemsize for each in tensors)
        room = _SHARE_FOR_FIRST_NAN * memory.free_bytes(torch.device("cpu"))
        if kind != "non_finite" or any(each == kind for each, _ in self._kept):
            held = {id(each.weights): each.weights for each in self._kept.values()}.values()
            room = min(room, _MOST_BYTES - sum(each.size for each in held if each))
        if size > room:
            return None
        values = {key: _on_cpu(dict(root.state_dict())) for key, root in models.roots.items()}
        return Weights(values.get("", values), size, are_updated)

    def add(self, kind: IncidentKind, step: int, kept: KeptBatch, targets: Any) -> None:
        """An earlier one may have to go."""
        self._kept[kind, step], kept.parts["targets"] = kept, _on_cpu(targets)
        same = [key for key in self._kept if key[0] == kind]
        for key in same[_FIRST:-_LATEST]:
            del self._kept[key]

    def joined(self, incidents: Iterable[Incident]) -> list[Incident]:
        """The run's incidents, with what this process has kept of each."""
        return [dataclasses.replace(each, kept=self._of(each)) for each in incidents]

    def _of(self, incident: Incident) -> KeptBatch | None:
        found = self._kept.get((incident.kind, incident.step))
        if incident.rank is None:
            return found
        # Among ranks, only the loss shows whose batch has made the gradients spike.
        found = found or self._kept.get(("loss_spike", incident.step))
        return found if incident.rank == self._rank else None


def _on_cpu(value: Any) -> Any:
    def copied(_: str, leaf: Any) -> Any:
        return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf

    return map_leaves(value, "", copied)
