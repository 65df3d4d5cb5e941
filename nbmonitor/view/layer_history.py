"""Every parameter's gradient norm at every step, in bounded memory."""

import numpy as np
from numpy.typing import NDArray

from nbmonitor.records import UNMEASURED, Ints, LayerNorms
from nbmonitor.view.incident_log import REACH, IncidentLog
from nbmonitor.view.layer_columns import NO_COLUMNS, Columns, join, pack_columns, thin

# At two bytes each, a frame of the whole run takes about 400 kB.
CELLS = 200_000
_MAX_COLUMNS, _MIN_COLUMNS = 2_000, 12
# A run keeps a column for every step while its cells fit, up to what a redraw has time for.
_MAX_WHOLE_COLUMNS = 10_000
# At most these shares of the columns go to the steps around incidents, and to changes of state.
_INCIDENT_SHARE, _CHANGE_SHARE = 0.35, 0.25
_MAX_CHANGES = 256
# Folding takes time in proportion to all columns, so it is done seldom. It spares the latest
# blocks, which a feed may not have sent, and of whose steps an incident may yet be told.
_FOLD_BLOCKS, _SPARED_BLOCKS = 200, 8


class StateChanges:
    """The steps at which a parameter begins or ceases to be frozen, not finite, and so on."""

    def __init__(self) -> None:
        self._states = np.empty(0, np.float32)
        self._since: Ints = np.empty(0, np.int64)
        # Of the longest stretch that begins or ends at each step.
        self._steps: Ints = np.empty(0, np.int64)
        self._lengths: Ints = np.empty(0, np.int64)

    def add(self, steps: Ints, values: NDArray[np.float32]) -> None:
        states = np.where(values < np.inf, np.minimum(values, 0), 1)
        if new := values.shape[1] - len(self._states):
            self._states = np.append(self._states, np.full(new, UNMEASURED, np.float32))
            self._since = np.append(self._since, np.full(new, steps[0]))
        before, self._states = self._states, states[-1].copy()
        if (states == before).all():
            return
        changed = states != np.vstack([before, states[:-1]])
        rows = np.flatnonzero(changed.any(axis=1))
        changed, ends = changed[rows], steps[rows]
        began = np.maximum.accumulate(np.vstack([self._since, changed * ends[:, None]]))
        lengths = (ends[:, None] - began[:-1]) * changed
        longest = lengths.argmax(axis=1)
        at = np.arange(len(rows)), longest
        self._since = began[-1].copy()
        self._steps, self._lengths = self._longest([began[at], ends], [lengths[at]] * 2)

    def ranked(self, now: int) -> Ints:
        """The edges of the longest stretches first, so that a flicker crowds out no lasting one."""
        if len(self._steps) < 2:
            # Only the first step: nothing has changed since.
            return self._steps[:0]
        return self._longest([self._since], [now + 1 - self._since])[0]

    def _longest(self, steps: list[Ints], lengths: list[Ints]) -> tuple[Ints, Ints]:
        at, length = (
            np.concatenate([self._steps, *steps]),
            np.concatenate([self._lengths, *lengths]),
        )
        order = np.argsort(-length, kind="stable")
        kept = order[np.sort(np.unique(at[order], return_index=True)[1])[:_MAX_CHANGES]]
        return at[kept], length[kept]


class LayerHistory:
    """Takes norms in blocks, and gives all of them thinned, or the blocks after a step."""

    def __init__(self, incidents: IncidentLog, cells: int = CELLS) -> None:
        self.numbers: dict[str, int] = {}
        self.last_step = -1
        self._incidents, self._cells = incidents, cells
        self._changes = StateChanges()
        self._folded = NO_COLUMNS
        self._blocks: list[Columns] = []
        self._block_cells = 0
        self._names: tuple[str, ...] = ()
        # Each of those names' number, unless they are all the names in order.
        self._places: Ints | None = None

    def add(self, record: LayerNorms) -> None:
        start = int(record.steps.searchsorted(self.last_step, "right"))
        if not record.values[start:].size:
            return
        steps, values = record.steps[start:], self._by_number(record.names, record.values[start:])
        self._changes.add(steps, values)
        self.last_step = int(steps[-1])
        block = Columns(steps, steps, values)
        if values.size > self._cells:
            block = self.thin(block, self._cells)
        self._blocks.append(block)
        self._block_cells += block.values.size
        if len(self._blocks) > _FOLD_BLOCKS or self._block_cells > 2 * self._cells:
            self._fold()

    def after(self, step: int) -> list[Columns] | None:
        """The blocks that followed `step`, or None if some have been folded."""
        if self._folded.size and self._folded.lasts[-1] > step:
            return None
        start = len(self._blocks)
        while start and self._blocks[start - 1].firsts[0] > step:
            start -= 1
        return self._blocks[start:]

    def pack(self) -> bytes:
        """The frame of the whole run."""
        self._fold()
        columns = self.thin(join([self._folded, *self._blocks]), self._cells)
        return pack_columns(columns, list(self.numbers), self._cells)

    def thin(self, columns: Columns, cells: int) -> Columns:
        """As many columns as fit, with edges around incidents and where a state changes."""
        fitting = max(cells // max(len(self.numbers), 1), _MIN_COLUMNS)
        is_whole = np.array_equal(columns.firsts, columns.lasts)
        if is_whole and columns.size <= min(fitting, _MAX_WHOLE_COLUMNS):
            return columns
        limit = min(fitting, _MAX_COLUMNS)

        def beginning_at(steps: Ints, share: float) -> Ints:
            if not len(steps):
                return steps
            positions = columns.firsts.searchsorted(steps).clip(1, columns.size - 1)
            found = (columns.lasts[positions - 1] < steps) & (steps <= columns.firsts[positions])
            return np.asarray(positions[found][: int(share * limit)])

        near = beginning_at(self._incidents.edges, _INCIDENT_SHARE)
        changes = beginning_at(self._changes.ranked(self.last_step), _CHANGE_SHARE)
        return thin(columns, limit, np.concatenate([near, changes]))

    def _by_number(
        self, names: tuple[str, ...], values: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        if names != self._names:
            places = [self.numbers.setdefault(name, len(self.numbers)) for name in names]
            in_order = places == list(range(len(self.numbers)))
            self._names, self._places = names, None if in_order else np.array(places)
        if self._places is None:
            return values
        placed = np.full((len(values), len(self.numbers)), UNMEASURED, np.float32)
        placed[:, self._places] = values
        return placed

    def _fold(self) -> None:
        older = self._blocks[:-_SPARED_BLOCKS]
        if count := sum(int(block.lasts[-1]) < self.last_step - REACH for block in older):
            self._folded = self.thin(join([self._folded, *self._blocks[:count]]), self._cells)
            del self._blocks[:count]
        # What is spared does not count towards the next fold.
        self._block_cells = 0
