"""Lines up a Hugging Face model's logits with its labels, and reads the task from its config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nbmonitor.metrics.evaluation import Evaluation, Task

_IGNORED = -100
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


def is_generation(arguments: Mapping[str, Any]) -> bool:
    """Whether this forward call is one of `generate`'s."""
    return "labels" not in arguments and any(name in arguments for name in _GENERATION_ARGUMENTS)


def logits_of(outputs: Any) -> Tensor | None:
    """From a `ModelOutput`, a dict, a tuple that may start with the loss, or a bare tensor."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits")
    elif isinstance(outputs, list | tuple):
        outputs = next((item for item in outputs[:2] if getattr(item, "ndim", 0)), None)
    return outputs if isinstance(outputs, Tensor) else None


def predicts_next_token(model: Any, logits: Tensor, inputs: Mapping[str, Any]) -> bool:
    """Whether the logits at one position are about the label at the next. May wait for a device."""
    config, labels, tokens = (
        getattr(model, "config", None),
        inputs["labels"],
        inputs.get("input_ids"),
    )
    if logits.ndim != 3 or getattr(config, "is_encoder_decoder", False):
        return False
    if getattr(config, "model_type", None) in _UNSHIFTED or "MaskedLM" in type(model).__name__:
        return False
    if hasattr(model, "can_generate") and model.can_generate():
        return True
    # A model of the user's own: labels that repeat the input make sense only if it shifts them.
    if not isinstance(tokens, Tensor) or tokens.shape != labels.shape:
        return False
    kept = labels != _IGNORED
    return bool(kept.any()) and torch.equal(tokens.to(labels.device)[kept], labels[kept])


def shifted(labels: Tensor) -> Tensor:
    """Each position's next label. Moving the labels spares a copy of the logits."""
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=_IGNORED)


def completed(evaluation: Evaluation, *, model: Any, logits: Tensor, labels: Tensor) -> Evaluation:
    """`evaluation`, with what the user left open taken from the model."""
    config = getattr(model, "config", None)
    task = evaluation.task or _TASKS.get(getattr(config, "problem_type", None))
    if task is None and labels.is_floating_point() and getattr(config, "num_labels", None) == 1:
        task = "regression"
    class_dim, class_names = evaluation.class_dim, evaluation.class_names
    # Sizes may coincide: it is (batch, token, class), but (batch, class, height, width).
    if class_dim is None and logits.ndim == 3 and logits.shape[:2] == labels.shape[:2]:
        class_dim = -1
    elif class_dim is None and logits.ndim > 3 and config is not None:
        class_dim = 1
    names = getattr(config, "id2label", None) or {}
    if class_names is None and task in (None, "multiclass") and logits.ndim > 1:
        indices = range(logits.shape[1 if class_dim is None else class_dim])
        if len(indices) == len(names) > 1 and names.get(0) != "LABEL_0":
            class_names = [names.get(index, index) for index in indices]
    return dataclasses.replace(evaluation, task=task, class_dim=class_dim, class_names=class_names)
