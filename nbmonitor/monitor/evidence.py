"""Starts the diagnosis, and gathers what its rules need beyond the usual records."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from nbmonitor.monitor.context import Context
from nbmonitor.records import Finding


class Evidence:
    """The monitor guards and times each call."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.watching = False

    def start(self, report: Callable[[Finding], None], earlier: Sequence[Finding]) -> None:
        """Before the first record: add the diagnosis to `context.audience.own`."""

    def open_step(self, *, sampled: bool, follows_update: bool) -> None:
        """The next step is about to begin. Set `watching` to get the calls below during it."""

    def module_ended(self, name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        """A module has run, in a step whose activations are sampled."""

    def batch_observed(self, loss: Any, outputs: Any) -> None:
        """The user's own values, with their graph."""

    def close_step(self, *, updated: bool) -> None:
        """The step is ending: emit an "evidence" entry through `context.ledger`."""

    def pass_batch(self, name: str) -> None:
        """The first batch of a pass has been observed."""

    def suspend(self) -> None:
        """The cell or the run has ended: remove every hook."""
