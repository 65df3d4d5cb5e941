"""Follows a GradScaler without changing it or waiting for its device."""

import inspect

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from nbmonitor.capture.batch import Value
from nbmonitor.capture.devices import Transfers

SERIES = ("amp/loss_scale", "amp/skipped")


def calling_scaler() -> GradScaler | None:
    """The scaler that is stepping the optimizer now, for users who did not pass theirs."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "step" and "found_inf" in frame.f_code.co_varnames:
            owner = frame.f_locals.get("self")
            if isinstance(owner, GradScaler):
                return owner
        frame = frame.f_back
    return None


class LossScale:
    """The scale of the open step. `scaler.update()` replaces it before the step ends."""

    def __init__(self, scaler: GradScaler) -> None:
        self._scaler = scaler
        self._used = self._current()

    def used(self) -> float:
        """What this step's loss was multiplied by. It waits for the device."""
        return float(self._in_use())

    def skipped(self) -> bool:
        """Whether this step overflowed. It waits for the device."""
        return float(self._current()) < self.used()

    def end_step(self, transfers: Transfers) -> dict[str, Value]:
        """The step's points of `SERIES`."""
        used = self._in_use()
        self._used = self._current()
        values = (used, self._used < used)
        return {
            name: transfers.number(value) if isinstance(value, Tensor) else float(value)
            for name, value in zip(SERIES, values, strict=True)
        }

    def _in_use(self) -> Value:
        # A checkpoint may have been loaded into the scaler before its first use.
        return self._used if isinstance(self._used, Tensor) else float(self._scaler._init_scale)

    def _current(self) -> Value:
        scale = self._scaler._scale
        return float(self._scaler._init_scale) if scale is None else scale.clone()
