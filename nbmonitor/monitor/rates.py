"""Reads an optimizer's learning rates at the moment of its update."""

from nbmonitor.capture.batch import Value, read_number
from nbmonitor.capture.optimizers import OptimizerTap
from nbmonitor.monitor.context import Context
from nbmonitor.schedule import is_due


class Rates:
    """A point that is `due` waits for the next update."""

    def __init__(self, context: Context, tap: OptimizerTap) -> None:
        self._context, self._tap = context, tap
        self._given_names: list[object] = []
        self._series: list[str] = []
        every = context.options.every.learning_rate
        self.due, self._always_due = is_due(every, context.position.step + 1), every == 1

    def claim_names(self) -> None:
        """Name a series for each group as the groups are now."""
        series = [f"learning_rate/{name}" for name in self._tap.group_names()]
        self._context.names.claim(series)
        self._series = series
        self._given_names = [group.get("name") for group in self._tap.optimizer.param_groups]

    def read_into(self, values: dict[str, Value]) -> None:
        """Add each group's rate to a step's values. Of several updates, the first counts."""
        groups = self._tap.optimizer.param_groups
        if len(groups) != len(self._series):
            self.claim_names()
        for index, group in enumerate(groups):
            if group.get("name") is not self._given_names[index]:
                self.claim_names()
            series, rate = self._series[index], group.get("lr")
            if series in values:
                continue
            if type(rate) is float:
                values[series] = rate
            elif rate is None:
                self._context.problems.missing(series, "the optimizer chooses its own rate")
            else:
                values[series] = read_number("lr", rate, self._context.transfers)
        self.due = self._always_due
