"""The rule for NaN and infinity: the first step, its batch and, if it was sampled, the layer."""

import numpy as np

from nbmonitor.diagnosis.rule import RUINED_RUN, Rule
from nbmonitor.diagnosis.run_state import RunState, TensorSample
from nbmonitor.diagnosis.wording import batch_sentence
from nbmonitor.records import Finding, Points
from nbmonitor.schema import LOSS_SCALE, TRAINING_LOSS
from nbmonitor.text import counted, name_list

# A GradScaler halves its scale at each skip: this is 30 more skips than growths.
_COLLAPSED_SCALE = 2.0**-14

_CAUSES = (
    "Look for NaN in the batch, a log, square root or division that meets 0, and a learning rate "
    "that is too high."
)
_HOW_TO_LOCATE = (
    "To find the layer, repeat the run with every=Every(tensors=1), or under "
    "torch.autograd.detect_anomaly()."
)


class NonFinite(Rule):
    """Non-finite activations alone are no fault: attention masks hold -inf."""

    names = ("non_finite",)

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._sample = TensorSample(-1)

    @classmethod
    def fault_of(cls, finding: Finding) -> str:
        """The set-up check's warning is of NaN in a buffer, which is not yet a ruined run."""
        return "non-finite buffer" if finding.severity == "warning" else finding.rule

    @classmethod
    def symptoms_of(cls, finding: Finding) -> frozenset[str]:
        return RUINED_RUN if finding.severity == "error" else frozenset()

    def hold(self, sample: TensorSample) -> bool:
        """Keep any sample, and say whether it calls for a check at its step."""
        self._sample = sample
        return bool(self._bad_parameters(sample))

    def on_check(self) -> Finding | None:
        """Called at the very step of a non-finite loss or sample."""
        state = self.state
        # With a scaler, a loss that overflows only makes it skip the update.
        if not state.scaled and (bad := _first_bad(state.series.get(TRAINING_LOSS))):
            return self._of_loss(*bad)
        if self._sample.step == state.step and self._bad_parameters(self._sample):
            return self._of_tensors(self._sample)
        return self._of_scaler() or self._of_passes()

    @staticmethod
    def _bad_parameters(sample: TensorSample) -> list[str]:
        return sample.non_finite("parameters") or sample.non_finite("updates")

    def _of_loss(self, step: int, value: float) -> Finding:
        message = f"The loss is {value} at step {step}"
        before = self.state.loss.recent
        message += f", after {before[-1]:.3g}." if len(before) else "."
        message += batch_sentence(self.state.metadata.get(step))
        subject, advice = TRAINING_LOSS, f"{_CAUSES} {_HOW_TO_LOCATE}"
        sample = self._sample
        if sample.step != step:
            message += " That step was not sampled, so the layer is not known."
        elif sample.non_finite("parameters"):
            message += " An earlier update had already made the parameters non-finite."
        elif layer := _first_bad_layer(sample):
            subject, advice = layer, f"Check that layer's input. {_CAUSES}"
            message += f" It first shows in the output of {layer}."
        elif sample.has("activations"):
            message += " The last recorded layer's output is finite, so it arises after that."
            advice = f"Check the targets and the loss function. {_CAUSES}"
        return Finding("non_finite", "error", step, subject, message, advice)

    def _of_tensors(self, sample: TensorSample) -> Finding:
        step, names = sample.step, self._bad_parameters(sample)
        which = f"{counted(len(names), 'parameter')} ({name_list(names)})"
        if sample.non_finite("parameters"):
            message = f"An update before step {step} put NaN or infinity into {which}."
            return Finding(
                "non_finite", "error", step, None, message, f"{_CAUSES} {_HOW_TO_LOCATE}"
            )
        message = f"The update of step {step} put NaN or infinity into {which}."
        message += batch_sentence(self.state.metadata.get(step))
        model = self.state.model
        gradients = [name for name in sample.non_finite("gradients") if name in model.parameters]
        layers = [model.parameters[name].module for name in gradients]
        subject = max(layers, key=lambda name: model.order.get(name, -1), default=None)
        if subject in model.order:
            message += f" Going backward, the first layer with such a gradient is {subject}."
        else:
            subject = None
        advice = (
            "A square root, norm or power has an infinite gradient at 0: add a small epsilon. "
            "torch.autograd.detect_anomaly() names the operator."
        )
        if sample.has("gradients") and not gradients:
            message += " The gradients were finite."
            advice = (
                "The optimizer's own arithmetic failed. Keep the parameters in float32 and use "
                "autocast; in float16, Adam's eps rounds to 0."
            )
        return Finding("non_finite", "error", step, subject, message, advice)

    def _of_scaler(self) -> Finding | None:
        scale = self.state.series.get(LOSS_SCALE)
        if scale is None or not scale.values[-1] <= _COLLAPSED_SCALE:
            return None
        step = int(scale.steps[(scale.values <= _COLLAPSED_SCALE).argmax()])
        message = (
            f"The GradScaler keeps skipping updates, and its scale is down to "
            f"{scale.values[-1]:.2g}: the gradients are non-finite at any scale."
        )
        advice = f"If the forward pass overflows float16, use bfloat16. {_CAUSES}"
        return Finding("non_finite", "error", step, LOSS_SCALE, message, advice)

    def _of_passes(self) -> Finding | None:
        for name, points in self.state.pass_losses.items():
            if bad := _first_bad(points):
                message = (
                    f"{name} is {bad[1]} at step {bad[0]}, though the training loss is finite."
                )
                advice = (
                    "Look for NaN in that pass's data, a batch whose targets are all ignored, and "
                    "NaN in batch norm's running statistics."
                )
                return Finding("non_finite", "error", bad[0], name, message, advice)
        return None


def _first_bad(points: Points | None) -> tuple[int, float] | None:
    if points is None or (finite := np.isfinite(points.values)).all():
        return None
    index = int(finite.argmin())
    return int(points.steps[index]), float(points.values[index])


def _first_bad_layer(sample: TensorSample) -> str | None:
    """The first whose non-finite output reaches the next: a mask's does not."""
    counts = list(sample.column("activations", "non_finite").items())
    for index, (name, count) in enumerate(counts):
        if count and all(later for _, later in counts[index + 1 : index + 2]):
            return name
    return None
