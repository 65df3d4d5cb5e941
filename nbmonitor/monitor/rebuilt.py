"""Notices that the watched model has been built anew, as when its notebook cell is run again."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nbmonitor.torch_utils.models import WatchedModels, held_ids, unwrap_model
from nbmonitor.torch_utils.variables import Place, global_places, holders_of, other_places


class RebuildDetector:
    """`variables` are the globals of the code that called `watch`.

    Only another model in the watched one's place is proof. A look-alike that trains while the
    watched one rests may be a critic, a student or a federated client.
    """

    def __init__(self, models: WatchedModels, variables: Mapping[str, Any]) -> None:
        self._models, self.variables = models, variables
        self._names = self._places_among(global_places(variables))
        self._places = self._places_among(other_places(variables))

    def successors(
        self, optimizer: Optimizer | None, watched: Iterable[WatchedModels]
    ) -> WatchedModels | None:
        """The models to watch from now on, if any has been replaced by one that nobody watches.

        `optimizer` is a new one that has just stepped in place of the watched model's.
        """
        held, others = held_ids(optimizer), list(watched)
        new = {
            key: model
            for key in self._places
            if (model := self._successor(key, held)) is not None
            and all(_ids(model).isdisjoint(map(id, each.parameters().values())) for each in others)
        }
        return self._models.with_models(self._models.wrapped | new) if new else None

    def _successor(self, key: str, held: set[int]) -> nn.Module | None:
        old, named = id(self._models.roots[key]), dict(global_places(self.variables))
        is_named = old in map(id, map(unwrap_model, named.values()))
        for new in map(named.get, self._names[key]):
            if new is None or id(unwrap_model(new)) == old or not (ids := _ids(new)):
                continue
            # Under another name or in a list, the old one may still be the one that trains.
            if held & ids or not (is_named or list in map(type, self._holders(key))):
                return new
        found = None
        # Unlike a cell's globals, these are also given to each client or player in turn.
        for place, model in other_places(self.variables) if self._places[key] else ():
            if is_named or id(unwrap_model(model)) == old:
                return None
            if found is None and place in self._places[key] and _ids(model):
                found = model
        return None if found is None or self._is_kept(key, found, held) else found

    def _is_kept(self, key: str, new: nn.Module, held: set[int]) -> bool:
        """Whether the old model may have its turn again. A list of finished folds gives it none."""
        roots = [*map(id, self._models.roots.values())]
        return any(
            type(each) is not list or not held & _ids(new) or any(item is new for item in each)
            for each in self._holders(key)
            # As the run's file remembers them.
            if not (type(each) is tuple and [*map(id, each)] == roots)
        )

    def _holders(self, key: str) -> list[object]:
        models = self._models
        ours = models.wrapped, models.roots, self.variables.get("Out")
        return holders_of(models.wrapped[key], ours)

    def _places_among(self, found: Iterable[tuple[Place, nn.Module]]) -> dict[str, set[Place]]:
        models = [(place, unwrap_model(model)) for place, model in found]
        return {
            key: {place for place, model in models if model is root}
            for key, root in self._models.roots.items()
        }


def _ids(model: nn.Module) -> set[int]:
    return set(map(id, model.parameters()))
