"""Tensor statistics and histograms of a run, in bounded memory."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from nbmonitor.records import Floats, Ints, TensorStats, histogram_edges
from nbmonitor.schema import STATISTICS, Kind
from nbmonitor.view import wire
from nbmonitor.view.histograms import ROW_BYTES, WireHistograms, exact_histograms, quantise
from nbmonitor.view.thinning import pinned_among, spread_evenly

# The history's frame is shared between the two, by the number of tensors of all kinds.
_STATISTICS_BYTES = 650_000
_HISTOGRAMS_BYTES = 600_000
_MAX_SAMPLES = 128
_MAX_HISTOGRAM_SAMPLES = 32
# A big model gives up statistics before its heatmap gets fewer columns than this.
_HEATMAP_SAMPLES = 48
_MAX_PINNED = 32
# So many of the latest samples stay, since an incident is told a little after its step.
_SPARED = 3

Part = TypeVar("Part")


class TensorBudget(NamedTuple):
    """How much of each tensor's past fits."""

    samples: int
    statistics: int
    histogram_samples: int
    bins: int


def tensor_budget(tensor_count: int) -> TensorBudget:
    """The budget where all kinds together have `tensor_count` tensors."""
    room = _STATISTICS_BYTES // max(tensor_count, 1)
    # A sample takes four bytes for each statistic, and one for its state.
    most = max(map(len, STATISTICS.values()))
    statistics = min(max((room // _HEATMAP_SAMPLES - 1) // 4, 1), most)
    samples = min(max(room // (4 * statistics + 1), 4), _MAX_SAMPLES)
    room = _HISTOGRAMS_BYTES // max(tensor_count, 1)
    bins = 64 if room // (64 + ROW_BYTES) >= _MAX_HISTOGRAM_SAMPLES // 2 else 32
    return TensorBudget(
        samples, statistics, min(room // (bins + ROW_BYTES), _MAX_HISTOGRAM_SAMPLES), bins
    )


class ThinnedSamples(Generic[Part]):
    """What was recorded at a limited number of steps: some `pinned`, the rest evenly spaced."""

    def __init__(self, pinned: Sequence[int]) -> None:
        self.by_step: dict[int, list[Part]] = {}
        self._pinned = pinned

    def add(self, step: int, part: Part, limit: int) -> None:
        self.by_step.setdefault(step, []).append(part)
        while len(self.by_step) > max(limit, 4):
            steps = np.array(list(self.by_step))
            holes = (steps[2:] - steps[:-2]).astype(float)
            holes[len(holes) - min(limit // 4, _SPARED) :] = np.inf
            if kept := pinned_among(self.by_step, limit, self._pinned):
                holes[np.isin(steps[1:-1], kept)] = np.inf
            del self.by_step[int(steps[1 + holes.argmin()])]

    def at_most(self, limit: int) -> dict[int, list[Part]]:
        steps = np.array(list(self.by_step), np.int64)
        kept = steps[spread_evenly(steps, limit, self._pinned)]
        return {step: self.by_step[step] for step in kept.tolist()}


class KindHistory:
    """One kind's tensors: a thinned past, and the latest of each in full."""

    def __init__(self, kind: Kind, pinned: Sequence[int]) -> None:
        self.kind = kind
        self.numbers: dict[str, int] = {}
        self.statistics: ThinnedSamples[tuple[Ints, Floats]] = ThinnedSamples(pinned)
        self.histograms: ThinnedSamples[WireHistograms] = ThinnedSamples(pinned)
        self.latest_steps: Ints = np.empty(0, np.int64)
        self.latest_values: Floats = np.empty((0, len(STATISTICS[kind])))
        self._histogram_steps: Ints = np.empty(0, np.int64)
        self._ranges: Floats = np.empty((0, 2))
        self._widths: Ints = np.empty(0, np.int64)
        self._counts: Ints = np.empty((0, 0), np.int64)
        self._last_names: tuple[str, ...] = ()
        self._last_rows: Ints = np.empty(0, np.int64)

    def rows(self, names: tuple[str, ...]) -> Ints:
        """Each name's number; new names get the next ones."""
        if names != self._last_names:
            numbers = [self.numbers.setdefault(name, len(self.numbers)) for name in names]
            self._last_names, self._last_rows = names, np.array(numbers, np.int64)
        return self._last_rows

    def add(self, record: TensorStats, allowed: TensorBudget) -> None:
        rows, bins = self.rows(record.names), record.counts.shape[1]
        self._make_room(bins)
        self.statistics.add(record.step, (rows, record.values), allowed.samples)
        self.latest_steps[rows] = record.step
        self.latest_values[rows] = record.values
        if not bins:
            return
        lows, highs = record.column("min"), record.column("max")
        self._histogram_steps[rows] = record.step
        self._ranges[rows, 0], self._ranges[rows, 1] = lows, highs
        self._widths[rows] = bins
        self._counts[rows, :bins] = record.counts
        if allowed.histogram_samples > 1:
            steps = np.full(len(rows), record.step)
            compact = quantise(
                exact_histograms(rows, steps, lows, highs, record.counts), allowed.bins
            )
            self.histograms.add(record.step, compact, allowed.histogram_samples)

    def latest_histograms(self) -> list[WireHistograms]:
        """Every tensor's latest histogram, exact, in one part for each number of bins."""
        parts = []
        for bins in sorted(set(self._widths.tolist()) - {0}):
            rows = np.flatnonzero(self._widths == bins)
            lows, highs = self._ranges[rows].T
            steps = self._histogram_steps[rows]
            parts.append(exact_histograms(rows, steps, lows, highs, self._counts[rows, :bins]))
        return parts

    def latest_sample(self, name: str) -> tuple[int, Floats, Ints] | None:
        row = self.numbers.get(name)
        if row is None or not (bins := int(self._widths[row])):
            return None
        edges = histogram_edges(self._ranges[row, :1], self._ranges[row, 1:], bins)[0]
        return int(self._histogram_steps[row]), edges, self._counts[row, :bins].copy()

    def _make_room(self, bins: int) -> None:
        new_rows = len(self.numbers) - len(self.latest_steps)
        new_bins = max(bins - self._counts.shape[1], 0)
        if not new_rows and not new_bins:
            return

        def longer(array: wire.Array, columns: int = 0) -> wire.Array:
            return np.pad(array, [(0, new_rows), (0, columns)][: array.ndim])

        self.latest_steps = longer(self.latest_steps)
        self.latest_values = longer(self.latest_values)
        self._histogram_steps = longer(self._histogram_steps)
        self._ranges = longer(self._ranges)
        self._widths = longer(self._widths)
        self._counts = longer(self._counts, new_bins)


class TensorHistory:
    """All kinds, which share one budget."""

    def __init__(self) -> None:
        self.kinds: dict[Kind, KindHistory] = {}
        self.revision = 0
        # Steps whose samples outlast the others, the most important first. The kinds read it.
        self._pinned: list[int] = []
        self._urgent = 0
        self._non_finite: set[Kind] = set()

    @property
    def tensor_count(self) -> int:
        return sum(len(history.numbers) for history in self.kinds.values())

    def pin(self, step: int, *, urgent: bool) -> None:
        """Keep any sample of `step`, since a finding or an incident leads to it."""
        if step in self._pinned[: self._urgent if urgent else None]:
            return
        if step in self._pinned:
            self._pinned.remove(step)
        self._pinned.insert(self._urgent if urgent else len(self._pinned), step)
        self._urgent = min(self._urgent + urgent, _MAX_PINNED)
        del self._pinned[_MAX_PINNED:]

    def add(self, record: TensorStats) -> None:
        if not record.names:
            return
        if record.kind not in self.kinds:
            self.kinds[record.kind] = KindHistory(record.kind, self._pinned)
        if record.kind not in self._non_finite and (record.column("non_finite") > 0).any():
            self._non_finite.add(record.kind)
            self.pin(record.step, urgent=True)
        history = self.kinds[record.kind]
        history.rows(record.names)
        history.add(record, tensor_budget(self.tensor_count))
        self.revision += 1
