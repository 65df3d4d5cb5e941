"""Exact statistics of tensors that are spread over ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nbmonitor.records import Floats
from nbmonitor.stats import columns
from nbmonitor.stats.flatten import FlatValues, flatten
from nbmonitor.stats.summary import Summary, reduced, summary_of, with_minus
from nbmonitor.torch_utils import deepspeed
from nbmonitor.torch_utils.ranks import Ranks

# The tensors by name, and what to subtract from each.
Selection = tuple[dict[str, Tensor], Sequence[Tensor] | None]


def summarise_shards(
    select: Callable[[], Selection], bins: int, ranks: Ranks, occasion: str
) -> tuple[tuple[str, ...], Summary] | None:
    """Agree on each tensor's range, then add up the ranks' sums and histograms over it.

    Every rank makes each exchange whatever goes wrong, so an error here cannot hang the others.
    """
    sources: list[FlatValues] = []
    names: list[str] = []

    def local_ranges() -> Floats:
        tensors, minus = select()
        names.extend(tensors)
        sources.extend(own_share(*pair, ranks) for pair in with_minus([*tensors.values()], minus))
        return reduced(sources, 0)

    def local_histograms() -> Floats:
        ranges = map(tuple, rows[:, : columns.FINITE].tolist())
        given = (each._replace(range=ends) for each, ends in zip(sources, ranges, strict=True))
        return reduced(given, bins)

    parts = _from_every_rank(local_ranges, names, ranks, f"{occasion} (range)")
    if not names:
        return None
    rows = _merged(parts)
    if bins:
        rows = _merged(_from_every_rank(local_histograms, names, ranks, occasion))
    return tuple(names), summary_of(rows)


def _merged(by_rank: Floats) -> Floats:
    by_tensor = by_rank.swapaxes(0, 1).reshape(-1, by_rank.shape[2])
    return columns.merged(by_tensor, np.arange(0, len(by_tensor), len(by_rank)))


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


def own_share(tensor: Tensor, minus: Tensor | None, ranks: Ranks) -> FlatValues:
    """This rank's values, or none of them where another rank counts the same copy."""
    source = flatten(tensor, minus)
    placements = getattr(tensor, "placements", None)
    if placements is None:
        counted = ranks.rank == 0 or deepspeed.is_part(tensor)
    elif any(placement.is_partial() for placement in placements):
        raise RuntimeError("a tensor is an unreduced sum over ranks")
    else:
        mesh = tensor.device_mesh  # type: ignore[attr-defined]
        if mesh.size() > ranks.size:
            raise RuntimeError("the parameters are sharded, so every rank must call watch")
        place = mesh.get_coordinate()
        counted = not any(p.is_replicate() and at for p, at in zip(placements, place, strict=True))
    return source if counted else FlatValues(source.values.new_empty(0))
