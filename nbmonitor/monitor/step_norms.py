"""A step's gradient norms: from what was read around its updates, to its row and its points."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbmonitor.records import UNMEASURED, Floats, Ints
from nbmonitor.schema import CLIPPED, UNCLIPPED_NORM
from nbmonitor.session.rows import NormsRow
from nbmonitor.stats.norms import GradientNorms, total
from nbmonitor.torch_utils.scalars import Value

Places = Ints | slice
ALL = slice(None)


class Columns(NamedTuple):
    """The parameters that are recorded: their names, and their places among those that are read."""

    names: tuple[str, ...]
    places: Places


class Clipping(NamedTuple):
    """By norm, with the `norm` that it found, unless that is sharded. Or by value."""

    norm: Value | None = None
    limit: float | None = None
    after: GradientNorms | None = None


class Update(NamedTuple):
    """What was read of the gradients that an optimizer applies, to the parameters at `places`.

    `scale` is a GradScaler's. It may have been divided out by the time of `before_clipping`.
    `changed` are there if the loop has changed them by hand, which is clipping if they shrank.
    """

    series: str
    places: Places
    after_backward: GradientNorms | None
    before_clipping: GradientNorms | None
    clippings: list[Clipping]
    scale: Value | None
    changed: GradientNorms | None

    def unclipped(self) -> GradientNorms:
        """As the loop has made them."""
        norms, changed = self.before_clipping or self.after_backward, self.changed
        assert norms is not None
        has_grown = changed and math.isfinite(norms.total) and not changed.total <= norms.total
        return changed if changed and has_grown else norms

    def unscaled(self) -> tuple[Floats, float]:
        """All the norms, and what they have been divided by."""
        scaled, norms = self.after_backward, self.unclipped()
        if self.scale is None or scaled is None:
            return norms.values, 1.0
        values, scale = norms.values, float(self.scale)
        if not math.isclose(total(values[self.places]), total(scaled.values[self.places])):
            return values, 1.0
        return np.where(values > 0, values / scale, values), scale


class ArrivedNorms(NamedTuple):
    """A step's, in plain numbers. A total is what clipping found, or is over some places."""

    columns: Columns
    row: Floats
    totals: dict[str, float | Places]
    # Where clipping's own norm is not known, it is taken to be the total, and held against `limit`.
    is_clipped: bool | None
    limit: float | None
    is_scaled: bool

    def result(self) -> tuple[Floats, dict[str, float]] | None:
        """The recorded parameters' norms and the points. None if a GradScaler skips the step."""
        row = self.row
        if self.is_scaled and not np.isfinite(row).all():
            return None
        points = {
            name: each if isinstance(each, float) else total(row[each])
            for name, each in self.totals.items()
        }
        if self.is_clipped is not None and not any(map(math.isnan, points.values())):
            is_over = self.limit is not None and max(points.values()) > self.limit
            points[CLIPPED] = float(self.is_clipped or is_over)
        return row[self.columns.places], points


class StepNorms:
    """Nothing is looked at before `arrived`. The overall total is over the places `whole`."""

    def __init__(self, step: int, columns: Columns, has_clipped: bool) -> None:
        self.step, self.columns, self.has_clipped = step, columns, has_clipped
        self.updates: list[Update] = []
        self.whole: Places | None = None

    @property
    def is_on_host(self) -> bool:
        """Whether they can be read at once."""
        last = self.updates[-1]
        return (last.before_clipping or last.after_backward).is_on_host  # type: ignore[union-attr]

    def row(self) -> NormsRow:
        """For the record queue."""
        return NormsRow(self.step, self.columns.names, lambda: self.result)

    @functools.cached_property
    def result(self) -> tuple[Floats, dict[str, float]] | None:
        """That of `arrived`."""
        return self.arrived().result()

    @property
    def total(self) -> float | None:
        """`UNCLIPPED_NORM`. In the usual loop, it takes none of the work of `result`."""
        series, places, _, _, clippings, scale, _ = update = self.updates[0]
        if series == UNCLIPPED_NORM and scale is None:
            if len(clippings) == 1 and clippings[0].norm is not None:
                return float(clippings[0].norm)
            if places is ALL:
                return update.unclipped().total
        return self.result[1].get(UNCLIPPED_NORM) if self.result else None

    def arrived(self) -> ArrivedNorms:
        """Call once all that was sent has."""
        totals: dict[str, float | Places] = {}
        is_clipped, limit, row = False, None, None
        for update in self.updates:
            values, scale = update.unscaled()
            if len(self.updates) == 1 and update.series == UNCLIPPED_NORM:
                row = values
            else:
                row = np.where(values < 0, values, UNMEASURED) if row is None else row
                row[update.places] = values[update.places]
            totals[update.series] = update.places
            for norm, its_limit, after in update.clippings:
                if after is not None:
                    is_clipped |= after.total < total(values) * scale
                elif norm is None:
                    limit = its_limit
                else:
                    is_clipped |= its_limit is not None and float(norm) > its_limit
                    if len(update.clippings) == 1 and update.series == UNCLIPPED_NORM:
                        totals[update.series] = float(norm) / scale
        assert row is not None
        if self.whole is not None:
            totals.setdefault(UNCLIPPED_NORM, self.whole)
        is_scaled = any(update.scale is not None for update in self.updates)
        flag = is_clipped if self.has_clipped else None
        return ArrivedNorms(self.columns, row, totals, flag, limit, is_scaled)


def over_shards(step: int, parts: Sequence[ArrivedNorms]) -> NormsRow:
    """The row of a step in which each rank has read its own part of every gradient."""
    rows = np.array([part.row for part in parts])
    with np.errstate(all="ignore"):
        row = np.where(rows[0] < 0, rows[0], np.hypot.reduce(rows.clip(min=0)))
    is_clipped = parts[0].is_clipped is not None and any(part.is_clipped for part in parts)
    merged = parts[0]._replace(row=row, is_clipped=is_clipped or parts[0].is_clipped)
    return NormsRow(step, merged.columns.names, merged.result)
