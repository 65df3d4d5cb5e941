"""Notices that the watched model has been built anew, as when its notebook cell is run again."""

import gc
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nbmonitor.torch_utils.models import WatchedModels, held_ids, unwrap_model


class RebuildDetector:
    """`variables` are the globals of the code that called `watch`.

    Only a variable that names another model is proof. A look-alike that trains while the watched
    one rests may be a critic, a student or a federated client.
    """

    def __init__(self, models: WatchedModels, variables: Mapping[str, Any]) -> None:
        self._models, self.variables = models, variables
        self._names = {key: self._names_of(root) for key, root in models.roots.items()}

    def successors(
        self, optimizer: Optimizer | None, watched: Iterable[WatchedModels]
    ) -> WatchedModels | None:
        """The models to watch from now on, if any has been replaced by one that nobody watches.

        `optimizer` is a new one that has just stepped in place of the watched model's.
        """
        found = {key: self._successor(key, held_ids(optimizer)) for key in self._names}
        new = {key: model for key, model in found.items() if model is not None}
        taken = (
            {id(each) for models in watched for each in models.parameters().values()}
            if new
            else set()
        )
        new = {key: model for key, model in new.items() if taken.isdisjoint(_ids(model))}
        return self._models.with_models(self._models.wrapped | new) if new else None

    def _successor(self, key: str, held: set[int]) -> nn.Module | None:
        old = self._models.roots[key]
        for new in map(self.variables.get, self._names[key]):
            if isinstance(new, nn.Module) and unwrap_model(new) is not old and (ids := _ids(new)):
                if held & ids:
                    return new
                # Under another name or in a list, the old one may still be the one that trains.
                if not self._names_of(old) and list not in map(type, gc.get_referrers(old)):
                    return new
        return None

    def _names_of(self, root: nn.Module) -> list[str]:
        """Without IPython's `_` and `_12`, which hold cells' values."""
        return [
            name
            for name, value in list(self.variables.items())
            if issubclass(type(value), nn.Module) and name[0] != "_" and unwrap_model(value) is root
        ]


def _ids(model: nn.Module) -> set[int]:
    return set(map(id, model.parameters()))
