"""What one rank observed in an evaluation pass, and several ranks' parts as one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbmonitor.metrics.details import Details, merged_by_head
from nbmonitor.metrics.evaluation import Evaluation
from nbmonitor.metrics.heads import Counts, Heads
from nbmonitor.metrics.layout import Layout
from nbmonitor.metrics.readings import EitherScorer
from nbmonitor.session.losses import Batch
from nbmonitor.torch_utils.nested import leaves

# Larger outputs have counts that are never equal by chance.
_MAX_SUMMED = 2**20


class Part(NamedTuple):
    """On the host. `logged` is by name without the pass's.

    Parts of different `shards` are never copies of each other. Otherwise the `checksum` tells.
    """

    batches: list[Batch]
    counts: Counts
    details: dict[str, Details | None]
    logged: dict[str, list[float]]
    layouts: dict[str, tuple[Evaluation, Layout]]
    checksum: float = 0.0
    shards: tuple[int, ...] = ()
    # What still has a sampler's repeats in it.
    with_repeats: tuple[str, ...] = ()


def checksums(outputs: Any) -> list[Tensor]:
    """Numbers whose sum over a pass is the same for the same outputs in any order."""
    return [
        part.detach().float().abs().nansum()
        for _, part in leaves(outputs, 1, Tensor)
        if type(part) is Tensor and not part.is_nested and part.numel() <= _MAX_SUMMED
    ]


def merged(parts: Sequence[Part], heads: Heads) -> Part:
    """The parts together. Ranks that scored the same examples count them once."""
    if len(parts) == 1:
        return parts[0]
    logged: dict[str, list[float]] = {}
    for name in dict.fromkeys(name for part in parts for name in part.logged):
        each = [part.logged[name] for part in parts if name in part.logged]
        # The user may have reduced them over the ranks already.
        is_shared = each.count(each[0]) == len(each)
        logged[name] = each[0] if is_shared else [value for values in each for value in values]
    batches = [batch for part in parts for batch in part.batches]
    distinct = _distinct(parts, heads)
    counts = heads.merged(part.counts for part in distinct)
    return Part(batches, counts, merged_by_head([part.details for part in distinct]), logged, {})


def _distinct(parts: Sequence[Part], heads: Heads) -> Sequence[Part]:
    groups: list[list[Part]] = []
    for part in (part for part in parts if part.counts):
        if group := next((group for group in groups if _is_copy(group[0], part, heads)), None):
            group.append(part)
        else:
            groups.append([part])
    # If all come equally often, leaving the copies out can change no metric.
    return [group[0] for group in groups] if len(set(map(len, groups))) == 1 else parts


def _is_copy(first: Part, second: Part, heads: Heads) -> bool:
    def are_close(head: str) -> bool:
        own, theirs = first.counts[head], second.counts[head]
        if isinstance(scorer := heads.scorers[head], EitherScorer):
            # The evidence for logits is also that of each rank's training.
            own, theirs = scorer.logit_counts(own), scorer.logit_counts(theirs)
        tolerance = 1e-6 * own.is_floating_point()
        return own.shape == theirs.shape and torch.allclose(own, theirs, tolerance, tolerance)

    return (
        first.shards == second.shards
        and math.isclose(first.checksum, second.checksum, rel_tol=1e-5)
        and first.counts.keys() == second.counts.keys()
        and all(map(are_close, first.counts))
    )
