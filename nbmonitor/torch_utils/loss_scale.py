"""Follows a GradScaler without changing it or waiting for its device."""

import gc
import sys
import weakref

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from nbmonitor.schema import LOSS_SCALE, SKIPPED_STEPS
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.scalars import Value


class _Census:
    """Every scaler in the process. Each holds its class, so reference counts show a new one."""

    def __init__(self) -> None:
        self._found = weakref.WeakSet[GradScaler]()
        self._other_references: int | None = None

    def in_use(self) -> list[GradScaler]:
        """Those that have scaled a loss. After one is built, this looks at every object."""
        kinds = [GradScaler]
        for kind in kinds:
            kinds += kind.__subclasses__()
        references = sum(map(sys.getrefcount, kinds))
        if references - len(self._found) != self._other_references:
            self._found.update(each for each in gc.get_referrers(*kinds) if type(each) in kinds)
            self._other_references = references - len(self._found)
        return [
            each
            for each in self._found
            if each.is_enabled() and internals.loss_scale(each) is not None
        ]


scalers_in_use = _Census().in_use


class LossScale:
    """The scale of the open step. `scaler.update()` replaces it before the step ends."""

    def __init__(self, scaler: GradScaler, *, is_new: bool = False) -> None:
        self.scaler = scaler
        self._used = internals.initial_scale(scaler) if is_new else self._current()
        self._version = self._current_version()

    def has_updated(self) -> bool:
        """Whether `scaler.update()` has run in this step."""
        return self._current_version() > self._version

    def used(self) -> float:
        """What this step's loss was multiplied by. It waits for the device."""
        return float(self._in_use())

    def send(self, transfers: Transfers) -> Value:
        """`used`, without the wait."""
        used = self._in_use()
        return transfers.number(used) if isinstance(used, Tensor) else used

    def skipped(self) -> bool:
        """Whether this step overflowed. It waits for the device."""
        return float(self._current()) < self.used()

    def end_step(self, transfers: Transfers) -> dict[str, Value]:
        """The step's scale, and whether it was skipped."""
        used = self._in_use()
        self._used, self._version = self._current(), self._current_version()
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

    def _current_version(self) -> int:
        scale = internals.loss_scale(self.scaler)
        return 0 if scale is None else internals.version(scale)

    def _current(self) -> Value:
        scale = internals.loss_scale(self.scaler)
        return internals.initial_scale(self.scaler) if scale is None else scale.clone()
