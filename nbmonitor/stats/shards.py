"""Exact statistics of tensors that are spread over ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbmonitor.records import Floats
from nbmonitor.stats import columns
from nbmonitor.stats.flatten import FlatValues, flatten
from nbmonitor.stats.reduction import Reducer
from nbmonitor.stats.summary import Summary, in_order, summary_of, with_minus
from nbmonitor.torch_utils.ranks import Ranks

# The tensors by name, and what to subtract from each.
Selection = tuple[dict[str, Tensor], Sequence[Tensor] | None]


def summarise_shards(
    select: Callable[[], Selection], bins: int, ranks: Ranks, occasion: str
) -> tuple[tuple[str, ...], Summary] | None:
    """Agree on each tensor's range, then add up the ranks' sums and histograms over it.

    Every rank makes both exchanges whatever goes wrong, so an error here cannot hang the others.
    """
    reducer = Reducer()
    sources: list[FlatValues] = []
    names: list[str] = []

    def local_limits() -> Floats:
        tensors, minus = select()
        names.extend(tensors)
        sources.extend(_own_share(*pair, ranks) for pair in with_minus([*tensors.values()], minus))
        return in_order(*reducer.limits(sources)) if sources else np.empty((0, 2))

    limits = _from_every_rank(local_limits, names, ranks, f"{occasion} (range)")
    if not names:
        return None
    common = torch.from_numpy(np.stack([limits[:, :, 0].min(0), limits[:, :, 1].max(0)], axis=1))
    parts = _from_every_rank(
        lambda: in_order(*reducer.rows(sources, bins, common)), names, ranks, occasion
    )
    rows = parts.sum(0)
    rows[:, : columns.COUNT] = parts[0, :, : columns.COUNT]
    return tuple(names), summary_of(rows)


def _from_every_rank(
    compute: Callable[[], Floats], names: list[str], ranks: Ranks, occasion: str
) -> Floats:
    """The ranks' results stacked, or the same error on all of them."""
    outcome: Any
    try:
        outcome = compute()
    except Exception as error:
        outcome = f"{type(error).__name__} on rank {ranks.rank}: {error}"
    answers = ranks.exchange(occasion, (names, outcome))
    if len(answers) < ranks.size:
        raise RuntimeError("the parameters are sharded, and this rank has only its own part")
    for _, theirs in answers:
        if isinstance(theirs, str):
            raise RuntimeError(theirs)
    if any(their_names != names for their_names, _ in answers):
        raise RuntimeError("the ranks hold different sets of tensors")
    return np.stack([theirs for _, theirs in answers])


def _own_share(tensor: Tensor, minus: Tensor | None, ranks: Ranks) -> FlatValues:
    """This rank's values, or none of them where another rank counts the same copy."""
    source = flatten(tensor, minus)
    placements = getattr(tensor, "placements", None)
    if placements is None:
        counted = ranks.rank == 0
    elif any(placement.is_partial() for placement in placements):
        raise RuntimeError("a tensor is an unreduced sum over ranks")
    else:
        mesh = tensor.device_mesh  # type: ignore[attr-defined]
        if mesh.size() > ranks.size:
            raise RuntimeError("the parameters are sharded, so every rank must call watch")
        place = mesh.get_coordinate()
        counted = not any(p.is_replicate() and at for p, at in zip(placements, place, strict=True))
    return source if counted else FlatValues(source.values[:0])
