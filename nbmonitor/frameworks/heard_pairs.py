"""Picks, from the calls of loss functions, those that compared the model's outputs with labels.

The choice may wait for a device, so it is made once for each form of batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nbmonitor.frameworks.evidence import (
    Evidence,
    Output,
    Pair,
    UnscorableError,
    same_values,
    shares_memory,
)
from nbmonitor.frameworks.loss_calls import IGNORED, LossCall, used_by
from nbmonitor.metrics.evaluation import Task

# How many of a call's values are looked for in an output, to tell that they are a copy of it.
_SAMPLE = 4


class Link(NamedTuple):
    """A call and an output, by index. `swapped` is for `mse_loss(targets, outputs)`."""

    call: int
    output: int
    swapped: bool = False


# By the output's name. Several links are the chunks of one comparison.
Choice = dict[str, list[Link]]


def choose(seen: Evidence) -> Choice:
    """Empty if no call that counts is about the outputs. Raises if they contradict each other."""
    used = _used(seen)
    links = [link for index in used for link in _copies(seen, index)[:1]]
    labelled = [link for link in links if _has_labels(seen, link)]
    if not labelled and any(seen.calls[link.call].has_classes for link in links):
        raise UnscorableError("the loss compares the outputs with something other than labels")
    links = labelled or _transformed(seen, used)
    choice: Choice = {}
    for link in links:
        choice.setdefault(seen.outputs[link.output].name, []).append(link)
    return {name: _one_comparison(seen, links) for name, links in choice.items()}


def pair_of(seen: Evidence, links: list[Link]) -> Pair:
    """What these calls were given. Never waits."""
    calls = [_call_of(seen, link) for link in links]
    call = calls[0]
    outputs, targets = call.outputs, call.targets
    if len(calls) > 1:
        outputs = torch.cat([each.outputs for each in calls])
        targets = torch.cat([each.targets for each in calls])
    if not call.has_classes:
        outputs, targets = torch.atleast_1d(outputs, targets)
    if call.is_regression:
        return Pair(outputs, targets, None, "regression")
    if not call.has_classes:
        single = outputs.ndim < 2 or 1 in (outputs.shape[1], outputs.shape[-1])
        task: Task = "binary" if single else "multilabel"
        return Pair(outputs, targets, None, task, call.operator.endswith("logits"))
    if outputs.ndim == 1:
        outputs, targets = outputs[None], targets[None]
    mask = None if call.ignore_index == IGNORED else targets != call.ignore_index
    return Pair(outputs, targets, mask, "multiclass", True)


def _call_of(seen: Evidence, link: Link) -> LossCall:
    call = seen.calls[link.call]
    return call._replace(outputs=call.targets, targets=call.outputs) if link.swapped else call


def _used(seen: Evidence) -> list[int]:
    if seen.has_graph and seen.loss is not None:
        return used_by(seen.loss, seen.calls)
    return [i for i in range(len(seen.calls)) if _is_the_loss(seen, i)] or [*range(len(seen.calls))]


def _is_the_loss(seen: Evidence, index: int) -> bool:
    return seen.loss is not None and shares_memory(seen.loss, seen.calls[index].result)


def _copies(seen: Evidence, index: int) -> list[Link]:
    """To each output of which the call was given a view, or else a copy, whole or in part."""
    ways = (False, True) if seen.calls[index].is_regression else (False,)
    links = [Link(index, output, way) for way in ways for output in range(len(seen.outputs))]
    copies = [
        link for link in links if _is_copy(_call_of(seen, link), seen.outputs[link.output].values)
    ]
    return sorted(
        copies,
        key=lambda link: (
            not shares_memory(_call_of(seen, link).outputs, seen.outputs[link.output].values)
        ),
    )


def _is_copy(call: LossCall, output: Tensor) -> bool:
    if not _fits(call, output):
        return False
    # Only the first example's first scores, as a language model's logits are large.
    given = (
        call.outputs.movedim(1, -1) if call.has_classes and call.outputs.ndim > 1 else call.outputs
    )
    sample = torch.atleast_1d(given[(0,) * (given.ndim - 1)])[:_SAMPLE].to(output)
    among = output.narrow(_class_axis(call, output), 0, len(sample)) if call.has_classes else output
    return all(bool((among == value).any()) for value in sample)


def _class_axis(call: LossCall, output: Tensor) -> int:
    width = call.outputs.shape[min(1, call.outputs.ndim - 1)]
    if output.shape == call.outputs.shape and output.ndim > 3:
        return 1
    return -1 if output.shape[-1] == width or output.ndim < 2 else 1


def _fits(call: LossCall, output: Tensor) -> bool:
    if not call.outputs.numel() or not output.numel():
        return False
    if not call.has_classes:
        return call.outputs.numel() <= output.numel()
    width = call.outputs.shape[min(1, call.outputs.ndim - 1)]
    return output.ndim > 0 and width in (output.shape[-1], *output.shape[1:2])


def _has_labels(seen: Evidence, link: Link) -> bool:
    """Not so with a teacher's outputs, a blend of labels, or the places of a contrastive loss."""
    call, output = _call_of(seen, link), seen.outputs[link.output].values
    targets, labels = call.targets, seen.labels.values()
    if any(same_values(targets, each) for each in labels):
        return True
    if call.has_classes and targets.is_floating_point():
        # Smoothed one-hot rows hold only two values.
        is_smoothed = targets.ndim > 1 and len(targets.unique()) == 2
        return is_smoothed and any(same_values(targets.argmax(1), each) for each in labels)
    # Made from a tensor of the batch, perhaps with padding taken out of both.
    sizes = {targets.numel(), output.numel()}
    if call.has_classes:
        if output.ndim > 2:
            return True
        if targets.numel() > 3 and same_values(targets, torch.arange(targets.numel())):
            return False
        sizes.add(len(output))
    elif not call.is_regression and targets.ndim == 2:
        sizes.add(len(targets))
    return any(each.numel() in sizes for each in labels)


