"""Rules over the loss alone: it runs away, jumps, stops falling, or falls only in training."""

import math
from collections import deque

from nbmonitor.diagnosis.curves import LossLevel
from nbmonitor.diagnosis.rule import RUINED_RUN, Rule
from nbmonitor.diagnosis.run_state import RunState
from nbmonitor.incidents import Incident
from nbmonitor.records import Finding
from nbmonitor.schema import TRAINING_LOSS

_RUNAWAY = 1_000.0
_GROWTH = 10.0
# Losses near 0 change by large factors in healthy training.
_SUBSTANTIAL = 1.0
_RELAPSE_STEPS = 60

# The share of a spike's height that may be left.
_RECOVERED = 0.25
_RECOVERY_STEPS = 100

_PLATEAU_STEPS = 300
_PLATEAU_GAIN = 0.02

_WORSE_PASSES = 3
_WORSE_BY = 0.2


class Diverging(Rule):
    """The loss is far above its start, or has given up all that it had gained."""

    names = ("diverging",)
    explains = RUINED_RUN
    precedes_non_finite = True

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._relapsed: LossLevel | None = None

    def on_check(self) -> Finding | None:
        """Judge the latest level."""
        state, loss = self.state, self.state.loss
        if TRAINING_LOSS not in state.series or not loss.levels:
            return None
        level = loss.levels[-1]
        if self._has_run_away():
            first, last = loss.opening[0], loss.recent[-1]
            return self._finding(f"The loss has run away, from {first:.3g} to {last:.3g}")
        if state.adversarial or state.continued or not loss.ready or loss.lowest < 0:
            return None
        far_above = level.lower > max(_GROWTH * loss.start, _SUBSTANTIAL)
        if far_above and level.median >= max(loss.levels[-2].median, 2 * loss.levels[0].median):
            return self._finding(f"The loss has risen from {loss.start:.3g} to {level.median:.3g}")
        return self._relapse(level)

    def _has_run_away(self) -> bool:
        state, loss = self.state, self.state.loss
        limit = _RUNAWAY * max(abs(loss.opening[0]), _SUBSTANTIAL)
        if loss.levels[-1].most <= limit:
            return False
        latest = loss.recent[-3:].tolist()
        if state.is_ruined:
            return bool(latest[-1] > limit)
        # One huge point is a spike, and a loss that is coming back is not running away.
        if len(latest) < 3 or latest[-1] < 0.01 * loss.levels[-1].most:
            return False
        return bool(min(latest) > max(limit, _GROWTH * loss.opening[1]))

    def _relapse(self, level: LossLevel) -> Finding | None:
        loss = self.state.loss
        best = loss.best
        if best is None or best.upper > 0.5 * loss.start:
            return None
        if level.median < max(0.85 * loss.start, 3 * best.upper, 0.1):
            self._relapsed = None
            return None
        # After a change of task the loss is high too, but falls again.
        if self._relapsed is None or level.median < 0.8 * self._relapsed.median:
            self._relapsed = level
        if level.step - self._relapsed.step < _RELAPSE_STEPS:
            return None
        return self._finding(
            f"The loss had fallen from {loss.start:.3g} to {best.median:.3g}, and is back at "
            f"{level.median:.3g}"
        )

    def _finding(self, what: str) -> Finding:
        state, best = self.state, self.state.loss.best
        since = best.step if best and best.median < state.loss.start else state.loss.first_step
        return Finding(
            "diverging",
            "error",
            since,
            TRAINING_LOSS,
            f"{what} by step {state.step}{state.rates.phrase()}.",
            "Divide the learning rate by 10, add a warm-up or clip the gradients. If it rises at "
            "any rate, check the sign of the loss.",
        )


class LossSpike(Rule):
    """The first incident of this kind after which the loss comes back."""

    names = ("loss_spike",)

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._open: Incident | None = None

    def on_check(self) -> Finding | None:
        """Look for a new spike, or for the recovery from one."""
        state, spike = self.state, self._open
        if state.adversarial or not state.loss.levels:
            return None
        if spike is not None and (level := state.loss.levels[-1]).step > spike.step:
            value, usual = spike.evidence["value"], spike.evidence["usual"]
            if level.median <= usual + _RECOVERED * min(value - usual, 2 * abs(usual) or math.inf):
                return _spike_finding(spike)
            if level.step - spike.step > _RECOVERY_STEPS:
                self._open = None
        spikes = (each.incident for each in state.verdicts if each.incident.kind == "loss_spike")
        self._open = self._open or next(spikes, None)
        return None


