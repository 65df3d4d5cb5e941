"""Means of losses over batches."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

TOTAL = "total"
# Under this name, which no loss can have, is a loss of 0 for each batch that had named terms.
_ZEROS = ""


class Size(NamedTuple):
    """A batch's examples, and how many of its targets count, by head; "" is the only head."""

    examples: SupportsFloat | None
    targets: Mapping[str, SupportsFloat]


# One batch's losses by name, and its size if that is known. A number counts examples.
Batch = tuple[Mapping[str, SupportsFloat], Size | SupportsFloat | None]


# A batch's targets, the heads that they are of, and its examples. NaN is unknown.
_Weight = tuple[float, tuple[str, ...], float]


class LossSum(NamedTuple):
    """One loss over some batches: weighted by their targets, by their examples, and equally.

    Weights in different units do not mix, so one that any batch lacks is NaN.
    `given` counts the batches that came with a total of their own.
    """

    by_targets: float = 0.0
    targets: float = 0.0
    heads: tuple[str, ...] = ()
    by_examples: float = 0.0
    examples: float = 0.0
    plain: float = 0.0
    batches: int = 0
    given: int = 0

    def mean(self) -> float:
        """By the best weight that every batch had."""
        if self.batches > 1 and self.targets > 0:
            return self.by_targets / self.targets
        if self.batches > 1 and self.examples > 0:
            return self.by_examples / self.examples
        return self.plain / self.batches


# While batches are added, a list of a `LossSum`'s fields.
_Sums = dict[str, list[Any]]


def add_batches(earlier: Mapping[str, LossSum], batches: Iterable[Batch]) -> dict[str, LossSum]:
    """New sums by name, with more batches."""
    sums: _Sums = {name: list(each) for name, each in earlier.items()}
    sums.setdefault(TOTAL, list(LossSum()))
    for losses, size in batches:
        if not losses:
            continue
        weight, given = _weight(size), TOTAL in losses
        total = float(losses[TOTAL]) if given else sum(map(float, losses.values()))
        _add(sums[TOTAL], total, weight, given)
        if len(losses) > given:
            _add_terms(sums, losses, size, weight)
    return {name: LossSum(*each) for name, each in sums.items()}


def means_of(sums: Mapping[str, LossSum]) -> dict[str, float]:
    """The mean of each loss, and of their "total"."""
    means = {name: each.mean() for name, each in sums.items() if each.batches and name != _ZEROS}
    if TOTAL in means and not sums[TOTAL].given:
        # The same as the mean of the batches' sums, unless heads give the terms their own weights.
        means[TOTAL] = sum(value for name, value in means.items() if name != TOTAL)
    return means


def mean_losses(batches: Sequence[Batch]) -> dict[str, float]:
    """`means_of` these batches. A lone one counts whatever its size, unless it is empty."""
    if len(batches) != 1 or _is_empty(batches[0]):
        return means_of(add_batches({}, batches))
    losses = _floats(batches[0][0])
    return {TOTAL: sum(losses.values()), **losses} if losses else {}


def _is_empty(batch: Batch) -> bool:
    """Whether its loss is NaN for being the mean over no targets."""
    losses, size = batch
    total = float(losses.get(TOTAL, 0.0))
    return total != total and isinstance(size, Size) and not any(map(float, size.targets.values()))


def without_empty(batches: list[Batch]) -> list[Batch]:
    """A step's batches with their losses as floats, or none if each is empty."""
    total = batches[0][0].get(TOTAL) if len(batches) == 1 else None
    if type(total) is float and total == total:
        return batches
    read: list[Batch] = [(_floats(losses), size) for losses, size in batches]
    return [] if all(map(_is_empty, read)) else read


def count_examples(batches: Iterable[Batch]) -> float:
    """How many examples the batches with a size held. NaN if one could not be counted."""
    sizes = [size.examples if isinstance(size, Size) else size for _, size in batches]
    return sum([float(size) for size in sizes if size is not None])


def as_floats(batches: Iterable[Batch]) -> list[Batch]:
    """The same in plain numbers, fit to send to another process."""
    return [(_floats(losses), _plain_size(size)) for losses, size in batches]


def _floats(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}


def _plain_size(size: Size | SupportsFloat | None) -> Size | float | None:
    if isinstance(size, Size):
        return Size(None if size.examples is None else float(size.examples), _floats(size.targets))
    return None if size is None else float(size)


def _weight(size: Size | SupportsFloat | None) -> _Weight:
    if not isinstance(size, Size):
        return math.nan, (), math.nan if size is None else float(size)
    counts = set(map(float, size.targets.values()))
    examples = math.nan if size.examples is None else float(size.examples)
    return counts.pop() if len(counts) == 1 else math.nan, tuple(size.targets), examples


def _add_terms(
    sums: _Sums,
    losses: Mapping[str, SupportsFloat],
    size: Size | SupportsFloat | None,
    weight: _Weight,
) -> None:
    """A term is 0 in a batch that names only others, so that the terms' means still add up."""
    zeros = sums.setdefault(_ZEROS, list(LossSum()))
    for name in losses:
        if name not in sums:
            sums[name] = zeros.copy()
    by_head = size.targets if isinstance(size, Size) and len(size.targets) > 1 else {}
    for name, each in sums.items():
        if name != TOTAL:
            own = weight
            if by_head and (head := _head_of(name, by_head)):
                own = float(by_head[head]), (head,), weight[2]
            _add(each, float(losses.get(name, 0.0)), own, False)


def _head_of(term: str, heads: Mapping[str, object]) -> str | None:
    names = term, term.removesuffix("_loss"), term.removeprefix("loss_")
    return next((name for name in names if name in heads), None)


def _add(sums: list[Any], value: float, weight: _Weight, given: bool) -> None:
    targets, heads, examples = weight
    # An empty batch's mean loss is NaN, and says nothing.
    if targets and examples:
        by_targets, all_targets, earlier_heads, by_examples, all_examples, plain, count, own = sums
        sums[:] = (
            by_targets + value * targets,
            all_targets + targets if heads == earlier_heads or not count else math.nan,
            heads,
            by_examples + value * examples,
            all_examples + examples,
            plain + value,
            count + 1,
            own + given,
        )
