"""Tells whether a number that a step method returns without a name is its loss.

Only in automatic optimization does Lightning give it that meaning. The verdict may wait for a
device, so the first batch's holds for the rest.
"""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from nbmonitor.frameworks.lightning_values import first_batch_values, logged_loss, without_phase
from nbmonitor.frameworks.loss_calls import LossCall
from nbmonitor.torch_utils.scalars import leading_size

# These leave a value as it is.
_BESIDE = {"log", "log_dict", "detach", "item", "append", "training_step"}


class ReturnedLosses:
    """`doubted` names the passes whose step returns a number that is not taken for the loss."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._verdicts: dict[str | None, bool] = {}
        self.doubted: set[str | None] = set()
        # The loss functions of training, and whether its loss is the plain result of one.
        self._trained_with: list[str] | None = None
        self._is_plain = False

    def is_loss(
        self, pass_name: str | None, returned: Any, calls: list[LossCall], batch: Any, backward: Any
    ) -> bool:
        """`backward` has the losses of manual optimization. `pass_name` is None in training."""
        if pass_name is None and self._trained_with is None:
            loss = returned.get("loss") if isinstance(returned, Mapping) else returned
            self._trained_with = [call.operator for call in calls]
            self._is_plain = any(call.result is loss for call in calls)
        if returned is None or isinstance(returned, Mapping):
            return False
        if pass_name is None and self._trainer.lightning_module.automatic_optimization:
            return True
        if pass_name not in self._verdicts:
            verdict = False
            if _is_number(returned):
                if pass_name is None:
                    verdict = _in_training(returned, calls, backward)
                else:
                    verdict = self._in_pass(returned, calls, leading_size(batch))
                if not verdict:
                    self.doubted.add(pass_name)
            self._verdicts[pass_name] = verdict
        return self._verdicts[pass_name] and _is_number(returned)

    def _in_pass(self, returned: Any, calls: list[LossCall], size: int | None) -> bool:
        logged = without_phase(first_batch_values(self._trainer))
        if named := logged_loss(logged):
            return _equal(returned, named["loss"])
        names = [name for name, value in logged.items() if _equal(returned, value)]
        if any("loss" in name.lower() for name in names):
            return True
        if own := [call.operator for call in calls if _equal(returned, call.result)]:
            # Another function than training's, such as MAE beside MSE, is a metric.
            return not self._trained_with or not {*own}.isdisjoint(self._trained_with)
        module = type(self._trainer.lightning_module)
        method = module.test_step if self._trainer.testing else module.validation_step
        if method is module.training_step:
            return True
        # A sum of terms, or a formula: it must be made like training's, and be no share of a count.
        is_shaped = isinstance(returned, Tensor) and returned.ndim > 0
        if names or is_shaped or _is_share(float(returned), size or 1):
            return False
        if self._trained_with is not None and (calls or self._trained_with):
            return [call.operator for call in calls] == self._trained_with and not self._is_plain
        return _names_in(method) - _BESIDE <= _names_in(module.training_step)


def _names_in(method: Any) -> set[str]:
    """The functions and attributes that its code mentions."""
    return set(inspect.unwrap(method).__code__.co_names)


def _in_training(returned: Any, calls: list[LossCall], backward: Any) -> bool:
    if isinstance(returned, Tensor) and returned.requires_grad and not returned.ndim:
        return True
    known = [*(backward or {}).values(), *(call.result for call in calls)]
    return any(_equal(returned, loss) for loss in known)


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.is_floating_point()
    return isinstance(value, float)


def _equal(first: Any, second: Any) -> bool:
    if first is second or not _is_number(second):
        return first is second
    a, b = (float(each.detach() if isinstance(each, Tensor) else each) for each in (first, second))
    return math.isclose(a, b, rel_tol=1e-5) or (math.isnan(a) and math.isnan(b))


def _is_share(value: float, size: int) -> bool:
    """Whether it is a whole number of examples out of `size`, as an accuracy is."""
    counts = (value * size / whole for whole in (1, 100) if 0 <= value <= whole)
    return any(math.isclose(count, round(count), rel_tol=1e-6) for count in counts)
