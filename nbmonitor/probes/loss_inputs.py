"""Whether a loss gets the kind of values that it expects: logits, probabilities or their logs."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nbmonitor.probes.excerpts import thinned
from nbmonitor.probes.graph.axes import feature_axis
from nbmonitor.probes.graph.class_losses import ClassLoss
from nbmonitor.probes.graph.loss import Loss
from nbmonitor.probes.graph.loss_sums import constant_of
from nbmonitor.probes.graph.loss_terms import output_of
from nbmonitor.probes.graph.value_ranges import AVERAGING, factor_of
from nbmonitor.probes.loss import LossProbe
from nbmonitor.probes.probe import Told, TrainingBatch
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.loss_graph import COMPILED, REARRANGING, Source, roots_of
from nbmonitor.torch_utils.outer_calls import OuterCall
from nbmonitor.torch_utils.readable import holds_floats

_SQUASHES = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
# Logits need both signs, and room to grow.
_LIMITS = {"Relu": "ReLU", "Tanh": "tanh", "LogSoftmax": "log_softmax"}
_NO_LOGARITHMS = frozenset(
    {"Relu", "LeakyRelu", "Tanh", "Gelu", "Elu", "Silu", "Softplus"}
    | {"NativeBatchNorm", "CudnnBatchNorm", "NativeLayerNorm"}
)
_GATHERING = REARRANGING | AVERAGING | {"Stack", "Cat"}
_VALUES, _MOST_TOLD = 4096, 3


class LossInputProbe(LossProbe):
    """Values are read only of a compiled model, which is one node."""

    def cell_ended(self) -> None:
        """The loss may be another."""
        super().cell_ended()
        self._told = 0

    def look(self, batch: TrainingBatch) -> None:
        """The graph is whole."""
        self._read(batch, None)

    def batch_told(self, told: Told) -> None:
        """The graph's structure outlives backward, which may not have been seen."""
        is_compiled = type(told.outputs) is Tensor and _source(told.outputs).kind == COMPILED
        if (is_compiled or not self.looks_in_step) and self._told < _MOST_TOLD:
            roots = roots_of(told.loss)
            self._told += any(roots)
            self._read(Loss(roots, []), told.outputs if is_compiled else None)

    def _read(self, graph: Loss, told: Tensor | None) -> None:
        nodes, calls = graph.nodes, graph.calls

        def squash_of(source: Source) -> str | None:
            if source.kind != COMPILED:
                return _SQUASHES.get(source.kind)
            return "softmax" if _adds_up(_compiled_values(source, calls, told)) else None

        for loss, source in _normalised(nodes):
            # A gate's sigmoid may well go into an attention's softmax.
            if (squash := squash_of(source)) and (loss, squash) != ("softmax", "sigmoid"):
                self.found("probabilities_in_loss", function=squash, loss=loss)
        for use in graph.class_losses:
            source = _past_dropout(use.source)
            if use.expects == "log-probabilities":
                if (squash := squash_of(source)) and use.name == "nll_loss":
                    self.found("probabilities_in_loss", function=squash, loss=use.name)
                elif squash:
                    self._mismatch("probabilities", use.name, function=squash)
                elif _are_logits(source, nodes, _compiled_values(source, calls, told)):
                    self._mismatch("logits", use.name)
            if logits := _logits_of(use):
                self._check_logits(use, *logits)
            elif _takes_relu_for_probabilities(use):
                self._mismatch("no_probabilities", use.name, is_certain=False)

    def _check_logits(self, use: ClassLoss, normaliser: str, source: Source) -> None:
        if normaliser == "Sigmoid" and source.is_probability:
            self.found("probabilities_in_loss", function=_SQUASHES[source.kind], loss="sigmoid")
        # Features are distilled through a softmax too, and a second log_softmax changes nothing.
        is_binary = normaliser in ("Sigmoid", "")
        if not is_binary and (use.name != "nll_loss" or source.kind == "LogSoftmax"):
            return
        if function := _LIMITS.get(source.kind):
            loss = "cross_entropy" if normaliser == "LogSoftmax" else use.name
            self._mismatch("limited", loss, function=function, is_certain=function != "tanh")

    def _mismatch(self, fault: str, loss: str, **facts: Any) -> None:
        self.found("loss_mismatch", fault=fault, loss=loss, **facts)


