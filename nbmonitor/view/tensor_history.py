"""Tensor statistics and histograms of a run, in bounded memory."""

from collections.abc import Iterable, Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from nbmonitor.records import Floats, Ints, TensorStats, histogram_edges
from nbmonitor.schema import STATISTICS, Kind
from nbmonitor.view import wire
from nbmonitor.view.histograms import (
    EXACT_ROW_BYTES,
    ROW_BYTES,
    WireHistograms,
    exact_histograms,
    quantise,
)
from nbmonitor.view.thinning import pinned_among, spread_evenly

# The history's frame is shared between the two, by the number of tensors of all kinds.
_STATISTICS_BYTES = 650_000
_HISTOGRAMS_BYTES = 600_000
# Each sample is a read when a run is opened, so their number is bounded where their size is not.
_MAX_SAMPLES = 256
# Counts are rounded only where fewer exact histograms than this would fit.
_MAX_ROUNDED_SAMPLES = 32
# A big model gives up statistics before its heatmap gets fewer columns than this.
_HEATMAP_SAMPLES = 48
_MAX_PINNED = 32
# So many of the latest samples stay, since an incident is told a little after its step.
_SPARED = 3

Part = TypeVar("Part")
Sampled = Literal["statistics", "histograms"]


class TensorBudget(NamedTuple):
    """How much of each tensor's past fits."""

    samples: int
    statistics: int
    # Up to so many samples, the statistics keep all their digits.
    exact_samples: int
    # Of rounded histograms, and the bins of each.
    histogram_samples: int
    bins: int
    histogram_bytes: int

    def exact_histograms(self, count_bytes: int) -> int:
        """How many fit, if the counts of one take `count_bytes`."""
        return min(self.histogram_bytes // (count_bytes + EXACT_ROW_BYTES), _MAX_SAMPLES)

    def histograms(self, count_bytes: int) -> int:
        """How many are kept, exact or not."""
        return max(self.exact_histograms(count_bytes), self.histogram_samples)


def tensor_budget(tensor_count: int) -> TensorBudget:
    """The budget where all kinds together have `tensor_count` tensors."""
    room = _STATISTICS_BYTES // max(tensor_count, 1)
    # A sample takes four bytes for each statistic, and one for its state.
    most = max(map(len, STATISTICS.values()))
    statistics = min(max((room // _HEATMAP_SAMPLES - 1) // 4, 1), most)
    samples = min(max(room // (4 * statistics + 1), 4), _MAX_SAMPLES)
    exact_samples = room // (8 * statistics + 1)
    room = _HISTOGRAMS_BYTES // max(tensor_count, 1)
    bins = 64 if room // (64 + ROW_BYTES) >= _MAX_ROUNDED_SAMPLES // 2 else 32
    rounded = min(room // (bins + ROW_BYTES), _MAX_ROUNDED_SAMPLES)
    return TensorBudget(samples, statistics, exact_samples, rounded, bins, room)


class ThinnedSamples(Generic[Part]):
    """What was recorded at a limited number of steps: some `pinned`, the rest evenly spaced."""

    def __init__(self, pinned: Sequence[int]) -> None:
        self.by_step: dict[int, list[Part]] = {}
        self.has_dropped = False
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
            self.has_dropped = True

    def lacks_some(self, limit: int) -> bool:
        """Whether `at_most` leaves out any step that was recorded."""
        return self.has_dropped or len(self.by_step) > limit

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
        self._count_bytes = 0
        self._is_rounded = False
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
        counts = record.counts if self._is_rounded else wire.whole(record.counts)
        if not self._is_rounded:
            self._count_bytes = max(self._count_bytes, counts[0].nbytes)
        if allowed.histogram_samples > 1:
            part = exact_histograms(rows, np.full(len(rows), record.step), lows, highs, counts)
            part = quantise(part, allowed.bins) if self._is_rounded else part
            self.histograms.add(record.step, part, allowed.histograms(self._count_bytes))
            self._round_if_needed(allowed)
        else:
            self.histograms.has_dropped = True

    def past_histograms(self, allowed: TensorBudget) -> tuple[list[WireHistograms], bool]:
        """Those that fit, and whether any are left out."""
        # Other kinds may have taken some of the room since the last sample.
        self._round_if_needed(allowed)
        limit = allowed.histograms(self._count_bytes)
        kept = self.histograms.at_most(limit).values()
        return [part for parts in kept for part in parts], self.histograms.lacks_some(limit)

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

    def _round_if_needed(self, allowed: TensorBudget) -> None:
        held = min(len(self.histograms.by_step), allowed.histogram_samples)
        if not self._is_rounded and held > allowed.exact_histograms(self._count_bytes):
            self._is_rounded = True
            for parts in self.histograms.by_step.values():
                parts[:] = [quantise(part, allowed.bins) for part in parts]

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

    def note_skipped(self, skipped: Iterable[tuple[Kind, Sampled]]) -> None:
        """The run has more of these than were added."""
        for kind, what in skipped:
            if history := self.kinds.get(kind):
                samples = history.statistics if what == "statistics" else history.histograms
                samples.has_dropped = True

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
