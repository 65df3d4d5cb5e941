"""Findings about a model and its optimizers, before any training."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nbmonitor.checks.backward import backward_findings, run_backward
from nbmonitor.checks.finite import non_finite_findings
from nbmonitor.checks.hidden import find_hidden, hidden_findings
from nbmonitor.checks.inventory import Inventory, name_models, take_inventory
from nbmonitor.checks.ownership import list_holdings, ownership_findings
from nbmonitor.checks.sandbox import LossFunction, Models, Sandbox, obstacle
from nbmonitor.records import Finding
from nbmonitor.text import name_list


def check_model(
    model: Models,
    optimizer: Optimizer | Mapping[str, Optimizer] | Sequence[Optimizer] | None = None,
    loss_fn: LossFunction | None = None,
    *inputs: Any,
) -> list[Finding]:
    """What is wrong with the set-up: an empty list if nothing is.

    Given `loss_fn`, it also runs `loss_fn(model, *inputs)` forward and backward once, on copies.
    The model, its gradients and buffers, and the random state stay as they are.
    """
    findings = setup_findings(name_models(model), _name_optimizers(optimizer))
    if loss_fn is None:
        if inputs:
            raise TypeError("Inputs need a loss_fn, which is called as loss_fn(model, *inputs).")
        return findings
    sandbox = Sandbox(model, loss_fn, inputs, double=False)
    if problem := obstacle(sandbox.inventory, sandbox.inputs.values()):
        message = "The loss and its gradients were not checked."
        return [*findings, Finding("loss_not_checked", "note", 0, None, message, problem)]
    trainable = [name for name, p in sandbox.inventory.parameters.items() if p.requires_grad]
    return [*findings, *backward_findings(run_backward(sandbox, trainable), trainable, findings)]


def setup_findings(
    models: Mapping[str, nn.Module], optimizers: Mapping[str, Optimizer]
) -> list[Finding]:
    """What is wrong without a forward pass. A model's key prefixes its names, unless it is ""."""
    inventory = take_inventory(models)
    holdings = list_holdings(optimizers)
    hidden = find_hidden(inventory)
    hidden_ids = {id(parameter) for place in hidden for parameter in place.parameters}
    held_ids = {id(parameter) for parameters in holdings.values() for parameter in parameters}
    return [
        *non_finite_findings(inventory),
        *ownership_findings(inventory, holdings, hidden_ids),
        *hidden_findings(hidden, held_ids),
        *_resized_findings(inventory),
    ]


def _resized_findings(inventory: Inventory) -> list[Finding]:
    names = [
        name
        for name, parameter in inventory.parameters.items()
        if parameter.is_leaf
        and parameter.grad is not None
        and parameter.grad.shape != parameter.shape
    ]
    if not names:
        return []
    message = f"The stored gradient no longer has the shape of {name_list(names)}."
    advice = "After resizing a parameter through .data, set its .grad to None."
    return [Finding("gradient_shape", "warning", 0, names[0], message, advice)]


def _name_optimizers(optimizer: object) -> dict[str, Optimizer]:
    named: dict[str, Any]
    if isinstance(optimizer, Mapping):
        named = dict(optimizer)
    elif isinstance(optimizer, list | tuple):
        named = {str(index): each for index, each in enumerate(optimizer)}
    else:
        named = {} if optimizer is None else {"": optimizer}
    for each in named.values():
        if not hasattr(each, "param_groups"):
            raise TypeError(
                f"optimizer must be a torch optimizer, several, or None, not "
                f"{type(each).__name__}. Without one, call check_model(model, None, loss_fn, ...)."
            )
    return named
