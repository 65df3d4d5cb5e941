"""The scalar series of a run and its clock, in bounded memory."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from nbmonitor import schema
from nbmonitor.records import NO_EPOCH, Clock, Floats, Ints, Points
from nbmonitor.schema import VALIDATION, Schema, SeriesInfo
from nbmonitor.view.incident_log import REACH
from nbmonitor.view.thinning import EMPTY, MAX_POINTS, PointTable, merge, tabulate, thin

# A point takes up to 18 bytes, or 30 at own steps, so a frame of all series fits in one message.
TOTAL_POINTS = 48_000
# Folding batches into the table takes time in proportion to the table, so it is done seldom.
_FOLD_POINTS = 30_000
_FOLD_BATCHES = 200
# A view that falls further behind than this starts again from the table.
_RECENT_BATCHES = 64
# The clock and the system's series are smooth or secondary, and get fewer points.
_MINOR_SHARE = 0.25
# These keep their detail however many series the user logs.
MAIN_SERIES = (
    schema.TRAINING_LOSS,
    schema.loss_series(VALIDATION).name,
    schema.metric_series(VALIDATION, "accuracy").name,
)
_MAIN_SHARE = 100.0
# These keep every step around an incident. So they keep their latest too, as one may yet be told.
_INCIDENT_SERIES = (schema.TRAINING_LOSS, schema.UNCLIPPED_NORM)
_LATEST_STEPS = 4 * REACH
_MAX_OFFSETS = 100

# The clock travels as two series. Recorded names travel behind a slash, so none can collide.
_SECONDS, _EPOCH_STARTS = 0, 1


class SeriesHistory:
    """Takes points in batches, and gives all of them thinned, or the batches since a mark."""

    def __init__(self, budget: int = TOTAL_POINTS) -> None:
        self.numbers: dict[str, int] = {}
        self.wire_names = ["seconds", "epoch_starts"]
        self.schema: dict[str, SeriesInfo] = {}
        self.schema_revision = 0
        self.batch_count = 0
        # The clock's last step, and the highest of any series, whatever that counts.
        self.last_step = 0
        self.highest_step: int | None = None
        # From each of these steps on, the Unix time is the clock's seconds and so many more.
        self.clock_offsets: deque[tuple[int, float]] = deque(maxlen=_MAX_OFFSETS)
        self._budget = budget
        self._shares = [_MINOR_SHARE, _MINOR_SHARE]
        self._table = EMPTY
        self._unfolded: list[PointTable] = []
        self._unfolded_points = 0
        self._recent: deque[PointTable] = deque(maxlen=_RECENT_BATCHES)
        self._pauses: list[int] = []
        self._detailed: Ints = np.empty(0, np.int64)
        self._time: float | None = None
        self._seconds = 0.0
        self._epoch = NO_EPOCH

    def describe(self, described: Schema) -> None:
        """Take what some series are, which need have no points yet."""
        self.schema.update(described)
        self.schema_revision += 1
        for name in described.keys() & self.numbers.keys():
            self._shares[self.numbers[name]] = self._share(name)

    def info(self, name: str) -> SeriesInfo:
        return self.schema.get(name) or schema.other_series(name)

    def add(
        self, series: Mapping[str, Points], times: Mapping[str, Floats | None] | None = None
    ) -> None:
        """Take points at any steps. `times` is as in `Scalars`."""
        are_new = self.numbers.keys().isdisjoint(series)
        numbered = [(self._number(name), points) for name, points in series.items()]
        own = {self.numbers[name]: when for name, when in (times or {}).items()}
        batch = tabulate(numbered, own)
        if batch.size:
            highest, known = int(batch.steps.max()), self.highest_step
            self.highest_step = highest if known is None else max(highest, known)
        self._append(batch, may_replace=not are_new)

    def keep_around(self, incidents: Ints) -> None:
        """Do not thin the loss and the gradient norm near these steps."""
        self._detailed = (incidents[:, None] + np.arange(-REACH, REACH + 1)).ravel()

    def pause(self, step: int) -> None:
        """Training stood still after `step`. The time axis leaves the wait out."""
        if step >= self.last_step:
            self._pauses.append(step)

    def add_clock(self, clock: Clock) -> None:
        if not len(clock.steps):
            return
        before = clock.times[0] if self._time is None else self._time
        durations = np.maximum(clock.times - np.concatenate([[before], clock.times[:-1]]), 0)
        if self._pauses:
            resumed = np.searchsorted(clock.steps, self._pauses, side="right")
            durations[resumed[resumed < len(durations)]] = 0
            self._pauses = [step for step in self._pauses if step >= clock.steps[-1]]
        seconds = self._seconds + durations.cumsum()
        offsets = clock.times - seconds
        known = self.clock_offsets[-1][1] if self.clock_offsets else np.inf
        for at in np.flatnonzero(np.abs(np.diff(offsets, prepend=known)) > 0.01)[-_MAX_OFFSETS:]:
            self.clock_offsets.append((int(clock.steps[at]), float(offsets[at])))
        series = [(_SECONDS, Points(clock.steps, seconds.astype(np.float32).astype(np.float64)))]
        starts = (clock.epochs != np.concatenate([[self._epoch], clock.epochs[:-1]])) & (
            clock.epochs != NO_EPOCH
        )
        if starts.any():
            epochs = clock.epochs[starts].astype(np.float64)
            series.append((_EPOCH_STARTS, Points(clock.steps[starts], epochs)))
        self._time, self._seconds = float(clock.times[-1]), float(seconds[-1])
        self._epoch, self.last_step = int(clock.epochs[-1]), int(clock.steps[-1])
        self._append(tabulate(series))

    def table(self) -> PointTable:
        """Every series, thinned if they do not all fit."""
        if self._unfolded:
            merged = merge([self._table, *self._unfolded])
            self._table = thin(merged, self._budget, np.array(self._shares), self._pinned())
            self._unfolded, self._unfolded_points = [], 0
        return self._table

    def take(self) -> PointTable:
        """The points so far, which are then forgotten, for an owner that keeps them itself."""
        table = merge([self._table, *self._unfolded])
        self._table, self._unfolded, self._unfolded_points = EMPTY, [], 0
        self._recent.clear()
        return table

    def since(self, batch_count: int) -> list[PointTable] | None:
        """The batches that followed the first `batch_count`, or None if some are forgotten."""
        missed = self.batch_count - batch_count
        if missed > len(self._recent):
            return None
        return [self._recent[-back] for back in range(missed, 0, -1)]

    def points(self, name: str) -> Points:
        self._unfolded = [merge(self._unfolded)]
        parts = [table.only(self.numbers[name]) for table in (self._table, *self._unfolded)]
        table = thin(merge(parts), MAX_POINTS)
        return Points(table.steps, table.values)

    def _pinned(self) -> dict[int, Ints]:
        steps = np.append(self._detailed, self.last_step - np.arange(_LATEST_STEPS))
        return {self.numbers[name]: steps for name in _INCIDENT_SERIES if name in self.numbers}

    def _number(self, name: str) -> int:
        if name not in self.numbers:
            self.numbers[name] = len(self.wire_names)
            self.wire_names.append(f"/{name}")
            self._shares.append(self._share(name))
        return self.numbers[name]

    def _share(self, name: str) -> float:
        if name in MAIN_SERIES:
            return _MAIN_SHARE
        return _MINOR_SHARE if self.info(name).role == "system" else 1.0

    def _append(self, batch: PointTable, *, may_replace: bool = False) -> None:
        is_large = batch.size > _FOLD_POINTS
        thinned = thin(batch, self._budget, None, self._pinned()) if is_large else batch
        self.batch_count += 1
        self._recent.append(thinned)
        # A point that was thinned away could not replace the one that is kept at its step.
        batch = batch if may_replace else thinned
        self._unfolded.append(batch)
        self._unfolded_points += batch.size
        if self._unfolded_points > _FOLD_POINTS or len(self._unfolded) > _FOLD_BATCHES:
            self.table()
