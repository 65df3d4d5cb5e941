"""Batches as observed, and the losses and metrics that they add up to."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbmonitor.capture.batch import Counts, Heads, Value
from nbmonitor.records import Entry

# One batch's losses by name, and its size if that is known.
Batch = tuple[Mapping[str, Value], Value | None]


@dataclass
class Tally:
    """Batches whose values may still be on their way from a device."""

    batches: list[Batch] = field(default_factory=list)
    counts: Counts = field(default_factory=dict)

    def on_host(self) -> "Tally":
        """The same, fit to send to another process."""
        batches: list[Batch] = [
            ({name: float(value) for name, value in losses.items()}, size and float(size))
            for losses, size in self.batches
        ]
        return Tally(batches, {head: counts.cpu() for head, counts in self.counts.items()})

    def examples(self) -> float:
        """How many examples the batches of known size held."""
        return sum([float(size) for _, size in self.batches if size is not None])


def merged(tallies: Iterable[Tally], heads: Heads) -> Tally:
    """Several ranks' tallies as one."""
    total = Tally()
    for tally in tallies:
        total.batches += tally.batches
        heads.add(total.counts, {h: c for h, c in tally.counts.items() if h in heads.scorers})
    return total


class _Sums(NamedTuple):
    weighted: float = 0.0
    weight: float = 0.0
    plain: float = 0.0
    batches: int = 0


class LossMeans:
    """Averages batches by their size, or equally if any size is unknown."""

    def __init__(self) -> None:
        self._sums: dict[str, _Sums] = defaultdict(_Sums)

    def add(self, batches: Iterable[Batch]) -> None:
        """Count more batches."""
        for losses, given_size in batches:
            size = math.nan if given_size is None else float(given_size)
            # An empty batch's mean loss is NaN, and says nothing.
            if size == 0:
                continue
            for name, given in losses.items():
                value, (weighted, weight, plain, count) = float(given), self._sums[name]
                self._sums[name] = _Sums(
                    weighted + value * size, weight + size, plain + value, count + 1
                )

    def means(self) -> dict[str, float]:
        """Each loss's mean, and "total"."""
        return _with_total(
            {
                name: weighted / weight if count > 1 and weight > 0 else plain / count
                for name, (weighted, weight, plain, count) in self._sums.items()
            }
        )


def mean_losses(batches: list[Batch]) -> dict[str, float]:
    """Each loss's mean over the batches, and "total"."""
    if not batches:
        return {}
    if len(batches) == 1:
        return _with_total({name: float(value) for name, value in batches[0][0].items()})
    means = LossMeans()
    means.add(batches)
    return means.means()


def _with_total(losses: dict[str, float]) -> dict[str, float]:
    return losses if "total" in losses or not losses else {"total": sum(losses.values()), **losses}


def loss_result_name(name: str) -> str:
    """A loss's name among the results of a pass or an epoch."""
    return "loss" if name == "total" else f"loss/{name}"


def metric_result_name(head: str, metric: str) -> str:
    """A metric's name among the results."""
    return f"{head}/{metric}" if head else metric


def results_of(losses: Mapping[str, float], counts: Counts, heads: Heads) -> dict[str, float]:
    """Losses and metrics by series name, less the phase's prefix."""
    results = {loss_result_name(name): value for name, value in losses.items()}
    for head, head_counts in counts.items():
        for metric, value in heads.scorers[head].metrics(head_counts).items():
            results[metric_result_name(head, metric)] = value
    return results


def invalid_targets(counts: Counts, heads: Heads) -> Iterator[ValueError]:
    """Targets out of range that a device left out of the counts, where nobody waited to look."""
    for head, head_counts in counts.items():
        if invalid := int(head_counts[-1]):
            yield ValueError(heads.scorers[head].invalid_targets(invalid))


def confusion_entries(step: int, phase: str, counts: Counts, heads: Heads) -> Iterator[Entry]:
    """A "confusion" entry for each head that keeps a matrix."""
    for head, head_counts in counts.items():
        scorer = heads.scorers[head]
        if (matrix := scorer.confusion(head_counts)) is not None:
            names = scorer.options.class_names or map(str, range(len(matrix)))
            data: dict[str, Any] = {"phase": phase, "head": head or None}
            yield Entry(
                step, "confusion", {**data, "class_names": [*names], "counts": matrix.tolist()}
            )
