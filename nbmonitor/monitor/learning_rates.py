"""Reads an optimizer's learning rates at the moment of its update."""

from collections.abc import Mapping
from typing import Any

from nbmonitor.schedule import is_due
from nbmonitor.schema import group_series
from nbmonitor.session.session import Session
from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.optimizer_hooks import OptimizerHooks
from nbmonitor.torch_utils.scalars import Value, read_number


class LearningRateReader:
    """A point that is `due` waits for the next update.

    Adafactor or a schedule-free optimizer `sets_own_rate` in the update, and is read afterwards.
    """

    def __init__(
        self, session: Session, hooked: OptimizerHooks, transfers: Transfers, every: int
    ) -> None:
        self._session, self._hooked, self._transfers = session, hooked, transfers
        self._given_names: list[object] = []
        self._series: list[str] = []
        self.due, self._every, self.sets_own_rate = False, every, False

    def begin_step(self, step: int) -> None:
        """Note whether a point falls due."""
        self.due |= is_due(self._every, step)

    def claim_names(self) -> None:
        """Name a series for each group as the groups are now."""
        series = [group_series("learning_rate", name) for name in self._hooked.group_names()]
        self._session.series.claim(series)
        self._series = [info.name for info in series]
        groups = self._hooked.optimizer.param_groups
        self._given_names = [group.get("name") for group in groups]
        self.sets_own_rate = any("scheduled_lr" in g or g.get("relative_step") for g in groups)

    def forget(self, values: dict[str, Value]) -> None:
        """Take this optimizer's rates out of a step's values."""
        for series in self._series:
            self.due |= values.pop(series, None) is not None

    def read_into(self, values: dict[str, Value]) -> None:
        """Add each group's rate to a step's values. Of several updates, the first counts."""
        groups = self._hooked.optimizer.param_groups
        if len(groups) != len(self._series):
            self.claim_names()
        for index, group in enumerate(groups):
            if group.get("name") is not self._given_names[index]:
                self.claim_names()
            series, rate = self._series[index], group.get("lr")
            if series in values:
                continue
            if group.get("relative_step"):
                rate = _relative_step(group, self._hooked.optimizer.state)
            elif self.sets_own_rate:
                rate = group.get("scheduled_lr", rate)
            elif "d" in group and "growth_rate" in group:
                # Prodigy and D-Adaptation estimate a distance, of which `lr` is a factor.
                rate = rate * group["d"]
            if type(rate) is float:
                values[series] = rate
            elif rate is None:
                self._session.guard.unavailable(series, "the optimizer chooses its own rate")
            else:
                values[series] = read_number("lr", rate, self._transfers)
        self.due = self._every == 1


def _relative_step(group: Mapping[str, Any], state: Mapping[Any, Any]) -> float | None:
    """The schedule that Adafactor follows in place of `lr`, if the group is at one step of it."""
    stepped = (state.get(each, {}) for each in group["params"] if each.grad is not None)
    steps = {each.get("step") for each in stepped}
    if len(steps) != 1 or type(step := steps.pop()) is not int or step < 1:
        return None
    return float(min(1e-6 * step if group.get("warmup_init") else 1e-2, step**-0.5))
