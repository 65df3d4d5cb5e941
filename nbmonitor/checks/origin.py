"""Finds the origin of a batch's NaN or infinity, while the weights are those that it met."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbmonitor import signals
from nbmonitor.checks.finite import non_finite_names
from nbmonitor.checks.replay import Observer, Replay, stored_results
from nbmonitor.checks.stand_ins import between_modules, of_parameter
from nbmonitor.checks.tracing import UnsafeError, is_finite, is_mask
from nbmonitor.incidents import Origin
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.loss_graph import nodes_behind
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.outer_calls import OuterCall

_ELSEWHERE = (
    "the model's gradients were finite when it ran again without your hooks, so it comes from a "
    "hook, another term of the loss or another rank"
)


def unknown(reason: str) -> Origin:
    """No origin is better than a wrong one."""
    return {"where": "unknown", "reason": reason}


def has_bad_outputs(call: OuterCall) -> bool:
    """Whether those that were kept hold more than a mask's minus infinity."""
    outputs = (call.outputs or {}).values()
    return any(not (is_finite(each) or (each < math.inf).all()) for each in outputs)


def bad_parameter(models: WatchedModels) -> Origin | None:
    """The first that is not finite. A frozen one with minus infinity is a mask."""
    parameters = models.readable_parameters()
    for name in non_finite_names(parameters):
        if parameters[name].requires_grad or parameters[name].isnan().any():
            return of_parameter(name)
    return None


def calls_behind(roots: Iterable[Any], calls: Sequence[OuterCall]) -> list[OuterCall]:
    """Those whose graph leads to these nodes."""
    numbers = set(map(internals.node_number, nodes_behind(roots)))
    return [each for each in calls if not numbers.isdisjoint(each.nodes)]


def with_feeders(trained: Sequence[OuterCall], calls: Sequence[OuterCall]) -> list[OuterCall]:
    """Also those that may have fed them, as a teacher or a generator does, but no dropped batch."""
    modules = {id(each.module) for each in trained}
    return [c for c in calls if c in trained or not (c.nodes and id(c.module) in modules)]


class OriginSearch:
    """Over the `calls` that led to one loss. Each repeat gets a `new_observer`.

    Afterwards, `culprit` is the call in which it showed, if any.
    """

    def __init__(
        self,
        models: WatchedModels,
        calls: Sequence[OuterCall],
        new_observer: Callable[[], Observer],
        *,
        is_complete: bool,
    ) -> None:
        self._models, self._calls, self._new_observer = models, calls, new_observer
        self._is_complete = is_complete
        self.culprit: OuterCall | None = None

    def run(self, *, loss_is_finite: bool) -> Origin:
        """If the loss is finite, the gradients are not."""
        found = self._in_calls(loss_is_finite)
        # Parameters also reach the loss through a penalty. One that nothing uses is not the cause.
        if found["where"] in ("loss", "unknown"):
            found = bad_parameter(self._models) or found
        return found

    def _in_calls(self, loss_is_finite: bool) -> Origin:
        try:
            if not self._calls:
                return unknown("no call of the model was seen, so there is none to run again")
            return self._in_backward() if loss_is_finite else self._in_forward()
        except UnsafeError as error:
            return unknown(f"{error}{self._about_inputs()}")
        except Exception as error:
            if signals.is_interrupt(error):
                raise
            # Its message may quote the user's data.
            return unknown(f"running it again raised {type(error).__name__}{self._about_inputs()}")

    def _in_forward(self) -> Origin:
        for index, call in enumerate(self._calls):
            results = [*(call.outputs or {}).values(), *stored_results(call.module).values()]
            if call.outputs is not None and all(map(is_finite, results)):
                continue
            found = self._replay(call).forward()
            if found and found["where"] == "input" and _is_fed(call, self._calls[:index]):
                return between_modules(call)
            if found and found["where"] == "unknown" and not self._is_complete:
                break
            if found:
                return found
            # Compiled code draws other random numbers.
            if has_bad_outputs(call) or (call.is_compiled and call.outputs is None):
                return unknown(
                    "the model's outputs were finite when it ran again without your hooks"
                )
        self.culprit = None
        if not self._is_complete:
            return unknown("the model was called too often in that step to keep every call")
        return {"where": "loss"}

    def _in_backward(self) -> Origin:
        calls = [each for each in self._calls if each.gradients]
        for index, call in reversed([*enumerate(calls)]):
            finite = {name: each for name, each in call.gradients.items() if is_finite(each)}
            # One output may have been computed from another, whose gradient it then spoils.
            if finite and (found := self._replay(call).backward(finite)):
                return found
            if len(finite) < len(call.gradients):
                self.culprit = call
                later = [each for each in calls[index + 1 :] if each.follows_others]
                return (
                    between_modules(later[0]) if later else {"where": "loss", "in_backward": True}
                )
        self.culprit = None
        return unknown(_ELSEWHERE)

    def _replay(self, call: OuterCall) -> Replay:
        self.culprit = call
        if self._models.sharded or self._models.flattened:
            raise UnsafeError("the model is sharded, so one rank cannot run it again alone")
        return Replay(self._models, call, self._new_observer())

    def _about_inputs(self) -> str:
        inputs = self.culprit.inputs if self.culprit else []
        is_bad = any(not (is_finite(each) or is_mask(each)) for each, _ in inputs)
        return ". After the call, one of its inputs was not finite" if is_bad else ""


def _is_fed(call: OuterCall, earlier: Sequence[OuterCall]) -> bool:
    """Whether its bad input looks like the output of a frozen module, which leaves no graph."""
    others = (each for each in earlier if each.module is not call.module and not each.nodes)
    shapes = {tensor.shape for each in others for tensor in (each.outputs or {}).values()}
    return any(each.shape in shapes and not is_finite(each) for each, _ in call.inputs)
