"""What is said of a NaN or an infinity: its subject, where it began, and what to try."""

from collections.abc import Mapping, Sequence
from typing import Any

from nbmonitor.incidents import Origin, Trouble
from nbmonitor.text import counted, name_list

_UNKNOWN = (
    "Look for NaN in the batch, a log, square root or division that meets 0, and a learning rate "
    "that is too high. torch.autograd.detect_anomaly() names the operator."
)
_EPSILON = "A square root, norm or power has an infinite gradient at 0: add a small epsilon."
_ROOT = "(model)"
_ADVICE = {
    "input": "Check that example in the data set, and whatever normalises or augments it.",
    "forward": "Look there for a log, square root or division that meets 0, a softmax whose every "
    "input is masked, or values too large for their dtype.",
    "backward": _EPSILON,
    "loss": "Check the targets and the loss function: a log or a division that meets 0, or a batch "
    "whose targets are all ignored.",
    "parameter": "Lower the learning rate, or clip the gradients. Keep the parameters in float32 "
    "and use autocast; in float16, Adam's eps rounds to 0.",
    "gradient": "Look at the code between backward and the optimizer's step.",
    "buffer": "Look at what writes to it. Batch norm's statistics keep a NaN that they once saw.",
}
# In the order of a step, in which the earlier may cause the later on another rank.
_PLACES = ("parameter", "buffer", "input", "forward", "loss", "backward", "gradient")


def best_report(reports: Sequence[Trouble]) -> Trouble:
    """Of several ranks' reports of one step, the one that knows most, with what any of them saw."""

    def doubt(report: Trouble) -> tuple[int, float, int]:
        where = report.get("origin", {}).get("where")
        place = _PLACES.index(where) if where in _PLACES else len(_PLACES)
        return place, report.get("micro_batch", float("inf")), report.get("rank") or 0

    best: Trouble = min(reports, key=doubt).copy() if reports else {}
    if any(report.get("applied") for report in reports):
        best["applied"] = True
    if any(report.get("skipped") for report in reports):
        best["skipped"] = True
    if ruined := [name for report in reports for name in report.get("ruined_buffers", ())]:
        best["ruined_buffers"] = [*dict.fromkeys(ruined)]
    if any(report.get("loss_is_finite") is False for report in reports):
        best["loss_is_finite"] = False
    return best


def is_known(origin: Origin) -> bool:
    """Whether it says where."""
    return origin.get("where") in _PLACES


def subject_of(origin: Origin) -> str | None:
    """The word "input" or "loss", or else the name of a module, a parameter or a buffer."""
    where = origin.get("where")
    return where if where in ("input", "loss") else origin.get("name") if is_known(origin) else None


def advice_for(origin: Mapping[str, Any]) -> str:
    """What to try."""
    return _EPSILON if origin.get("in_backward") else _ADVICE.get(origin.get("where", ""), _UNKNOWN)


def origin_sentence(origin: Origin) -> str:
    """For an origin that `is_known`."""
    name = origin.get("name", _ROOT)
    module = "the model" if name == _ROOT else f"module {name}"
    operator = f", in {origin['operator']}" if origin.get("operator") else ""
    match origin["where"]:
        case "input":
            argument = origin.get("argument")
            what = "an input" if argument is None else f"argument {argument}"
            what = "the targets" if argument == "targets" else f"{what} of {module}"
            return f"It came with the input: in {what}{_examples(origin)}."
        case "backward" if "tensor" in origin:
            first = f"and shows first in the gradient of {origin['tensor']}'s output"
            return f"It began in the backward pass of {module}{operator}, {first}."
        case "forward" | "backward" as direction:
            return f"It began in the {direction} pass of {module}{operator}{_examples(origin)}."
        case "loss" if origin.get("in_backward"):
            return f"It began in the backward pass of the loss{operator}, whose value was finite."
        case "loss" if origin.get("argument") == "targets":
            return f"It began in the loss{operator}, from the targets{_examples(origin)}."
        case "loss" if operator:
            return f"It began in the loss{operator}."
        case "loss":
            return (
                "The modules' outputs were finite: it began in the loss, or the code leading to it."
            )
        case "gradient":
            return f"It came into the gradient of {name} after backward, which had left it finite."
        case "parameter" if "update_step" in origin:
            return (
                f"That step's update, or code just after it, put it into the parameter {name}. "
                "The gradients were finite."
            )
        case where:
            return f"It is first seen in the {where} {name}."


def layers_sentence(layers: Mapping[str, bool], *, in_order: bool) -> str:
    """What a step's layer norms show: for each layer, going backward, whether it is non-finite."""
    bad = [name for name, is_bad in layers.items() if is_bad]
    if not bad:
        return "Every recorded layer's gradient is finite." if layers else ""
    if len(bad) == len(layers):
        return "No layer's gradient is finite."
    share = f"The gradient is not finite in {len(bad):,} of {counted(len(layers), 'layer')}"
    if in_order:
        return f"{share}. Going backward, the first is layer {bad[0]}."
    return f"{share}: {name_list(bad)}."


def _examples(origin: Origin) -> str:
    if (first := origin.get("example")) is None:
        return ""
    others = (origin.get("examples") or 1) - 1
    return f", at example {first}" + (f" and {others:,} more" if others else "")
