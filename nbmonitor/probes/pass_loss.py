"""Whether the loss of a pass takes logits for log-probabilities, which its value shows."""

import math

from torch import Tensor

from nbmonitor.probes.probe import Probe, Report, Told
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.readable import is_readable

_MOST_SCORES = 2**22
_ABOVE_ZERO = 0.01


class PassLossProbe(Probe):
    """Looks at the first batch of a cell's first pass."""

    def __init__(self, models: WatchedModels, report: Report) -> None:
        super().__init__(models, report)
        self._is_due = True

    def wants_pass(self, name: str) -> bool:
        return self._is_due

    def pass_called(self, name: str, call: object) -> None:
        self._is_due = False

    def pass_told(self, name: str, told: Told) -> None:
        self._is_due = False
        if _is_nll_of_logits(told):
            self.report({"loss_mismatch": {"fault": "logits_in_pass", "pass": name}})

    def cell_ended(self) -> None:
        self._is_due = True


def _is_nll_of_logits(told: Told) -> bool:
    loss, scores, labels, _ = told
    if not (is_readable(scores) and is_readable(labels) and scores.numel() <= _MOST_SCORES):
        return False
    if scores.ndim != 2 or labels.shape != scores.shape[:1] or labels.is_floating_point():
        return False
    if not (isinstance(loss, float) or (type(loss) is Tensor and loss.numel() == 1)):
        return False
    # Out of range, a label would be an error on a device.
    places = labels.to(scores.device).long().clamp(0, scores.shape[1] - 1)
    total = -float(scores.gather(1, places[:, None]).float().sum())
    reductions = total, total / len(labels)
    is_picked = any(math.isclose(float(loss), each, rel_tol=1e-4) for each in reductions)
    return is_picked and total != 0 and bool(scores.max() > _ABOVE_ZERO)
