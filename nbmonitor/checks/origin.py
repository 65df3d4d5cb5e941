"""Finds the origin of a batch's NaN or infinity, while the weights are those that it met."""

import math
from collections.abc import Callable, Sequence

from nbmonitor import signals
from nbmonitor.checks.finite import non_finite_names
from nbmonitor.checks.replay import Observer, Replay, of_parameter
from nbmonitor.checks.tracing import UnsafeError, is_finite, is_mask
from nbmonitor.incidents import Origin
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.outer_calls import OuterCall


def unknown(reason: str) -> Origin:
    """No origin is better than a wrong one."""
    return {"where": "unknown", "reason": reason}


def has_bad_outputs(call: OuterCall) -> bool:
    """Whether those that were kept are not all finite."""
    return not all(map(is_finite, (call.outputs or {}).values()))


def bad_parameter(models: WatchedModels) -> Origin | None:
    """The first that is not finite. A frozen one with minus infinity is a mask."""
    parameters = models.readable_parameters()
    for name in non_finite_names(parameters):
        if parameters[name].requires_grad or parameters[name].isnan().any():
            return of_parameter(name)
    return None


class OriginSearch:
    """Over the `calls` that led to one backward pass. Each repeat gets a `new_observer`."""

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
        for call in self._calls:
            if call.outputs is None or has_bad_outputs(call):
                if found := self._replay(call).forward():
                    return found
                outputs = (call.outputs or {}).values()
                # Minus infinity may be a mask's. Compiled code draws other random numbers.
                is_beyond_masks = any(not (each < math.inf).all() for each in outputs)
                if is_beyond_masks or (call.is_compiled and call.outputs is None):
                    return unknown(f"{call.name} gave finite outputs when it was run again")
        if not self._is_complete:
            return unknown("the model was called too often in that step to keep every call")
        return {"where": "loss"}

    def _in_backward(self) -> Origin:
        calls = [each for each in self._calls if any(each.gradients.values())]
        for index, call in reversed([*enumerate(calls)]):
            sent = {name: each[-1] for name, each in call.gradients.items() if each}
            sent = {name: each for name, each in sent.items() if each is not None}
            finite = {name: each for name, each in sent.items() if is_finite(each)}
            # One output may have been computed from another, whose gradient it then spoils.
            if finite and (found := self._replay(call).backward(finite)):
                return found
            if len(finite) < len(sent):
                if any(later.follows_others for later in calls[index + 1 :]):
                    return unknown(f"it arises between modules, in the code after {call.name}")
                return {"where": "loss", "in_backward": True}
        return unknown("the gradients were finite when the model's calls were run again")

    def _replay(self, call: OuterCall) -> Replay:
        if self._models.sharded or self._models.flattened:
            raise UnsafeError("the model is sharded, so one rank cannot run it again alone")
        return Replay(self._models, call, self._new_observer())

    def _about_inputs(self) -> str:
        for call in self._calls[:1]:
            if any(not (is_finite(each) or is_mask(each)) for each, _ in call.inputs):
                return f". An input of {call.name} is not finite"
        return ""
