"""The gradients that autograd gives, and what a backward pass says about a model."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from nbmonitor.checks.finite import non_finite_names
from nbmonitor.checks.sandbox import Evaluation, Sandbox
from nbmonitor.records import Finding
from nbmonitor.text import counted, name_list

_WRONG_SHAPE = re.compile(r"Function \S+ returned an invalid gradient at index (\d+) - got .*")


@dataclass(frozen=True)
class Backward:
    """One backward pass. A tensor that the loss does not reach is in neither dict."""

    loss: float
    gradients: dict[str, Tensor]
    misshapen: dict[str, str]
    """Autograd's complaint, for each tensor behind a gradient of the wrong shape."""


class _WrongShapeError(Exception):
    def __init__(self, complaints: dict[str, str]) -> None:
        self.complaints = complaints


def run_backward(sandbox: Sandbox, names: Collection[str]) -> Backward:
    """The gradients of the named parameters and inputs."""
    misshapen: dict[str, str] = {}
    while True:
        tracked = dict.fromkeys(names, True) | dict.fromkeys(misshapen, False)
        wanted = [name for name in names if name not in misshapen]
        try:
            with sandbox.evaluate(tracked) as evaluation:
                gradients = _differentiate(evaluation, wanted)
                blamed = {name: misshapen[name] for name in names if name in misshapen}
                return Backward(evaluation.loss.item(), gradients, blamed)
        except _WrongShapeError as error:
            # Autograd gives up at the first one. Without those tensors it gets further.
            misshapen |= error.complaints


def backward_findings(
    backward: Backward, parameters: Iterable[str], earlier: Iterable[Finding]
) -> list[Finding]:
    """What `backward` shows about the named trainable parameters, beyond `earlier` findings."""
    findings = []
    if names := list(backward.misshapen):
        message = f"The gradient has the wrong shape for {name_list(names)}: "
        message += f"{backward.misshapen[names[0]]}."
        advice = "backward must return one gradient for each input, in its order and shape."
        findings.append(Finding("gradient_shape", "error", 0, names[0], message, advice))
    reached = backward.gradients.keys() | backward.misshapen.keys()
    if names := [name for name in parameters if name not in reached]:
        message = f"The loss does not reach {counted(len(names), 'trainable parameter')}: "
        message += f"{name_list(names)}."
        advice = (
            "Look for detach(), .data, item(), no_grad or a layer that is never called. "
            "If they are unused on purpose, freeze them."
        )
        findings.append(Finding("not_updating", "warning", 0, names[0], message, advice))
    if not any(finding.rule == "non_finite" for finding in earlier):
        findings += _non_finite_findings(backward)
    return findings


def _non_finite_findings(backward: Backward) -> list[Finding]:
    if not math.isfinite(backward.loss):
        message = f"The loss is {backward.loss} before any training."
        advice = "Look for NaN in the inputs, and for a log, root or division at zero."
        return [Finding("non_finite", "error", 0, "loss/total", message, advice)]
    if names := non_finite_names(backward.gradients):
        message = "The loss is finite, but there is NaN or infinity in the gradient of "
        message += f"{name_list(names)}."
        advice = "Run it under torch.autograd.detect_anomaly() to find the operation."
        return [Finding("non_finite", "error", 0, names[0], message, advice)]
    return []


def _differentiate(evaluation: Evaluation, names: Collection[str]) -> dict[str, Tensor]:
    loss, leaves = evaluation
    if not names or not loss.requires_grad:
        return {}
    # Given edges instead of tensors, backward keeps the promotion to float64 in force.
    root = get_gradient_edge(loss)
    nodes = _nodes_from(root.node)
    started: list[Node] = []
    hooks = [node.register_prehook(partial(_note, started, node)) for node in nodes]
    try:
        if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
            _backward_to_every_leaf(root, loss, nodes, leaves)
        else:
            edges = [get_gradient_edge(leaves[name]) for name in names]
            torch.autograd.backward([root], [torch.ones_like(loss)], inputs=edges)
    except RuntimeError as error:
        if (complaint := _WRONG_SHAPE.search(str(error))) and started:
            behind = _leaves_behind(started[-1], int(complaint[1]), leaves)
            if behind:
                raise _WrongShapeError(dict.fromkeys(behind, complaint[0])) from error
        raise
    finally:
        for hook in hooks:
            hook.remove()
    return {name: gradient for name in names if (gradient := leaves[name].grad) is not None}


def _note(started: list[Node], node: Node, _gradients: object) -> None:
    started.append(node)


def _backward_to_every_leaf(
    root: Any, loss: Tensor, nodes: Iterable[Node], leaves: Mapping[str, Tensor]
) -> None:
    """Reentrant checkpoints refuse `inputs=`, so the gradients of outside tensors are put back."""
    own = set(map(id, leaves.values()))
    outside = [(leaf, leaf.grad) for leaf in _variables(nodes) if id(leaf) not in own]
    try:
        for leaf, _ in outside:
            leaf.grad = None
        torch.autograd.backward([root], [torch.ones_like(loss)], retain_graph=True)
    finally:
        for leaf, gradient in outside:
            leaf.grad = gradient


def _leaves_behind(node: Node, index: int, leaves: Mapping[str, Tensor]) -> list[str]:
    edges = node.next_functions
    if index >= len(edges) or (start := edges[index][0]) is None:
        return []
    behind = set(map(id, _variables(_nodes_from(start))))
    return [name for name, leaf in leaves.items() if id(leaf) in behind]


def _variables(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _nodes_from(start: Node) -> set[Node]:
    found, pending = {start}, [start]
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                pending.append(node)
    return found
