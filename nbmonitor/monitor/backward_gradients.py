"""Gradients as `backward` left them, for steps in which no optimizer's update reads them."""

from collections.abc import Callable

from torch import nn

from nbmonitor.monitor.parameter_sample import ParameterSample
from nbmonitor.session.guard import Guard
from nbmonitor.torch_utils.backward_hooks import BackwardHooks
from nbmonitor.torch_utils.models import WatchedModels

Parameters = dict[str, nn.Parameter]


class BackwardGradients:
    """`read` makes a sample of some parameters' gradients, if one is still wanted."""

    def __init__(
        self,
        guard: Guard,
        models: WatchedModels,
        read: Callable[[Parameters], ParameterSample | None],
    ) -> None:
        self._guard, self._models, self._read = guard, models, read
        self._hooks: BackwardHooks | None = None
        self.sample: ParameterSample | None = None

    def arm(self) -> None:
        """Read after each backward pass of the open step. Shards cannot be read there."""
        self.clear()
        if not self._models.sharded:
            with self._guard("gradients"):
                self._hooks = BackwardHooks(
                    self._models.readable_parameters(), self._after_backward
                )

    def clear(self) -> None:
        """Remove the hooks, and forget the sample."""
        hooks, self._hooks, self.sample = self._hooks, None, None
        if hooks is not None:
            hooks.remove()

    def without_leftovers(self, parameters: Parameters) -> Parameters:
        """Those whose gradient may be this step's, as when it has been set by hand."""
        hooks = self._hooks
        return {name: p for name, p in parameters.items() if hooks is None or hooks.is_new(name, p)}

    def _after_backward(self) -> None:
        with self._guard("gradients"):
            self.sample = self._read(self._models.readable_parameters()) or self.sample
