"""The user's description of a model's task."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from nbmonitor.errors import unknown_name
from nbmonitor.schema import METRICS, RANKING_METRICS, top_k

Task = Literal["multiclass", "binary", "multilabel", "regression"]

TASKS: tuple[Task, ...] = get_args(Task)
CLASSIFICATION_METRICS, REGRESSION_METRICS = (
    tuple(name for name, metric in METRICS.items() if metric.family == family)
    for family in ("classification", "regression")
)


_OTHER_NAMES = {
    **dict.fromkeys(("auc", "roc_auc"), "auroc"),
    **dict.fromkeys(("ap", "map", "pr_auc", "auprc"), "average_precision"),
    **dict.fromkeys(("jaccard", "miou"), "iou"),
    "ppl": "perplexity",
}


class _UsualIndex(int):
    """torch's `ignore_index`, told apart from one that the user gave."""


_USUAL_INDEX = _UsualIndex(-100)


@dataclass(frozen=True)
class Evaluation:
    """How `outputs` and `targets` are scored.

    Integer class indices need no `task`. `metrics` defaults to accuracy and F1, or to MAE and
    RMSE, and "top_5" is a top-k accuracy, for any k.
    `threshold` is a probability, whether or not the outputs are logits, which the run's
    outputs show unless `from_logits` says. `class_dim` is needed only where the shapes leave the
    class axis ambiguous, and `batch_dim` only to count the examples of time-first batches.
    A regression has no `ignore_index` unless one is passed.
    """

    task: Task | None = None
    metrics: Sequence[str] | None = None
    from_logits: bool | None = None
    threshold: float = 0.5
    class_dim: int | None = None
    ignore_index: float | None = _USUAL_INDEX
    class_names: Sequence[str] | None = None
    batch_dim: int | None = None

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
        for name in ("class_dim", "ignore_index", "batch_dim"):
            value = getattr(self, name)
            any_number = name == "ignore_index" and self.task == "regression"
            if value is not None and not isinstance(
                value, numbers.Real if any_number else numbers.Integral
            ):
                raise TypeError(f"Evaluation({name}=...) got {value!r}. Pass an integer or None.")
        if self.batch_dim is not None and self.batch_dim < 0:
            raise ValueError(
                f"Evaluation(batch_dim=...) got {self.batch_dim}. Count from the first axis: "
                "pass 1 for time-first batches."
            )
        if isinstance(self.class_names, str):
            raise TypeError("Evaluation(class_names=...) got one string. Pass a list of names.")
        if self.class_names is not None:
            object.__setattr__(self, "class_names", tuple(map(str, self.class_names)))

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The chosen metrics, or the task's default ones."""
        return self._known_metrics()[:2] if self.metrics is None else tuple(self.metrics)

    @property
    def ranking_metrics(self) -> tuple[str, ...]:
        """Those of the chosen metrics that counts cannot give."""
        return tuple(name for name in self.metric_names if name in RANKING_METRICS)

    @property
    def ignored_target(self) -> float | None:
        """`ignore_index`, except that -100 is as good a target as any for a regression."""
        if isinstance(self.ignore_index, _UsualIndex):
            return None if self.task == "regression" else int(self.ignore_index)
        return self.ignore_index

    def _known_metrics(self) -> tuple[str, ...]:
        return REGRESSION_METRICS if self.task == "regression" else CLASSIFICATION_METRICS

    def _check_metrics(self, names: Sequence[str]) -> None:
        known, has_classes = self._known_metrics(), self.task != "regression"
        for name in names:
            if self.task == "multilabel" and (top_k(name) or name == "perplexity"):
                raise ValueError(
                    f"Evaluation(metrics=...): {name!r} needs one class for each example, which a "
                    'multilabel task lacks. Choose another, such as "average_precision".'
                )
            if name not in known and not (has_classes and top_k(name)):
                problem = unknown_name("metric", name, [*known, *["top_5"] * has_classes])
                hint = ' It needs task="regression".' if name in REGRESSION_METRICS else ""
                if (ours := _OTHER_NAMES.get(text := str(name).lower(), text)) in known:
                    hint = f" Here it is called {ours!r}."
                raise ValueError(f"Evaluation(metrics=...): {problem}{hint}")