def _transformed(seen: Evidence, used: list[int]) -> list[Link]:
    """Calls on a function of the only output, such as its log-softmax or a larger picture."""
    if len(seen.outputs) != 1:
        return []
    output = seen.outputs[0]
    links = [
        Link(index, 0)
        for index in used
        if _fits(seen.calls[index], output.values)
        # Any other might be a teacher's.
        and (seen.has_graph or index < output.losses_before or _is_the_loss(seen, index))
    ]
    links = [link for link in links if _has_labels(seen, link)]
    if len(links) > 1:
        raise UnscorableError("the loss has several terms, and none takes the outputs as they are")
    return links


def _one_comparison(seen: Evidence, links: list[Link]) -> list[Link]:
    def output(link: Link) -> Output:
        return seen.outputs[link.output]

    # A distance beside a classification loss is a penalty.
    links = [link for link in links if not seen.calls[link.call].is_regression] or links
    if not seen.has_graph:
        # A model that is given labels computes a loss, even if its caller has another.
        links = [link for link in links if link.call >= output(link).losses_before] or links
    kept: list[Link] = []
    for link in links:
        call = _call_of(seen, link)
        for other in (_call_of(seen, each) for each in kept):
            repeats = _repeats(call.targets, other.targets)
            # In a small batch, mixup's second labels may equal the first by chance.
            may_differ = call.targets.numel() == seen.size and not shares_memory(
                call.targets, other.targets
            )
            if (may_differ or not repeats) and same_values(call.outputs, other.outputs):
                raise UnscorableError("the loss compares the outputs with several sets of labels")
            if repeats:
                break
        else:
            kept.append(link)
    if len({output(link).call for link in kept}) > 1:
        labels = seen.labels.values()
        kept = [k for k in kept if any(same_values(_call_of(seen, k).targets, y) for y in labels)]
        if len(kept) != 1:
            raise UnscorableError("the loss comes from several calls of the model")
    _check_reduction(seen, [_call_of(seen, link) for link in kept])
    return kept


def _repeats(targets: Tensor, earlier: Tensor) -> bool:
    is_next_chunk = shares_memory(targets, earlier) and targets.data_ptr() != earlier.data_ptr()
    return not is_next_chunk and same_values(targets, earlier)


def _check_reduction(seen: Evidence, calls: list[LossCall]) -> None:
    """After `reduction="none"`, a mask that we do not see may leave positions out."""
    is_per_example = calls[0].outputs.ndim <= 2 and calls[0].outputs.shape[:1] == (seen.size,)
    if not calls[0].result.ndim or is_per_example:
        return
    total = torch.stack([call.result.detach().double().sum() for call in calls]).sum()
    terms = sum(int((call.targets != call.ignore_index).sum()) for call in calls)
    if seen.error_as_sum(total, terms) > 8 * torch.finfo(calls[0].result.dtype).eps:
        raise UnscorableError("the loss weights or masks its positions after computing them")
