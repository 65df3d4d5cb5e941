"""The global gradient norms of a step, from those of its parameters."""

import math
from collections import ChainMap
from collections.abc import Collection

from torch.optim import Optimizer

from nbmonitor.schema import group_series
from nbmonitor.session.series import SeriesRegistry
from nbmonitor.torch_utils.models import held_ids
from nbmonitor.torch_utils.optimizer_hooks import OptimizerHooks

# By the id of the parameter.
Norms = dict[int, float]


def global_norms(
    stepped: dict[Optimizer, Norms], hooks: Collection[OptimizerHooks]
) -> dict[str, Norms]:
    """Each optimizer's if there are several, and "total" if those that stepped hold everything."""
    found = {
        hooked.key or type(hooked.optimizer).__name__: stepped[hooked.optimizer]
        for hooked in (hooks if len(hooks) > 1 else ())
        if hooked.optimizer in stepped
    }
    covered = set().union(*map(held_ids, stepped))
    if all(held_ids(hooked.optimizer) <= covered for hooked in hooks):
        found["total"] = dict(ChainMap(*stepped.values()))
    return found


def norm_values(groups: dict[str, Norms], registry: SeriesRegistry) -> dict[str, float]:
    """The norm of each group that has gradients, by series name."""
    series = {group_series("gradient_norm", key): norms for key, norms in groups.items() if norms}
    registry.claim(series)
    return {info.name: math.hypot(*norms.values()) for info, norms in series.items()}
