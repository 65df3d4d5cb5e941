"""Reads an optimizer's learning rates at the moment of its update."""

from nbmonitor.schedule import is_due
from nbmonitor.schema import group_series
from nbmonitor.session.session import Session
from nbmonitor.torch_utils.devices import Transfers
from nbmonitor.torch_utils.optimizer_hooks import OptimizerHooks
from nbmonitor.torch_utils.scalars import Value, read_number


class LearningRateReader:
    """A point that is `due` waits for the next update.

    A schedule-free optimizer `sets_own_rate` during the update, which is then read afterwards.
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
        self.sets_own_rate = any("scheduled_lr" in group for group in groups)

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
            if self.sets_own_rate:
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
