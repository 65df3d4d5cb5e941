"""Finds the GradScaler that has scaled the open step's loss, whether or not it was passed."""

import weakref

from torch.amp.grad_scaler import GradScaler

from nbmonitor.schema import LOSS_SCALE, SKIPPED_STEPS, amp_series
from nbmonitor.session.session import Session
from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.internals import calling_instance
from nbmonitor.torch_utils.loss_scale import LossScale, scalers_in_use
from nbmonitor.torch_utils.scalars import Value


class ScalerTracker:
    """A scaler shows itself by stepping an optimizer. In other steps it has to be looked for."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.scale: LossScale | None = None
        self._known, self._bystanders = weakref.WeakSet[GradScaler](), weakref.WeakSet[GradScaler]()
        # For each update of the open step, the scale of the scaler that made it.
        self.updates: list[LossScale | None] = []
        # Whether the loop has gone on without the scaler.
        self._is_idle = self._has_updated = False

    def follow(self, scaler: GradScaler | None) -> LossScale | None:
        """Take the scale from this one, if it scales."""
        if scaler is None or not scaler.is_enabled():
            return None
        if self.scale is None:
            self._session.series.claim(map(amp_series, (LOSS_SCALE, SKIPPED_STEPS)))
            self._known.update(scalers_in_use())
        if self.scale is None or self.scale.scaler is not scaler:
            self.scale = LossScale(scaler)
            self._known.add(scaler)
        return self.scale

    def before_update(self) -> bool:
        """From inside an optimizer's step. Returns whether a scaler makes it."""
        self.updates.append(self.follow(calling_instance(GradScaler, "step")))
        self._has_updated = True
        return self.updates[-1] is not None

    def scale_of_update(self, transfers: Transfers, *, has_stepped: bool) -> Value | None:
        """What the gradients of the latest update, or of none, were multiplied by in backward."""
        scale = (self.updates or [None])[-1] if has_stepped else self._in_use()
        return scale.send(transfers) if scale else None

    def is_hidden(self) -> bool:
        """Whether a scaler that has yet to step an optimizer may have scaled the loss."""
        return self.scale is None and not self._bystanders.issuperset(scalers_in_use())

    def note_bystanders(self) -> None:
        """Those that are there while the loop updates without them are another loop's."""
        if self.scale is None and self._has_updated:
            self._bystanders.update(scalers_in_use())

    def may_skip(self) -> bool:
        """Whether a scaler would keep gradients that are not finite from being applied."""
        return self.is_hidden() or (self.scale is not None and not self._is_idle)

    def gradient_scale(self) -> float | None:
        """What the open step's gradients have been multiplied by, if that can be known."""
        scale = self._in_use()
        if self.updates:
            others = [each.used() if each else 1.0 for each in self.updates]
            found = set(others if any(self.updates) or not scale else [scale.used()])
            return found.pop() if len(found) == 1 else None
        if self.scale is None and scalers_in_use():
            return None
        return scale.used() if scale else 1.0

    def skipped(self) -> bool:
        """Whether the scaler has skipped the open step's update. It waits for the device."""
        return (scale := self._in_use()) is not None and scale.skipped()

    def end_step(self, transfers: Transfers) -> dict[str, Value]:
        """The step's scale, and whether it was skipped."""
        scale = self._in_use()
        return scale.end_step(transfers) if scale else {}

    def forget_step(self) -> None:
        """The step is over."""
        self.updates = []

    def _in_use(self) -> LossScale | None:
        if self.scale is None:
            return None
        if any(self.updates) or self.scale.has_updated():
            self._is_idle = False
        elif self.updates:
            self._is_idle = True
        else:
            # One that is built anew often overflows at first, and then steps no optimizer.
            for scaler in scalers_in_use():
                if scaler not in self._known:
                    self.scale, self._is_idle = LossScale(scaler, is_new=True), False
                    self._known.add(scaler)
        return None if self._is_idle else self.scale
