"""The user's description of a model's task."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from nbmonitor.errors import unknown_name
from nbmonitor.schema import METRICS

Task = Literal["multiclass", "binary", "multilabel", "regression"]

TASKS: tuple[Task, ...] = get_args(Task)
CLASSIFICATION_METRICS, REGRESSION_METRICS = (
    tuple(name for name, metric in METRICS.items() if metric.family == family)
    for family in ("classification", "regression")
)


@dataclass(frozen=True)
class Evaluation:
    """How `outputs` and `targets` are scored.

    Integer class indices need no `task`. `metrics` defaults to accuracy and F1, or to MAE and
    RMSE. `threshold` is a probability, whether or not the outputs are logits. `class_dim` is
    needed only where the shapes leave the class axis ambiguous.
    """

    task: Task | None = None
    metrics: Sequence[str] | None = None
    from_logits: bool = True
    threshold: float = 0.5
    class_dim: int | None = None
    ignore_index: int | None = -100
    class_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in TASKS:
            raise ValueError(f"Evaluation(task=...): {unknown_name('task', self.task, TASKS)}")
        if self.metrics is not None:
            names = (self.metrics,) if isinstance(self.metrics, str) else tuple(self.metrics)
            object.__setattr__(self, "metrics", names)
            self._check_metrics(names)
        threshold: object = self.threshold
        if not isinstance(threshold, numbers.Real) or not 0 < float(threshold) < 1:
            raise ValueError(
                f"Evaluation(threshold=...) got {threshold!r}. Pass a probability between 0 and 1."
            )
        for name in ("class_dim", "ignore_index"):
            value = getattr(self, name)
            if value is not None and not isinstance(value, numbers.Integral):
                raise TypeError(f"Evaluation({name}=...) got {value!r}. Pass an integer or None.")
        if isinstance(self.class_names, str):
            raise TypeError("Evaluation(class_names=...) got one string. Pass a list of names.")
        if self.class_names is not None:
            object.__setattr__(self, "class_names", tuple(map(str, self.class_names)))

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The chosen metrics, or the task's default ones."""
        return self._known_metrics()[:2] if self.metrics is None else tuple(self.metrics)

    def _known_metrics(self) -> tuple[str, ...]:
        return REGRESSION_METRICS if self.task == "regression" else CLASSIFICATION_METRICS

    def _check_metrics(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self._known_metrics():
                problem = unknown_name("metric", name, self._known_metrics())
                hint = ' It needs task="regression".' if name in REGRESSION_METRICS else ""
                raise ValueError(f"Evaluation(metrics=...): {problem}{hint}")
