"""What the loss would be for a guess that ignores the inputs."""

import math
from typing import Any

import numpy as np

from nbmonitor.probes.excerpts import excerpt, read
from nbmonitor.probes.graph.loss_terms import LossTerm
from nbmonitor.probes.probe import TrainingBatch
from nbmonitor.torch_utils.loss_graph import kind_of
from nbmonitor.torch_utils.readable import is_readable

_ROWS, _COLUMNS, _MAX_CLASSES = 128, 256, 1024
# Such as a loss scale, or the division for accumulation.
_PROPORTIONAL = {"Mul", "Div", "Mean", "Sum", "ToCopy"}


def has_values(term: LossTerm) -> bool:
    """Whether both of its tensors can be read."""
    return is_readable(term.inputs) and is_readable(term.targets)


def guess_share(batch: TrainingBatch) -> float | None:
    """The loss of a guess that ignores the inputs, as a share of this batch's loss."""
    if len(batch.terms) != 1 or not has_values(term := batch.terms[0]):
        return None
    if (later := operators_after(term, batch.roots)) is None or not later <= _PROPORTIONAL:
        return None
    with np.errstate(all="ignore"):
        if term.function == "nll_loss":
            if term.inputs.ndim != 2 or term.inputs.shape[1] > _MAX_CLASSES:
                return None
            scores, labels = read(term.inputs[:_ROWS]), read(term.targets[:_ROWS]).astype(int)
            rows = np.flatnonzero((labels >= 0) & (labels < scores.shape[1]))
            if not len(rows):
                return None
            share = np.log(scores.shape[1]) / -scores[rows, labels[rows]].mean()
        elif term.function in ("mse_loss", "l1_loss"):
            outputs, targets = (read(excerpt(each, _ROWS, _COLUMNS)) for each in term[2:4])
            errors = np.abs([targets - targets.mean(0), targets - outputs])
            share = np.divide(*(errors ** (1 + (term.function == "mse_loss"))).mean((1, 2)))
        elif term.function == "binary_cross_entropy_with_logits":
            logits, targets = (read(excerpt(each, _ROWS, _COLUMNS)) for each in term[2:4])
            share = np.log(2) / (np.logaddexp(0, logits) - logits * targets).mean()
        else:
            return None
    return float(f"{share:.2g}") if len(term.targets) >= 8 and 0 < share < math.inf else None


def operators_after(term: LossTerm, roots: list[Any]) -> set[str] | None:
    """Those that make the loss of this term. None if it has another term too."""
    kinds, node = set(), roots[0] if len(roots) == 1 else None
    while node is not None and node is not term.node:
        kinds.add(kind_of(node))
        earlier = [each for each, _ in node.next_functions if each is not None]
        node = earlier[0] if len(earlier) == 1 else None
    return None if node is None else kinds
