"""Follows a GradScaler without changing it or waiting for its device."""

import gc

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from nbmonitor.schema import LOSS_SCALE, SKIPPED_STEPS
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.scalars import Value


def any_scaler_is_in_use() -> bool:
    """Whether some GradScaler in this process has scaled a loss. This looks at every object."""
    scalers = (each for each in gc.get_objects() if issubclass(type(each), GradScaler))
    return any(each.is_enabled() and internals.loss_scale(each) is not None for each in scalers)


class LossScale:
    """The scale of the open step. `scaler.update()` replaces it before the step ends."""

    def __init__(self, scaler: GradScaler) -> None:
        self.scaler = scaler
        self._used = self._current()

    def used(self) -> float:
        """What this step's loss was multiplied by. It waits for the device."""
        return float(self._in_use())

    def skipped(self) -> bool:
        """Whether this step overflowed. It waits for the device."""
        return float(self._current()) < self.used()

    def end_step(self, transfers: Transfers) -> dict[str, Value]:
        """The step's scale, and whether it was skipped."""
        used = self._in_use()
        self._used = self._current()
        values = (used, self._used < used)
        return {
            name: transfers.number(value) if isinstance(value, Tensor) else float(value)
            for name, value in zip((LOSS_SCALE, SKIPPED_STEPS), values, strict=True)
        }

    def _in_use(self) -> Value:
        # A checkpoint may have been loaded into the scaler before its first use.
        return (
            self._used if isinstance(self._used, Tensor) else internals.initial_scale(self.scaler)
        )

    def _current(self) -> Value:
        scale = internals.loss_scale(self.scaler)
        return internals.initial_scale(self.scaler) if scale is None else scale.clone()
