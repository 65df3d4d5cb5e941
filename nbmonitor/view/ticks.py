"""Ticks for bqplot's axes. Its own may repeat a label, split a count, or run into each other."""

import math
from typing import NamedTuple

import numpy as np

from nbmonitor.records import Floats
from nbmonitor.view.curves import digits_apart

# bqplot aims at this many ticks. Across the narrowest figure, so many characters fit.
_OWN_TICKS, _CHARACTERS_ACROSS = 10, 36
_MOST_GAPS = 5
# Numbers of up to this many digits are written out, as are those with as many leading zeros.
_PLAIN_DIGITS = 7


class Ticks(NamedTuple):
    """`values` is None where bqplot's own will do, which also follow a zoom."""

    values: Floats | None
    format: str
    # Of the longest label, about.
    length: int


def of_counts(low: float, high: float, *, across: bool = False) -> Ticks:
    """For steps and counts, which are whole. Labels stand side by side on an axis `across`."""
    size, digits = max(abs(low), abs(high)), digits_apart(low, high)
    abridged = size >= 10_000 and low < high and digits <= 4
    form, length = ("~s", digits + 1) if abridged else (",d", len(f"{size:,.0f}"))
    suffice = high - low >= _OWN_TICKS and not (across and length > 3)
    return Ticks(None if suffice else _round_values(low, high, length, least=1), form, length)


def of_values(low: float, high: float, *, across: bool = False) -> Ticks:
    """For any numbers. Ticks are round, so a format with digits to spare writes each in full."""
    size, digits = max(abs(low), abs(high)), digits_apart(low, high) - 1
    power = min(max(math.floor(math.log10(size or 1)), 1 - _PLAIN_DIGITS), _PLAIN_DIGITS)
    length = max(digits - min(power, 0), power) + 1 + int(low < 0)
    form = f".{max(digits + 1, _PLAIN_DIGITS)}~g"
    return Ticks(_round_values(low, high, length) if across else None, form, length)


def _round_values(low: float, high: float, length: int, least: float = 0) -> Floats:
    """As many in the range as there is room for, and `least` or more apart."""
    gaps = min(max(_CHARACTERS_ACROSS // (length + 1), 2), _MOST_GAPS)
    least = max(high / gaps - low / gaps, least)
    if least <= 0:
        return np.array([low])
    power = 10 ** np.floor(np.log10(least))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)
    return np.asarray(np.arange(np.ceil(low / gap), np.floor(high / gap) + 1) * gap)
