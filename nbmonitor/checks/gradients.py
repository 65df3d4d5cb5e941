"""The gradient check of a whole model."""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from tqdm.auto import tqdm

from nbmonitor.checks.backward import Backward, backward_findings, run_backward
from nbmonitor.checks.differences import DIRECTIONS_PER_TENSOR, Differences, Target
from nbmonitor.checks.inventory import name_models
from nbmonitor.checks.model import setup_findings
from nbmonitor.checks.report import ElementComparison, GradientReport, Method
from nbmonitor.checks.sandbox import LossFunction, Models, Sandbox, as_real, obstacle
from nbmonitor.checks.selection import select
from nbmonitor.errors import unknown_name

_METHODS = ("auto", "elements", "directions")
# Each element costs two forward passes, so this many take seconds.
_MAX_AUTO_ELEMENTS = 2_000
# Finding an element costs about 50 forward passes, and one fault can spoil every tensor.
_MAX_TENSORS_SEARCHED = 5
_PROGRESS_DELAY_SECONDS = 2.0


def check_gradients(
    model: Models,
    loss_fn: LossFunction,
    *inputs: Any,
    eps: float = 1e-5,
    max_rel_error: float = 1e-5,
    min_abs_error: float = 1e-6,
    skip: str | Iterable[str] = (),
    masks: Mapping[str, Tensor] | None = None,
    stop_at_first: bool = False,
    method: Literal["auto", "elements", "directions"] = "auto",
    validate: bool = True,
    verbose: bool = False,
) -> GradientReport:
    """Compare the gradients of `loss_fn(model, *inputs)` with central differences in float64.

    Every trainable parameter and floating-point input (`input.0`, `input.0.<key>`) is checked, on
    copies: the model, its gradients and buffers, and the random state stay as they are.

    Args:
        model: A module in any precision and mode, or a dict of them by name.
        loss_fn: Returns the loss. Several losses, or a tensor of them, are summed.
        eps: The step of the differences.
        max_rel_error: An element fails if |a - n| / (|a| + |n|) is above this, and
        min_abs_error: if |a - n| is at least this. It shrinks with a loss below 1.
        skip: Names or globs of tensors to leave out.
        masks: By name, a boolean tensor that selects the elements to check.
        stop_at_first: End at the first failure.
        method: "elements", "directions" (a few random ones for each tensor), or "auto", which
            takes "elements" for up to 2,000 of them.
        validate: Also list the findings of `check_model` in the report.
        verbose: Print each comparison.
    """
    _check_settings(eps, max_rel_error, min_abs_error, method)
    sandbox = Sandbox(model, loss_fn, inputs, double=True)
    _check_runnable(sandbox)
    positions, skipped = select(sandbox, skip, masks)
    findings = setup_findings(name_models(model), {}) if validate else []
    backward = _run_backward(sandbox, list(positions))
    if validate:
        parameters = [name for name in positions if name not in sandbox.inputs]
        findings += backward_findings(backward, parameters, findings)

    few = sum(map(len, positions.values())) <= _MAX_AUTO_ELEMENTS
    chosen: Method = ("elements" if few else "directions") if method == "auto" else method
    targets = {name: _target(sandbox, backward, name, where) for name, where in positions.items()}
    differences = Differences(
        sandbox, targets, eps=eps, max_rel_error=max_rel_error, min_abs_error=min_abs_error
    )
    comparisons = []
    for comparison in _compare(differences, targets, backward, chosen, stop_at_first):
        comparisons.append(comparison)
        if verbose:
            tqdm.write(str(comparison))
    return GradientReport(
        method=chosen,
        comparisons=tuple(comparisons),
        findings=findings,
        skipped=skipped,
        max_rel_error=max_rel_error,
        reached=frozenset(backward.gradients),
    )


def _compare(
    differences: Differences,
    targets: Mapping[str, Target],
    backward: Backward,
    method: Method,
    stop_at_first: bool,
) -> Iterator[ElementComparison]:
    for name, complaint in backward.misshapen.items():
        yield ElementComparison(name, None, math.nan, math.nan, "failed", complaint)
        if stop_at_first:
            return
    remaining = [target for name, target in targets.items() if name not in backward.misshapen]
    by_element = method == "elements"
    compare = differences.elements if by_element else differences.directions
    sizes = [len(t.positions) if by_element else DIRECTIONS_PER_TENSOR for t in remaining]
    to_search = []
    with tqdm(
        total=sum(sizes),
        desc="Checking gradients",
        unit=f" {method}",
        delay=_PROGRESS_DELAY_SECONDS,
        leave=False,
    ) as progress:
        for target, comparison in ((t, each) for t in remaining for each in compare(t)):
            yield comparison
            progress.update()
            if comparison.outcome == "failed":
                if comparison.index is None:
                    to_search.append(target)
                if stop_at_first:
                    break
        # The last to fail are usually the nearest to the fault.
        for target in to_search[-_MAX_TENSORS_SEARCHED:]:
            if (element := differences.locate(target)).outcome == "failed":
                yield element


def _target(sandbox: Sandbox, backward: Backward, name: str, positions: Tensor) -> Target:
    tensor = sandbox.inputs[name] if name in sandbox.inputs else sandbox.inventory.parameters[name]
    shape = torch.Size([*tensor.shape, 2]) if tensor.is_complex() else tensor.shape
    if name in backward.gradients:
        dense = backward.gradients[name].detach().to_dense().resolve_conj()
        gradient = as_real(dense).cpu().flatten()
    else:
        gradient = torch.zeros(shape.numel(), dtype=torch.float64, device="cpu")
    return Target(name, shape, tensor.device, gradient, positions, name in backward.gradients)


def _run_backward(sandbox: Sandbox, names: list[str]) -> Backward:
    """As `run_backward`, but an error that one input's gradient causes names that input."""

    def runs_with(subset: list[str]) -> bool:
        try:
            run_backward(sandbox, subset)
        except RuntimeError:
            return False
        return True

    try:
        return run_backward(sandbox, names)
    except RuntimeError as error:
        parameters = [name for name in names if name not in sandbox.inputs]
        inputs = [name for name in names if name in sandbox.inputs]
        if not inputs or not runs_with(parameters):
            raise
        if not (culprits := [name for name in inputs if not runs_with([*parameters, name])]):
            raise
        raise RuntimeError(
            f"The loss cannot be differentiated with respect to {', '.join(culprits)}. If that is "
            f"expected, as for targets or weights, pass skip={culprits}. The error was: {error}"
        ) from error


def _check_runnable(sandbox: Sandbox) -> None:
    if problem := obstacle(sandbox.inventory, sandbox.inputs.values()):
        raise ValueError(problem)
    if any(t.is_mps for t in (*sandbox.inventory.parameters.values(), *sandbox.inputs.values())):
        raise ValueError("The mps device has no float64. Move the model and inputs to the CPU.")


def _check_settings(eps: float, max_rel_error: float, min_abs_error: float, method: str) -> None:
    if method not in _METHODS:
        raise ValueError(unknown_name("method", method, _METHODS))
    settings = {"eps": eps, "max_rel_error": max_rel_error, "min_abs_error": min_abs_error}
    for name, value in settings.items():
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}.")
    if eps == 0:
        raise ValueError("eps must be above 0. The default, 1e-5, suits values of about 1.")
    if max_rel_error >= 1:
        raise ValueError("max_rel_error must be below 1: no relative error is above 1.")
