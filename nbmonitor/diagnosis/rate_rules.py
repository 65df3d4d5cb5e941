"""Rules for a learning rate that is too high or too low, from update ratios and the loss."""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

from nbmonitor.diagnosis.rule import NO_PROGRESS, RUINED_RUN, Rule
from nbmonitor.diagnosis.run_state import RunState, TensorSample
from nbmonitor.diagnosis.wording import ratio_phrase
from nbmonitor.records import Finding

_SAMPLES = 2
_HIGH_STEPS = 40
# Adam's first update is large at any rate, so one such sample needs a loss that shot up too.
_HIGH = -1.0
_SHOT_UP = 3.0
_WRECKED = 30.0

_LOW_STEPS = 100
# Fine-tuning a large model is healthy at ratios between these two.
_LOW_NOTE, _LOW_WARNING = -4.5, -5.5


class _SampleRatios(NamedTuple):
    """The log10 update ratios of one sample's weight matrices."""

    step: int
    typical: float
    largest: float
    fastest: str


class UpdateRatios(Rule):
    """Biases and norm scales are left out: they start at 0 or 1, which says nothing of scale."""

    names = ("learning_rate_high", "learning_rate_low")

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._latest: deque[_SampleRatios] = deque(maxlen=_SAMPLES)
        self._peak: _SampleRatios | None = None
        self._steady_peak = -math.inf

    @classmethod
    def symptoms_of(cls, finding: Finding) -> frozenset[str]:
        if finding.rule == "learning_rate_high":
            return RUINED_RUN
        return frozenset({"plateau"}) if finding.severity == "note" else NO_PROGRESS

    def on_sample(self, sample: TensorSample) -> None:
        """Keep the latest ratios, and the highest."""
        if now := self._add_to_peak(sample):
            self._latest.append(now)

    def on_spike_sample(self, sample: TensorSample) -> None:
        """The largest update often comes a few steps into the trouble."""
        self._add_to_peak(sample)

    def _add_to_peak(self, sample: TensorSample) -> _SampleRatios | None:
        """Returns the ratios of the matrices that got a gradient."""
        parameters, norms = self.state.model.parameters, sample.gradient_norms
        ratios = {
            name: ratio
            for name, ratio in sample.column("updates", "log_ratio").items()
            if name in parameters and parameters[name].is_matrix and not math.isnan(ratio)
            if not norms or norms.get(name)
        }
        if not ratios:
            return None
        fastest = max(ratios, key=ratios.__getitem__)
        typical = median(ratios.values())
        now = _SampleRatios(sample.step, typical, ratios[fastest], fastest)
        if self._peak is not None:
            self._steady_peak = max(self._steady_peak, typical)
        if self._peak is None or typical > self._peak.typical:
            self._peak = now
        return now

    def on_check(self) -> Finding | None:
        """Judge them with the loss."""
        if self._peak is None or self.state.age < _HIGH_STEPS:
            return None
        return self._too_high(self._peak) or self._too_low()

    def _too_high(self, peak: _SampleRatios) -> Finding | None:
        state, loss = self.state, self.state.loss
        if peak.typical < _HIGH or not loss.ready or state.adversarial:
            return None
        highest = loss.highest_near(peak.step)
        shot_up = highest > _SHOT_UP * abs(loss.start) * (10 if loss.noisy else 1)
        throughout = len(self._latest) == _SAMPLES and all(
            each.typical > _HIGH for each in self._latest
        )
        harmed = (shot_up or throughout) and state.stalled(0.25)
        # An update larger than the weights undoes the initialisation, even if the loss comes back.
        ruined = peak.typical > 0 and highest > _WRECKED * abs(loss.opening[0])
        if not (harmed or ruined):
            return None
        return Finding(
            "learning_rate_high",
            "warning",
            peak.step,
            peak.fastest,
            f"The update of step {peak.step} changed the typical layer by "
            f"{ratio_phrase(peak.typical)}, most of all {peak.fastest}. In {state.age} steps"
            f"{state.rates.phrase()}, the loss went from {loss.opening[0]:.3g} to "
            f"{loss.now:.3g}, with a peak of {highest:.3g}.",
            "Start again with a tenth of the learning rate or less. Healthy log10 ratios are "
            "mostly between -4 and -2.",
        )

    def _too_low(self) -> Finding | None:
        state, rates = self.state, self.state.rates
        if state.age < _LOW_STEPS or len(self._latest) < _SAMPLES or self._steady_peak > _LOW_NOTE:
            return None
        if rates.last_rise > state.step - state.age // 2 or rates.decayed or not state.stalled(0.1):
            return None
        fastest = max(each.largest for each in self._latest)
        if fastest > _LOW_NOTE + 0.5:
            return None
        return Finding(
            "learning_rate_low",
            "warning" if self._steady_peak < _LOW_WARNING else "note",
            state.first_step + 1,
            None,
            f"An update changes the typical layer by at most {ratio_phrase(self._steady_peak)}. "
            f"In {state.age} steps{rates.phrase()}, {state.loss.phrase()}.",
            "Multiply the learning rate by 10 or more. Healthy log10 ratios are mostly between "
            "-4 and -2; fine-tuning a large model can be lower.",
        )
