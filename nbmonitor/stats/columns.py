"""The row that a kernel reduces a tensor to, and how the rows of a tensor's parts are merged.

LOW, HIGH, MEAN, MEAN_ABS and STD are those of the finite values. The histogram's counts begin at
BINS; a kernel leaves them at zero for a constant. kernel.c has the same columns.
"""

import numpy as np

from nbmonitor.records import Floats, Ints

LOW, HIGH, FINITE, NON_FINITE, NON_ZERO, MEAN, MEAN_ABS, STD, BINS = range(9)


def empty_rows(count: int, bins: int) -> Floats:
    """Those of tensors without values."""
    rows = np.zeros((count, BINS + bins))
    rows[:, LOW], rows[:, HIGH] = np.inf, -np.inf
    return rows


@np.errstate(all="ignore")
def merged(parts: Floats, starts: Ints) -> Floats:
    """A row for each stretch of `parts` from one of `starts` on. Their bins must be the same."""
    lengths = np.diff(starts, append=len(parts))
    rows: Floats = np.add.reduceat(parts, starts)
    rows[:, LOW] = np.minimum.reduceat(parts[:, LOW], starts)
    rows[:, HIGH] = np.maximum.reduceat(parts[:, HIGH], starts)
    # In units of a power of two near the largest value, so that no square overflows or vanishes.
    peak = np.maximum(np.maximum(-rows[:, LOW], rows[:, HIGH]), np.finfo(float).tiny)
    unit = np.ldexp(1.0, np.frexp(peak)[1] - 1)
    weights = parts[:, FINITE] / np.maximum(rows[:, FINITE], 1).repeat(lengths)
    mean, mean_abs, std = np.nan_to_num(parts[:, MEAN:BINS].T / unit.repeat(lengths))

    def average(values: Floats) -> Floats:
        return np.add.reduceat(weights * values, starts)

    rows[:, MEAN], rows[:, MEAN_ABS] = (centre := average(mean)) * unit, average(mean_abs) * unit
    rows[:, STD] = np.sqrt(average(std**2 + (mean - centre.repeat(lengths)) ** 2)) * unit
    return rows
