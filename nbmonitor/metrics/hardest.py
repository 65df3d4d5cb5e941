"""The worst examples of a pass, and what tells its examples apart from one pass to the next."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbmonitor.metrics.example_metadata import BatchMetadata
from nbmonitor.records import Floats, Ints

WORST = 100
# So that each cell of a confusion matrix has examples to show.
_FURTHER, _FEWEST_IN_A_CELL, _MOST_IN_A_CELL = 200, 3, 25
MOST_FOLLOWED = 2**20

Rows = NDArray[np.void]
# An example with several targets has its mean `loss`, and the rest is of its worst `element`.
# `checksum` is the sum of its targets.
ROW = np.dtype(
    [(name, np.int64) for name in ("position", "element", "rank")]
    + [(name, np.float64) for name in ("loss", "target", "prediction", "confidence")]
    + [("wrong_share", np.float64), ("checksum", np.float64)]
)
_FOLLOWED = np.dtype([("position", np.int64), ("name", np.uint64), ("wrong", np.bool_)])
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Hardest:
    """`rows` are worst first, each with its `metadata`. `classes` is 0 without a confusion matrix.

    `followed` has every example that counts, up to a limit, with a hash of its own metadata as its
    `name`. `order` and `names` are fingerprints of the targets, by position and by name.
    """

    classes: int
    rows: Rows = field(default_factory=lambda: np.empty(0, ROW))
    metadata: list[Any] = field(default_factory=list)
    followed: list[Rows] = field(default_factory=list)
    counted: int = 0
    order: int = 0
    names: int | None = 0

    def add(self, rows: Rows, batches: Sequence[BatchMetadata]) -> None:
        """Examples in the order of the pass, and the metadata of their batches."""
        starts = np.array([batch.start for batch in batches], np.int64)

        def metadata_of(index: int) -> Any:
            position = int(rows["position"][index])
            at = int(np.searchsorted(starts, position, "right")) - 1
            has_any = at >= 0 and position < batches[at].start + batches[at].size
            return batches[at].entry(position) if has_any else None

        self._keep(rows, metadata_of if batches else lambda _: None)
        self.counted += len(rows)
        if self.counted > MOST_FOLLOWED:
            self.followed = []
        elif len(rows):
            self._follow(rows, batches)

    def move(self, place: Callable[[Ints], Ints]) -> None:
        """Give the examples their positions among those of all ranks."""
        for rows in (self.rows, *self.followed):
            rows["position"] = place(rows["position"])

    def merge(self, other: "Hardest") -> None:
        """Take in another rank's."""
        self._keep(other.rows, other.metadata.__getitem__)
        self.counted += other.counted
        self.followed = [*self.followed, *other.followed] * (self.counted <= MOST_FOLLOWED)
        self.order = zlib.crc32(other.order.to_bytes(4, "little"), self.order)
        are_named = self.names is not None and other.names is not None
        self.names = ((self.names or 0) + (other.names or 0)) % 2**64 if are_named else None

    def _keep(self, new: Rows, metadata_of: Callable[[int], Any]) -> None:
        """The worst, and then the worst of as many cells as there is room for."""
        rows, known = np.concatenate([self.rows, new]), len(self.rows)
        order = _roughly_worst_first(rows["loss"])
        kept = order[:WORST]
        if self.classes:
            cells = (rows["target"] * self.classes + rows["prediction"]).astype(np.int16)
            places = _places_among_equals(cells[order])[WORST:]
            each = min(max(_FURTHER // self.classes**2, _FEWEST_IN_A_CELL), _MOST_IN_A_CELL)
            further = np.flatnonzero(places < each)
            further = further[np.argsort(places[further], kind="stable")[:_FURTHER]]
            kept = np.append(kept, order[WORST + further])
        losses = rows["loss"][kept]
        kept = kept[np.lexsort([rows["position"][kept], -losses, ~np.isnan(losses)])]
        self.rows = rows[kept]
        self.metadata = [
            self.metadata[at] if at < known else metadata_of(at - known) for at in kept.tolist()
        ]

    def _follow(self, rows: Rows, batches: Sequence[BatchMetadata]) -> None:
        followed = np.zeros(len(rows), _FOLLOWED)
        followed["position"], followed["wrong"] = rows["position"], rows["wrong_share"] > 0
        self.followed.append(followed)
        targets = np.ascontiguousarray(rows["checksum"])
        self.order = zlib.crc32(targets.tobytes(), self.order)
        for batch in batches if self.names is not None else ():
            first, end = np.searchsorted(rows["position"], [batch.start, batch.start + batch.size])
            if first < end and (names := batch.names()) is not None:
                followed["name"][first:end] = names[rows["position"][first:end] - batch.start]
        if self.names is None or not followed["name"].all():
            self.names = None
            return
        # With the targets: in a shuffled pass, a name that is only a counter goes to any example.
        mixed = (followed["name"] ^ targets.view(np.uint64)) * _MIXER
        self.names = (self.names + int((mixed ^ (mixed >> np.uint64(32))).sum())) % 2**64


@np.errstate(over="ignore")
def _roughly_worst_first(losses: Floats) -> Ints:
    """In float32's order, NaN first. Sorting one integer for each is several times the quicker."""
    bits = np.abs(losses.clip(0).astype(np.float32)).view(np.int32).astype(np.int64)
    return np.asarray(np.sort((-bits << 32) + np.arange(len(losses))) & 0xFFFFFFFF)


def _places_among_equals(values: NDArray[np.int16]) -> Ints:
    """For each value, how many earlier ones equal it."""
    order, counts = np.argsort(values, kind="stable"), np.bincount(values)
    places = np.empty(len(values), np.int64)
    places[order] = np.arange(len(values)) - np.repeat(counts.cumsum() - counts, counts)
    return places
