"""Rules for gradients that explode or vanish, over time or across depth."""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

from nbmonitor.diagnosis.rule import RUINED_RUN, STUCK_LAYERS, Rule
from nbmonitor.diagnosis.run_state import RunState, TensorSample
from nbmonitor.records import Finding
from nbmonitor.text import counted, name_list

_SAMPLES = 2
_MIN_LAYERS = 4
_EXPLODING_DEPTH = 300.0
_EXPLODING_SIGNAL = 1e3
_EXPLODING_TIME = 1e3
_VANISHING_DEPTH = 1e-4
_VANISHING_TIME = 1e-4
_STEPS = 50


class _LayerNorms(NamedTuple):
    """Gradient norms by layer, in the order of execution, and over all parameters."""

    step: int
    layers: dict[str, float]
    total: float

    @property
    def slope(self) -> float:
        """The first layers' gradient over the last layers', or NaN in a shallow network."""
        norms = list(self.layers.values())
        if len(norms) < _MIN_LAYERS or not max(norms[-2:]) > 0:
            return math.nan
        return max(norms[:2]) / max(norms[-2:])

    @property
    def is_gradual(self) -> bool:
        """Unscaled inputs, or a head with a tiny loss weight, set only one end apart."""
        norms = list(self.layers.values())
        return max(norms[:2]) / 5 > median(norms) > 5 * max(norms[-2:])

    def ends(self) -> str:
        names = list(self.layers)
        first, last = (max(end, key=self.layers.__getitem__) for end in (names[:2], names[-2:]))
        distance = counted(names.index(last) - names.index(first), "layer")
        return (
            f"The gradient's norm is {self.layers[last]:.2g} at {last} and "
            f"{self.layers[first]:.2g} at {first}, {distance} earlier."
        )


class GradientNorms(Rule):
    """Both rules, since they read the same profiles."""

    names = ("exploding_gradients", "vanishing_gradients")

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._first: _LayerNorms | None = None
        self._latest: deque[_LayerNorms] = deque(maxlen=_SAMPLES)

    @classmethod
    def symptoms_of(cls, finding: Finding) -> frozenset[str]:
        return RUINED_RUN if finding.rule == "exploding_gradients" else STUCK_LAYERS

    def on_sample(self, sample: TensorSample) -> Finding | None:
        """An explosion across depth is told at once: the run may not live to a second sample."""
        norms = sample.gradient_norms
        if not norms or sample.non_finite("gradients"):
            return None
        profile = _LayerNorms(sample.step, self._by_layer(norms), math.hypot(*norms.values()))
        self._latest.append(profile)
        self._first = self._first or profile
        if profile is not self._first or self.state.continued or self.state.model.is_several:
            return None
        return self._explodes_with_depth(profile, sample)

    def on_check(self) -> Finding | None:
        """Judge the latest samples, with the loss."""
        # A learning rate or dead units would say more, so they get time to be found.
        if self._first is None or len(self._latest) < _SAMPLES or self.state.age < _STEPS:
            return None
        return self._explodes_over_time(self._first) or self._vanishes(self._first.total)

    def _by_layer(self, norms: dict[str, float]) -> dict[str, float]:
        model = self.state.model
        layers: dict[str, float] = {}
        for name, norm in norms.items():
            parameter = model.parameters.get(name)
            # Without hooks (torch.compile), the order of definition has to do.
            if parameter and (parameter.module in model.order or not model.order):
                layers[parameter.module] = math.hypot(layers.get(parameter.module, 0.0), norm)
        return dict(sorted(layers.items(), key=lambda item: model.order.get(item[0], 0)))

    def _explodes_with_depth(self, profile: _LayerNorms, sample: TensorSample) -> Finding | None:
        sizes = sample.column("activations", "mean_abs")
        outputs = [(name, sizes[name]) for name in profile.layers if name in sizes]
        if profile.slope > _EXPLODING_DEPTH and profile.is_gradual:
            message = profile.ends()
        elif (
            len(outputs) >= _MIN_LAYERS
            and outputs[-1][1] > _EXPLODING_SIGNAL * max(outputs[0][1], 0.1)
            and profile.total > _EXPLODING_SIGNAL
        ):
            (first, small), (final, large) = outputs[0], outputs[-1]
            message = (
                f"The gradient's norm is {profile.total:.2g}: the signal grows from a mean size "
                f"of {small:.2g} at {first} to {large:.2g} at {final}."
            )
        else:
            return None
        advice = (
            "Initialise the weights smaller (nn.init.kaiming_normal_ or xavier_normal_), and give "
            "a deep stack residual connections."
        )
        subject = next(iter(profile.layers))
        return Finding("exploding_gradients", "warning", profile.step, subject, message, advice)

    def _explodes_over_time(self, first: _LayerNorms) -> Finding | None:
        usual, latest = first.total, self._latest
        if not min(each.total for each in latest) > _EXPLODING_TIME * max(usual, 1.0):
            return None
        layers = sorted(latest[-1].layers, key=latest[-1].layers.__getitem__, reverse=True)
        return Finding(
            "exploding_gradients",
            "warning",
            latest[0].step,
            "gradient_norm/total",
            f"The gradient's norm has grown from {usual:.2g} at step {first.step} to "
            f"{latest[-1].total:.2g}."
            + (f" It is largest in {name_list(layers[:3])}." if layers else ""),
            "Clip the gradients with nn.utils.clip_grad_norm_, or lower the learning rate.",
        )

    def _vanishes(self, start: float) -> Finding | None:
        state, latest = self.state, self._latest[-1]
        if not state.stalled(0.2):
            return None
        if (
            all(0 < each.slope < _VANISHING_DEPTH for each in self._latest)
            and not state.model.is_several
        ):
            limit = _VANISHING_DEPTH * max(latest.layers.values())
            starved = [name for name, norm in latest.layers.items() if norm < limit]
            subject = starved[0]
            message = f"{latest.ends()} Hardly any reaches {name_list(starved)}"
            # A branch that starts at zero gives such gradients only until the rate has warmed up.
            if state.rates.last_rise > self._latest[0].step:
                return None
        elif all(each.total < _VANISHING_TIME * min(start, 10.0) for each in self._latest):
            subject = "gradient_norm/total"
            message = f"The gradient's norm has fallen from {start:.2g} to {latest.total:.2g}"
        else:
            return None
        return Finding(
            "vanishing_gradients",
            "warning",
            self._latest[0].step,
            subject,
            f"{message}, and {state.loss.phrase()}.",
            "Use ReLU or GELU rather than sigmoid or tanh, initialise with "
            "nn.init.kaiming_normal_, and add normalisation or residual connections.",
        )
