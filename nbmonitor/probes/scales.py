"""Looks for inputs and regression targets that are far from unit scale."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from nbmonitor.probes.call_inputs import fed_calls, inputs_of
from nbmonitor.probes.excerpts import excerpt, read
from nbmonitor.probes.graph.first_layers import first_layers
from nbmonitor.probes.graph.loss_terms import LossTerm
from nbmonitor.probes.guesses import guess_share, has_values, operators_after
from nbmonitor.probes.probe import Probe, Report, Told, TrainingBatch
from nbmonitor.torch_utils.loss_graph import Source
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.outer_calls import OuterCall
from nbmonitor.torch_utils.readable import is_readable

# A scale is a matter of code and data, so a cell's first batches settle it.
_LOOKS, _STEPS = 2, 8
# A sorted series may only begin with small values, so they must be small at these steps too.
_CONFIRMING = range(4, 33, 4)
_ROWS, _COLUMNS = 128, 256
_LARGE, _SMALL = 10.0, 0.01
# Fewer values may all be small by chance.
_MIN_VALUES = 16
# Outputs within this factor of the targets show that the model is made for their scale.
_APART = 5.0
_PARTS = ("inputs", "targets")
_REGRESSIONS = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
# So many calls for one backward pass are an episode's.
_EPISODE = 8


class _Scale(NamedTuple):
    """Root mean squares: `whole` over all values, and `size` of the largest feature."""

    whole: float
    size: float
    peak: float
    feature: int | None
    features_over: int
    values: int

    @property
    def is_off(self) -> bool:
        return self.size >= _LARGE or (0 < self.peak <= _SMALL and self.values >= _MIN_VALUES)

    def facts(self) -> dict[str, Any]:
        found = {"size": float(f"{self.size:.2g}")}
        return found | {"feature": self.feature, "features": self.features_over}


def _scale_of(tensor: Tensor) -> _Scale:
    """Features are told apart in a matrix whose largest columns stand out."""
    values = read(excerpt(tensor, _ROWS, _COLUMNS))
    values = np.minimum(np.abs(np.where(np.isfinite(values), values, 0)), 1e100)
    squares = np.square(values).mean(0)
    whole, peak = math.sqrt(squares.mean()), float(values.max())
    over = int((squares >= _LARGE**2).sum())
    if tensor.ndim == 2 and len(squares) == tensor.shape[1] and 0 < over <= len(squares) / 2:
        return _Scale(
            whole, math.sqrt(squares.max()), peak, int(squares.argmax()), over, values.size
        )
    return _Scale(whole, whole, peak, None, 0, values.size)


class ScaleProbe(Probe):
    """Reports "unscaled", with the inputs, the targets or both."""

    def __init__(self, models: WatchedModels, report: Report) -> None:
        super().__init__(models, report)
        self._looks = self._steps = 0
        self._found: dict[str, Any] = {}
        self._unconfirmed: dict[str, Any] = {}
        self._has_reported = self._may_be_told = False
        self._must_fall = True

    def wants_step(self, step: int) -> bool:
        return bool(self._unconfirmed) or (self._looks < _LOOKS and self._steps < _STEPS)

    def before_backward(self, batch: TrainingBatch) -> None:
        if self._unconfirmed and self._steps + 1 in _CONFIRMING:
            self._confirm(batch)
        if self._looks >= _LOOKS or not (calls := fed_calls(batch.calls)):
            return
        self._looks += 1
        inputs = next(filter(None, (self._inputs(call, batch) for call in calls[-2:])), None)
        targets, term = _targets(batch) or (None, None)
        self._may_be_told = not batch.terms
        # A critic's error beside a policy's term is no measure of progress.
        is_part = term is not None and operators_after(term, batch.roots) is None
        self._must_fall &= not (_is_agents(batch) or (is_part and not inputs))
        if inputs or targets:
            self._found |= {"inputs": inputs, "targets": targets, "guess": guess_share(batch)}

    def batch_told(self, told: Told) -> None:
        may_be_told, self._may_be_told = self._may_be_told, False
        if may_be_told and (targets := _told_targets(told)):
            self._found["targets"] = targets

    def step_ended(self, step: int, *, updated: bool) -> None:
        self._steps += 1
        found, self._found = self._found, {}
        if found:
            self._looks, found = _LOOKS, {"inputs": None, **found, "since": step}
            if not any(found[part] and found[part]["size"] > 1 for part in _PARTS):
                self._unconfirmed, found = found, {}
        elif self._unconfirmed and self._steps >= _CONFIRMING[-1]:
            found, self._unconfirmed = self._unconfirmed, {}
        if any(map(found.get, _PARTS)):
            self._has_reported = True
            self.report({"unscaled": found | {"must_fall": self._must_fall}})
        elif self._has_reported and self._steps == 1 and self._looks and not self._unconfirmed:
            # This cell has mended it.
            self._has_reported = False
            self.report({"unscaled": None})

    def cell_ended(self) -> None:
        self._looks, self._steps, self._found, self._unconfirmed = 0, 0, {}, {}

    def _confirm(self, batch: TrainingBatch) -> None:
        inputs = [each for call in fed_calls(batch.calls)[-1:] for each in inputs_of(call).values()]
        targets = [term.targets for term in batch.terms[:4] if has_values(term)]
        for part, tensors in ("inputs", inputs), ("targets", targets):
            if self._unconfirmed[part] and all(_scale_of(each).peak > _SMALL for each in tensors):
                self._unconfirmed[part] = None

    def _inputs(self, call: OuterCall, batch: TrainingBatch) -> dict[str, Any] | None:
        data = list(inputs_of(call).values())
        real = [each for each in data if each.is_floating_point()]
        # Otherwise integers may be pixels or counts, and no ids or time steps.
        if real or any(isinstance(each, nn.Embedding) for each in call.module.modules()):
            data = real
        given = [scale for scale in map(_scale_of, data) if scale.is_off]
        if not given:
            return None
        if call.is_compiled:
            # Its layers are hidden, but any normalisation would keep the outputs small.
            outputs = filter(is_readable, (call.outputs or {}).values())
            is_raw = data[0].is_floating_point() and given[0].size >= _LARGE
            is_raw = is_raw and any(_scale_of(each).whole >= _APART for each in outputs)
            return given[0].facts() | {"layer": None} if is_raw else None
        names = {id(value): name for name, value in self.models.parameters().items()}
        for layer in itertools.islice(first_layers(batch.roots, call.nodes, names), 4):
            if layer.is_normalised or not is_readable(layer.inputs):
                continue
            scale = _scale_of(layer.inputs)
            # Otherwise they are something else, such as a frozen backbone's features.
            if scale.is_off and any(0.25 < scale.peak / each.peak < 4 for each in given):
                name = names.get(layer.parameter or 0, "")
                return scale.facts() | {"layer": name.rpartition(".")[0] or None}
        return None


def _targets(batch: TrainingBatch) -> tuple[dict[str, Any], LossTerm] | None:
    for term in batch.terms[:4]:
        # Two outputs of the model that are to agree have no scale to reach.
        is_fixed = sum(each.node is not None for each in Source(term.node, 0).operands) == 1
        is_wanted = term.function in _REGRESSIONS and is_fixed and has_values(term)
        if is_wanted and (found := _beyond(_scale_of(term.inputs), _scale_of(term.targets))):
            return found, term
    return None


def _is_agents(batch: TrainingBatch) -> bool:
    """Whether the model acts, or makes its own targets, so that its loss need not fall."""
    trained = [call.name for call in batch.calls if call.nodes]
    return (
        batch.follows_rollout
        or len(trained) >= _EPISODE
        or any(not call.has_grad and call.name in trained for call in batch.calls)
        or any(term.source.origin().kind == "Gather" for term in batch.terms)
    )


def _beyond(outputs: _Scale, targets: _Scale) -> dict[str, Any] | None:
    is_large = targets.size >= _LARGE
    factor = targets.size / outputs.size if outputs.size else math.inf
    is_apart = factor > _APART if is_large else factor < 1 / _APART
    return targets.facts() if targets.is_off and is_apart else None


def _told_targets(told: Told) -> dict[str, Any] | None:
    outputs, targets, loss = told.outputs, told.targets, told.loss
    if not (is_readable(outputs) and is_readable(targets) and outputs.numel() == targets.numel()):
        return None
    if not (outputs.is_floating_point() and targets.is_floating_point()):
        return None
    if not (isinstance(loss, float) or (type(loss) is Tensor and loss.numel() == 1)):
        return None
    scale = _scale_of(targets.detach())
    # A loss that is small beside them has its own link, as a Poisson likelihood does.
    if (
        scale.size < _LARGE
        or not float(loss.detach() if isinstance(loss, Tensor) else loss) > scale.whole / 2
    ):
        return None
    return _beyond(_scale_of(outputs.detach()), scale)
