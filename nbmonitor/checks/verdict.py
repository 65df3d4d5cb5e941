"""Whether a derivative from autograd agrees with difference quotients, if they can tell."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

Outcome = Literal["passed", "failed", "inconclusive"]

# Multiples of eps. Larger steps beat rounding; smaller ones beat curvature and nearby kinks.
_LADDER = (10.0, 1.0, 0.1, 0.01)
# How far a difference must exceed an estimate of its error to be believed.
_MARGIN = 10.0


class Quotient(NamedTuple):
    """Difference quotients at one step."""

    step: float
    central: float
    gap: float
    """The forward quotient minus the backward one."""
    loss_size: float


class Verdict(NamedTuple):
    """The outcome, the quotient that it rests on, and the reason if the numbers do not show it."""

    outcome: Outcome
    numerical: float
    reason: str = ""


Probe = Callable[[float], Quotient | None]
"""The quotients at a multiple of the usual step, or None if the loss refuses that point."""


def relative_error(analytic: float, numerical: float) -> float:
    """|a - n| / (|a| + |n|), and 0 when both are 0."""
    size = abs(analytic) + abs(numerical)
    return abs(analytic - numerical) / size if size else 0.0


@dataclass(frozen=True)
class Judge:
    """The tolerances, and the rounding `noise` of the loss."""

    max_rel_error: float
    min_abs_error: float
    noise: float

    def decide(self, analytic: float, probe: Probe, *, dodge_kinks: bool) -> Verdict:
        """Compare at the usual step, and on a mismatch find out which side is to blame.

        With `dodge_kinks`, agreement at a step too small to reach a kink is a pass.
        """
        probe = functools.cache(probe)
        usual = probe(1.0)
        if not math.isfinite(analytic):
            numerical = math.nan if usual is None else usual.central
            return Verdict("failed", numerical, "the gradient is not finite")
        if usual is None:
            return Verdict("inconclusive", math.nan, "the loss refuses nearby values")
        if not math.isfinite(usual.central):
            return Verdict("failed", usual.central, "the loss is not finite here or within eps")

        floor = self._floor(usual)
        if self._agrees(analytic, usual, floor):
            return Verdict("passed", usual.central)
        kink = Verdict("inconclusive", usual.central, "the loss has a kink or jump within eps")
        ladder = []
        for multiple in _LADDER:
            quotient = probe(multiple)
            if quotient is None or not math.isfinite(quotient.central):
                continue
            if self._agrees(analytic, quotient, floor):
                explained = _bend(usual, quotient) > abs(analytic - usual.central) / 2
                if multiple < 1 and explained and not dodge_kinks:
                    return kink
                return Verdict("passed", quotient.central)
            ladder.append(quotient)

        pairs = list(itertools.pairwise(ladder))
        if not pairs or self._sits_on_kink(*pairs[-1]):
            return kink
        best, finer = min(pairs, key=lambda pair: self._uncertainty(*pair))
        error, uncertainty = abs(analytic - best.central), self._uncertainty(best, finer)
        if error > _MARGIN * uncertainty:
            disturbed = abs(usual.central - best.central) > error / _MARGIN
            return Verdict("failed", best.central if disturbed else usual.central)
        if error < self.min_abs_error and _bend(best, finer) < error:
            # A lowered floor is there to expose faults, not to doubt a flat spot of the loss.
            return Verdict("passed", best.central)
        return Verdict("inconclusive", usual.central, "the quotients vary too much with eps")

    def _floor(self, quotient: Quotient) -> float:
        """`min_abs_error`, lowered with a small loss, but not into its rounding noise."""
        lowered = self.min_abs_error * quotient.loss_size
        return min(self.min_abs_error, max(lowered, _MARGIN * self.noise / quotient.step))

    def _agrees(self, analytic: float, quotient: Quotient, floor: float) -> bool:
        return (
            relative_error(analytic, quotient.central) <= self.max_rel_error
            or abs(analytic - quotient.central) < floor
        )

    def _uncertainty(self, coarse: Quotient, fine: Quotient) -> float:
        return abs(coarse.central - fine.central) + _bend(coarse, fine) + self.noise / fine.step

    def _sits_on_kink(self, coarse: Quotient, fine: Quotient) -> bool:
        """Whether the one-sided quotients stay apart however small the step.

        The size of that gap bounds nothing, since several kinks at one point partly cancel.
        """
        return abs(fine.gap) > max(abs(coarse.gap) / 2, _MARGIN**2 * self.noise / fine.step)


def _bend(coarse: Quotient, fine: Quotient) -> float:
    """The part of the gap that curvature, which is proportional to the step, does not explain."""
    return abs(coarse.gap - fine.gap * coarse.step / fine.step)
