"""Tells logits from probabilities, by all the outputs of training, or of the passes of a name.

Scores are counted under both readings until one is seen that no probability can be. So no batch is
read differently from another, and nobody waits for a device to decide.
"""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from nbmonitor.metrics.alignment import Aligned, align, pieces
from nbmonitor.metrics.evaluation import Evaluation
from nbmonitor.metrics.layout import Layout
from nbmonitor.metrics.scorer import Scorer
from nbmonitor.records import Floats, Ints

# Room for rounding, and for the epsilon that some add.
_LOWEST, _HIGHEST = -1e-6, 1.001
# How far from 1 the sum of two probabilities in bfloat16 may be.
_SUM_TOLERANCE = 0.01
# Outputs that have looked like probabilities for this many points hardly turn out otherwise.
_MAX_CORRECTIONS = 1000
# Two float32 means of the same losses differ by less.
_LOSS_TOLERANCE = 2e-6


class EitherScorer(Scorer):
    """Its counts: the evidence for logits, then the counts as probabilities, then as logits.

    The evidence is a count, so that it travels with the others, from a device and between ranks.
    """

    def __init__(self, kind: type[Scorer], options: Evaluation, layout: Layout) -> None:
        super().__init__(options, layout)
        self.logit_scorer = kind(dataclasses.replace(options, from_logits=True), layout)
        self._probability_scorer = kind(dataclasses.replace(options, from_logits=False), layout)

    def logit_counts(self, counts: Tensor) -> Tensor:
        """The part of `counts` that is `logit_scorer`'s."""
        return counts[1 + len(counts) // 2 :]

    def count_logits(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        """`count`, for outputs that are known to be logits."""
        counts = self.logit_scorer.count(outputs, targets, mask)
        # With this evidence, nobody reads the counts as probabilities.
        return torch.cat([counts.new_ones(1), counts, counts])

    def gives_loss(
        self, loss: Tensor | float, outputs: Tensor, targets: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Whether `loss` is the binary cross-entropy of the outputs as logits."""
        total = count = outputs.new_zeros(1, dtype=torch.float32)
        for piece in pieces(align(self.layout, outputs, targets, mask), self.layout.axis):
            if piece.outputs.shape == (counted := self.counted(piece)).shape:
                scores, true = piece.outputs.float(), piece.targets.float()
                each = F.binary_cross_entropy_with_logits(scores, true, reduction="none")
                total, count = total + torch.where(counted, each, 0).sum(), count + counted.sum()
        return (total / count / loss - 1).abs() < _LOSS_TOLERANCE

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.logit_scorer.state_shapes()

    def compute(self, state: dict[str, Floats]) -> dict[str, float]:
        return self.logit_scorer.compute(state)

    def counted(self, piece: Aligned) -> Tensor:
        return self.logit_scorer.counted(piece)

    def count_piece(self, piece: Aligned) -> Tensor:
        scorers = self._probability_scorer, self.logit_scorer
        evidence = self._no_probabilities(piece).sum()[None]
        return torch.cat([evidence, *(scorer.count_piece(piece) for scorer in scorers)])

    def metrics(self, counts: Tensor) -> dict[str, float]:
        scorer, part = self._reading(counts)
        return scorer.metrics(part)

    def confusion(self, counts: Tensor) -> Ints | None:
        scorer, part = self._reading(counts)
        return scorer.confusion(part)

    def _no_probabilities(self, piece: Aligned) -> Tensor:
        scores, axis = piece.outputs, self.layout.axis
        outside = (scores < _LOWEST) | (scores > _HIGHEST)
        if self.layout.task == "binary" and axis is not None:
            off = (scores.sum(axis, dtype=torch.float32) - 1).abs() > _SUM_TOLERANCE
            outside = outside.any(axis) | off
        # Padding may hold anything.
        return outside & self.counted(piece)

    def _reading(self, counts: Tensor) -> tuple[Scorer, Tensor]:
        """The scorer that the evidence calls for, and its part of counts on the host."""
        if counts.numpy()[0]:
            return self.logit_scorer, self.logit_counts(counts)
        return self._probability_scorer, counts[1 : 1 + len(counts) // 2]


class Reading:
    """What one phase has shown of one head. A loop may apply a sigmoid in one phase alone."""

    def __init__(self) -> None:
        self.are_logits = False
        # That of all batches so far, on their device.
        self._evidence: Tensor | None = None
        self._corrections: list[Callable[[], None]] = []

    @property
    def takes_corrections(self) -> bool:
        """Whether what is recorded now may have to be replaced."""
        return not self.are_logits and len(self._corrections) < _MAX_CORRECTIONS

    def if_logits(self, correct: Callable[[], None]) -> None:
        """Call `correct` if the outputs turn out to be logits."""
        self._corrections.append(correct)

    def add(self, evidence: Tensor) -> Tensor:
        """Whether there is any evidence, with this."""
        found, earlier = evidence.bool(), self._evidence
        self._evidence = found if earlier is None else found | earlier.to(found.device)
        return self._evidence

    def with_evidence(self, counts: Tensor) -> Tensor:
        """`counts`, with the evidence of the batches that they do not cover."""
        evidence = counts.new_ones(1) if self.are_logits else self.add(counts[:1]).to(counts.dtype)
        return torch.cat([evidence, counts[1:]])

    def settle(self) -> None:
        """The outputs are logits."""
        self.are_logits = True
        corrections, self._corrections = self._corrections, []
        for correct in corrections:
            correct()
