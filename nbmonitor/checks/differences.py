"""Difference quotients of the loss, along single elements or random directions."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbmonitor.checks.report import ElementComparison
from nbmonitor.checks.sandbox import Sandbox
from nbmonitor.checks.verdict import Judge, Quotient, Verdict

DIRECTIONS_PER_TENSOR = 3

# Sums on a GPU are taken in varying order, which changes their last digits.
_REPEAT_TOLERANCE = 1e-12
# So small that only rounding is left in the third differences of the loss.
_NOISE_STEP = 1e-9
_NOISE_POINTS = 8
_MAX_NON_FINITE_LISTED = 10


class Target(NamedTuple):
    """A tensor to check. Complex numbers are pairs of reals; the vectors are flat, on the CPU."""

    name: str
    shape: torch.Size
    device: torch.device
    gradient: Tensor
    positions: Tensor
    reached: bool


class Differences:
    """Compares the gradients of a sandbox's loss with its difference quotients."""

    def __init__(
        self,
        sandbox: Sandbox,
        targets: Mapping[str, Target],
        *,
        eps: float,
        max_rel_error: float,
        min_abs_error: float,
    ) -> None:
        self._sandbox = sandbox
        # Tracked as in the backward pass: the loss may itself differentiate them.
        self._tracked = dict.fromkeys(targets, True)
        self._eps = eps
        self._random = torch.Generator().manual_seed(0x6E626D)
        self._loss = self._repeatable_loss()
        self._judge = Judge(max_rel_error, min_abs_error, self._noise(targets))

    def elements(self, target: Target) -> Iterator[ElementComparison]:
        """One comparison for each selected element."""
        for position in target.positions.tolist():
            yield self._element(target, position)

    def directions(self, target: Target) -> Iterator[ElementComparison]:
        """Comparisons along random directions, up to the first that fails."""
        non_finite = target.positions[~target.gradient[target.positions].isfinite()]
        if len(non_finite):
            yield from self.elements(target._replace(positions=non_finite[:_MAX_NON_FINITE_LISTED]))
            return
        for _ in range(DIRECTIONS_PER_TENSOR):
            weights = self._weights(len(target.positions))
            analytic = _along(target, weights)
            verdict = self._decide(target, weights, analytic, dodge_kinks=True)
            yield _comparison(target, None, analytic, verdict)
            if verdict.outcome == "failed":
                return

    def locate(self, target: Target) -> ElementComparison:
        """The element found by halving a tensor again and again, keeping the worse half."""
        weights = self._weights(len(target.positions))
        error = self._error(target, weights)
        while len(weights) > 1:
            middle = len(weights) // 2
            left = target._replace(positions=target.positions[:middle])
            left_error = self._error(left, weights[:middle])
            if not math.isfinite(left_error) or abs(left_error) >= abs(error - left_error):
                target, weights, error = left, weights[:middle], left_error
            else:
                target = target._replace(positions=target.positions[middle:])
                weights, error = weights[middle:], error - left_error
        return self._element(target, int(target.positions[0]))

    def _element(self, target: Target, position: int) -> ElementComparison:
        single = target._replace(positions=torch.tensor([position], device="cpu"))
        analytic = target.gradient[position].item()
        weight = target.gradient.new_ones(1)
        verdict = self._decide(single, weight, analytic, dodge_kinks=False)
        index = tuple(map(int, np.unravel_index(position, target.shape)))
        return _comparison(target, index, analytic, verdict)

    def _decide(
        self, target: Target, weights: Tensor, analytic: float, *, dodge_kinks: bool
    ) -> Verdict:
        return self._judge.decide(
            analytic,
            lambda multiple: self._quotient(target, weights, multiple),
            dodge_kinks=dodge_kinks,
        )

    def _error(self, target: Target, weights: Tensor) -> float:
        quotient = self._quotient(target, weights, 1.0)
        return 0.0 if quotient is None else _along(target, weights) - quotient.central

    def _quotient(self, target: Target, weights: Tensor, multiple: float) -> Quotient | None:
        # The step's length is about eps in all, however many elements move.
        step = multiple * self._eps / math.sqrt(len(weights))
        shift = _spread(target, weights * step)
        above, below = (self._nearby_loss({target.name: move}) for move in (shift, -shift))
        if above is None or below is None:
            return None
        gap = ((above - self._loss) - (self._loss - below)) / step
        return Quotient(step, (above - below) / (2 * step), gap, max(abs(above), abs(below)))

    def _weights(self, count: int) -> Tensor:
        """Random signs and sizes from 1 to 2: no element's error is shrunk, and none cancel."""
        draws = torch.rand(count, generator=self._random, dtype=torch.float64, device="cpu") * 2 - 1
        return draws + torch.ones_like(draws).copysign(draws)

    def _loss_at(self, shifts: Mapping[str, Tensor]) -> float:
        with self._sandbox.evaluate(self._tracked, shifts) as evaluation:
            return evaluation.loss.item()

    def _nearby_loss(self, shifts: Mapping[str, Tensor]) -> float | None:
        """None where an input left its domain, as a target of 1 does in binary cross-entropy."""
        try:
            return self._loss_at(shifts)
        except (RuntimeError, ValueError):
            if self._sandbox.inputs.keys().isdisjoint(shifts):
                raise
        self._loss_at({})  # Raises if the shift was not to blame.
        return None

    def _repeatable_loss(self) -> float:
        first, *others = (self._loss_at({}) for _ in range(3))
        for other in others:
            if not np.isclose(first, other, rtol=_REPEAT_TOLERANCE, atol=0, equal_nan=True):
                raise ValueError(
                    f"The loss does not repeat: the same parameters and inputs gave {first!r}, "
                    f"then {other!r}. The model's attributes and the global random generators "
                    "are reset for each evaluation, so look for other state in loss_fn: a batch "
                    "drawn from a loader, a counter, or a generator of its own."
                )
        return first

    def _noise(self, targets: Mapping[str, Target]) -> float:
        """The loss's rounding error. It is far above its last digit where large terms cancel."""
        parameters = [t for name, t in targets.items() if name not in self._sandbox.inputs]
        direction = {
            target.name: _spread(target, self._weights(len(target.positions)) * _NOISE_STEP)
            for target in parameters or targets.values()
        }
        # All on one side, since the point itself may be a kink.
        losses = [
            self._nearby_loss({name: shift * (point + 1) for name, shift in direction.items()})
            for point in range(_NOISE_POINTS)
        ]
        values = np.array(losses, dtype=np.float64)
        measured = np.median(np.abs(np.diff(values, 3))) if np.isfinite(values).all() else 0.0
        return max(float(measured), math.ulp(self._loss))


def _along(target: Target, weights: Tensor) -> float:
    return torch.dot(target.gradient[target.positions], weights).item()


def _spread(target: Target, values: Tensor) -> Tensor:
    """A tensor like the target, with `values` at its selected positions and zeros elsewhere."""
    flat = torch.zeros_like(target.gradient)
    flat[target.positions] = values
    return flat.view(target.shape).to(target.device)


def _comparison(
    target: Target, index: tuple[int, ...] | None, analytic: float, verdict: Verdict
) -> ElementComparison:
    reason = verdict.reason
    if verdict.outcome == "failed" and not reason and not target.reached:
        reason = "no gradient arrives: look for detach()"
    return ElementComparison(
        target.name, index, analytic, verdict.numerical, verdict.outcome, reason
    )
