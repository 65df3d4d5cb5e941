"""Hugging Face's conventions: logits, labels, answers' spans, and the model's config."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbmonitor.frameworks.label_guesses import IGNORED, class_axis
from nbmonitor.metrics.evaluation import Evaluation, Task

# These generate text, but their loss takes labels that are already shifted.
_UNSHIFTED = (
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp"),
    *("pegasus", "plbart", "prophetnet", "trocr", "whisper", "xlm", "xlnet"),
)
_GENERATION_ARGUMENTS = ("past_key_values", "encoder_outputs", "logits_to_keep")
_TASKS: dict[object, Task] = {
    "regression": "regression",
    "multi_label_classification": "multilabel",
}
ANSWER_LABELS = ("start_positions", "end_positions")
# An answer's classes are positions. Batches differ in length, so all are filled up to this one.
_POSITIONS = 2**14

Heads = dict[str, Tensor]


def is_generation(arguments: Mapping[str, Any]) -> bool:
    """Whether this forward call is one of `generate`'s."""
    if torch.is_grad_enabled() or "labels" in arguments:
        return False
    return any(name in arguments for name in _GENERATION_ARGUMENTS)


def loss_of(outputs: Any) -> Tensor | None:
    """From what a model or `compute_loss` returns."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("loss")
    elif isinstance(outputs, list | tuple) and outputs:
        outputs = outputs[0]
    return outputs if isinstance(outputs, Tensor) and outputs.ndim <= 1 else None


def logits_of(outputs: Any) -> Tensor | None:
    """From a `ModelOutput`, a dict, a tuple that may start with the loss, or a bare tensor."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits")
    elif isinstance(outputs, list | tuple):
        outputs = next((item for item in outputs[:2] if getattr(item, "ndim", 0)), None)
    return outputs if isinstance(outputs, Tensor) else None


def answers(outputs: Any, tensors: Mapping[str, Tensor]) -> tuple[Heads, Heads, Heads] | None:
    """In question answering: logits, targets and masks for the "start", "end" and whole "span"."""
    if isinstance(outputs, Mapping):
        ends: list[Any] = [outputs.get("start_logits"), outputs.get("end_logits")]
    else:
        ends = [*outputs[1:3]] if isinstance(outputs, list | tuple) else []
    if [getattr(each, "ndim", 0) for each in ends] != [2, 2]:
        return None
    logits, targets, masks = {}, {}, {}
    for head, scores, name in zip(("start", "end"), ends, ANSWER_LABELS, strict=True):
        true = tensors[name].to(scores.device, non_blocking=scores.is_cuda).flatten().clamp(min=0)
        logits[head] = F.pad(scores.detach(), (0, _POSITIONS - scores.shape[1]), value=-math.inf)
        # As in the loss, an answer beyond the text is left out.
        targets[head], masks[head] = true, true < scores.shape[1]
    # With a wrong end, the span is scored against a position that is never predicted.
    ends_right = logits["end"].argmax(1) == targets["end"]
    logits["span"], masks["span"] = logits["start"], masks["start"] & masks["end"]
    targets["span"] = torch.where(ends_right, targets["start"], _POSITIONS - 1)
    return logits, targets, masks


def for_answers(evaluation: Evaluation) -> Evaluation:
    """An F1 over positions would be taken for SQuAD's, which is over words."""
    return dataclasses.replace(evaluation, metrics=evaluation.metrics or ("accuracy",))


def usual_shift(
    model: Any, logits: Tensor, labels: Tensor, tokens: Tensor | None, *, own_loss: bool
) -> bool | None:
    """Whether a position is about the next label; None if unknown. May wait for a device."""
    config = getattr(model, "config", None)
    if logits.ndim > 3 or labels.ndim != 2 or labels.is_floating_point():
        return False
    if getattr(config, "is_encoder_decoder", False) or "MaskedLM" in type(model).__name__:
        return False
    if getattr(config, "model_type", None) in _UNSHIFTED:
        return False
    generates = hasattr(model, "can_generate") and model.can_generate()
    if generates and own_loss:
        return True
    if tokens is not None and tokens.shape == labels.shape:
        # Labels that repeat the input make sense only if the loss shifts them.
        tokens = tokens.to(labels.device)
        if _repeats(labels, tokens):
            return True
        if _repeats(labels[:, :-1], tokens[:, 1:]):
            return False
    return None if generates else False


def task_of(model: Any, labels: Tensor) -> Task | None:
    """The task by the model's config, unless it is to choose one class."""
    config = getattr(model, "config", None)
    if labels.is_floating_point() and getattr(config, "num_labels", None) == 1:
        return _TASKS.get(getattr(config, "problem_type", None), "regression")
    return _TASKS.get(getattr(config, "problem_type", None))


def completed(evaluation: Evaluation, *, model: Any, logits: Tensor, labels: Tensor) -> Evaluation:
    """`evaluation`, with what the user left open taken from the model."""
    config, task = getattr(model, "config", None), evaluation.task or task_of(model, labels)
    class_dim, class_names = evaluation.class_dim, evaluation.class_names
    if class_dim is None and logits.ndim == 3 and logits.shape[:2] == labels.shape[:2]:
        class_dim = -1
    elif class_dim is None and logits.ndim > 3 and config is not None:
        class_dim = class_axis(logits, labels) or 1
    names = getattr(config, "id2label", None) or {}
    if class_names is None and task in (None, "multiclass") and logits.ndim > 1:
        indices = range(logits.shape[1 if class_dim is None else class_dim])
        if len(indices) == len(names) > 1 and names.get(0) != "LABEL_0":
            class_names = [names.get(index, index) for index in indices]
    return dataclasses.replace(evaluation, task=task, class_dim=class_dim, class_names=class_names)


def _repeats(labels: Tensor, tokens: Tensor) -> bool:
    kept = labels != IGNORED
    return bool(kept.any()) and torch.equal(tokens[kept], labels[kept])
