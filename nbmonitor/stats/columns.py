"""The columns of the row that a tensor is reduced to.

From COUNT on they add up over parts that share LOW and HIGH. SPREAD and SPREAD_SQUARED sum each
value's distance, in bin widths, from a point in the range, so they neither overflow nor underflow.
That point is LOW wherever parts are added or zeros left out. The histogram begins at SLOTS, and has
an extra slot for HIGH itself.
"""

LOW, HIGH, UNIT, COUNT, ZEROS_LEFT_OUT = range(5)
NON_FINITE, SPREAD, SPREAD_SQUARED, SUM, SUM_ABS, NON_ZERO, SLOTS = range(5, 12)


def row_length(bins: int) -> int:
    """The number of columns. Without bins there is no histogram, and no extra slot."""
    return SLOTS + (bins + 1 if bins else 0)
