"""Watches a LightningModule's step methods, to tell what their results are."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from nbmonitor.frameworks.callback_run import CallbackRun
from nbmonitor.frameworks.driver import FrameworkDriver
from nbmonitor.frameworks.intercept import intercept
from nbmonitor.frameworks.lightning_returns import ReturnedLosses
from nbmonitor.frameworks.lightning_targets import Targets
from nbmonitor.frameworks.lightning_values import read_returned
from nbmonitor.frameworks.loss_calls import LossCall, recording
from nbmonitor.torch_utils.scalars import leading_size


class Steps:
    """Lasts for one call of the trainer."""

    def __init__(self, trainer: Any, run: CallbackRun, driver: FrameworkDriver) -> None:
        self._trainer, self._run, self._driver = trainer, run, driver
        self._losses = ReturnedLosses(trainer)
        self._targets = Targets(functools.partial(driver.guard.unavailable, "metrics"))
        # Of the open batch: what was heard, and what was returned, before Lightning detached it.
        self._calls: list[LossCall] = []
        self._returned: Any = None
        self._undo = [
            intercept(trainer.strategy, f"{kind}_step", self._step)
            for kind in ("training", "validation", "test")
        ]

    def stop(self) -> None:
        """Leave the trainer as it was."""
        for undo in self._undo:
            undo()

    def observe(
        self, returned: Any, batch: Any, loss_factor: int = 1, backward_losses: Any = None
    ) -> None:
        """Add what a step method returned to the open step or pass."""
        driver = self._driver
        calls, original, self._calls, self._returned = self._calls, self._returned, [], None
        is_loss = False
        with driver.guard("the loss"):
            is_loss = self._losses.is_loss(
                driver.open_pass, original, calls, batch, backward_losses
            )
        if not is_loss and not isinstance(original, Mapping):
            returned = None
        read = read_returned(returned, loss_factor)
        loss, size = backward_losses if read.loss is None else read.loss, read.batch_size
        outputs = targets = mask = pair = None
        with driver.guard("metrics"):
            pair = self._targets.find(driver.open_pass, read, original, calls, batch)
        if pair is not None:
            offered = read.targets is not None
            if self._run.can_score(*pair[:3], offered=offered, complete=pair.completed):
                outputs, targets, mask = pair[:3]
                if size is None and not offered:
                    # The loss may have been given flattened tokens.
                    size = leading_size(batch) or leading_size(read.outputs)
        driver.monitor.observe(loss, outputs=outputs, targets=targets, mask=mask, batch_size=size)

    def explain_missing_loss(self) -> None:
        """The open pass ends without a loss."""
        if (name := self._driver.open_pass) in self._losses.doubted:
            reason = (
                "the step returns a number that could not be traced to a loss. If it is one, "
                'return {"loss": loss} or log it as "val_loss"'
            )
            self._driver.guard.unavailable(f"{name}/loss", reason)

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls: list[LossCall] = []
        self._calls, self._returned = [], None
        with recording(calls):
            returned = original(*args, **kwargs)
        if self._driver.loop.closed or self._trainer.sanity_checking:
            return returned
        if not isinstance(returned, Mapping) or not _lacks_targets(returned):
            # Their logits may be large, and must not outlast the step.
            calls = [call._replace(outputs=call.result) for call in calls]
        self._calls = calls
        self._returned = dict(returned) if isinstance(returned, Mapping) else returned
        return returned


def _lacks_targets(returned: Mapping[str, Any]) -> bool:
    read = read_returned({**returned, "loss": None})
    return read.outputs is not None and read.targets is None