def _source(tensor: Tensor) -> Source:
    return Source(tensor.grad_fn, tensor.output_nr)


def _normalised(nodes: list[Any]) -> Iterator[tuple[str, Source]]:
    """What is taken for logits, and by which function."""
    for source in (Source(node, 0) for node in nodes):
        match source.kind:
            case "LogSoftmax":
                yield "cross_entropy", _past_dropout(source.operands[0])
            case "BinaryCrossEntropyWithLogits":
                yield "binary_cross_entropy_with_logits", _past_dropout(source.operands[0])
            case "Softmax" if _is_repeated(source):
                yield "softmax", source.operands[0]
            case "Sub" if source.operands[-1].kind == "Logsumexp":
                if source.operands[-1].operands[0] == source.operands[0]:
                    yield "Categorical(logits=...)", source.operands[0].origin()


def _is_repeated(softmax: Source) -> bool:
    """One over the rows may be meant to follow one over the columns."""
    first = softmax.operands[0]
    if first.kind != "Softmax" or not softmax.shape:
        return False
    one, other = (internals.saved_value(each.node, "dim") for each in (first, softmax))
    return bool((one - other) % len(softmax.shape) == 0)


def _logits_of(use: ClassLoss) -> tuple[str, Source] | None:
    """The operator that makes probabilities of them, unless the loss does, and their origin."""
    if use.expects == "logits":
        return "", _past_dropout(use.source)
    last = use.trail[-1]
    is_binary = last.kind == "Sigmoid" and use.name == "binary_cross_entropy"
    if is_binary or last.kind in ("Softmax", "LogSoftmax"):
        return last.kind, _past_dropout(last.operands[0])
    return None


def _takes_relu_for_probabilities(use: ClassLoss) -> bool:
    """Evidential learning does so on purpose."""
    steps = [each.kind for each in use.trail]
    is_logged = use.name == "binary_cross_entropy" or (use.name == "nll_loss" and "Log" in steps)
    return is_logged and steps[-1] == "Relu"


def _past_dropout(source: Source) -> Source:
    """On the CPU, dropout is a product with a tensor of the same shape."""
    source = source.origin()
    if source.kind == "Mul" and (mask := constant_of(source)) is not None:
        is_dropout = mask.ndim > 1 and mask.shape == source.shape == source.operands[0].shape
    else:
        is_dropout = source.kind == "NativeDropout"
    return source.operands[0].origin() if is_dropout else source


def _are_logits(source: Source, nodes: list[Any], values: Tensor | None) -> bool:
    others = (Source(node, 0) for node in nodes)
    # The loss may add the normaliser itself.
    if any(
        each.kind in ("Logsumexp", "Exp") and each.operands[0].origin() == source for each in others
    ):
        return False
    if values is not None:
        return bool(thinned(values, _VALUES).max() > 0.01)
    source = source.trail(_GATHERING)[-1]
    if (factor_of(source) or 0) > 0:
        source = source.operands[0].trail(_GATHERING)[-1]
    return source.kind in _NO_LOGARITHMS or feature_axis(source) is not None


def _compiled_values(source: Source, calls: list[OuterCall], told: Tensor | None) -> Tensor | None:
    if source.kind != COMPILED:
        return None
    is_told = told is not None and holds_floats(told) and _source(told) == source
    values = told if is_told else output_of(source, calls)
    return values if values is not None and values.numel() else None


def _adds_up(values: Tensor | None) -> bool:
    """Whether these are probabilities of classes, along the second axis or the last."""
    if values is None or values.ndim < 2:
        return False
    for axis in {1, values.ndim - 1}:
        rows = thinned(values, _VALUES, axis).float()
        error = (rows.sum(axis) - 1).abs().max()
        tolerance = 1e-3 if values.itemsize > 2 else 1e-2
        if rows.shape[axis] > 1 and (rows.min() >= 0) & (error < tolerance):
            return True
    return False
