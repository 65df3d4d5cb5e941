"""A training batch's scores and targets, from the loss's graph or from what the loop tells."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import Tensor

from nbmonitor.probes.graph.loss_terms import LossTerm
from nbmonitor.probes.probe import Probe, Report, Told, TrainingBatch
from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.loss_graph import kind_of
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.readable import holds_values

Task = Literal["multiclass", "logits", "probabilities", "regression", "unknown"]

_MAX_NODES = 128
_MOST_BATCHES = 32
_TASKS: dict[str, Task] = {
    "nll_loss": "multiclass",
    "binary_cross_entropy": "probabilities",
    "binary_cross_entropy_with_logits": "logits",
}
# What a loop does to a loss's terms on the way to one number.
_COMBINING = frozenset(
    {"Mean", "Sum", "Neg", "Add", "Div", "Mul", "Sqrt", "Stack", "Clone", "ToCopy"}
    | {"View", "Squeeze"}
)


class Scored(NamedTuple):
    """Classes are on the scores' last axis, and their targets are indices or have that axis too.

    "logits" and "probabilities" are binary. An "unknown" task is one of those or a regression.
    """

    task: Task
    scores: Tensor
    targets: Tensor
    ignored: int | None = None


class LabelProbe(Probe):
    """Gathers what `read` keeps of a step's batches, or `read_told` if the graph has no terms."""

    def __init__(self, models: WatchedModels, report: Report) -> None:
        super().__init__(models, report)
        self._read: list[Any] = []
        self._told: list[Any] = []
        self._has_terms = False
        # Whether the model's inputs came from other parameters, in the backward passes so far.
        self._follows_others: set[bool] = set()

    @property
    def is_adversarial(self) -> bool:
        """Whether only some batches train a network before the model, as a GAN's do.

        Its labels are made up, and a discriminator that can only guess is the aim.
        """
        return len(self._follows_others) > 1

    def read(self, batch: TrainingBatch, terms: list[Scored], *, is_whole: bool) -> Any:
        """What is to be kept of a backward pass, or None. The terms may be the whole loss."""

    def read_told(self, told: Scored) -> Any:
        """The same, of what the loop has told."""

    def step_read(self, step: int, parts: list[Any]) -> None:
        """A step has ended. It has no parts if any of its batches gave None."""

    def before_backward(self, batch: TrainingBatch) -> None:
        self._follows_others.add(any(call.follows_others for call in batch.calls))
        if len(self._read) < _MOST_BATCHES:
            found = list(_supervised_terms(batch))
            terms = [term for term in found if term is not None]
            self._has_terms |= bool(terms or batch.terms)
            whole = len(terms) == len(found)
            self._read.append(self.read(batch, terms, is_whole=whole) if terms else None)

    def batch_told(self, told: Told) -> None:
        if not self._has_terms and len(self._told) < _MOST_BATCHES and (found := _of_told(told)):
            self._told.append(self.read_told(found))

    def step_ended(self, step: int, *, updated: bool) -> None:
        parts = self._read if self._has_terms else self._told
        self._forget_step()
        self.step_read(step, [] if any(each is None for each in parts) else parts)

    def cell_ended(self) -> None:
        self._forget_step()
        self._follows_others.clear()

    def _forget_step(self) -> None:
        self._read, self._told, self._has_terms = [], [], False


def _supervised_terms(batch: TrainingBatch) -> Iterator[Scored | None]:
    """The parts that the loss adds up, with None for each that is no term with targets.

    A term that the loop weighs example by example may be a policy gradient, so it is None too.
    """
    terms = {term.node: term for term in batch.terms}
    seen = {*(nodes := [*filter(None, batch.roots)])}
    for node in itertools.islice(nodes, _MAX_NODES):
        if node in terms:
            yield _of_term(terms[node])
        elif found := _written_cross_entropy(node):
            yield found
        elif kind_of(node) not in _COMBINING or _constant_factor(node) is not None:
            yield None
        else:
            earlier = [each for each, _ in node.next_functions if each and each not in seen]
            seen.update(earlier)
            nodes.extend(earlier)


def _of_term(term: LossTerm) -> Scored | None:
    task, scores = _TASKS.get(term.function, "regression"), term.inputs
    if not (holds_values(scores) and holds_values(term.targets)):
        return None
    if task == "multiclass" and scores.ndim > 1:
        scores = scores.movedim(1, -1)
    return Scored(task, scores, term.targets, term.ignore_index)


def _constant_factor(node: Any) -> Tensor | None:
    """What a product multiplies by, if that is several numbers without a gradient."""
    if kind_of(node) != "Mul" or len(edges := node.next_functions) != 2:
        return None
    if edges[0][0] is not None and edges[1][0] is not None:
        return None
    factor = internals.saved_tensor(node, "self" if edges[0][0] is None else "other")
    return factor if factor is not None and factor.numel() > 1 else None


def _written_cross_entropy(node: Any) -> Scored | None:
    """Log-probabilities that are gathered at the labels, or multiplied by one-hot or soft ones."""
    is_gather = kind_of(node) == "Gather"
    targets = internals.saved_tensor(node, "index") if is_gather else _constant_factor(node)
    if targets is None:
        return None
    source = next(each for each, _ in node.next_functions if each is not None)
    if kind_of(source) != "LogSoftmax":
        return None
    scores, axis = internals.saved_tensor(source, "result"), internals.saved_value(source, "dim")
    if scores is None or not (holds_values(scores) and holds_values(targets)):
        return None
    if scores.ndim != targets.ndim:
        return None
    scores, targets = scores.movedim(axis, -1), targets.movedim(axis, -1)
    if is_gather and targets.shape == (*scores.shape[:-1], 1):
        return Scored("multiclass", scores, targets.squeeze(-1))
    fits = not is_gather and targets.shape == scores.shape
    return Scored("multiclass", scores, targets) if fits else None


def _of_told(told: Told) -> Scored | None:
    scores, targets = told.outputs, told.targets
    if told.mask is not None or not (holds_values(scores) and holds_values(targets)):
        return None
    scores, targets = scores.detach(), targets.detach()
    if not scores.is_floating_point() or targets.device != scores.device:
        return None
    if scores.squeeze().shape == targets.squeeze().shape:
        return Scored("unknown", scores, targets.reshape(scores.shape))
    if targets.is_floating_point():
        return None
    for moved in (scores, scores.movedim(min(1, scores.ndim - 1), -1)) if scores.ndim else ():
        if targets.shape in (moved.shape[:-1], (*moved.shape[:-1], 1)):
            return Scored("multiclass", moved, targets.reshape(moved.shape[:-1]))
    return None
