"""What was seen of one batch, and the outputs and targets that are to be scored."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbmonitor.frameworks.loss_calls import IGNORED, LossCall
from nbmonitor.metrics.evaluation import Evaluation, Task


class UnscorableError(Exception):
    """Says why it is not known what the loss compared."""


@dataclass
class Output:
    """A tensor of the model's call number `call`, which ended after `losses_before` loss calls."""

    name: str
    values: Tensor
    call: int = 0
    losses_before: int = 0
    # In each row, the class that the gradient raises most, or -1 if it raises none.
    raised: Tensor | None = None

    def hear_gradient(self, gradient: Tensor | None) -> None:
        """A tensor hook."""
        if gradient is not None and gradient.numel():
            lowest, classes = gradient.detach().min(-1)
            self.raised = torch.where(lowest < 0, classes, -1)


@dataclass
class Evidence:
    """`labels` are the batch's tensors that may be targets, and `size` counts its examples."""

    labels: dict[str, Tensor]
    size: int | None
    outputs: list[Output] = field(default_factory=list)
    calls: list[LossCall] = field(default_factory=list)
    loss: Tensor | None = None
    # What a sum of losses may have been divided by, other than the number of its terms.
    divisors: list[Any] = field(default_factory=list)

    @property
    def form(self) -> tuple[object, ...]:
        """The same for batches that went through the same code, so that a verdict holds for all."""
        calls = ((call.operator, call.targets.dtype, call.result.ndim > 0) for call in self.calls)
        return *calls, *(output.name for output in self.outputs), *self.labels

    @property
    def has_graph(self) -> bool:
        """Whether autograd can tell what the loss came from."""
        return self.loss is not None and self.loss.grad_fn is not None

    def error_as_sum(self, total: Tensor, terms: Tensor | int) -> float:
        """How far, relatively, the loss is from `total` or a mean of it. Waits for the device."""
        if self.loss is None:
            return float("inf")
        loss = float(self.loss.detach().float().mean())
        means = (float(total) / float(n) for n in (1, terms, *self.divisors) if float(n))
        errors = (abs(mean - loss) / max(abs(loss), 1e-30) for mean in means)
        return min((error for error in errors if error >= 0), default=float("inf"))


class Pair(NamedTuple):
    """Outputs and their targets. Classes, if the task has them, are on axis 1."""

    outputs: Tensor
    targets: Tensor
    mask: Tensor | None = None
    task: Task | None = None
    from_logits: bool | None = None

    def completed(self, evaluation: Evaluation) -> Evaluation:
        """`evaluation`, with what the loss tells of these outputs."""
        known: dict[str, Any] = {"task": evaluation.task or self.task}
        if self.task == "multiclass":
            known["class_dim"] = 1
        elif self.task == "multilabel" and evaluation.class_dim is None:
            known["class_dim"] = -1 if self.outputs.ndim == 3 else 1
        if self.from_logits is not None:
            known["from_logits"] = self.from_logits
        return dataclasses.replace(evaluation, **known)


def next_labels(labels: Tensor) -> Tensor:
    """Each position's next label. Moving the labels spares a copy of the logits."""
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)


def shares_memory(first: Tensor, second: Tensor) -> bool:
    """Whether they are views of one tensor."""
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr() != 0


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether they are equal but for shape and dtype. Waits for the device."""
    if first.numel() != second.numel():
        return False
    return bool((first.flatten() == second.flatten().to(first.device)).all())
