"""Hugging Face's conventions: the names of logits and labels, spans, and the model's config."""

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbmonitor.frameworks import fitted_pairs
from nbmonitor.frameworks.evidence import Evidence, Pair, UnscorableError
from nbmonitor.frameworks.loss_calls import IGNORED
from nbmonitor.frameworks.pairing import Reader
from nbmonitor.metrics.evaluation import Evaluation, Task

UNKNOWN = "the loss could not be traced to the model's outputs and one set of labels"
_GENERATION_ARGUMENTS = ("past_key_values", "encoder_outputs", "logits_to_keep")
_TASKS: dict[object, Task] = {
    "regression": "regression",
    "multi_label_classification": "multilabel",
}
_ENDS = ("start", "end")
# An answer's classes are positions. Batches differ in length, so all are filled up to this one.
_POSITIONS = 2**14


def is_generation(arguments: Mapping[str, Any]) -> bool:
    """Whether this forward call is one of `generate`'s."""
    if torch.is_grad_enabled() or "labels" in arguments:
        return False
    return any(name in arguments for name in _GENERATION_ARGUMENTS)


def labels_of(inputs: Any, label_names: Sequence[str]) -> dict[str, Tensor]:
    """The batch's labels. If none is named so, the loss may take them from any of its tensors."""
    items = inputs.items() if isinstance(inputs, Mapping) else ()
    tensors = {name: value for name, value in items if isinstance(value, Tensor)}
    names = ("shift_labels", *label_names, "labels")
    return {name: tensors[name] for name in names if name in tensors} or tensors


def logits_of(outputs: Any) -> dict[str, Tensor]:
    """The tensors that may be predictions, by name. Those of a tuple are named by their place."""
    if not isinstance(outputs, Mapping):
        items = outputs if isinstance(outputs, list | tuple) else [outputs]
        outputs = dict(enumerate(item for item in items if getattr(item, "ndim", 0)))
    tensors = {
        str(name): value
        for name, value in outputs.items()
        if isinstance(value, Tensor) and value.ndim and value.is_floating_point()
    }
    if "logits" in tensors:
        # Others of that name are an auxiliary head's, or a router's.
        return {"logits": tensors["logits"]}
    return {name: value for name, value in tensors.items() if "logits" in name} or tensors


def is_stock(model: Any) -> bool:
    """Whether its `forward` is transformers' own, or PEFT's, which hands on that of its model."""
    while hasattr(type(model), "get_base_model") and model.get_base_model() is not model:
        model = model.get_base_model()
    return str(
        getattr(inspect.getattr_static(type(model), "forward"), "__module__", "")
    ).startswith("transformers.")


def by_convention(seen: Evidence, config: Any, tokens: Any) -> Reader:
    """For one of transformers' own models with its own loss, where that could not be heard."""
    names = [output.name for output in seen.outputs]
    if names == [f"{end}_logits" for end in _ENDS] and all(
        f"{end}_positions" in seen.labels for end in _ENDS
    ):
        return _answer_positions
    if names == ["logits"] and (labels := seen.labels.get("labels")) is not None:
        logits = seen.outputs[0].values
        if (task := _TASKS.get(getattr(config, "problem_type", None))) is not None:
            return lambda batch: {
                "logits": Pair(batch.outputs[0].values.detach(), batch.labels["labels"], None, task)
            }
        is_per_example = logits.ndim == 2 and labels.numel() == len(logits)
        shifts = logits.shape[:-1] == labels.shape and _repeats_the_input(labels, tokens, config)
        if (is_per_example or shifts) and not labels.is_floating_point():
            guess = fitted_pairs.Guess(0, "labels", shifts)
            return lambda batch: {"logits": fitted_pairs.pair_of(batch, guess)}
    raise UnscorableError(UNKNOWN)


def _repeats_the_input(labels: Tensor, tokens: Any, config: Any) -> bool:
    """A decoder can learn from such labels only if it shifts them."""
    if not isinstance(tokens, Tensor) or tokens.shape != labels.shape:
        return False
    kept = labels != IGNORED
    is_decoder = not getattr(config, "is_encoder_decoder", False)
    return is_decoder and bool(kept.any()) and torch.equal(tokens.to(labels)[kept], labels[kept])


def _answer_positions(seen: Evidence) -> dict[str, Pair]:
    pairs = {}
    for end, output in zip(_ENDS, seen.outputs, strict=True):
        logits = output.values.detach()
        true = seen.labels[f"{end}_positions"].to(logits.device, non_blocking=logits.is_cuda)
        true = true.flatten().clamp(min=0)
        pairs[output.name] = Pair(logits, true, true < logits.shape[1], "multiclass")
    return pairs


def as_heads(seen: Evidence, pairs: Mapping[str, Pair]) -> dict[str, Pair]:
    """The pairs by head, where "" is the only one. An answer's two ends also make a "span"."""
    # A model's heads may take turns.
    if len(pairs) == 1 and len({each.name for each in seen.outputs if "logits" in each.name}) < 2:
        return {"": next(iter(pairs.values()))}
    pairs = {name.removesuffix("_logits"): pair for name, pair in pairs.items()}
    return _with_span(pairs) if pairs.keys() == {*_ENDS} else dict(pairs)


def _with_span(pairs: Mapping[str, Pair]) -> dict[str, Pair]:
    heads = {}
    for name, pair in pairs.items():
        missing = max(_POSITIONS - pair.outputs.shape[1], 1)
        heads[name] = pair._replace(outputs=F.pad(pair.outputs, (0, missing), value=-math.inf))
    start, end = heads["start"], heads["end"]
    # With a wrong end, the span is scored against a position that is never predicted.
    true = torch.where(pairs["end"].outputs.argmax(1) == end.targets, start.targets, _POSITIONS - 1)
    kept = [pair.targets >= 0 if pair.mask is None else pair.mask for pair in (start, end)]
    return heads | {"span": start._replace(targets=true, mask=kept[0] & kept[1])}


def completed(evaluation: Evaluation, *, config: Any, heads: Mapping[str, Pair]) -> Any:
    """`evaluation`, with what the user left open filled in. For several heads, one for each."""
    if "span" in heads and evaluation.metrics is None:
        # An F1 over positions would be taken for SQuAD's, which is over words.
        evaluation = dataclasses.replace(evaluation, metrics=("accuracy",))
    if "" not in heads:
        return {name: pair.completed(evaluation) for name, pair in heads.items()}
    evaluation, logits = heads[""].completed(evaluation), heads[""].outputs
    names = getattr(config, "id2label", None) or {}
    if evaluation.class_names is None and evaluation.task == "multiclass" and logits.ndim > 1:
        indices = range(logits.shape[1])
        if len(indices) == len(names) > 1 and names.get(0) != "LABEL_0":
            class_names = [names.get(index, index) for index in indices]
            return dataclasses.replace(evaluation, class_names=class_names)
    return evaluation
