"""Gives the values in a Hugging Face `Trainer`'s log their series."""

from collections.abc import Mapping
from typing import Any

from nbmonitor.frameworks.driver import FrameworkDriver

_TIMINGS = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time")
# Its loss is the mean since the entry before, and "trainer/loss" would be taken for a pass.
_SERIES = {"loss": "trainer/mean_loss"} | {
    name: f"trainer/{name}"
    for name in (
        *("grad_norm", "learning_rate", "num_input_tokens_seen", "total_flos", "train_loss"),
        *(f"train_{timing}" for timing in (*_TIMINGS, "tokens_per_second")),
    )
}


def own_log(logs: Mapping[str, Any]) -> dict[str, Any]:
    """The Trainer's own values under "trainer/", and the user's as they are."""
    return {_SERIES.get(name, name): value for name, value in logs.items() if name != "epoch"}


def prefix_of(metrics: Mapping[str, Any]) -> str:
    """The `metric_key_prefix` of an evaluation's results."""
    prefixes = (name.removesuffix("_runtime") for name in metrics if name.endswith("_runtime"))
    return next(prefixes, "eval")


class Results:
    """The results of one `evaluate` or `predict`, which may come in parts, and more than once."""

    def __init__(self, prefix: str) -> None:
        self._prefix = f"{prefix}_"
        first, underscore, rest = prefix.partition("_")
        self.pass_name = f"validation{underscore}{rest}" if first == "eval" else prefix
        self._waiting: dict[str, Any] = {}
        self._recorded: set[str] = set()

    def take(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """Keep the results among `logs`, and return the rest."""
        rest = {}
        for name, value in logs.items():
            if not str(name).startswith(self._prefix):
                rest[name] = value
            elif (short := name.removeprefix(self._prefix)) not in self._recorded:
                self._waiting[short] = value
        return rest

    def record(self, driver: FrameworkDriver) -> None:
        """End the pass with the results so far, or add to it if it has ended."""
        results, self._waiting, ended = self._waiting, {}, bool(self._recorded)
        self._recorded.update(results)
        driver.log({f"trainer/{self._prefix}{name}": results.pop(name, None) for name in _TIMINGS})
        if ended:
            driver.log({f"{self.pass_name}/{name}": value for name, value in results.items()})
            return
        if results and driver.open_pass is None:
            driver.begin_pass(self.pass_name)
        driver.end_pass(results)