def _spike_finding(spike: Incident) -> Finding:
    return Finding(
        "loss_spike",
        "note",
        spike.step,
        spike.subject,
        f"{spike.message} The loss recovered.",
        "Look at that batch for corrupt inputs or labels; step(metadata=...) identifies "
        "batches. If spikes recur, clip the gradients or lower the learning rate.",
    )


class Plateau(Rule):
    """The second half of the run has gained nothing, with much of the loss still left."""

    names = ("plateau",)

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._next_age = _PLATEAU_STEPS

    def on_check(self) -> Finding | None:
        """Compare the last quarter of the run with the second."""
        state, loss = self.state, self.state.loss
        if state.age < self._next_age or not loss.ready or state.adversarial:
            return None
        self._next_age = state.age * 5 // 4
        if state.rates.decayed or state.rates.last_rise > state.step - state.age // 2:
            return None
        if loss.lowest < 0 or loss.now < max(0.25 * loss.start, 0.01):
            return None
        earlier, later = self._quarter(1), self._quarter(3)
        if not earlier or not later:
            return None
        before, after = max(_mean(earlier), 1e-30), _mean(later)
        gain = (before - after) / before
        if not -3 * _PLATEAU_GAIN < gain < _PLATEAU_GAIN or _error(later) > 0.05 * after:
            return None
        return Finding(
            "plateau",
            "note",
            earlier[0].step,
            TRAINING_LOSS,
            f"The loss has stayed at about {after:.3g} from step {earlier[0].step} to "
            f"{state.step}{state.rates.phrase()}. It began at {loss.start:.3g}.",
            "If it hardly fell at all, check that inputs and targets belong together, and try to "
            "overfit one batch. Otherwise lower the learning rate, use a larger model, or stop.",
        )

    def _quarter(self, index: int) -> list[LossLevel]:
        low = self.state.first_step + self.state.age * index / 4
        high = low + self.state.age / 4
        return [level for level in self.state.loss.levels if low < level.step <= high]


def _mean(levels: list[LossLevel]) -> float:
    return sum(level.mean for level in levels) / len(levels)


def _error(levels: list[LossLevel]) -> float:
    """Roughly the standard error of `_mean`."""
    spread = sum(level.upper - level.lower for level in levels) / len(levels)
    return spread / math.sqrt(sum(level.points for level in levels))


class Overfitting(Rule):
    """A pass's loss stays well above its best while the training loss goes on falling."""

    names = ("overfitting",)

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        # For each pass: the best value, its step and the training loss then; the latest values.
        self._best: dict[str, tuple[float, int, float]] = {}
        self._latest: dict[str, deque[float]] = {}

    def on_check(self) -> Finding | None:
        """Take the passes since the last check."""
        state = self.state
        if not state.loss.levels or state.adversarial:
            return None
        training = state.loss.levels[-1].mean
        for name, points in state.pass_losses.items():
            latest = self._latest.setdefault(name, deque(maxlen=_WORSE_PASSES))
            for step, value in zip(points.steps.tolist(), points.values.tolist(), strict=True):
                latest.append(value)
                if name not in self._best or value < self._best[name][0]:
                    self._best[name] = value, step, training
            best, step, training_then = self._best[name]
            margin = max(_WORSE_BY * abs(best), 0.04 * abs(state.loss.start))
            worse = min(latest) > best + margin and min(latest) > training + 2 * margin
            if worse and training < training_then - 0.1 * abs(training_then):
                return Finding(
                    "overfitting",
                    "note",
                    step,
                    name,
                    f"{name} was lowest at step {step} ({best:.3g}) and has risen to "
                    f"{latest[-1]:.3g}, while the training loss fell from {training_then:.3g} to "
                    f"{training:.3g}.",
                    f"Use the checkpoint from about step {step}, or add data, augmentation, "
                    "dropout or weight decay.",
                )
        return None
