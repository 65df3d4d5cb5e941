"""Works out from the first batch how outputs line up with targets."""

from typing import NamedTuple

from torch import Tensor

from nbmonitor.metrics.evaluation import Evaluation, Task


class Layout(NamedTuple):
    """The task, and the outputs' axis of classes, labels or columns (None: one score each).

    `ndim` is the outputs' number of axes, if one fewer can only mean a squeezed batch of one.
    """

    task: Task
    axis: int | None
    width: int
    ndim: int | None


def shape_error(outputs: Tensor, targets: Tensor, fix: str) -> ValueError:
    """The error for outputs and targets that do not line up."""
    return ValueError(
        f"outputs of shape {tuple(outputs.shape)} do not fit targets of shape "
        f"{tuple(targets.shape)}. {fix}"
    )


def same_but_for_ones(first: Tensor, second: Tensor) -> bool:
    """Whether the shapes differ only by axes of length 1, as (N, 1) and (N,) do."""
    return [n for n in first.shape if n != 1] == [n for n in second.shape if n != 1]


def holds_indices(outputs: Tensor, targets: Tensor, axis: int) -> bool:
    """Whether `targets` has one value for each slice of `outputs` along `axis`."""
    before, after = outputs.shape[:axis], outputs.shape[axis:][1:]
    shapes = [(*before, *after), (*before, 1, *after)]
    if before[:1] == (1,):
        shapes.append((*before[1:], *after))
    return tuple(targets.shape) in shapes


def infer_layout(options: Evaluation, outputs: Tensor, targets: Tensor) -> Layout:
    """The layout of these outputs, or an error that says what to pass."""
    if options.class_dim is not None and not -outputs.ndim <= options.class_dim < outputs.ndim:
        raise ValueError(
            f"Evaluation(class_dim={options.class_dim}) is not an axis of outputs of shape "
            f"{tuple(outputs.shape)}. Pass the axis that holds the classes."
        )
    task = options.task or _infer_task(outputs, targets)
    if task != "regression" and not outputs.is_floating_point():
        raise TypeError(
            f"outputs have dtype {outputs.dtype}. Pass the model's logits or probabilities, "
            "not predicted classes."
        )
    axis = _axis(task, options, outputs, targets)
    if axis is not None and axis > 1 and axis == outputs.ndim - 1:
        axis = -1
    width = 1 if axis is None else outputs.shape[axis]
    if task == "multiclass" and width < 2:
        raise shape_error(outputs, targets, 'For one score each, pass Evaluation(task="binary").')
    if task == "binary" and width > 2:
        raise shape_error(
            outputs, targets, f'For {width} classes, pass Evaluation(task="multiclass").'
        )
    classes = 2 if task == "binary" else width
    if options.class_names is not None and len(options.class_names) != classes:
        raise ValueError(
            f"Evaluation(class_names=...) has {len(options.class_names)} names, but the outputs "
            f"have {classes} classes. Pass one name for each."
        )
    if outputs.ndim == 1 and axis == 0 and options.class_dim is None:
        # The first batch is itself a squeezed one.
        return Layout(task, 1, width, 2)
    return Layout(task, axis, width, None if 1 in outputs.shape[1:] else outputs.ndim)


def _infer_task(outputs: Tensor, targets: Tensor) -> Task:
    if targets.is_floating_point():
        raise ValueError(
            "targets are floating-point, so the task is not clear. Pass evaluation=Evaluation("
            'task=...) to watch, with "binary", "multiclass" (one-hot or soft targets), '
            '"multilabel" or "regression".'
        )
    if not same_but_for_ones(outputs, targets):
        return "multiclass"
    if outputs.ndim <= 1 or 1 in (outputs.shape[1], outputs.shape[-1]):
        return "binary"
    raise ValueError(
        f"outputs and targets both have shape {tuple(outputs.shape)}, so the task is not clear. "
        'Pass evaluation=Evaluation(task=...) to watch, with "multiclass" (one-hot targets), '
        '"multilabel", "binary" or "regression".'
    )


def _axis(task: Task, options: Evaluation, outputs: Tensor, targets: Tensor) -> int | None:
    elementwise = same_but_for_ones(outputs, targets)
    if task in ("regression", "multilabel") and not elementwise:
        raise shape_error(outputs, targets, f"For {task} they need the same shape.")
    if task == "binary" and elementwise:
        return None
    if task == "multilabel" and outputs.ndim == 1 and options.class_dim is None:
        # One label of several examples, unless the names say that it is one example.
        return 0 if len(options.class_names or ()) == len(outputs) else None
    if task == "regression" and options.class_dim is None:
        return 1 if outputs.ndim == 2 else None
    last = outputs.ndim - 1
    given = options.class_dim
    usual = {min(1, last), last} if given is None else {given % outputs.ndim}
    axes = [axis for axis in usual if axis >= 0]
    if not elementwise:
        axes = [axis for axis in axes if holds_indices(outputs, targets, axis)]
    if len(axes) > 1 and options.class_names is not None:
        axes = [axis for axis in axes if outputs.shape[axis] == len(options.class_names)] or axes
    if not axes:
        raise shape_error(
            outputs,
            targets,
            "Pass outputs of (N, C, ...) or (N, ..., C), and targets without the class axis.",
        )
    if len(axes) > 1:
        raise ValueError(
            f"In outputs of shape {tuple(outputs.shape)} the classes could be on axis 1 or on "
            "the last. Pass evaluation=Evaluation(class_dim=1) or class_dim=-1 to watch."
        )
    return axes[0]
