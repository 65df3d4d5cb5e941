"""What one file of a log folder adds to the run, and how far that file has been read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nbmonitor.records import Entry, Floats, Ints, Media, Points, Record

# About how much of the logs is in memory at once.
BATCH_BYTES = 16_000_000
MAX_PROBLEMS = 100


class Values(NamedTuple):
    """Points in the order of their writing. Unless `own_steps`, the times are the loop's."""

    steps: Ints
    values: Floats
    times: Floats
    own_steps: bool = True

    def at(self, chosen: NDArray[np.bool_]) -> "Values":
        return Values(self.steps[chosen], self.values[chosen], self.times[chosen], self.own_steps)


class Purge(NamedTuple):
    """A writer's `purge_step`, for what has a name's `prefix` and was logged `before` a time."""

    first: int
    prefix: str = ""
    before: float = math.inf


@dataclass
class Batch:
    """`superseded` and `hidden` are the points and media that the file itself has set aside.

    Its `purges` apply to what was read before it.
    """

    series: dict[str, Values] = field(default_factory=dict)
    media: list[Media] = field(default_factory=list)
    superseded: dict[str, Points] = field(default_factory=dict)
    hidden: list[Media] = field(default_factory=list)
    others: list[Record] = field(default_factory=list)
    size: int = 0
    purges: list[Purge] = field(default_factory=list)


@dataclass
class Cursor:
    """All in JSON types. Only the file's source knows what its `position` holds."""

    number: int
    # As the file was when its reading began, which `is_done` once all of that has been read.
    stamp: list[Any] = field(default_factory=list)
    is_done: bool = False
    position: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)

    def report(self, batch: Batch, key: object, what: str, reason: str, step: int = 0) -> None:
        """Add a gap, once for each `key`."""
        if len(self.problems) == MAX_PROBLEMS:
            key, reason = "more", f"{reason} Further problems of this file are not listed."
        if str(key) not in self.problems and len(self.problems) <= MAX_PROBLEMS:
            self.problems[str(key)] = reason
            batch.others.append(Entry(step, "gap", {"what": what, "reason": reason}))


class Source(Protocol):
    """Reads a file from its cursor on."""

    def continues(self, stamp: list[Any]) -> bool:
        """Whether the file, which has this new stamp, still has all that was read of it."""

    def batches(self) -> Iterator[Batch]:
        """What is new. The cursor is just past each batch as that is given."""
